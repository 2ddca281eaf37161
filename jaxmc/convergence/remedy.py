"""What to do about a part of the target that a kernel cannot move through."""

from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import innermost
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.jumping import may_jump, without_jumps
from jaxmc.kernels.metropolis import Metropolis, MetropolisHastings


def advice(kernel: Kernel, tuned: bool, standardize: bool) -> dict[str, str]:
    """What fills in the checks' messages, for a run that was `tuned` or not, and was given that `standardize`."""
    kernel = without_jumps(kernel)
    jumps = "" if tuned and may_jump(kernel) else "the default kernel and warm-up, which jump between them, "
    return {
        "remedy": _remedy(kernel, tuned, standardize),
        "for_modes": f"{jumps}jaxmc.parallel_tempering(kernel) or jaxmc.smc",
    }


def _remedy(kernel: Kernel, tuned: bool, standardize: bool) -> str:
    parts = list(innermost(kernel))
    adaptive, steps = [part for part in parts if isinstance(part, Adaptive)], []
    if any(isinstance(part, Metropolis | MetropolisHastings) for part in parts):
        steps.append("Check that your proposal changes every entry, and widen its tails.")
    if any(not tuned or "metric" in part.fixed for part in adaptive):
        steps.append("Check the starts, and let a warm-up tune the kernel, with no step_size= or scale=.")
    elif adaptive and not any(isinstance(part, HMC) for part in adaptive):
        steps.append("If the log-density has a gradient, use jaxmc.hmc().")
    if steps and not adaptive:
        return " ".join(steps)
    if not standardize:
        steps.append("If this is a hierarchy, leave standardize=True, or write it non-centred.")
    elif isinstance(kernel, Adaptive) and kernel.standardizes:
        steps.append("If this is a hierarchy, write it non-centred.")
    else:
        steps.append("If this is a hierarchy, give the whole position to one hmc(), or write it non-centred.")
    return " ".join([*steps, "Declare any bounds with constraints=."])
