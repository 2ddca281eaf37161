"""A user's distribution as that of periodic leaves, whose every value has an image in each period.

It may be a law on the line, such as a normal around the present angle, or one on the circle, such as a von Mises, which
draws in a range of its own.
"""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, all_per_chain, where
from jaxmc.distributions.law import Law
from jaxmc.kernels.proposals import Given
from jaxmc.random.noise import Noise

_SAME = 1e-3  # a relative difference of log-densities a period apart that is put down to rounding


def wrapped_proposal(
    noise: Noise, law: Law, space: Space, old: PyTree, drawn: PyTree, given: Callable[[PyTree], Given]
) -> tuple[PyTree, jax.Array]:
    """y, which is `drawn` wrapped, and log q(x | y) - log q(y | x) for x `old` and q(. | x) the law at `given(x)`.

    The density of a wrapped draw is a sum over all its images. In place of that sum, a further draw from q(. | x) picks
    one image of every point, the nearest, and a proposal of any other is rejected. The way back is picked likewise, by
    a draw from q(. | y). For each value of those draws' noise, this is an exact Metropolis-Hastings step. A leaf in
    which q is periodic already needs none of this.
    """
    new = space.wrap(drawn)
    forward = law.log_prob(drawn, *given(old))
    if not space.is_periodic:
        return new, law.log_prob(old, *given(new)) - forward
    there, back = (space.unwrap(to, law.draw(noise, *given(at))[0]) for at, to in ((old, drawn), (new, old)))
    there, back, draws = map(jax.tree.leaves, (there, back, drawn))
    returns, structure = jax.tree.flatten(old)
    for i in _periodic_leaves(space):
        beside = (law.log_prob(turned(space, drawn, turns, [i]), *given(old)) for turns in (-1, 1))
        circular = functools.reduce(operator.and_, (abs(x - forward) < _SAME * (1 + abs(forward)) for x in beside))
        forward = jnp.where(circular | all_per_chain(there[i] == draws[i]), forward, jnp.inf)
        returns[i] = where(circular, returns[i], back[i])
    return new, law.log_prob(structure.unflatten(returns), *given(new)) - forward


def wrapped_log_prob(law: Law, space: Space, value: PyTree, given: Given) -> jax.Array:
    """Summed over `value` and the images a period to either side, which for one entry is all that matters."""
    if not space.is_periodic:
        return law.log_prob(value, *given)
    return jax.nn.logsumexp(jnp.stack([law.log_prob(turned(space, value, k), *given) for k in (-1, 0, 1)]), 0)


def usual_images(space: Space, value: PyTree) -> list[PyTree]:
    """`value`, the images to either side, and those in the ranges that are centred on zero or begin there."""
    if not space.is_periodic:
        return [value]
    zeros = jax.tree.map(jnp.zeros_like, value)
    centred = [space.unwrap(value, turned(space, zeros, turns)) for turns in (0, 0.5)]
    return [value, turned(space, value, -1), turned(space, value, 1), *centred]


def nearby(space: Space, value: PyTree, centre: PyTree) -> PyTree:
    """The image of `value` nearest to `centre`, drawn in to a quarter of a period, where no other image competes."""
    leaves, structure = jax.tree.flatten(space.unwrap(value, centre))
    low, high = (jax.tree.leaves(turned(space, centre, turns)) for turns in (-0.25, 0.25))
    for i in _periodic_leaves(space):
        leaves[i] = jnp.clip(leaves[i], low[i], high[i])
    return structure.unflatten(leaves)


def turned(space: Space, value: PyTree, turns: Any, chosen: Collection[int] | None = None) -> PyTree:
    """`value`, so many periods further on in the `chosen` leaves, or in all that are periodic."""
    leaves, structure = jax.tree.flatten(value)
    for i in _periodic_leaves(space) if chosen is None else chosen:
        leaves[i] += turns * jnp.asarray(space.leaf_periods[i], leaves[i].dtype)[..., None]
    return structure.unflatten(leaves)


def _periodic_leaves(space: Space) -> list[int]:
    return [i for i, period in enumerate(space.leaf_periods) if period is not None]
