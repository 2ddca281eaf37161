"""Elliptical distributions of vectors."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import matmul, pytree
from jaxmc.distributions.base import Distribution, as_floats, positive
from jaxmc.distributions.gamma import t_density, t_draw
from jaxmc.distributions.special import LOG_ROOT_TWO_PI
from jaxmc.random.noise import Noise


@pytree
class MultivariateNormal(Distribution):
    """The normal distribution of a vector.

    >>> dist.MultivariateNormal(jnp.zeros(2), jnp.array([[1.0, 0.5], [0.5, 1.0]])).sample(key, (5,)).shape
    (5, 2)
    """

    loc: Any
    covariance: Any
    requirement = "a finite loc and a symmetric, positive-definite covariance"

    def parameters(self) -> tuple[jax.Array, ...]:
        return _factored(*as_floats(self.loc, self.covariance))

    @staticmethod
    def valid(loc: jax.Array, factor: jax.Array) -> jax.Array:
        return (jnp.isfinite(loc) & positive(jnp.diagonal(factor, 0, -2, -1))).all(-1)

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


def _factored(loc: jax.Array, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or loc.shape[-1:] not in ((), matrix.shape[-1:]):
        raise ValueError(f"A loc of shape {loc.shape} needs a square matrix of its size, not shape {matrix.shape}.")
    # A Cholesky factor passed by mistake would otherwise be symmetrised without a word.
    sd = jnp.sqrt(jnp.diagonal(matrix, 0, -2, -1))
    symmetric = jnp.abs(matrix - matrix.mT) <= 1e-2 * sd[..., None] * sd[..., None, :]
    factor = jnp.linalg.cholesky(jnp.where(symmetric, matrix, jnp.nan))
    shape = jnp.broadcast_shapes(loc.shape, matrix.shape[:-1])
    return jnp.broadcast_to(loc, shape), jnp.broadcast_to(factor, (*shape, shape[-1]))


def _correlated(noise: Noise, factor: jax.Array) -> jax.Array:
    z = noise.normal(factor.shape[:-2], factor.dtype)
    return matmul(factor[..., 0], z) if factor.shape[-1] == 1 else jnp.sum(factor * z[..., None, :, :], -2)


def _standardized(offset: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    solve = jnp.vectorize(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True), signature="(n,n),(n)->(n)")
    return solve(factor, offset), jnp.log(jnp.diagonal(factor, 0, -2, -1)).sum(-1)
