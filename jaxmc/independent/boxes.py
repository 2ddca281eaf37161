"""Cutting the range of an integral into boxes with one peak each, since a map for each axis suits only one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.independent.integrand import Integrand
from jaxmc.independent.peaks import Peaks

_APART = 1.5  # in the sum of two peaks' widths, on some axis
_NEGLIGIBLE = 25.0  # in log-mass. A pole's summit has little of the mass around it.


class Boxes(NamedTuple):
    """Arrays shaped `(dimension, box)`. Those after the first `count` are spare."""

    lower: jax.Array
    upper: jax.Array
    centres: jax.Array
    widths: jax.Array
    count: jax.Array


def partition(integrand: Integrand, peaks: Peaks, room: int) -> Boxes:
    """Each distinct peak in turn, from the heaviest, cuts in two the box that it is in, as in a k-d tree."""
    masses = peaks.heights + peaks.log_volumes

    def next_distinct(masses: jax.Array, _: None) -> Any:
        best = masses.argmax()
        gaps = jnp.abs(peaks.centres - peaks.centres[:, best, None]) / (peaks.widths + peaks.widths[:, best, None])
        return jnp.where(gaps.max(0) > _APART, masses, -jnp.inf), (best, masses[best])

    chosen, masses = jax.lax.scan(next_distinct, masses, length=room)[1]
    count = jnp.maximum(jnp.sum(masses > masses[0] - _NEGLIGIBLE, dtype=jnp.int32), 1)
    centres, widths, slots = peaks.centres[:, chosen], peaks.widths[:, chosen], jnp.arange(room)

    def cut(new: jax.Array, bounds: Any) -> Any:
        lower, upper = bounds
        old = containing(lower, upper, new, centres[:, new, None])[0]
        inside = jnp.all((centres >= lower[:, old, None]) & (centres <= upper[:, old, None]), 0) & (slots < count)
        # Of some planes between the two, the one that keeps furthest from every peak in the box.
        odds = (widths[:, old] / widths[:, new])[:, None] ** 0.5 * 1.7 ** jnp.arange(-4, 5, dtype=widths.dtype)
        planes = centres[:, old, None] + (centres[:, new] - centres[:, old])[:, None] * odds / (1 + odds)
        clearance = jnp.abs(planes[..., None] - centres[:, None]) / widths[:, None]
        parts = (planes != centres[:, old, None]) & (planes != centres[:, new, None])
        scores = jnp.where(parts, jnp.min(clearance, -1, where=inside, initial=jnp.inf), -1)
        axis, which = jnp.unravel_index(scores.argmax(), scores.shape)
        lower, upper = (x.at[:, new].set(x[:, old]) for x in bounds)
        above = centres[axis, new] > centres[axis, old]
        return (
            lower.at[axis, jnp.where(above, new, old)].set(planes[axis, which]),
            upper.at[axis, jnp.where(above, old, new)].set(planes[axis, which]),
        )

    whole = tuple(jnp.broadcast_to(end, centres.shape) for end in integrand.reach)
    return Boxes(*jax.lax.fori_loop(1, count, cut, whole), centres, widths, count)


def containing(lower: jax.Array, upper: jax.Array, count: jax.Array, x: jax.Array) -> jax.Array:
    """Which of the first `count` boxes each point is in."""

    def test(box: jax.Array, found: jax.Array) -> jax.Array:
        return jnp.where(jnp.all((x >= lower[:, box, None]) & (x <= upper[:, box, None]), 0), box, found)

    return jax.lax.fori_loop(jnp.int32(1), count, test, jnp.zeros(x.shape[1], jnp.int32))
