"""Distributions of positive-definite matrices, by the decomposition of Bartlett (1933).

A p x p matrix from Wishart(df, I) is A A^T for a lower triangular A with independent entries: standard normals below
the diagonal, and on it the roots of chi-squares with df, df - 1, ..., df - p + 1 degrees of freedom.

Draws are exactly symmetric. One that would round to a singular matrix is moved just inside the support.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import chains_first, chains_last, pytree
from jaxmc.distributions.base import Distribution, as_floats, positive
from jaxmc.distributions.elementary import clamp
from jaxmc.distributions.matrices import cholesky, diagonal, product, solve
from jaxmc.distributions.special import LOG_ROOT_TWO_PI, log_unit_gamma
from jaxmc.distributions.standard_gamma import standard_gamma
from jaxmc.random.noise import Noise


@pytree
class _OfMatrices(Distribution):
    df: Any
    scale: Any
    requirement = "a symmetric, positive-definite p x p scale, and a finite df above p - 1"

    def parameters(self) -> tuple[jax.Array, ...]:
        """`df`, and the Cholesky factor of `scale`."""
        df, scale = as_floats(self.df, self.scale)
        if scale.ndim < 2 or not scale.shape[-1] == scale.shape[-2] > 0:
            raise ValueError(f"The scale of {type(self).__name__} must be a square matrix, not of shape {scale.shape}.")
        batch = jnp.broadcast_shapes(df.shape, scale.shape[:-2])
        return jnp.broadcast_to(df, batch), jnp.broadcast_to(cholesky(scale), batch + scale.shape[-2:])

    @staticmethod
    def valid(df: jax.Array, factor: jax.Array) -> jax.Array:
        return positive(df - (factor.shape[-1] - 1)) & _is_factor(factor)


@pytree
class Wishart(_OfMatrices):
    """The Wishart distribution with mean `df` * `scale`: the conjugate prior of a normal's precision matrix.

    Its density is proportional to det(x)^((df - p - 1) / 2) exp(-trace(scale^-1 x) / 2).

    >>> dist.Wishart(4.0, jnp.eye(3)).sample(key, (5,)).shape
    (5, 3, 3)
    """

    @staticmethod
    def draw(noise: Noise, df: jax.Array, factor: jax.Array) -> jax.Array:
        return _squared(product(chains_first(factor), _bartlett(noise, df, factor.shape[-2])))

    @staticmethod
    def density(x: jax.Array, df: jax.Array, factor: jax.Array) -> jax.Array:
        def inside(root: jax.Array) -> jax.Array:
            rows = np.arange(x.shape[-1])
            return _bartlett_density(root, factor, df, rows) - (x.shape[-1] + 1) * _log_determinant(factor)

        return _if_definite(x, factor, inside)


@pytree
class InverseWishart(_OfMatrices):
    """The distribution of x^-1, for x from `Wishart(df, scale^-1)`: the conjugate prior of a normal's covariance.

    Its density is proportional to det(x)^(-(df + p + 1) / 2) exp(-trace(scale x^-1) / 2).

    >>> float(dist.InverseWishart(4.0, jnp.eye(2)).log_prob(jnp.array([[1.0, 2.0], [2.0, 1.0]])))
    -inf
    """

    @staticmethod
    def draw(noise: Noise, df: jax.Array, factor: jax.Array) -> jax.Array:
        return _squared(solve(_bartlett(noise, df, factor.shape[-2]), chains_first(factor).mT).mT)

    @staticmethod
    def density(x: jax.Array, df: jax.Array, factor: jax.Array) -> jax.Array:
        def inside(root: jax.Array) -> jax.Array:  # here A^T A is standard, which reverses the order of the rows
            log_jacobian = (x.shape[-1] + 1) * (_log_determinant(factor) - 2 * _log_determinant(root))
            return _bartlett_density(factor, root, df, np.arange(x.shape[-1])[::-1]) + log_jacobian

        return _if_definite(x, factor, inside)


def determinant_rounding(x: jax.Array) -> jax.Array:
    """For each chain, about the most that rounding can change (p + 1) log det(x): much, if x is nearly singular."""
    x, size = chains_first(x), x.shape[-2]
    inverse = solve(cholesky(x), jnp.eye(size, dtype=x.dtype) * jnp.sqrt(diagonal(x))[..., None])
    return 8 * (size + 1) * jnp.finfo(x.dtype).eps * jnp.sum(inverse**2, tuple(range(1, x.ndim)))


def _bartlett(noise: Noise, df: jax.Array, size: int) -> jax.Array:
    """The matrix A, with the chains first."""
    x, boost = standard_gamma(noise, (df[..., None, :] - np.arange(size, dtype=df.dtype)[:, None]) / 2)
    least = float(jnp.finfo(df.dtype).tiny) ** (2 / 3)  # its square underflows, and its reciprocal is far from overflow
    roots = clamp(jnp.sqrt(2 * x) * jnp.exp(boost / 2), least, jnp.inf)
    normals = noise["normal"].normal((*df.shape[:-1], size, size), df.dtype)
    below, on = np.tri(size, k=-1, dtype=bool)[..., None], np.eye(size, dtype=bool)[..., None]
    return chains_first(jnp.where(below, normals, jnp.where(on, roots[..., None, :], 0)))


def _bartlett_density(top: jax.Array, bottom: jax.Array, df: jax.Array, rows: np.ndarray) -> jax.Array:
    """The log-density of the standard Wishart matrix whose A is `bottom`^-1 `top`. No large terms cancel in it."""
    size, rows = len(rows), rows.astype(df.dtype)
    a, b = diagonal(top), diagonal(bottom)
    chi_squares = log_unit_gamma((df[..., None] - rows) / 2, a**2, 0.5 / b**2) - math.log(2)
    log_jacobians = (size - 1 - rows) * (jnp.log(a) - jnp.log(b))
    normals = -0.5 * jnp.sum(jnp.tril(solve(bottom, top), -1) ** 2, (-2, -1)) - math.comb(size, 2) * LOG_ROOT_TWO_PI
    return jnp.sum(chi_squares - log_jacobians, -1) + normals


def _squared(root: jax.Array) -> jax.Array:
    """root root^T, with the chains moved last. If rounding could leave it singular, its diagonal is raised."""
    size, limits = root.shape[-1], jnp.finfo(root.dtype)
    largest = math.sqrt(float(limits.max) / (16 * size))
    root = clamp(root, -largest, largest)
    square = product(root, root.mT)
    square = jnp.where(np.tri(size, dtype=bool), square, square.mT)
    rounding = np.eye(size, dtype=root.dtype) * (size * limits.eps * square + 4 * limits.tiny)
    definite = _is_factor(cholesky(jax.lax.stop_gradient(square - rounding)))
    return chains_last(jnp.where(definite[..., None, None], square, square + 4 * rounding))


def _if_definite(x: jax.Array, factor: jax.Array, density: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`density` of the Cholesky factor of `x`, or -inf if it has none, with a finite gradient."""
    if x.shape[-2:] != factor.shape[-2:]:
        raise ValueError(f"A scale of shape {factor.shape[-2:]} needs matrices of that shape, not shape {x.shape}.")
    inside = _is_factor(cholesky(jax.lax.stop_gradient(x)))
    root = cholesky(jnp.where(inside[..., None, None], x, jnp.eye(x.shape[-1], dtype=x.dtype)))
    return jnp.where(inside, density(root), jnp.where(jnp.isnan(x).any((-2, -1)), jnp.nan, -jnp.inf))


def _is_factor(factor: jax.Array) -> jax.Array:
    return positive(diagonal(factor)).all(-1)


def _log_determinant(factor: jax.Array) -> jax.Array:
    return jnp.log(diagonal(factor)).sum(-1)
