"""The distinct local maxima that climbers reach: two climbers share one if no valley lies between them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.circle import shortest
from jaxmc.core.tree import namespace, take_chains, while_loop
from jaxmc.tuning.climb import Climbers, Move, rounding

MAX_SUMMITS = 32
_DEPTH = 1.0  # of a valley, in log-density, below the lower of its two ends
_ALONG = np.array([0.07, 0.23, 0.43, 0.59, 0.79, 0.94])  # uneven, so as not to land on each peak of a row of them


class Summits(NamedTuple):
    """The first `count` entries of the last axis are in use."""

    point: Any
    variance: Any  # as the climber that found each left it
    count: Any

    @staticmethod
    def none(like: Any) -> "Summits":
        """`like` is shaped as a `Point` is."""
        point = jax.tree.map(lambda x: np.zeros((*x.shape[:-1], MAX_SUMMITS), x.dtype), like)
        return Summits(point, np.ones(MAX_SUMMITS, like.coordinates.dtype), np.int32(0))

    def visit(self, move: Move, climbers: Climbers, floor: Any, periods: Any) -> tuple["Summits", Any]:
        """With the new summits above `floor` that climbers have arrived at, and each climber's summit, or -1.

        The very first is the highest climber, arrived or not, since the bulk of a funnel has no summit.
        """
        xp, x, height = namespace(climbers), climbers.point.coordinates, climbers.point.logdensity

        def founders(summits: Summits, labels: Any) -> Any:
            return (labels < 0) & (height > floor) & (climbers.arrived | (summits.count == 0))

        def going(carry: Any) -> Any:
            k, summits, labels = carry
            left = ((labels < 0) & (height > floor)).any()
            return xp.where(k < summits.count, left, founders(summits, labels).any() & (k < MAX_SUMMITS))

        def compare(carry: Any) -> Any:
            k, summits, labels = carry
            new, best = k == summits.count, xp.argmax(xp.where(founders(summits, labels), height, -np.inf))
            point, variance = jax.tree.map(
                lambda all, own: xp.where(new & (np.arange(MAX_SUMMITS) == k), own[..., best][..., None], all),
                (summits.point, summits.variance),
                (climbers.point, climbers.variance),
            )
            top = take_chains(point, k)

            def descend(carry: Any) -> Any:
                turn, same = carry
                between = x + xp.asarray(_ALONG, x.dtype)[turn] * shortest(top.coordinates[:, None] - x, periods)
                return turn + 1, same & (move(between, 0 * x)[0].logdensity >= lowest)

            lowest = height - _DEPTH - rounding(height)
            first = 0, (labels < 0) & (top.logdensity >= lowest)
            same = while_loop(lambda carry: (carry[0] < len(_ALONG)) & carry[1].any(), descend, first, xp is not np)[1]
            labels = xp.where(same | (new & (np.arange(len(height)) == best)), k, labels)
            return k + 1, Summits(point, variance, summits.count + new), labels

        first = np.int32(0), self, np.full(len(height), -1, np.int32)
        return while_loop(going, compare, first, xp is not np)[1:]


def depth_that_matters(dimension: int, standardized: Any = False) -> Any:
    """A summit this far below another holds no mass beside it, unless it is 1,000 times as wide in every direction.

    With `standardized` latents that is 3 times: their units follow the scales, and are unsound far from the fit.
    """
    return 15 + dimension * (7 - 6 * standardized)


def height_gap(dimension: int) -> float:
    """A gap in the log-densities of 64 chains that shows them to be in two modes. A normal's have sd sqrt(d / 2)."""
    return 8 + 2 * dimension**0.5
