"""Cholesky factors, triangular solves and products for stacks of matrices, which lie on the last two axes.

LAPACK takes one matrix at a time, and for a small one the call costs far more than the arithmetic. So small ones are
written out entry by entry, and each operation runs across the whole stack.
"""

import jax
import jax.numpy as jnp

from jaxmc.core.tree import matmul

_SMALL = 6  # rows. Compile time grows as their cube, and beyond this it outweighs what a default run would save.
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
    rows = [[jnp.zeros_like(matrix[..., 0, 0])] * size for _ in range(size)]
    for i in range(size):
        for j in range(i + 1):
            rest = (matrix[..., i, j] + matrix[..., j, i]) / 2 - sum(rows[i][k] * rows[j][k] for k in range(j))
            rows[i][j] = jnp.sqrt(rest) if i == j else rest / rows[j][j]
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2)


def cholesky_of_inverse(matrix: jax.Array) -> jax.Array:
    """Factoring with rows and columns reversed gives `matrix` = U U^T for an upper U. The inverse's factor is U^-T."""
    inverse = solve(cholesky(matrix[..., ::-1, ::-1]), jnp.eye(matrix.shape[-1], dtype=matrix.dtype))
    return inverse[..., ::-1, ::-1].mT


@jax.jit
def solve(lower: jax.Array, right: jax.Array) -> jax.Array:
    """The matrix x for which `lower` @ x = `right`. Leading axes broadcast."""
    size = lower.shape[-1]
    if not 0 < size <= _SMALL:
        return jnp.vectorize(
            lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True), signature="(n,n),(n,k)->(n,k)"
        )(lower, right)
    rows: list[jax.Array] = []
    for i in range(size):
        rest = right[..., i, :] - sum(lower[..., i, k, None] * rows[k] for k in range(i))
        rows.append(rest / lower[..., i, i, None])
    return jnp.stack(rows, -2)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape[-1] > _SMALL:
        return matmul(a, b)
    return sum((a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])), jnp.zeros((), a.dtype))


def diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.diagonal(matrix, 0, -2, -1)
