"""Distributions that are made of gamma draws.

A draw that would round to the edge of its support is moved just inside, so that its log-density is finite.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlog1py, xlogy

from jaxmc.core.tree import pytree
from jaxmc.distributions.base import Distribution, positive, supported
from jaxmc.distributions.elementary import clamp
from jaxmc.distributions.special import log_poisson
from jaxmc.distributions.standard_gamma import log_standard_gamma, standard_gamma
from jaxmc.random.noise import Noise


@pytree
class Gamma(Distribution):
    """The gamma distribution with mean `concentration` / `rate`.

    >>> dist.Gamma(jnp.array([0.5, 2.0]), 3.0).sample(key, (5,)).shape
    (5, 2)
    """

    concentration: Any
    rate: Any = 1.0
    requirement = "a positive concentration and rate"
    valid = staticmethod(positive)

    @staticmethod
    def draw(noise: Noise, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        x, boost = standard_gamma(noise, concentration)
        return _representable(x * jnp.exp(boost) / rate)

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        def inside(x: jax.Array) -> jax.Array:
            large = concentration > 11
            steady = log_poisson(jnp.where(large, concentration - 1, 10), jnp.where(large, rate * x, 1)) + jnp.log(rate)
            plain = concentration * jnp.log(rate) + xlogy(concentration - 1, x) - rate * x - gammaln(concentration)
            return jnp.where(large, steady, plain)

        return supported((x >= 0) & (x < jnp.inf), x, 1, inside)


@pytree
class InverseGamma(Distribution):
    """The distribution of 1 / x, for x from `Gamma(concentration, rate)`.

    >>> float(dist.InverseGamma(1.0, 1.0).log_prob(-1.0))
    -inf
    """

    concentration: Any
    rate: Any = 1.0
    requirement = Gamma.requirement
    valid = staticmethod(positive)

    @staticmethod
    def draw(noise: Noise, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        return 1 / Gamma.draw(noise, concentration, rate)

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        return supported(x > 0, x, 1, lambda x: Gamma.density(1 / x, concentration, rate) - 2 * jnp.log(x))


@pytree
class Beta(Distribution):
    """The beta distribution with mean `a` / (`a` + `b`).

    >>> round(float(jnp.exp(dist.Beta(2.0, 2.0).log_prob(0.5))), 3)
    1.5
    """

    a: Any
    b: Any
    requirement = "positive a and b"
    valid = staticmethod(positive)

    @staticmethod
    def draw(noise: Noise, a: jax.Array, b: jax.Array) -> jax.Array:
        logs = log_standard_gamma(noise, jnp.stack([a, b]))
        limits = jnp.finfo(a.dtype)
        return clamp(jax.nn.sigmoid(logs[0] - logs[1]), 2 * limits.tiny, 1 - limits.epsneg)

    @staticmethod
    def density(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        def inside(x: jax.Array) -> jax.Array:
            large = (a > 11) & (b > 11) & (x > 0) & (x < 1)  # the terms of the plain form would cancel
            j, k, y = jnp.where(large, a - 1, 10), jnp.where(large, b - 1, 10), jnp.where(large, x, 0.5)
            n = j + k
            steady = log_poisson(j, n * y) + log_poisson(k, n * (1 - y)) - log_poisson(n, n) + jnp.log1p(n)
            return jnp.where(
                large, steady, xlogy(a - 1, x) + xlog1py(b - 1, -x) + gammaln(a + b) - gammaln(a) - gammaln(b)
            )

        return supported((x >= 0) & (x <= 1), x, 0.5, inside)


@pytree
class Dirichlet(Distribution):
    """The Dirichlet distribution over the last axis of `concentration`.

    >>> round(float(dist.Dirichlet(jnp.ones(3)).sample(key).sum()), 3)
    1.0
    """

    concentration: Any
    requirement = "a positive concentration"

    @staticmethod
    def valid(concentration: jax.Array) -> jax.Array:
        return positive(concentration).all(-1)

    @staticmethod
    def draw(noise: Noise, concentration: jax.Array) -> jax.Array:
        if concentration.ndim < 2:
            raise ValueError("Dirichlet needs a vector of concentrations.")
        return _representable(jax.nn.softmax(log_standard_gamma(noise, concentration), -2))

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array) -> jax.Array:
        inside = (x >= 0) & (jnp.abs(x.sum(-1, keepdims=True) - 1) < 1e-4)
        terms = supported(inside, x, 1, lambda x: xlogy(concentration - 1, x) - gammaln(concentration))
        return terms.sum(-1) + gammaln(concentration.sum(-1))


@pytree
class StudentT(Distribution):
    """Student's t distribution with `df` degrees of freedom.

    >>> round(float(jnp.exp(dist.StudentT(1.0, 0.0, 1.0).log_prob(0.0)) * jnp.pi), 3)
    1.0
    """

    df: Any
    loc: Any = 0.0
    scale: Any = 1.0
    requirement = "a positive df and scale, and a finite loc"

    @staticmethod
    def valid(df: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return jnp.isfinite(loc) & positive(df, scale)

    @staticmethod
    def draw(noise: Noise, df: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return loc + scale * noise.normal(df.shape[:-1], df.dtype) * t_scale(noise, df)

    @staticmethod
    def density(x: jax.Array, df: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return t_density(((x - loc) / scale) ** 2, df, 1) - jnp.log(scale)


def t_scale(noise: Noise, df: jax.Array) -> jax.Array:
    """The random factor that turns a normal into a t."""
    return jax.lax.rsqrt(Gamma.draw(noise, df / 2, df / 2))


def t_density(squared_distance: jax.Array, df: jax.Array, dimension: int) -> jax.Array:
    a, h = df / 2, dimension / 2
    # log Gamma(a + h) - log Gamma(a) - h log a, in a form that holds for large df
    gammas = log_poisson(a, a) - log_poisson(a + h, a) - jnp.log1p(h / a)
    return gammas - h * jnp.log(2 * jnp.pi) - (a + h) * jnp.log1p(squared_distance / df)


def _representable(x: jax.Array) -> jax.Array:
    least = 16 * jnp.finfo(x.dtype).tiny
    return clamp(x, least, 1 / least)
