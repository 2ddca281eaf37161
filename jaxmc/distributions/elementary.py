"""Distributions that are one transformation of one uniform draw."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree
from jaxmc.distributions.base import Distribution, positive, supported
from jaxmc.distributions.special import LOG_ROOT_TWO_PI, divide
from jaxmc.random.noise import Noise


@pytree
class Normal(Distribution):
    """The normal distribution with standard deviation `scale`.

    >>> dist.Normal(jnp.zeros(3), 2.0).sample(key, (5,)).shape
    (5, 3)
    """

    loc: Any = 0.0
    scale: Any = 1.0
    requirement = "a finite loc and a positive scale"

    @staticmethod
    def valid(loc: jax.Array, scale: jax.Array) -> jax.Array:
        return jnp.isfinite(loc) & positive(scale)

    @staticmethod
    def draw(noise: Noise, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return loc + scale * noise.normal(loc.shape[:-1], loc.dtype)

    @staticmethod
    def density(x: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return -0.5 * divide(x - loc, scale) ** 2 - jnp.log(scale) - LOG_ROOT_TWO_PI


@pytree
class Uniform(Distribution):
    """The uniform distribution from `low` to `high`.

    >>> float(jnp.exp(dist.Uniform(0.0, 4.0).log_prob(1.0)))
    0.25
    """

    low: Any = 0.0
    high: Any = 1.0
    requirement = "finite bounds with low < high"

    @staticmethod
    def valid(low: jax.Array, high: jax.Array) -> jax.Array:
        return positive(high - low)

    @staticmethod
    def draw(noise: Noise, low: jax.Array, high: jax.Array) -> jax.Array:
        return clamp(low + (high - low) * noise.uniform(low.shape[:-1], low.dtype), low, high)

    @staticmethod
    def density(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        return supported((x >= low) & (x <= high), x, low, lambda x: -jnp.log(high - low))


@pytree
class Exponential(Distribution):
    """The exponential distribution with mean 1 / `rate`.

    >>> float(dist.Exponential(1.0).log_prob(2.0))
    -2.0
    """

    rate: Any = 1.0
    requirement = "a positive rate"
    valid = staticmethod(positive)

    @staticmethod
    def draw(noise: Noise, rate: jax.Array) -> jax.Array:
        return divide(-jnp.log(noise.uniform(rate.shape[:-1], rate.dtype)), rate)

    @staticmethod
    def density(x: jax.Array, rate: jax.Array) -> jax.Array:
        return supported(x >= 0, x, 0, lambda x: jnp.log(rate) - rate * x)


def clamp(x: jax.Array, low: Any, high: Any) -> jax.Array:
    """Undo rounding past a bound. Unlike `jnp.clip`, a value on the bound keeps its whole derivative."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))
