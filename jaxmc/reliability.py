"""Whether an error bar can be trusted, judged from the independent parts that the estimate is the sum of.

An error bar rests on the central limit theorem, which fails where a few parts carry the sum. Every estimator, and every
derivative, is judged here. The code is written against the array API, and runs in NumPy outside a trace.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.top_k import top_k
from jaxmc.core.groups import Groups
from jaxmc.core.tree import namespace

MAX_PARTS = 1024  # enough to read a tail from, and cheap to keep

_LEAST_HITS = 10  # with more, a count is never 4 of its own standard errors low
_MINOR = 0.01  # of the largest part: one that is smaller is no hit
_LARGEST_SQUARE = 24  # in variances. The largest of n normal parts exceeds it with a chance of n in a million.
# Of the Pareto index: over 1/2, the variance is infinite. The second limit is for the top quarter of the tail, which is
# flat if the large parts are hits of one size.
_HEAVY, _HEAVY_AT_TOP = 0.58, 0.35
_EXPONENTIAL = 0.72  # Moran's statistic is 0.58 +- 0.1 for an exponential tail, and about 1.5 if the mean is infinite


class Tail(NamedTuple):
    """For each entry: how far its furthest part is from a typical one, and what that part is a sign of."""

    largest: Any
    few_hits: Any
    heavy: Any


def as_parts(above: jax.Array, below: jax.Array) -> jax.Array:
    """What each part adds to the ratio of two totals, to first order. Both have `(span of time, chain)` last."""
    groups = Groups(above.shape[-1], min(above.shape[-1], MAX_PARTS))
    above, below = (jax.lax.collapse(groups.sum(totals), -2) for totals in (above, below))
    return jnp.moveaxis(above - below * (above.sum(-1, keepdims=True) / below.sum()), -1, 0)[None] / below.sum()


def read_tail(parts: Any) -> Tail:
    """From parts shaped `(entry, stratum, part)`, which within a stratum have one law."""
    xp = namespace(parts)
    sizes = xp.abs(parts - _typical(parts)).reshape(len(parts), math.prod(parts.shape[1:]))
    count, largest = sizes.shape[1], sizes.max(1)
    if count <= 2 * _LEAST_HITS:
        return Tail(largest, *[xp.zeros(len(parts), bool)] * 2)
    sizes = sizes / xp.where(largest > 0, largest, 1)[:, None]
    length = max(2 * math.isqrt(count), _LEAST_HITS)
    top = np.sort(sizes)[:, : -length - 2 : -1] if xp is np else top_k(sizes, length + 1)[0]
    logs = xp.log(xp.maximum(top, 1e-30))

    def index(length: int) -> Any:  # Hill's (1975) estimator
        return logs[:, :length].mean(1) - logs[:, length]

    # Hill's estimator takes any tail that begins near zero for a heavy one. Moran's (1951) test does not.
    excess = top[:, :-1] - top[:, -1:]
    above = excess > 1e-4
    hits = xp.maximum(above.sum(1), 1)
    moran = xp.log(excess.sum(1) / hits + 1e-30) - xp.log(xp.where(above, excess, 1)).sum(1) / hits
    heavy = (index(length) > _HEAVY) & (index(length // 4) > _HEAVY_AT_TOP) & (moran > _EXPONENTIAL)
    few_hits = (largest > 0) & (top[:, _LEAST_HITS - 1] < _MINOR)
    return Tail(largest, few_hits, heavy & ~few_hits & (count > _LARGEST_SQUARE * xp.sum(sizes**2, 1)))


def _typical(parts: Any) -> Any:
    """A mean that ignores outliers, as a median would without a sort. If nearly all parts are equal, it is theirs."""
    xp = namespace(parts)
    centre = parts.mean(-1, keepdims=True)
    for _ in range(3):
        distance = xp.abs(parts - centre)
        near = (distance <= 1.5 * distance.mean(-1, keepdims=True)).astype(parts.dtype)
        centre = xp.sum(near * parts, -1, keepdims=True) / near.sum(-1, keepdims=True)
    return centre
