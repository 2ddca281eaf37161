"""Elliptical distributions of vectors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import matmul, pytree
from jaxmc.distributions.base import Distribution, as_floats, positive
from jaxmc.distributions.gamma import t_density, t_draw
from jaxmc.distributions.matrices import cholesky, cholesky_of_inverse, diagonal, solve
from jaxmc.distributions.special import LOG_ROOT_TWO_PI
from jaxmc.random.noise import Noise


@pytree
class MultivariateNormal(Distribution):
    """The normal distribution of a vector, given its `covariance` or the inverse of that, its `precision`.

    >>> dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1.0, 0.5], [0.5, 1.0]])).sample(key, (5,)).shape
    (5, 2)
    >>> round(float(dist.MultivariateNormal(0.0, precision=jnp.array([[4.0]])).sample(key, 10_000).std()), 1)
    0.5
    """

    loc: Any
    covariance: Any = None
    _: dataclasses.KW_ONLY
    precision: Any = None
    requirement = "a finite loc and a symmetric, positive-definite covariance or precision"

    def parameters(self) -> tuple[jax.Array, ...]:
        """`loc`, and the Cholesky factor of the covariance."""
        if (self.covariance is None) == (self.precision is None):
            raise TypeError("MultivariateNormal needs either a covariance or precision=, and not both.")
        if self.precision is None:
            loc, covariance = as_floats(self.loc, self.covariance)
            return _factored(loc, covariance)
        loc, precision = as_floats(self.loc, self.precision)
        return _factored(loc, precision, inverse=True)

    @staticmethod
    def valid(loc: jax.Array, factor: jax.Array) -> jax.Array:
        return (jnp.isfinite(loc) & positive(diagonal(factor))).all(-1)

    @staticmethod
    def draw(noise: Noise, loc: jax.Array, factor: jax.Array) -> jax.Array:
        return loc + _correlated(noise, factor)

    @staticmethod
    def density(x: jax.Array, loc: jax.Array, factor: jax.Array) -> jax.Array:
        z, log_volume = _standardized(x - loc, factor)
        return -0.5 * jnp.sum(z**2, -1) - log_volume - loc.shape[-1] * LOG_ROOT_TWO_PI


@pytree
class MultivariateStudentT(Distribution):
    """Student's t distribution of a vector. `shape` is what the covariance tends to as `df` grows.

    >>> dist.MultivariateStudentT(4.0, jnp.zeros(2), jnp.eye(2)).sample(key).shape
    (2,)
    """

    df: Any
    loc: Any
    shape: Any
    requirement = "a positive df, a finite loc and a symmetric, positive-definite shape"

    def parameters(self) -> tuple[jax.Array, ...]:
        df, loc, shape = as_floats(self.df, self.loc, self.shape)
        loc, factor = _factored(loc + jnp.zeros_like(df)[..., None], shape)
        return jnp.broadcast_to(df, loc.shape[:-1]), loc, factor

    @staticmethod
    def valid(df: jax.Array, loc: jax.Array, factor: jax.Array) -> jax.Array:
        return positive(df) & MultivariateNormal.valid(loc, factor)

    @staticmethod
    def draw(noise: Noise, df: jax.Array, loc: jax.Array, factor: jax.Array) -> jax.Array:
        return loc + t_draw(noise, df[..., None, :], _correlated(noise, factor))

    @staticmethod
    def density(x: jax.Array, df: jax.Array, loc: jax.Array, factor: jax.Array) -> jax.Array:
        z, log_volume = _standardized(x - loc, factor)
        return t_density(z, df) - log_volume


def _factored(loc: jax.Array, matrix: jax.Array, inverse: bool = False) -> tuple[jax.Array, jax.Array]:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or loc.shape[-1:] not in ((), matrix.shape[-1:]):
        raise ValueError(f"A loc of shape {loc.shape} needs a square matrix of its size, not shape {matrix.shape}.")
    factor = cholesky_of_inverse(matrix) if inverse else cholesky(matrix)
    shape = jnp.broadcast_shapes(loc.shape, matrix.shape[:-1])
    return jnp.broadcast_to(loc, shape), jnp.broadcast_to(factor, (*shape, shape[-1]))


def _correlated(noise: Noise, factor: jax.Array) -> jax.Array:
    z = noise.normal(factor.shape[:-2], factor.dtype)
    return matmul(factor[..., 0], z) if factor.shape[-1] == 1 else jnp.sum(factor * z[..., None, :, :], -2)


def _standardized(offset: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    return solve(factor, offset[..., None], shared=True)[..., 0], jnp.log(diagonal(factor)).sum(-1)
