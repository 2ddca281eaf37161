"""Many climbers going uphill at once, each by its own L-BFGS (Liu and Nocedal 1989) within a trust radius."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.tree import where
from jaxmc.tuning.metric import Metric

Evaluate = Callable[[jax.Array], Any]  # from `(coordinate, climber)` values to a `Point` with its gradient

_MEMORY = 5  # pairs of steps and changes in the gradient
_MAX_STEPS, _MAX_STEPS_IF_LOW = 128, 40
_FLAT = 2e-3  # a step that promises to gain less log-density than this, twice running, ends a climb
_FIRST_RADIUS = 0.01  # in units of the metric: short, so as to learn the curvature before leaving a narrow basin


class Climbers(NamedTuple):
    """Steps and curvatures are in the frame that the metric whitens."""

    point: Any
    radius: jax.Array  # or until a climber has found a finite density, the share of the way to its start to try
    variance: jax.Array  # one over the curvature along the last step
    steps: jax.Array  # the newest first, each scaled with its change so that their product is 1
    changes: jax.Array
    flat_steps: jax.Array

    @property
    def arrived(self) -> jax.Array:
        return self.flat_steps >= 2


def climb(evaluate: Evaluate, metric: Metric, anchors: jax.Array, starts: jax.Array, floor: jax.Array) -> Climbers:
    """Climb from `starts`, or where they have no finite density, from nearer their `anchors`.

    Climbers below the log-density `floor` are not waited for long.
    """

    def advance(carry: tuple[jax.Array, Climbers]) -> tuple[jax.Array, Climbers]:
        turn, old = carry
        landed, force = old.point.logdensity > -jnp.inf, metric.force(old.point.gradient)
        direction = _direction(old, force)
        length = jnp.sqrt(_dot(direction, direction))
        step = direction * jnp.where(length > old.radius, old.radius / length, 1)
        trial = anchors + old.radius * (starts - anchors)
        new = evaluate(jnp.where(landed, old.point.coordinates + metric.displace(step), trial))
        change = force - metric.force(new.gradient)
        curvature, squares, length = _dot(step, change), _dot(change, change), jnp.minimum(length, old.radius)
        better = (new.logdensity >= old.point.logdensity) & jnp.isfinite(new.logdensity + squares) & ~old.arrived
        learns = better & landed & (curvature > 0)
        memory = (
            jnp.where(learns, jnp.concatenate([(pair * jax.lax.rsqrt(curvature))[None], pairs[:-1]]), pairs)
            for pair, pairs in ((step, old.steps), (change, old.changes))
        )
        radius = jnp.where(better, jnp.maximum(old.radius, 3 * length), length / 4)
        radius = jnp.where(landed, radius, jnp.where(better, _FIRST_RADIUS, old.radius / 3))
        convex = better & landed & (new.logdensity > old.point.logdensity + rounding(new.logdensity))
        variance = jnp.where(learns, curvature / squares, old.variance * jnp.where(convex, 4, 1))
        flat = landed & (_dot(jnp.where(better, direction, step), force) < _FLAT + rounding(old.point.logdensity))
        flat_steps = jnp.where(flat | old.arrived, old.flat_steps + 1, 0)
        return turn + 1, Climbers(where(better, new, old.point), radius, variance, *memory, flat_steps)  # type: ignore[call-arg]

    def going(carry: tuple[jax.Array, Climbers]) -> jax.Array:
        turn, now = carry
        return jnp.any(~now.arrived & (turn < jnp.where(now.point.logdensity > floor, _MAX_STEPS, _MAX_STEPS_IF_LOW)))

    like, ones = jax.eval_shape(evaluate, starts), jnp.ones_like(starts[0])
    nowhere = jax.tree.map(lambda x: jnp.full_like(x, -jnp.inf if x is like.logdensity else 0), like)
    memory = jnp.zeros((_MEMORY, *starts.shape), starts.dtype)
    first = Climbers(nowhere, ones, ones, memory, memory, ones.astype(jnp.int32) * 0)
    return jax.lax.while_loop(going, advance, (jnp.int32(0), first))[1]


def rounding(height: jax.Array) -> jax.Array:
    """A difference in the log-density that may be no more than rounding."""
    return 4 * jnp.finfo(height.dtype).eps * jnp.abs(height)


def _direction(climbers: Climbers, force: jax.Array) -> jax.Array:
    """The estimated inverse Hessian times the `force`, by the two-loop recursion. A pair of zeros changes nothing."""

    def back(q: jax.Array, pair: Any) -> tuple[jax.Array, jax.Array]:
        weight = _dot(pair[0], q)
        return q - weight * pair[1], weight

    def forth(r: jax.Array, item: Any) -> tuple[jax.Array, None]:
        step, change, weight = item
        return r + (weight - _dot(change, r)) * step, None

    pairs = climbers.steps, climbers.changes
    q, weights = jax.lax.scan(back, force, pairs)
    return jax.lax.scan(forth, climbers.variance * q, (*pairs, weights), reverse=True)[0]


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b, 0)
