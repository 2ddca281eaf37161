"""The linear map from a kernel's round steps to the target's coordinates, and how it is learnt across chains."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.circle import shortest
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, matmul, mean_where, namespace, pytree
from jaxmc.tuning import linalg
from jaxmc.tuning.low_rank import LowRank

_MOST_CHANGE = 30  # of a scale in one fit
_RECENT_STEPS, _RECENT_PILOTS = 12, 64  # that a low-rank fit is made from. Twelve are what the last fit has.


@pytree
class Metric:
    """A covariance F F^T. The `factor` F is lower triangular, or a vector that stands for a diagonal.

    A diagonal may come with a `low_rank` map L, and then F is their product, diag(factor) L.

    >>> jaxmc.extend.Metric(jnp.array([1.0, 3.0])).displace(jnp.ones((2, 1))).tolist()
    [[1.0], [3.0]]
    """

    factor: jax.Array
    low_rank: LowRank | None = None

    @staticmethod
    def of(scale: PyTree, space: Space) -> "Metric":
        """From standard deviations: one number, one for each coordinate, or a prefix of the position's tree."""
        size = space.dimension
        if isinstance(scale, Metric):
            if scale.factor.shape[-1] != size:
                raise ValueError(f"The kernel was tuned for {scale.factor.shape[-1]} coordinates, not {size}.")
            return jax.tree.map(lambda x: x.astype(space.dtype), scale)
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
        xp = namespace(self.factor)
        own = xp.log(xp.diagonal(self.factor) if self.dense else self.factor).sum()
        return own if self.low_rank is None else own + xp.log(self.low_rank.stretches).sum()

    def displace(self, z: jax.Array) -> jax.Array:
        """F z."""
        return _times(self.factor, z) if self.dense else self.factor[:, None] * self.stretch(z)

    def force(self, gradient: jax.Array) -> jax.Array:
        """F^T g, the gradient in the whitened frame."""
        return _times(self.factor.T, gradient) if self.dense else self.stretch(self.factor[:, None] * gradient)

    def whiten(self, offset: jax.Array) -> jax.Array:
        """The inverse of `displace`."""
        if self.dense:
            return linalg.solve(self.factor, offset, lower=True)
        return self.stretch(offset / self.factor[:, None], -1)

    def stretch(self, z: jax.Array, power: int = 1) -> jax.Array:
        """By that power of the low-rank map, if there is one."""
        return z if self.low_rank is None else self.low_rank.times(z, power)

    def inverse(self) -> "Metric":
        """Of a dense metric: the one whose `displace` is this one's `whiten`.

        It solves X F = I, not F X = I, which would round a whitened vector up to several times worse.
        """
        identity = namespace(self.factor).eye(self.dimension, dtype=self.factor.dtype)
        return Metric(linalg.solve(self.factor.T, identity).T)


def _times(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    """A product this small is quicker fused than as a library call."""
    return (matrix[..., None] * columns).sum(1) if len(matrix) * columns.size <= 1024 else matmul(matrix, columns)


def contrasts(values: jax.Array, lag: jax.Array, periods: Any = None) -> jax.Array:
    """Differences between chains `lag` apart. They have the population's covariance, and need no mean."""
    return shortest(values - namespace(values).roll(values, lag, -1), periods) * math.sqrt(0.5)


def misfit(coordinates: Any, gradient: Any) -> Any:
    """The share of each coordinate's variance across chains that is not linear in its gradient.

    For a Gaussian coordinate that is independent of the rest it is zero, however few the chains.
    """
    x, g = (y - y.mean(-1, keepdims=True) for y in (coordinates, gradient))
    return 1 - namespace(x, g).nan_to_num((x * g).sum(-1) ** 2 / (x**2).sum(-1) / (g**2).sum(-1))


def winsorized(*differences: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The differences, with outliers shrunk and those that are not finite zeroed, and how many are left."""
    xp = namespace(differences)
    sizes = xp.stack([(x * x).sum(0) for x in differences])
    usable = xp.isfinite(sizes).all(0) & (sizes[0] > 0)
    typical = xp.exp(mean_where(xp.log(sizes), usable & (sizes > 0), 1))[:, None]
    shrink = xp.max(sizes / (25 * typical), 0, where=sizes > 0, initial=1) ** -0.5
    return [xp.where(usable, x * shrink, 0) for x in differences], usable.sum().astype(sizes.dtype)


@pytree
class Scatter:
    """Sums of squares in the whitened frame since the last fit: of positions, and then of any gradients."""

    squares: jax.Array
    count: jax.Array
    recent: tuple[jax.Array, ...] | None = None  # for a low-rank metric, the differences of each step, the latest first

    @staticmethod
    def empty(metric: Metric, gradients: bool) -> "Scatter":
        dtype, recent = metric.factor.dtype, None
        if metric.low_rank is not None:
            recent = (jnp.zeros((2, metric.dimension, _RECENT_PILOTS), dtype),) * _RECENT_STEPS
        return Scatter(jnp.zeros((1 + gradients, *metric.factor.shape), dtype), jnp.zeros((), dtype), recent)

    def add(self, differences: list[jax.Array], count: jax.Array) -> "Scatter":
        x = namespace(differences).stack(differences)
        squares = matmul(x, x.mT) if self.squares.ndim == 3 else (x * x).sum(-1)
        recent = self.recent and (x[..., :_RECENT_PILOTS], *self.recent[:-1])
        return Scatter(self.squares + squares, self.count + count, recent)

    def refit(self, metric: Metric, independent: Any) -> Metric:
        """The metric S that solves S Cov(gradient) S = Cov(position), or without gradients the covariance itself.

        This minimises the Fisher divergence from a standard normal (Seyboldt et al., nutpie). Correlations are shrunk
        towards those of the present metric, the more so the fewer `independent` draws there are.
        """
        xp = namespace(self.squares)
        new = self._refit(metric, independent) if metric.low_rank is None else self._with_low_rank(metric)
        sound = xp.abs(new.factor).max() < np.finfo(metric.factor.dtype).max ** 0.6
        return jax.tree.map(lambda a, b: xp.where(sound, a, b), new, metric)

    def _refit(self, metric: Metric, independent: Any) -> Metric:
        xp, covariances = namespace(self.squares), self.squares / self.count
        variances = xp.diagonal(covariances, 0, 1, 2) if metric.dense else covariances
        x, g = variances[0], _floored(*variances) if len(variances) == 2 else None
        factor = metric.factor * xp.clip(xp.sqrt(x) if g is None else (x / g) ** 0.25, 1 / _MOST_CHANGE, _MOST_CHANGE)
        if not metric.dense:
            return Metric(factor)
        shrink = (0.02 + len(x) / independent) * xp.eye(len(x), dtype=x.dtype)
        shape = covariances[0] * xp.outer(x**-0.5, x**-0.5) + shrink
        if g is not None:
            root = xp.sqrt(xp.sqrt(x) * xp.sqrt(g))
            root = xp.minimum(root / root.min(), 4)  # far from the target, any more would swamp the eigenvalues
            stiffness = covariances[1] * xp.outer(g**-0.5, g**-0.5) + xp.diag(1 - variances[1] / g) + shrink
            shape = linalg.geometric_mean(shape * xp.outer(root, root), stiffness * xp.outer(root, root))
        else:
            shape /= 1 + shrink[0, 0]
        return Metric(matmul(factor, linalg.cholesky(shape)))

    def _with_low_rank(self, old: Any) -> Metric:
        """The diagonal and the low-rank map are fitted in turn, twice, since strong directions distort the diagonal.

        They start from no map. Otherwise each could go on undoing the other along a single coordinate.
        """
        xp, new = namespace(self.squares), Metric(np.ones(old.dimension, old.factor.dtype))
        x, g = xp.concatenate(self.recent, -1)
        unit = xp.maximum((x != 0).any(0).sum(), 1).astype(x.dtype) ** -0.5
        x, g = old.stretch(x * unit), old.stretch(g * unit, -1)
        for limit in (_MOST_CHANGE, 2):
            spread, force = ((y * y).sum(-1) for y in (new.whiten(x), new.force(g)))
            scale = new.factor * xp.clip((spread / _floored(spread, force)) ** 0.25, 1 / limit, limit)
            new = Metric(scale, LowRank.fit(x / scale[:, None], g * scale[:, None], len(old.low_rank.stretches)))
        return Metric(old.factor * new.factor, new.low_rank)


def _floored(position: jax.Array, gradient: jax.Array) -> jax.Array:
    """The variance of a gradient. Var(x) Var(g) >= 1 for a smooth density, and this gives a flat one a scale too."""
    return namespace(position).maximum(gradient, 0.25 / position)
