"""Cholesky factors, triangular solves and products for stacks of matrices, which lie on the last two axes.

LAPACK takes one matrix at a time, and for a small one the call costs far more than the arithmetic. So small ones are
eliminated a row at a time, with each operation running across the whole stack.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import platform
from jaxmc.core.tree import matmul
from jaxmc.distributions.special import divide

_SMALL = 12  # rows. On a CPU, LAPACK catches up at about 16.
_UNROLLED = 4  # rows, up to which writing out the loop adds little to the time to compile
_ASYMMETRY = 1e-2  # in a correlation: more than rounding leaves in the inverse of a matrix that float32 can factor


@jax.jit
def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor. Its diagonal has a NaN or a zero unless `matrix` is symmetric and positive definite."""
    # A Cholesky factor passed by mistake would otherwise be symmetrised without a word.
    sd, size = jnp.sqrt(diagonal(matrix)), matrix.shape[-1]
    symmetric = jnp.abs(matrix - matrix.mT) <= _ASYMMETRY * sd[..., None] * sd[..., None, :]
    matrix = jnp.where(symmetric, matrix, jnp.nan)
    if not 0 < size <= _SMALL:
        return jnp.linalg.cholesky(matrix)

    def eliminate(rest: jax.Array, j: Any) -> tuple[jax.Array, jax.Array]:
        column = jnp.where(np.arange(size) >= j, rest[..., j, :] / jnp.sqrt(rest[..., j, j, None]), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    return _by_rows(eliminate, matrix / 2 + matrix.mT / 2).mT


def cholesky_of_inverse(matrix: jax.Array) -> jax.Array:
    """Factoring with rows and columns reversed gives `matrix` = U U^T for an upper U. The inverse's factor is U^-T."""
    inverse = solve(cholesky(matrix[..., ::-1, ::-1]), jnp.eye(matrix.shape[-1], dtype=matrix.dtype))
    return inverse[..., ::-1, ::-1].mT


@functools.partial(jax.jit, static_argnames="shared")
def solve(lower: jax.Array, right: jax.Array, shared: bool = False) -> jax.Array:
    """The matrix x for which `lower` @ x = `right`. Leading axes broadcast.

    If one `lower` may be `shared` by many right sides, so is the cost of a call to LAPACK.
    """
    if not 0 < lower.shape[-1] <= (_UNROLLED if shared else _SMALL):
        return jnp.vectorize(
            lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True), signature="(n,n),(n,k)->(n,k)"
        )(lower, right)

    def eliminate(rest: jax.Array, j: Any) -> tuple[jax.Array, jax.Array]:
        row = divide(rest[..., j, :], lower[..., j, j, None])
        return rest - lower[..., :, j, None] * row[..., None, :], row

    return _by_rows(eliminate, jnp.broadcast_arrays(right, lower[..., :1])[0])


def _by_rows(step: Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]], matrix: jax.Array) -> jax.Array:
    """The matrix of the rows that `step(matrix, j)` gives, along with the matrix for the next step."""
    size, rows = matrix.shape[-2], []
    if size > _UNROLLED and platform() == "cpu":  # elsewhere each turn of a loop would be several launches
        return jnp.moveaxis(jax.lax.scan(step, matrix, jnp.arange(size))[1], 0, -2)
    for j in range(size):
        matrix, row = step(matrix, j)
        rows.append(row)
    return jnp.stack(rows, -2)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape[-1] > _SMALL:
        return matmul(a, b)
    return sum((a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])), jnp.zeros((), a.dtype))


def diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.diagonal(matrix, 0, -2, -1)
