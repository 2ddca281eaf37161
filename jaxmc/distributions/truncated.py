"""The truncated normal distribution, by inversion.

A range that is narrow, or far in a tail, is measured from its nearer bound and not from `loc`, which would cancel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from jaxmc.core.tree import pytree
from jaxmc.distributions.base import Distribution, positive, supported
from jaxmc.distributions.elementary import clamp
from jaxmc.distributions.special import LOG_ROOT_TWO_PI, divide
from jaxmc.random.noise import Noise

_DEPTH = 10  # of the continued fraction for the hazard
_TAIL = {32: 4, 64: 12}  # by a float's bits: the standard deviations from which that depth is exact to rounding
_ENDLESS = 40  # a range that goes on for this many lengths of decay has all its mass, to within exp(-40)
_NARROW = 0.3  # the power of epsilon at which a linear density errs as little as a difference of CDFs


@pytree
class TruncatedNormal(Distribution):
    """`Normal(loc, scale)` restricted to the range from `low` to `high`, either of which may be infinite.

    >>> bool((dist.TruncatedNormal(0.0, 1.0, 8.0, 9.0).sample(key, (100,)) < 8.9).all())
    True
    """

    loc: Any = 0.0
    scale: Any = 1.0
    low: Any = -jnp.inf
    high: Any = jnp.inf
    requirement = "a finite loc, a positive scale and low < high"

    @staticmethod
    def valid(loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return jnp.isfinite(loc) & positive(scale) & (low < high)

    @staticmethod
    def draw(noise: Noise, loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        r = _Range.of(loc, scale, low, high)
        u = noise.uniform(loc.shape[:-1], loc.dtype)  # the share of the mass that is further from the nearer bound
        central = -ndtri(jnp.minimum(r.beyond + u * r.mass, 1 - jnp.finfo(u.dtype).epsneg))
        tail = _tail_quantile(-jnp.log(u + (1 - u) * jnp.exp(-r.hazard)), r.inverse**2) * r.inverse
        linear = r.width * (1 - u) * (1 - r.fall / 2 * u)
        offset = jnp.where(r.narrow, linear, scale * jnp.where(r.far, tail, central))
        return clamp(r.origin + r.sign * offset, low, high)

    @staticmethod
    def density(x: jax.Array, loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        r = _Range.of(loc, scale, low, high)
        tail = jnp.log(r.inverse) + jnp.log(-jnp.expm1(-r.hazard) / _relative_hazard(r.inverse**2))
        wide = jnp.log(scale) + jnp.where(r.far, tail, jnp.log(r.mass) + LOG_ROOT_TWO_PI)
        log_normalizer = jnp.where(r.narrow, jnp.log(r.width) - r.fall / 2, wide)

        def inside(x: jax.Array) -> jax.Array:
            most = jnp.finfo(x.dtype).max
            t = clamp(r.sign * divide(x - r.origin, scale), -most, most)
            return -r.start * t - t**2 / 2 - log_normalizer

        return supported((x >= low) & (x <= high), x, r.origin, inside)


class _Range(NamedTuple):
    """The range in each of three cases. The fields of the cases that do not apply hold harmless values."""

    sign: jax.Array  # the direction from the nearer bound to the other
    origin: jax.Array  # the nearer bound if the range is narrow or far, and otherwise `loc`
    start: jax.Array  # the standard deviations from `loc` to `origin`
    narrow: jax.Array
    width: jax.Array
    fall: jax.Array  # of the log-density across the width
    far: jax.Array
    inverse: jax.Array  # 1 / start
    hazard: jax.Array  # cumulated across the range
    beyond: jax.Array  # in the central case, the normal's mass past the further bound
    mass: jax.Array

    @staticmethod
    def of(loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> "_Range":
        limits, rising = jnp.finfo(loc.dtype), loc - low < high - loc
        sign, nearer = jnp.where(rising, 1, -1).astype(loc.dtype), jnp.where(rising, low, high)

        def standard(length: jax.Array, least: Any, most: Any) -> jax.Array:
            """In standard deviations and clipped, with a finite derivative even if `length` is infinite."""
            rough = jax.lax.stop_gradient(length / scale)
            within = (rough > least) & (rough < most)
            return jnp.where(within, divide(jnp.where(within, length, 0), scale), jnp.clip(rough, least, most))

        a = standard(sign * (nearer - loc), -_ENDLESS, 1 / limits.tiny)
        far = a > _TAIL[limits.bits]
        steepness = jnp.where(far, a, _TAIL[limits.bits])
        w = standard(high - low, 0, jax.lax.stop_gradient(jnp.where(far, _ENDLESS / steepness, 2 * _ENDLESS)))
        narrow = w * (1 + jnp.abs(a + w / 2)) < limits.eps**_NARROW
        inverse, special = divide(1.0, steepness), narrow | far
        hazard = _tail_hazard(jnp.where(far & ~narrow, w * steepness, 1), inverse**2)[0]
        further = standard(sign * (jnp.where(rising, high, low) - loc), -_ENDLESS, _ENDLESS)
        beyond = ndtr(-jnp.where(special, 1, further))
        return _Range(
            sign,
            jnp.where(special, nearer, loc),
            jnp.where(special, a, 0),
            narrow,
            jnp.where(narrow, high - low, 1),
            jnp.where(narrow, w * (a + w / 2), 0),
            far,
            inverse,
            hazard,
            beyond,
            ndtr(-jnp.where(special, 0, a)) - beyond,
        )


def _relative_hazard(r: jax.Array) -> jax.Array:
    """The normal's hazard at z over z, at r = 1 / z^2, by Laplace's continued fraction 1 + r / (1 + 2 r / (1 + ..."""
    top, bottom = 1 + _DEPTH * r, 1
    for level in range(_DEPTH - 1, 0, -1):
        top, bottom = top + level * r * bottom, top
    return top / bottom


def _tail_hazard(s: jax.Array, r: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The hazard cumulated from z to z + s / z, at r = 1 / z^2, and its slope in s."""
    growth = 1 + r * s
    slope = growth * _relative_hazard(r / growth**2)
    return s * (1 + r * s / 2) + jnp.log(slope / _relative_hazard(r)), slope


def _tail_quantile(hazard: jax.Array, r: jax.Array) -> jax.Array:
    """The inverse of `_tail_hazard`, by Newton's method from the root of a quadratic that is right to 2%."""
    first = _relative_hazard(r)
    s = 2 * hazard / (first + jnp.sqrt(first**2 + 2 * r * hazard))
    for _ in range(2):
        found, slope = _tail_hazard(s, r)
        s -= (found - hazard) / slope
    return s
