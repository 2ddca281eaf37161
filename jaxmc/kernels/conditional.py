"""An exact Gibbs update, from a conditional distribution that the user derived."""

from collections.abc import Callable
from typing import Any, Self

import jax

from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float, pytree, static, where
from jaxmc.kernels.audit import disagrees
from jaxmc.kernels.base import Kernel, Setting, Targets, Traits, Values
from jaxmc.kernels.combinator import Stateless
from jaxmc.kernels.images import wrapped_proposal
from jaxmc.kernels.info import Info
from jaxmc.kernels.metropolis import decide
from jaxmc.kernels.proposals import as_source, bind_law, draw_together
from jaxmc.random.noise import Noise


def conditional(fn: Callable[..., Any], *, collapsed: bool = False, check: bool = True) -> Kernel:
    """Draw a block from `fn(position, *args)`, its distribution given the rest (Geman and Geman 1984).

    If `sample` is given the joint log-density, it checks the two against each other. A `collapsed` block has other
    blocks integrated out, and is not checked: those must be redrawn next, in a systematic scan. `check=False`
    is for a joint that rounds too coarsely to compare with, or for an object that has `sample(key)` and no `log_prob`.

    >>> kernel = jaxmc.gibbs({
    ...     "x": jaxmc.conditional(lambda p: dist.Normal(0.6 * p["y"], 0.8)),
    ...     "y": jaxmc.conditional(lambda p: dist.Normal(0.6 * p["x"], 0.8)),
    ... })
    >>> bool(jaxmc.sample(key, None, {"x": 0.0, "y": 0.0}, kernel).converged)
    True
    """
    return Conditional(as_source(fn, "conditional"), collapsed, check and not collapsed)


@pytree
class Conditional(Stateless):
    law: Any
    collapsed: bool = static()
    check: bool = static()
    name: str = static(default="")
    separable = True

    def bind(self, setting: Setting) -> Self:
        law = bind_law(self.law, setting.given, setting, "conditional", needs_density=False)
        if self.check and law.density is None:
            raise TypeError(f"{law.name} has no log_prob, so it cannot be checked. Give it one, or pass check=False.")
        return self._with(law=law, name=setting.name)

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        givens = [target.given(value) for target, value in zip(targets, values, strict=True)]
        draws = draw_together(noise, self.law, givens, common=not any(map(is_float, jax.tree.leaves(values))))
        if targets[0].tempered:  # the conditional is then only a proposal
            (target,), (old,), ((new, sound),) = targets, values, draws
            new, log_hastings = wrapped_proposal(noise["image"], self.law, target.space, old, new, target.given)
            state, info = decide(noise, target, (old, target.logdensity(old)), (new, sound, log_hastings))
            return state[:1], info
        draws = [(targets[0].space.wrap(new), sound) for new, sound in draws]
        sounds = [sound & targets[0].space.contains(new) for new, sound in draws]
        moved = tuple(where(sound, new, old) for sound, (new, _), old in zip(sounds, draws, values, strict=True))
        return moved, Info.certain(noise.num_chains, {"invalid": ~(sounds[0] & sounds[-1])})

    def audit(self, noise: Noise, target: Target, value: PyTree) -> dict[str, jax.Array]:
        if target.joint is None or not self.check:
            return {}
        message = (
            f"The conditional of {self.name} does not match the joint log-density: their differences between two "
            "values disagree. Check its derivation, its prior constants, and rate against scale. If it deliberately "
            "integrates other blocks out, pass collapsed=True. If the joint has huge terms that cancel, use float64 "
            "or check=False."
        )
        return {message: disagrees(noise, self.law, target, value)}

    def traits(self) -> Traits:
        return Traits(compares_densities=False, may_reject=False)
