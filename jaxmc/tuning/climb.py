"""Many climbers going uphill at once, each by its own L-BFGS (Liu and Nocedal 1989) within a trust radius.

It is written against the array API. Outside a trace it runs in NumPy, so that only the log-density is compiled.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.tree import namespace, while_loop

# From `(coordinate, climber)` values and a whitened step, to the `Point` after that step and its whitened gradient.
Move = Callable[[Any, Any], tuple[Any, Any]]

MAX_STEPS, _MAX_STEPS_IF_LOW = 128, 32
_FLAT = 2e-3  # a step that promises to gain less log-density than this, twice running, ends a climb
_LEAST_CURVATURE = 1e-10  # times a step squared. Under it, the change in the gradient may be only rounding.
_FIRST_STEP = 0.01  # short, so as to learn the curvature before leaving a narrow basin


class Climbers(NamedTuple):
    """All but the point is in the frame that some metric whitens."""

    point: Any
    force: Any
    radius: Any  # or until a climber has found a finite density, the share of the way to its start to try
    variance: Any  # one over the curvature along the last step
    pairs: Any  # `(pair, 2, ...)`: a step and its change in the force, scaled to a product of 1, the newest first
    flat_steps: Any

    @property
    def arrived(self) -> Any:
        return self.flat_steps >= 2

    def unfinished(self, turn: Any, floor: Any) -> Any:
        """Whether to go on. Those below the log-density `floor` are not waited for long."""
        waited = (turn < _MAX_STEPS_IF_LOW) | ((self.point.logdensity > floor) & (turn < MAX_STEPS))
        return (waited & ~self.arrived).any()


def climb(
    move: Move,
    anchors: Any,
    starts: Any,
    going: Callable[[Climbers, Any], Any],
    memory: int = 5,
    first_radius: Any = np.inf,
) -> Climbers:
    """Climb while `going(climbers, turn)`, from `starts`, or if they have no finite density from nearer `anchors`.

    `anchors` is a `Point`. Each climber remembers its last `memory` steps. A short `first_radius` keeps it from
    stepping over a valley, at the cost of a few steps.
    """
    xp, home = namespace(anchors, starts), anchors.coordinates

    def advance(carry: tuple[Climbers, Any]) -> tuple[Climbers, Any]:
        old, turn = carry
        height, direction = old.point.logdensity, _direction(old)
        landed, length = height > -np.inf, _dot(direction, direction) ** 0.5
        step, length = direction * xp.where(length > old.radius, old.radius / length, 1), xp.minimum(length, old.radius)
        new, force = move(xp.where(landed, old.point.coordinates, home + old.radius * (starts - home)), step)
        change = old.force - force
        curvature, squares, noise = _dot(step, change), _dot(change, change), rounding(new.logdensity)
        better = (new.logdensity >= height) & xp.isfinite(new.logdensity + squares) & ~old.arrived
        learns = better & (curvature > _LEAST_CURVATURE)
        newest = xp.stack([step, change])[None] / curvature**0.5
        pairs = xp.where(learns, xp.concatenate([newest, old.pairs[:-1]]), old.pairs)
        variance = xp.where(new.logdensity > height + noise, 4 * old.variance, old.variance)
        first = xp.maximum(_FIRST_STEP * squares**-0.5, 1000 * noise / squares).astype(variance.dtype)
        variance = xp.where(landed, variance, first)
        variance = xp.where(learns, curvature / squares, xp.where(better & (squares > 0), variance, old.variance))
        radius = xp.where(better, xp.maximum(old.radius, 2 * length), length / 4)
        radius = xp.where(landed, radius, xp.where(better, first_radius, old.radius / 3))
        flat = landed & (_dot(xp.where(better, direction, step), old.force) < _FLAT + rounding(height))
        point, force = jax.tree.map(lambda a, b: xp.where(better, a, b), (new, force), (old.point, old.force))
        return Climbers(point, force, radius, variance, pairs, (old.flat_steps + 1) * (flat | old.arrived)), turn + 1

    ones, pairs = xp.ones_like(home[0]), xp.zeros((memory, 2, *home.shape), home.dtype)
    nowhere = dataclasses.replace(anchors, logdensity=xp.full_like(anchors.logdensity, -np.inf))
    first = Climbers(nowhere, pairs[0, 0], ones, ones, pairs, xp.zeros(len(ones), np.int32))
    return while_loop(lambda carry: going(*carry), advance, (first, np.int32(0)), xp is not np)[0]


def rounding(height: Any) -> Any:
    """A difference in the log-density that may be no more than rounding."""
    return 4 * float(np.finfo(height.dtype).eps) * abs(height)


def _direction(climbers: Climbers) -> Any:
    """The estimated inverse Hessian times the force, by the two-loop recursion. A pair of zeros changes nothing."""
    q, weights = climbers.force, []
    pairs = [(pair[0], pair[1]) for pair in climbers.pairs]
    for step, change in pairs:
        weights.append(_dot(step, q))
        q = q - weights[-1] * change
    q = climbers.variance * q
    for (step, change), weight in zip(pairs[::-1], weights[::-1], strict=True):
        q = q + (weight - _dot(change, q)) * step
    return q


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(0)
