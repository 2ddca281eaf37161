"""Finding where an integrand is large, at any scale: a spread of points, and climbs from one in each basin.

It needs no derivative. Heights are logs, in which a peak shows from many widths away.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.top_k import top_k
from jaxmc.core.tiles import power_of_two
from jaxmc.independent.integrand import NEAR, Integrand
from jaxmc.independent.points import sobol_block, unsigned
from jaxmc.random.noise import Noise

_SHARE = 0.1  # of the evaluations, roughly, go to the spread, and twice as many to the climbs
_MOST_STARTS, _MOST_CANDIDATES = 32, 512
_BISECTIONS = 7  # of a width's log, which leave it within a factor of 1.4
_APART = 1.0  # in the sum of two peaks' widths, on some axis
_UNLIKE = 7.0  # the log of the ratio of two widths, beyond which one peak is a pole on the other
_LOWEST = 40.0  # in log-mass, under the heaviest. A pole's summit has very little of the mass around it.

Height = Callable[[jax.Array], jax.Array]


class Search(NamedTuple):
    """The sizes of a search."""

    points: int
    candidates: int
    starts: int
    steps: int
    cost: int  # in evaluations

    @staticmethod
    def within(budget: int, dimension: int) -> "Search":
        points = power_of_two(min(int(1.4 * _SHARE * budget), 2**17, max(2**23 // dimension, 64)))
        candidates, steps = min(points // 4, _MOST_CANDIDATES), min(max(40 // dimension, 8), 24)
        each = 2 * (2 * _BISECTIONS * dimension) + steps * (2 * dimension + 2)
        starts = min(int(2 * _SHARE * budget) // each, _MOST_STARTS, candidates, 2**22 // dimension**2)
        return Search(points, candidates, starts, steps, points + candidates + starts * each)


class Peaks(NamedTuple):
    """Where the climbs ended, on the last axis. Many may be on one peak."""

    centres: jax.Array
    widths: jax.Array  # on each axis, over which the height changes by 1
    heights: jax.Array
    log_units: jax.Array  # of each entry of the integrand, so that all count alike in a height

    @property
    def log_volumes(self) -> jax.Array:
        return jnp.log(self.widths).sum(0)


def height(integrand: Integrand, log_units: jax.Array, x: jax.Array) -> jax.Array:
    """The log of the size of the integrand, or -inf where it is not finite."""
    return jax.nn.logsumexp(_log_sizes(integrand, x) - log_units.reshape(-1, *[1] * (x.ndim - 1)), 0)


def find_peaks(noise: Noise, integrand: Integrand, search: Search) -> Peaks:
    x, logs = _spread(noise, integrand, search.points)
    # By the first few points if they see much, since the greatest value may be from beside a pole.
    log_units = jnp.nan_to_num(jnp.maximum(logs[:, :64].max(1), logs.max(1) - 10), neginf=0)
    heights, half = jax.nn.logsumexp(logs - log_units[:, None], 0), search.candidates // 2
    # The highest may all be on one peak, so the highest at each distance joins them. Sobol points that are `half`
    # apart have the same first digits, and so about the same distance.
    best = jnp.append(top_k(heights, half)[1], heights.reshape(-1, half).argmax(0) * half + jnp.arange(half))
    heights, order = top_k(heights[best], len(best))
    best = best[order]
    if not search.starts:  # there are too many dimensions to afford one
        return Peaks(x[:, best[:1]], integrand.scale, heights[:1], log_units)
    measure = functools.partial(height, integrand, log_units)
    starts = _one_in_each_basin(measure, x[:, best], heights, integrand.scale, search.starts)
    centres, widths, heights = _climb(measure, integrand, x[:, best[starts]], heights[starts], search.steps)
    return Peaks(centres, widths, heights, log_units)


def distinct(peaks: Peaks, room: int) -> tuple[jax.Array, jax.Array]:
    """One climb for each peak, from the heaviest, and how many of those `room` there are."""

    def take(masses: jax.Array, _: None) -> Any:
        best = masses.argmax()
        gaps = jnp.abs(peaks.centres - peaks.centres[:, best, None]) / (peaks.widths + peaks.widths[:, best, None])
        other = (gaps > _APART) | (jnp.abs(jnp.log(peaks.widths / peaks.widths[:, best, None])) > _UNLIKE)
        return jnp.where(other.any(0), masses, -jnp.inf), (best, masses[best])

    chosen, masses = jax.lax.scan(take, peaks.heights + peaks.log_volumes, length=room)[1]
    return chosen, jnp.maximum(jnp.sum(masses > masses[0] - _LOWEST, dtype=jnp.int32), 1)


def _log_sizes(integrand: Integrand, x: jax.Array) -> jax.Array:
    rows = integrand.rows(x)
    return jnp.log(jnp.where(jnp.isfinite(rows), jnp.abs(rows), 0)).astype(x.dtype)


def _spread(noise: Noise, integrand: Integrand, count: int) -> tuple[jax.Array, jax.Array]:
    """Points and `_log_sizes`. Half are even on finite axes. The rest lie at all distances from 0 and from the limits.

    While the integrand is zero at them all, they are drawn afresh, since the estimate would be worth nothing.
    """
    (lower, upper), (first, last) = integrand.limits, integrand.reach
    zero = jnp.clip(0, first, last)
    family = jnp.arange(count) * 8 // count
    anchor = jnp.where(family == 6, lower, jnp.where(family == 7, upper, zero))
    anchor = jnp.where(jnp.isfinite(anchor), anchor, zero)

    def attempt(carry: Any) -> Any:
        z = sobol_block(noise.at(carry[0]), len(zero) + 1, 1, count, jnp.int32(0), zero.dtype, count)[:, 0]
        u = unsigned(z[0])
        # The log of the distance is logistic. Half lie from 0.4 to 270, and one in a hundred beyond 1e7.
        offsets = 10 * (u / (1 - u)) ** 3 * z[1:] / jnp.abs(z[1:]).max(0)
        x = jnp.where((anchor + offsets > lower) & (anchor + offsets < upper), anchor + offsets, anchor - offsets)
        even = ~((x > lower) & (x < upper)) | (jnp.isfinite(upper - lower) & (family < 4))
        x = jnp.clip(jnp.where(even, integrand.place(z[1:])[0], x), first, last)
        return carry[0] + 1, x, _log_sizes(integrand, x)

    like = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, (jnp.int32(0),)))
    return jax.lax.while_loop(
        lambda carry: (carry[0] < 1 / _SHARE) & jnp.all(carry[2] == -jnp.inf), attempt, (*like[:2], like[2] - jnp.inf)
    )[1:]


def _one_in_each_basin(measure: Height, x: jax.Array, heights: jax.Array, scale: jax.Array, count: int) -> jax.Array:
    """Of points in order of height, those that are far from any higher one (Preuss 2010), or across a valley from it.

    Distance is the better guide in a cube. A valley has no scale, and so picks the last quarter.
    """
    order, scaled = jnp.arange(len(heights)), x / scale
    distances = jax.lax.fori_loop(
        0,
        len(x),
        lambda i, total: total + jnp.abs(scaled[i, :, None] - scaled[i]),
        jnp.zeros((len(order),) * 2, x.dtype),
    )
    distances = jnp.where(order < order[:, None], distances, jnp.inf)
    valley = measure(x / 2 + x[:, distances.argmin(1)] / 2) < heights - 0.01
    scores = jnp.where(heights > -jnp.inf, distances.min(1) * (1 + valley) / (1 + order) ** 0.1, 0)
    far = top_k(scores, count - count // 4)[1]
    rest = top_k((valley * len(order) - order).astype(x.dtype).at[far].set(-jnp.inf), count // 4)[1]
    return jnp.concatenate([far, rest])


def _climb(
    measure: Height, integrand: Integrand, x: jax.Array, heights: jax.Array, steps: int
) -> tuple[jax.Array, ...]:
    """Newton's method on each axis, from differences, with a pattern search to fall back on."""
    first, last = integrand.reach
    axes, sides = jnp.eye(len(x), dtype=bool)[:, None, :, None], jnp.array([-1, 1], x.dtype)[:, None, None]

    def neighbours(x: jax.Array, stride: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A stride to either side on each axis: the points, their heights, and whether they are within reach."""
        wanted = x + sides * stride
        moved = jnp.clip(wanted, first, last)
        points = jnp.where(axes, moved, x[:, None, None])
        return points, measure(points), moved == wanted

    def widths(x: jax.Array, heights: jax.Array) -> jax.Array:
        """On the gentler side, by bisection on the log."""
        low = jnp.log(jnp.maximum(NEAR * integrand.scale, 2 * jnp.finfo(x.dtype).eps * jnp.abs(x)))
        span = jnp.maximum(jnp.log(last - first) - low, 0)

        def halve(turn: jax.Array, low: jax.Array) -> jax.Array:
            middle = low + span * (0.5 ** (turn + 1)).astype(x.dtype)
            _, beside, within = neighbours(x, jnp.exp(middle))
            return jnp.where(jnp.any(within & (jnp.abs(beside - heights) < 1), 0), middle, low)

        return jnp.exp(jax.lax.fori_loop(0, _BISECTIONS, halve, low) + span * 0.5 ** (_BISECTIONS + 1))

    def step(_: jax.Array, carry: Any) -> Any:
        x, stride, heights = carry
        points, beside, within = neighbours(x, stride)
        rises, bend = beside.max(0) > heights, 2 * heights - beside.sum(0)
        newton = jnp.clip((beside[1] - beside[0]) / (2 * bend), -16, 16)
        concave = (bend > 0) & jnp.isfinite(bend) & within.all(0)
        move = stride * jnp.where(concave, newton, rises * jnp.where(beside[1] > beside[0], 1, -1))
        leaps = jnp.clip(
            x[:, None] + jnp.array([1, 0.25], x.dtype)[:, None] * move[:, None], first[:, None], last[:, None]
        )
        points = jnp.concatenate([x[:, None], leaps, points.reshape(len(x), -1, x.shape[1])], 1)
        found = jnp.concatenate([heights[None], measure(leaps), beside.reshape(-1, x.shape[1])])
        best = jnp.take_along_axis(points, found.argmax(0)[None, None], 1)[:, 0]
        return best, stride * jnp.where(rises, 1.5, 0.25).astype(x.dtype), found.max(0)

    def measure_and_climb(turn: jax.Array, carry: Any) -> Any:
        """The second turn only measures."""
        return jax.lax.fori_loop(turn * steps, steps, step, (carry[0], widths(carry[0], carry[2]), carry[2]))

    return jax.lax.fori_loop(0, 2, measure_and_climb, (x, jnp.zeros_like(x), heights))
