"""Distributions that are made of gamma draws.

A draw that would round to the edge of its support is moved just inside, so that its log-density is finite.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree
from jaxmc.distributions.base import Distribution, positive, supported
from jaxmc.distributions.elementary import clamp
from jaxmc.distributions.special import LOG_ROOT_TWO_PI, divide, log_unit_gamma
from jaxmc.distributions.standard_gamma import standard_gamma
from jaxmc.random.noise import Noise

_FAR = 1e9  # from here, 1 + x^2 rounds to x^2 even in float64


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
        root = jnp.exp(boost / 2)  # exp(boost) may underflow where the draw does not
        return _representable(divide(x * root, rate) * root)

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        inside = (x >= 0) & (x < jnp.inf)
        return supported(inside, x, 1, lambda x: log_unit_gamma(concentration, x, rate) + jnp.log(rate))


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
        x, boost = standard_gamma(noise, concentration)
        return _representable(_magnified(rate / x, -boost))

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array, rate: jax.Array) -> jax.Array:
        def inside(x: jax.Array) -> jax.Array:
            return log_unit_gamma(concentration, x, rate, reciprocal=True) + jnp.log(rate) - 2 * jnp.log(x)

        return supported((x > 0) & (x < jnp.inf), x, 1, inside)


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
        first, second = _proportional(noise, jnp.stack([a, b]), 0)
        lesser, limits = jnp.where(first < second, first, second) / (first + second), jnp.finfo(a.dtype)
        return clamp(jnp.where(first < second, lesser, 1 - lesser), 2 * limits.tiny, 1 - limits.epsneg)

    @staticmethod
    def density(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        def inside(x: jax.Array) -> jax.Array:
            total = a + b
            return Gamma.density(x, a, total) + Gamma.density(1 - x, b, total) - _log_density_of_sum(total)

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
        weights = _proportional(noise, concentration, -2)
        return _representable(weights / weights.sum(-2, keepdims=True))

    @staticmethod
    def density(x: jax.Array, concentration: jax.Array) -> jax.Array:
        inside = (x >= 0) & (jnp.abs(x.sum(-1, keepdims=True) - 1) < 1e-4)
        total = concentration.sum(-1)
        terms = supported(inside, x, 1, lambda x: Gamma.density(x, concentration, total[..., None]))
        return terms.sum(-1) - _log_density_of_sum(total)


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
        return loc + t_draw(noise, df, scale * noise.normal(df.shape[:-1], df.dtype))

    @staticmethod
    def density(x: jax.Array, df: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        return t_density((x - loc)[..., None], df, scale) - jnp.log(scale)


def t_draw(noise: Noise, df: jax.Array, normal: jax.Array) -> jax.Array:
    """`normal`, times the random factor that turns it into a t."""
    x, boost = standard_gamma(noise, df / 2)
    return _magnified(normal * jax.lax.rsqrt(x / (df / 2)), -boost / 2)


def t_density(offset: jax.Array, df: jax.Array, scale: Any = 1.0) -> jax.Array:
    """The log-density of the standard t at the vector `offset` / `scale`, whose square may overflow."""
    a, dimension = df / 2, offset.shape[-1]
    width, size = scale * jnp.sqrt(df), jnp.abs(offset).max(-1)
    far = size > _FAR * width
    size = jnp.where(far, size, 1)
    log_far = 2 * (jnp.log(size) - jnp.log(width))
    if dimension > 1:
        log_far += jnp.log(jnp.where(far, jnp.sum(divide(offset, size[..., None]) ** 2, -1), 1))
    squares = jnp.sum(divide(jnp.where(far[..., None], 0, offset), width[..., None]) ** 2, -1)
    log_base = jnp.where(far, log_far, jnp.log1p(squares))
    # log Gamma(a + h) - log Gamma(a) - h log a, for h = dimension / 2, in a form that holds for large df
    gammas = log_unit_gamma(a, a) - log_unit_gamma(a + dimension / 2, a)
    return gammas - dimension * LOG_ROOT_TWO_PI - (a + dimension / 2) * log_base


def _proportional(noise: Noise, concentration: jax.Array, axis: int) -> jax.Array:
    """Gamma draws, times a factor common to `axis` that keeps them from all underflowing."""
    x, boost = standard_gamma(noise, concentration)
    return x * jnp.exp(boost - jax.lax.stop_gradient(boost.max(axis, keepdims=True)))


def _log_density_of_sum(total: jax.Array) -> jax.Array:
    """A Dirichlet is independent gammas, given that they sum to 1. At the rate `total`, no large terms cancel."""
    return log_unit_gamma(total, total) + jnp.log(total)


def _magnified(x: jax.Array, log_factor: jax.Array) -> jax.Array:
    """x exp(log_factor), stopping short of overflow. The factor alone may overflow."""
    room = jax.lax.stop_gradient(-math.log(_least(x)) - jnp.log(jnp.abs(x) + _least(x)))
    root = jnp.exp(jnp.where(log_factor < room, log_factor, room) / 2)
    return x * root * root


def _representable(x: jax.Array) -> jax.Array:
    return clamp(x, _least(x), 1 / _least(x))


def _least(x: jax.Array) -> float:
    return 16 * float(jnp.finfo(x.dtype).tiny)
