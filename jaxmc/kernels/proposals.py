"""Binding a user's distribution to a kernel, and drawing from two such distributions so that the draws can be equal."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.traced import with_args
from jaxmc.core.tree import PyTree, where
from jaxmc.distributions.law import Law, can_sample, is_distribution
from jaxmc.kernels.base import Setting, as_leafless
from jaxmc.kernels.local import unpacking
from jaxmc.random.noise import Noise

Given = tuple[PyTree, tuple[Any, ...]]


def as_source(source: Any, who: str) -> Any:
    """A function that returns a distribution, from one or from the distribution itself."""
    fixed = is_distribution(source) or (can_sample(source) and not callable(source))
    return jax.tree_util.Partial(_constant, source) if fixed else as_leafless(source, who)


def _constant(distribution: Any, *_: Any, **__: Any) -> Any:
    return distribution


def bind_law(source: Any, inputs: tuple[Any, ...], setting: Setting, role: str, needs_density: bool = True) -> Law:
    if isinstance(source, Law):
        if source.layout != setting.space.layout:
            raise ValueError(
                f"The {role} of {setting.name} comes from a run with another position: make the kernel afresh."
            )
        return with_args(source, setting.args)
    name = f"The {role} of {setting.name}"
    return Law.of(unpacking(source), inputs, setting.args, name, setting.space.layout, needs_density)


def draw_together(noise: Noise, law: Law, givens: list[Given], common: bool = False) -> list[tuple[PyTree, jax.Array]]:
    """`law.draw` for one chain, or for each of a coupled pair.

    Half the time, or always if `common`, the pair share their noise, which draws them together. Otherwise the second
    makes an independent draw, and then a Metropolis-Hastings step to the first's. That keeps its law exactly, and
    unlike the maximal coupling needs no loop.
    """
    draws = [law.draw(noise, *given) for given in givens]
    if len(givens) == 1 or common:
        return draws
    (x, x_sound), (y, y_sound) = draws[0], law.draw(noise["apart"], *givens[1])

    def log_weight(value: PyTree) -> jax.Array:
        return law.log_prob(value, *givens[1]) - law.log_prob(value, *givens[0])

    share, u = noise["meet"].uniform((2,))
    met = where(x_sound & (jnp.log(u) < log_weight(x) - log_weight(y)), (x, x_sound), (y, y_sound))
    return [draws[0], where(share < 0.5, draws[1], met)]
