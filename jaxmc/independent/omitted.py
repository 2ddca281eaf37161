"""The mass of an integrand that the points cannot reach.

Floats end short of a pole and of infinity. What lies beyond is found by taking the integrand there for a power. A peak
that the search found counts too, if the points will hardly hit it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.derivatives import stopped
from jaxmc.core.tree import PyTree
from jaxmc.independent.adaptation import Adapted
from jaxmc.independent.channels import DEFENSIVE
from jaxmc.independent.integrand import Integrand

_RATIO = 16.0  # between the two distances from which a power is read
_SHARP = 1e-3  # of its distance from 0, or of 1. A climb ends nearer than that to a pole.
_ENOUGH = 5  # expected hits of a peak


def may_be_pole(integrand: Integrand, centres: jax.Array, widths: jax.Array) -> jax.Array:
    return widths < _SHARP * jnp.maximum(jnp.abs(centres), jnp.minimum(integrand.scale, 1))


def cut_off(integrand: Integrand, adapted: Adapted) -> PyTree:
    """The mass beyond both ends of every axis and at any pole, from a few of the map's points moved there."""
    still, maps = stopped(integrand), adapted.channels.maps
    count = max(len(adapted.peaks.heights), 4)
    channel, dtype = jnp.arange(count, dtype=jnp.int32) % maps.count, still.lower.dtype
    x, jacobians = maps.scattered(channel)
    (lower, upper), centre, width = maps.ends[..., channel], maps.centres[:, channel], maps.widths[:, channel]

    # These are shaped (place, axis, point), for three places: the lower end, the upper end, and the peak.
    def places(*each: Any) -> jax.Array:
        return jnp.stack([jnp.broadcast_to(y, x.shape) for y in each])

    origin, infinite = places(*still.limits, centre), jnp.isinf(places(*still.limits, 0))
    stagger = 1 + jnp.arange(count, dtype=x.dtype) / count  # so that an oscillation is seen at several phases
    inside = jnp.minimum(centre - lower, upper - centre) > 4 * _RATIO * width
    has = places(True, True, inside & may_be_pole(still, centre, width))
    outer = places(lower, upper, centre + 2 * width)
    outer, origin = jnp.where(infinite, outer / stagger, outer), jnp.where(infinite, 0, origin)
    inner = jnp.clip(origin + (outer - origin) * jnp.where(infinite, 1 / _RATIO, _RATIO), lower, upper)
    distances = jnp.abs(jnp.stack([outer, inner]) - origin)
    # The share of the outer point's distance that is cut off
    floats = places(1, 1, jnp.finfo(dtype).eps * (jnp.abs(centre) + width) / (2 * width))
    others = jnp.prod(jacobians, 0) / jacobians / jnp.sum(channel == channel[:, None], 0)
    weight = jnp.where(has, distances[0] * others * places(1, 1, 2), 0)

    def one_axis(axis: jax.Array) -> PyTree:
        chosen = (jnp.arange(len(x)) == axis)[:, None, None, None]
        points = jnp.where(chosen, jnp.stack([outer, inner])[:, :, axis], x[:, None, None])
        pair, far, share = distances[:, :, axis], infinite[:, axis], floats[:, axis]
        at = points[:, 0, ..., None]
        claimed = weight[:, axis] * adapted.channels.claim(still, at, maps.coordinate(at, channel), channel)[..., 0]

        def factor(y: jax.Array) -> jax.Array:
            """What turns the value at the outer point into the mass that is missing."""
            power = jnp.log(jnp.abs(y[..., 1, :, :] / y[..., 0, :, :])) / jnp.log(pair[1] / pair[0])
            power = jnp.where(jnp.isfinite(power), power, jnp.where(far, -2, 0))
            decay = jnp.where(far, -1 - power, 1 + power)
            peak = (decay < 0) & (share < 1 / _RATIO)  # a steep one that floats resolve, and no pole
            # Points that would fall too near are moved, and so make up what a power of 0 would have there.
            missing = jnp.abs(1 / jnp.maximum(decay, 1e-3) - ~far) * share ** jnp.maximum(decay, 0)
            return jnp.where(peak, 0, missing * claimed)

        values = still.values(points)
        at_outer = jax.tree.map(lambda y: y[..., 0, :, :], values)
        return _weighed(integrand, points[:, 0], at_outer, jax.tree.map(factor, values), adapted.typical[..., None])

    return jax.tree.map(lambda y: y.sum((0, -2, -1)), jax.lax.map(jax.checkpoint(one_axis), jnp.arange(len(x))))


def beyond_points(integrand: Integrand, num_points: int) -> PyTree:
    """For unadapted points: the excess of a pole or tail over the last `1 / num_points` of each end of an axis."""
    still, dimension = stopped(integrand), integrand.dimension
    others = (
        np.random.default_rng(0).uniform(0.25, 0.5, (dimension, 1, 1, 1))
        * (-1) ** np.arange(dimension)[:, None, None, None]
    )
    ends = np.array([[1, -1], [_RATIO, -_RATIO]])[..., None] / min(max(num_points, 4 * _RATIO), 2**19)
    z = np.where(np.eye(dimension, dtype=bool)[:, None, None], ends, others).astype(still.lower.dtype)
    x, jacobian = still.place(jnp.asarray(z.reshape(dimension, -1)))
    x, jacobian = x.reshape(z.shape), jacobian.reshape(z.shape[1:])

    def factor(y: jax.Array) -> jax.Array:
        terms = jnp.abs(y * jacobian)
        index = jnp.clip(jnp.log(terms[..., 0, :, :] / terms[..., 1, :, :]) / math.log(_RATIO), 0, 0.999)
        reached = float(ends[0, 0, 0] * num_points) ** (index - 1)
        return jnp.where(terms[..., 1, :, :] > 0, index / (1 - index) * reached * jacobian[0] * float(ends[0, 0, 0]), 0)

    values = still.values(x)
    outer = jax.tree.map(lambda y: y[..., 0, :, :], values)
    found = _weighed(integrand, x[:, 0], outer, jax.tree.map(factor, values), x[:, 1, :1, :1])
    return jax.tree.map(lambda y: y.sum((-2, -1)), found)


def missed(integrand: Integrand, adapted: Adapted, num_points: int) -> PyTree:
    """The mass of the heaviest peak that the points fail."""
    peaks, channels, still = adapted.peaks, adapted.channels, stopped(integrand)
    volumes = jnp.exp(peaks.log_volumes)
    unadapted = jnp.exp(jnp.log(2 * peaks.widths).sum(0) - still.log_spacing(peaks.centres)) * float(num_points)
    hits = unadapted / DEFENSIVE / jnp.sqrt(channels.unadapted_claim(still, peaks.centres[:, None, None])[0, 0])
    # If there may be more peaks, only unadapted points could come upon them.
    failed = adapted.used & ((hits < _ENOUGH) | (adapted.crowded & (unadapted < _ENOUGH)))
    values = still.values(peaks.centres)
    factors = jax.tree.map(lambda y: jnp.broadcast_to(failed * volumes, y.shape), values)
    return jax.tree.map(lambda y: y.max(-1), _weighed(integrand, peaks.centres, values, factors, adapted.typical))


def _weighed(integrand: Integrand, x: jax.Array, values: PyTree, factors: PyTree, safe: jax.Array) -> PyTree:
    """The sizes of the `values` at `x` times their `factors`, or 0 if not finite."""
    factors = jax.tree.map(lambda y, c: jnp.where(jnp.isfinite(y * c), jnp.sign(y) * c, 0), values, factors)
    used = sum(jnp.sum(c != 0, tuple(range(c.ndim - x.ndim + 1))) for c in jax.tree.leaves(factors)) > 0
    moving = integrand.moving(jnp.where(used, x, safe), used)
    return jax.tree.map(lambda y, c, dy: (jnp.where(c != 0, y + dy, 0) * c).astype(y.dtype), values, factors, moving)
