"""What to do about a part of the target that a kernel cannot move through."""

from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import innermost
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.jumping import without_jumps
from jaxmc.kernels.metropolis import Metropolis, MetropolisHastings


def remedy(kernel: Kernel, tuned: bool, standardize: bool) -> str:
    """For a run that was `tuned` by a warm-up or not, and was given that `standardize`."""
    parts, kernel = list(innermost(kernel)), without_jumps(kernel)
    adaptive, advice = [part for part in parts if isinstance(part, Adaptive)], []
    if any(isinstance(part, Metropolis | MetropolisHastings) for part in parts):
        advice.append("Check that your proposal changes every entry, and widen its tails.")
    if any(not tuned or "metric" in part.fixed for part in adaptive):
        advice.append("Check the starts, and let a warm-up tune the kernel, with no step_size= or scale=.")
    elif adaptive and not any(isinstance(part, HMC) for part in adaptive):
        advice.append("If the log-density has a gradient, use jaxmc.hmc().")
    if advice and not adaptive:
        return " ".join(advice)
    if not standardize:
        advice.append("If this is a hierarchy, leave standardize=True, or write it non-centred.")
    elif isinstance(kernel, Adaptive) and kernel.standardizes:
        advice.append("If this is a hierarchy, write it non-centred.")
    else:
        advice.append("If this is a hierarchy, give the whole position to one hmc(), or write it non-centred.")
    return " ".join([*advice, "Declare any bounds with constraints=."])
