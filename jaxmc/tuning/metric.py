"""The linear map from a kernel's round steps to the target's coordinates, and how it is learnt across chains."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmc.core.circle import shortest
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, matmul, namespace, pytree


@pytree
class Metric:
    """A covariance F F^T. The `factor` F is lower triangular, or a vector that stands for a diagonal.

    >>> jaxmc.extend.Metric(jnp.array([1.0, 3.0])).displace(jnp.ones((2, 1))).tolist()
    [[1.0], [3.0]]
    """

    factor: jax.Array

    @staticmethod
    def of(scale: PyTree, space: Space) -> "Metric":
        """From standard deviations: one number, one for each coordinate, or a prefix of the position's tree."""
        size = space.dimension
        if isinstance(scale, Metric):
            if scale.factor.shape[-1] != size:
                raise ValueError(f"The kernel was tuned for {scale.factor.shape[-1]} coordinates, not {size}.")
            return Metric(scale.factor.astype(space.dtype))
        if getattr(scale, "shape", ()) in ((), (size,)) and jax.tree.structure(scale).num_nodes == 1:
            return Metric(namespace(scale).full(size, scale, space.dtype))
        try:
            leaves = jax.tree.leaves(jax.tree.broadcast(scale, space.layout.numbered()))
            parts = [jnp.broadcast_to(x, shape).ravel() for x, shape in zip(leaves, space.free_shapes, strict=True)]
        except ValueError:
            raise ValueError(f"scale must be a number, or be shaped like the position, not {scale!r}.") from None
        return Metric(jnp.concatenate(parts).astype(space.dtype))

    @property
    def dimension(self) -> int:
        return self.factor.shape[-1]

    @property
    def dense(self) -> bool:
        return self.factor.ndim == 2

    @property
    def log_volume(self) -> jax.Array:
        return jnp.log(jnp.diagonal(self.factor) if self.dense else self.factor).sum()

    def displace(self, z: jax.Array) -> jax.Array:
        """F z."""
        return _times(self.factor, z) if self.dense else self.factor[:, None] * z

    def force(self, gradient: jax.Array) -> jax.Array:
        """F^T g, the gradient in the whitened frame."""
        return _times(self.factor.T, gradient) if self.dense else self.factor[:, None] * gradient

    def whiten(self, offset: jax.Array) -> jax.Array:
        """The inverse of `displace`."""
        return solve_triangular(self.factor, offset, lower=True) if self.dense else offset / self.factor[:, None]

    def inverse(self) -> "Metric":
        """Of a dense metric: the one whose `displace` is this one's `whiten`.

        It solves X F = I, not F X = I, which would round a whitened vector up to several times worse.
        """
        return Metric(solve_triangular(self.factor.T, jnp.eye(self.dimension, dtype=self.factor.dtype)).T)


def _times(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    """A product this small is quicker fused than as a library call."""
    return jnp.sum(matrix[..., None] * columns, 1) if len(matrix) * columns.size <= 1024 else matmul(matrix, columns)


def contrasts(values: jax.Array, lag: jax.Array, periods: Any = None) -> jax.Array:
    """Differences between chains `lag` apart. They have the population's covariance, and need no mean."""
    return shortest(values - jnp.roll(values, lag, -1), periods) * math.sqrt(0.5)


def misfit(coordinates: Any, gradient: Any) -> Any:
    """The share of each coordinate's variance across chains that is not linear in its gradient.

    For a Gaussian coordinate that is independent of the rest it is zero, however few the chains.
    """
    x, g = (y - y.mean(-1, keepdims=True) for y in (coordinates, gradient))
    return 1 - namespace(x, g).nan_to_num((x * g).sum(-1) ** 2 / (x**2).sum(-1) / (g**2).sum(-1))


def winsorized(*differences: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The differences, with outliers shrunk and those that are not finite zeroed, and how many are left."""
    sizes = jnp.stack([jnp.sum(x**2, 0) for x in differences])
    usable = jnp.isfinite(sizes).all(0) & (sizes[0] > 0)
    typical = jnp.exp(jnp.mean(jnp.log(sizes), 1, where=usable & (sizes > 0), keepdims=True))
    shrink = jax.lax.rsqrt(jnp.max(sizes / (25 * typical), 0, where=sizes > 0, initial=1))
    return [jnp.where(usable, x * shrink, 0) for x in differences], usable.sum().astype(sizes.dtype)


@pytree
class Scatter:
    """Sums of squares in the whitened frame since the last fit: of positions, and then of any gradients."""

    squares: jax.Array
    count: jax.Array

    @staticmethod
    def empty(metric: Metric, gradients: bool) -> "Scatter":
        dtype = metric.factor.dtype
        return Scatter(jnp.zeros((1 + gradients, *metric.factor.shape), dtype), jnp.zeros((), dtype))

    def add(self, differences: list[jax.Array], count: jax.Array) -> "Scatter":
        x = jnp.stack(differences)
        return Scatter(
            self.squares + (matmul(x, x.mT) if self.squares.ndim == 3 else jnp.sum(x**2, -1)), self.count + count
        )

    def refit(self, metric: Metric, independent: Any) -> Metric:
        """The metric S that solves S Cov(gradient) S = Cov(position), or without gradients the covariance itself.

        This minimises the Fisher divergence from a standard normal (Seyboldt et al., nutpie). Correlations are shrunk
        towards those of the present metric, the more so the fewer `independent` draws there are.
        """
        covariances = self.squares / self.count
        variances = jnp.diagonal(covariances, 0, 1, 2) if metric.dense else covariances
        x = variances[0]
        if len(variances) == 2:
            # Var(x) Var(g) >= 1 for a smooth density. The floor gives a flat or linear one a scale too.
            g = jnp.maximum(variances[1], 0.25 / x)
            scale = (x / g) ** 0.25
        else:
            scale = jnp.sqrt(x)
        factor = metric.factor * jnp.clip(scale, 0.03, 30)
        if metric.dense:
            size = len(x)
            shrink = (0.02 + size / independent) * jnp.eye(size, dtype=x.dtype)
            shape = covariances[0] * jnp.outer(x**-0.5, x**-0.5) + shrink
            if len(variances) == 2:
                root = jnp.sqrt(jnp.sqrt(x) * jnp.sqrt(g))
                root = jnp.minimum(root / root.min(), 4)  # far from the target, any more would swamp the eigenvalues
                stiffness = covariances[1] * jnp.outer(g**-0.5, g**-0.5) + jnp.diag(1 - variances[1] / g) + shrink
                shape = _geometric_mean(shape * jnp.outer(root, root), stiffness * jnp.outer(root, root))
            else:
                shape /= 1 + shrink[0, 0]
            factor = matmul(factor, jnp.linalg.cholesky(shape))
        largest = jnp.abs(factor).max()
        return Metric(jnp.where(largest < jnp.finfo(x.dtype).max ** 0.6, factor, metric.factor))


def _geometric_mean(covariance: jax.Array, precision: jax.Array) -> jax.Array:
    """The S that solves S precision S = covariance."""
    lower = jnp.linalg.cholesky(precision)
    values, vectors = jnp.linalg.eigh(matmul(lower.T, matmul(covariance, lower)))
    root = solve_triangular(lower.T, vectors * jnp.maximum(values, 1e-6 * values[-1]) ** 0.25)
    return matmul(root, root.T)
