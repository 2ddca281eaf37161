"""Finding where a one-dimensional density has its mass, and cutting its range into cells that resolve it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.top_k import top_k

_START, _SPLITS, _ROUNDS = 2048, 128, 48
_NEAR, _FAR = 1e-30, 1e17  # beyond 1e19, a square overflows in float32
_PEAKS = 32  # of each round's splits, so that a density with countless peaks leaves most for its mass
_RESOLVED = 1  # the second difference of a normal's log-density, at points a standard deviation apart
Density = Callable[[jax.Array], jax.Array]


def find_knots(logdensity: Density, lower: jax.Array, upper: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sorted knots that span the range, and the log of the mass that they may get wrong.

    The first knots are spaced geometrically from each bound and from zero, and evenly between finite bounds. Each
    round then halves the cells that may be furthest from linear, and those with a local maximum that is not resolved,
    however low it seems.
    """
    knots = _first_knots(lower, upper)
    spare = jnp.zeros(_SPLITS * _ROUNDS, knots.dtype) + knots[-1]
    left, right = jnp.concatenate([knots[:-1], spare]), jnp.concatenate([knots[1:], spare])

    def priorities(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.stack(_assess(logdensity, left, right, knots)[:2])

    first = jnp.pad(priorities(knots[:-1], knots[1:]), ((0, 0), (0, len(spare))), constant_values=-jnp.inf)

    def split(turn: jax.Array, cells: Any) -> Any:
        left, right, priority = cells
        heights, peaks = top_k(priority[1], _PEAKS)
        worst = top_k(priority[0].at[peaks].max(jnp.where(heights > -jnp.inf, jnp.inf, heights)), _SPLITS)[1]
        a, b = left[worst], right[worst]
        places = jnp.concatenate([worst, len(knots) - 1 + turn * _SPLITS + jnp.arange(_SPLITS)])
        a, b = jnp.concatenate([a, a + (b - a) / 2]), jnp.concatenate([a + (b - a) / 2, b])
        return left.at[places].set(a), right.at[places].set(b), priority.at[:, places].set(priorities(a, b))

    left = jax.lax.fori_loop(0, _ROUNDS, split, (left, right, first))[0]
    knots = jnp.append(jnp.sort(left), knots[-1])
    *_, mass_error, shape_error = _assess(logdensity, knots[:-1], knots[1:], knots)
    return knots, jnp.logaddexp(jax.nn.logsumexp(mass_error), shape_error.max())


def log_mass_beyond(logdensity: Density, end: jax.Array, bound: jax.Array, other: jax.Array) -> jax.Array:
    """The mass between the last knot `end` and its `bound`, taking the density there for a power. Infinite if it is."""
    origin = jnp.where(jnp.isfinite(bound), bound, 0)
    ratio = jnp.where(jnp.isfinite(bound), jnp.minimum(4, (other - origin) / (end - origin)), 0.25)
    here, inside = logdensity(jnp.stack([end, origin + ratio * (end - origin)]))
    power = jnp.where(jnp.isfinite(inside), (inside - here) / jnp.log(ratio), 0) + 1
    decay = jnp.where(jnp.isfinite(bound), power, -power)
    mass = here + jnp.log(jnp.abs(end - origin)) - jnp.log(jnp.where(decay > 1e-3, decay, 0))
    return jnp.where(here == -jnp.inf, -jnp.inf, mass)


def _first_knots(lower: jax.Array, upper: jax.Array) -> jax.Array:
    eps = jnp.finfo(lower.dtype).epsneg
    first = jnp.where(jnp.isfinite(lower), jnp.maximum(jnp.nextafter(lower, upper), lower + _NEAR), -_FAR)
    last = jnp.where(jnp.isfinite(upper), jnp.minimum(jnp.nextafter(upper, lower), upper - _NEAR), _FAR)
    t = jnp.linspace(0, 1, _START // 2, dtype=lower.dtype)

    def ladder(origin: jax.Array) -> jax.Array:
        low, high = jnp.log(jnp.maximum(eps * jnp.abs(origin), _NEAR)), jnp.log(last - first)
        return jnp.exp(low + (high - low) * t)

    start, stop = jnp.where(jnp.isfinite(lower), lower, 0), jnp.where(jnp.isfinite(upper), upper, 0)
    reach = jnp.minimum(jnp.maximum(-first, last), 1e7)
    ends = jnp.arcsinh(jnp.clip(jnp.stack([first, last]), -reach, reach))
    central = jnp.sinh(jnp.linspace(ends[0], ends[1], _START))
    outer = jnp.geomspace(1e-6, _FAR, _START // 8, dtype=lower.dtype)
    families = [start + ladder(start), stop - ladder(stop), first + (last - first) * t, central, outer, -outer]
    return jnp.sort(jnp.clip(jnp.concatenate([jnp.stack([first, last]), *families]), first, last))


def _assess(logdensity: Density, left: jax.Array, right: jax.Array, knots: jax.Array) -> tuple[jax.Array, ...]:
    """Logs, for each cell: its urgency, its unresolved peak, the error in its mass by Simpson's rule and in its CDF."""
    width = right - left
    points = left + width * (jnp.arange(-1, 6, dtype=left.dtype)[:, None] / 4)
    wider = logdensity(jnp.clip(points, knots[0], knots[-1]))  # a point past each end shows a maximum at that end
    before, logs, after = wider[:-2], wider[1:-1], wider[2:]
    top = logs.max(0)
    p = jnp.exp(logs - jnp.where(jnp.isfinite(top), top, 0))
    fine = (p[0] + 4 * p[1] + 2 * p[2] + 4 * p[3] + p[4]) / 12
    size = top + jnp.log(width)
    mass_error = size + jnp.log(jnp.abs(fine - (p[0] + 4 * p[2] + p[4]) / 6))
    shape_error = size + jnp.log(jnp.abs(fine - (p[0] + p[4]) / 2))
    # A concave log-density can hide a peak between the points, no higher than its second difference.
    bends = 2 * logs - before - after
    bend = jnp.nan_to_num(bends[1:-1], nan=0, posinf=0, neginf=0).max(0)
    urgency = jnp.logaddexp(mass_error, shape_error) + jnp.maximum(bend, 0)
    peak = jnp.where((logs > before) & (logs > after) & (bends > _RESOLVED), logs, -jnp.inf).max(0)
    divisible = width > 2 * jnp.finfo(left.dtype).eps * jnp.maximum(jnp.abs(left), jnp.abs(right))
    urgency, peak = (jnp.where(divisible & ~jnp.isnan(x), x, -jnp.inf) for x in (urgency, peak))
    return urgency, peak, mass_error, shape_error
