"""The linear algebra of fitting a metric, for JAX's arrays and NumPy's alike. What cannot be factorised gives NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxmc.core.tree import matmul, namespace


def cholesky(matrix: Any) -> Any:
    return _or_nan(namespace(matrix).linalg.cholesky, matrix, lambda nan: nan)


def eigh(matrix: Any) -> tuple[Any, Any]:
    return _or_nan(namespace(matrix).linalg.eigh, matrix, lambda nan: (nan[0], nan))


def solve(triangle: Any, columns: Any, lower: bool = False) -> Any:
    """SciPy's solver would start a second pool of BLAS threads beside NumPy's, and the two slow each other."""
    if namespace(triangle, columns) is not np:
        return solve_triangular(triangle, columns, lower=lower)
    return _or_nan(lambda a: np.linalg.solve(a, columns), triangle, lambda _: np.full_like(columns, np.nan))


def geometric_mean(covariance: Any, precision: Any) -> Any:
    """The S that solves S precision S = covariance."""
    xp, lower = namespace(covariance), cholesky(precision)
    values, vectors = eigh(matmul(lower.T, matmul(covariance, lower)))
    root = solve(lower.T, vectors * xp.maximum(values, 1e-6 * values[-1]) ** 0.25)
    return matmul(root, root.T)


def _or_nan(fn: Callable[[Any], Any], matrix: Any, failed: Callable[[Any], Any]) -> Any:
    try:
        return fn(matrix)
    except np.linalg.LinAlgError:
        return failed(np.full_like(matrix, np.nan))
