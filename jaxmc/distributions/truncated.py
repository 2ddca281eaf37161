"""The truncated normal distribution, by inversion in log space, so that it is right far in the tails."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtri

from jaxmc.core.tree import pytree
from jaxmc.distributions.base import Distribution, positive, supported
from jaxmc.distributions.elementary import LOG_ROOT_TWO_PI, Normal, clamp
from jaxmc.random.noise import Noise

_FAR = 1e15  # stands in for an infinite bound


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
        sign, a, b, narrow = _standardized(loc, scale, low, high)
        u = noise.uniform(loc.shape[:-1], loc.dtype)
        log_a, log_b = _log_cdf(a), _log_cdf(b)
        z = _log_quantile(log_b + jnp.log(u + (1 - u) * jnp.exp(log_a - log_b)))
        width = jnp.where(narrow, b - a, 0)
        tilted = a + width * (u + width * (a + b) / 4 * u * (u - 1))  # where the density is all but linear
        return clamp(loc + scale * sign * jnp.where(narrow, tilted, z), low, high)

    @staticmethod
    def density(x: jax.Array, loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        _, a, b, narrow = _standardized(loc, scale, low, high)
        log_a, log_b = _log_cdf(a), _log_cdf(b)
        wide = log_b + jnp.log(-jnp.expm1(jnp.where(narrow, -1, log_a - log_b)))
        log_mass = jnp.where(narrow, jnp.log(b - a) - (a + b) ** 2 / 8 - LOG_ROOT_TWO_PI, wide)
        return supported((x >= low) & (x <= high), x, loc, lambda x: Normal.density(x, loc, scale) - log_mass)


def _standardized(loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, ...]:
    """The standard bounds, reflected so that they lean into the lower tail, where the CDF keeps its precision."""

    def standard(bound: jax.Array) -> jax.Array:
        far = jnp.abs(bound - loc) > _FAR * scale
        return jnp.where(far, jnp.sign(bound - loc) * _FAR, (jnp.where(far, loc, bound) - loc) / scale)

    a, b = standard(low), standard(high)
    flip = a + b > 0
    narrow = (b - a) * (1 + jnp.abs(a + b) / 2) < jnp.finfo(a.dtype).eps ** 0.3
    return jnp.where(flip, -1, 1).astype(a.dtype), jnp.where(flip, -b, a), jnp.where(flip, -a, b), narrow


def _log_cdf(z: jax.Array) -> jax.Array:
    """log_ndtr, by its asymptotic series far out, where its own derivative is a ratio of underflowing terms."""
    far = z < -30
    t = jnp.where(far, z, -30)
    r = (1 / t) ** 2
    series = -(t**2) / 2 - jnp.log(-t) - LOG_ROOT_TWO_PI + jnp.log1p(-r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r))))
    return jnp.where(far, series, log_ndtr(jnp.clip(z, -31, 30)))


def _log_quantile(log_p: jax.Array) -> jax.Array:
    """The z whose log-CDF is `log_p`. Where derivatives would overflow, by Newton's method."""
    deep = log_p < -20
    goal = jnp.where(deep, log_p, -20)
    z = -jnp.sqrt(-2 * goal - jnp.log(-4 * jnp.pi * goal))
    for _ in range(3):
        z = z + (_log_cdf(z) - goal) / (z + 1 / z - 2 / z**3)
    p = jnp.minimum(jnp.exp(jnp.where(deep, -1, log_p)), 1 - jnp.finfo(z.dtype).epsneg)
    return jnp.where(deep, z, ndtri(p))
