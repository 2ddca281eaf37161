"""The mass of an integrand that an adapted map's points cannot reach.

Floats end short of a pole and of infinity. What lies beyond is found by taking the integrand there for a power. A peak
that the search found counts too, if the points will hardly hit it or floats cannot resolve it.
"""

import jax
import jax.numpy as jnp

from jaxmc.core.derivatives import stopped
from jaxmc.core.tree import PyTree
from jaxmc.independent.adaptation import Adapted
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import random_block
from jaxmc.random.noise import Noise

UNRESOLVED = 3e-5  # of its centre: a peak that is narrower spans a few hundred float32s at most
_RATIO = 16.0  # between the two distances from which a power is read
_LEAST_HITS = 5


def cut_off(noise: Noise, integrand: Integrand, adapted: Adapted) -> PyTree:
    """The mass beyond both ends of every axis, at a few of the map's points with one coordinate moved to the end."""
    still, boxes = stopped(integrand), adapted.map.boxes
    count = max(len(adapted.peaks.heights), 4)
    box = jnp.arange(count, dtype=jnp.int32) % boxes.count
    mapped = adapted.map.warp(random_block(noise, still.dimension, count, 1, jnp.int32(0), still.lower.dtype), box)
    x, jacobians = mapped.x[..., 0], mapped.jacobians[..., 0]
    # These are shaped (end, axis, point).
    limits, faces = jnp.stack(still.limits), jnp.stack(boxes[:2])[..., box]
    inward, infinite = jnp.array([1, -1], x.dtype)[:, None, None], jnp.isinf(limits)
    stagger = 1 + jnp.arange(count, dtype=x.dtype) / count  # so that an oscillation is seen at several phases
    distance = jnp.abs(faces - limits) + adapted.map.inset[..., box]
    outer = jnp.where(infinite, faces / stagger, limits + inward * distance)
    inner = jnp.clip(jnp.where(infinite, outer / _RATIO, limits + _RATIO * (outer - limits)), faces[0], faces[1])
    distances = jnp.abs(jnp.stack([outer, inner]) - jnp.where(infinite, 0, limits))
    others = jnp.prod(jacobians, 0) / jacobians / jnp.sum(box == box[:, None], 0)
    weight = jnp.where(faces == jnp.stack(still.reach), distances[0] * others, 0)

    def one_axis(axis: jax.Array) -> PyTree:
        chosen = (jnp.arange(len(x)) == axis)[:, None, None, None]
        points = jnp.where(chosen, jnp.stack([outer, inner])[:, :, axis], x[:, None, None])
        pair, far = distances[:, :, axis], infinite[:, axis]

        def factor(y: jax.Array) -> jax.Array:
            """At the outer point, what turns its value into the mass that is missing."""
            logs = jnp.log(jnp.abs(y))
            power = jnp.nan_to_num(
                (logs[..., 1, :, :] - logs[..., 0, :, :]) / jnp.log(pair[1] / pair[0]), posinf=0, neginf=0
            )
            # Beside a finite limit, points that would fall nearer stand in for a power of 0.
            decay = jnp.maximum(jnp.where(far, -1 - power, 1 + power), 1e-3)
            return jnp.abs(1 / decay - ~far) * weight[:, axis]

        values = still.values(points)
        return _weighed(
            integrand,
            points[:, 0],
            jax.tree.map(lambda y: y[..., 0, :, :], values),
            jax.tree.map(factor, values),
            adapted.safe[..., None],
        )

    return jax.tree.map(lambda y: y.sum((0, -2, -1)), jax.lax.map(jax.checkpoint(one_axis), jnp.arange(len(x))))


def missed(integrand: Integrand, adapted: Adapted, num_points: int) -> PyTree:
    """The mass of the heaviest peak that the points fail."""
    peaks, still = adapted.peaks, stopped(integrand)
    box, spacing, _ = adapted.map.locate(peaks.centres)
    volumes = jnp.exp(peaks.log_volumes)
    hits = float(num_points) * adapted.shares[box] * 2.0**still.dimension * volumes / spacing
    failed = adapted.used & (hits < _LEAST_HITS)
    values = still.values(peaks.centres)
    factors = jax.tree.map(lambda y: jnp.broadcast_to(failed * volumes, y.shape), values)
    return jax.tree.map(lambda y: y.max(-1), _weighed(integrand, peaks.centres, values, factors, adapted.safe))


def _weighed(integrand: Integrand, x: jax.Array, values: PyTree, factors: PyTree, safe: jax.Array) -> PyTree:
    """The sizes of the `values` at `x` times their `factors`, or 0 if not finite. Only these carry a derivative."""
    factors = jax.tree.map(lambda y, c: jnp.where(jnp.isfinite(y * c), jnp.sign(y) * c, 0), values, factors)
    used = sum(jnp.sum(c != 0, tuple(range(c.ndim - x.ndim + 1))) for c in jax.tree.leaves(factors)) > 0
    live = integrand.values(integrand.follow(jnp.where(used, x, safe).reshape(len(x), -1))[0].reshape(x.shape))
    return jax.tree.map(lambda y, c: (jnp.where(c != 0, y, 0) * c).astype(y.dtype), live, factors)
