"""The distinct local maxima that climbers reach: two climbers share one if no valley lies between them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import take_chains
from jaxmc.tuning.climb import Climbers, Evaluate, rounding

MAX_SUMMITS = 32
_DEPTH = 1.0  # of a valley, in log-density, below the lower of its two ends
_ALONG = np.array([0.07, 0.23, 0.43, 0.59, 0.79, 0.94])  # uneven, so as not to land on each peak of a row of them


class Summits(NamedTuple):
    """The first `count` entries of the last axis are in use."""

    point: Any
    variance: jax.Array  # as the climber that found each left it
    count: jax.Array

    @staticmethod
    def none(like: Any) -> "Summits":
        """`like` is shaped as a `Point` is."""
        point = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], MAX_SUMMITS), x.dtype), like)
        return Summits(point, jnp.ones(MAX_SUMMITS, like.coordinates.dtype), jnp.int32(0))

    def visit(self, evaluate: Evaluate, climbers: Climbers, floor: jax.Array) -> tuple["Summits", jax.Array]:
        """With the new summits above `floor` that climbers have arrived at, and each climber's summit, or -1.

        The very first is the highest climber, arrived or not, since the bulk of a funnel has no summit.
        """
        x, height = climbers.point.coordinates, climbers.point.logdensity

        def founders(summits: Summits, labels: jax.Array) -> jax.Array:
            return (labels < 0) & (height > floor) & (climbers.arrived | (summits.count == 0))

        def going(carry: Any) -> jax.Array:
            k, summits, labels = carry
            return jnp.where(k < summits.count, (labels < 0).any(), founders(summits, labels).any() & (k < MAX_SUMMITS))

        def compare(carry: Any) -> Any:
            k, summits, labels = carry
            new, best = k == summits.count, jnp.argmax(jnp.where(founders(summits, labels), height, -jnp.inf))
            point, variance = jax.tree.map(
                lambda all, own: jnp.where(new & (jnp.arange(MAX_SUMMITS) == k), own[..., best, None], all),
                (summits.point, summits.variance),
                (climbers.point, climbers.variance),
            )
            top = take_chains(point, k)

            def lower(lowest: jax.Array, share: jax.Array) -> tuple[jax.Array, None]:
                return jnp.minimum(lowest, evaluate(x + share * (top.coordinates[:, None] - x)).logdensity), None

            lowest = jax.lax.scan(lower, top.logdensity + 0 * height, _ALONG.astype(x.dtype))[0]
            same = (lowest >= height - _DEPTH - rounding(height)) | (new & (jnp.arange(len(height)) == best))
            return k + 1, Summits(point, variance, summits.count + new), jnp.where(same & (labels < 0), k, labels)

        return jax.lax.while_loop(going, compare, (jnp.int32(0), self, jnp.full(len(height), -1, jnp.int32)))[1:]


def floor_below(height: jax.Array, dimension: int) -> jax.Array:
    """A summit lower than this holds no mass beside one at `height`, unless it is 1,000 times as wide every way."""
    return height - 15 - 7 * dimension
