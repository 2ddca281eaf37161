"""An exact Gibbs update, from a conditional distribution that the user derived."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.heat import tempered
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float, pytree, static, where
from jaxmc.distributions.powers import has_powers, power
from jaxmc.kernels.accept import accept
from jaxmc.kernels.audit import disagrees
from jaxmc.kernels.base import Kernel, Setting, Targets, Traits, Values
from jaxmc.kernels.combinator import Stateless
from jaxmc.kernels.images import wrapped_proposal
from jaxmc.kernels.info import Info
from jaxmc.kernels.metropolis import decide
from jaxmc.kernels.proposals import as_source, bind_law, draw_together
from jaxmc.random.noise import Noise

_LEAST_POWER = 1e-4  # of a conditional that is a proposal: a normal is then 100 times as wide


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
        if targets[0].heat is not None:
            value, info = self._move_tempered(noise, *targets, *values)
            return (value,), info
        givens = [target.given(value) for target, value in zip(targets, values, strict=True)]
        draws = draw_together(noise, self.law, givens, common=not any(map(is_float, jax.tree.leaves(values))))
        draws = [(targets[0].space.wrap(new), sound) for new, sound in draws]
        sounds = [sound & targets[0].space.contains(new) for new, sound in draws]
        moved = tuple(where(sound, new, old) for sound, (new, _), old in zip(sounds, draws, values, strict=True))
        return moved, Info.certain(noise.num_chains, {"invalid": ~(sounds[0] & sounds[-1])})

    def needs_joint(self, target: Target) -> bool:
        """Whether a step evaluates `target`, as it must to temper a collapsed or a periodic conditional.

        The first is no term of the joint, and the power of a wrapped conditional is not the power, wrapped.
        """
        return target.heat is not None and (self.collapsed or target.space.is_periodic)

    def _move_tempered(self, noise: Noise, target: Target, old: PyTree) -> tuple[PyTree, Info]:
        """A step on c^beta r^(1 - beta), for the conditional c and the reference r.

        If r is flat and the family has powers, that is an exact draw. Otherwise c^gamma is a proposal, with gamma
        drawn from between beta and 1: the conditional is too narrow, and c^beta lacks the weight of the reference.
        """
        assert target.heat is not None
        law, beta, given = self.law, target.heat.beta, target.given(old)
        if law.density is None:
            raise TypeError(f"The conditional of {self.name} has no log_prob, which tempering needs. Give it one.")
        if self.needs_joint(target):
            new, sound = law.draw(noise, *given)
            new, log_hastings = wrapped_proposal(noise["image"], law, target.space, old, new, target.given)
            (value, _), info = decide(noise, target, (old, target.logdensity(old)), (new, sound, log_hastings))
            return value, info.with_events(invalid=False)
        if has_powers(law) and target.heat.is_flat:
            new, sound = power(law, beta).draw(noise, *given)
            kept = sound & target.space.contains(new)  # a power may reach past a bound that the conditional never does
            return where(kept, new, old), Info.certain(noise.num_chains, {"invalid": ~jnp.where(beta < 1, sound, kept)})
        gamma: Any = jnp.maximum(beta, _LEAST_POWER) ** noise["power"].uniform((), beta.dtype) if has_powers(law) else 1
        new, sound = (power(law, gamma) if has_powers(law) else law).draw(noise, *given)

        def log_weight(value: PyTree) -> jax.Array:
            return tempered(beta - gamma, law.log_prob(value, *given), 0) + (1 - beta) * target.reference(value)

        proposed = jnp.where(sound, target.space.restrict(new, log_weight(new)), jnp.nan)
        value, info = accept(noise, old, new, proposed, proposed - log_weight(old))
        return value, info.with_events(invalid=~sound & (beta == 1))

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
