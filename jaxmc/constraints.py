"""Supports for the leaves of a position. Kernels move in unconstrained space, and the Jacobians are added for you.

>>> normal = lambda p: -0.5 * jnp.sum(p["sigma"] ** 2)
>>> run = jaxmc.sample(key, normal, {"sigma": 1.0}, constraints={"sigma": jaxmc.constraints.positive})
>>> bool((run.draws["sigma"] > 0).all())
True
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.precision import SHIFT, check_limits
from jaxmc.core.space import Constraint
from jaxmc.core.tree import pytree

__all__ = [
    "corr_cholesky",
    "greater_than",
    "interval",
    "less_than",
    "ordered",
    "periodic",
    "positive",
    "positive_definite",
    "simplex",
]

Shape = tuple[int, ...]


@pytree
class _Range(Constraint):
    """Each entry between two bounds, of which one may be None."""

    lower: Any
    upper: Any
    elementwise = True

    def free_shape(self, shape: Shape) -> Shape:
        if any(np.broadcast_shapes(jnp.shape(bound), shape) != shape for bound in jax.tree.leaves(self)):
            raise ValueError("its bounds are larger than the leaf.")
        return shape

    def follow(self, value: jax.Array, still: Any) -> tuple[jax.Array, jax.Array]:
        (lower, upper), (old_lower, old_upper) = self._bounds(value), still._bounds(value)
        if upper is None or lower is None:
            return super().follow(value + (lower - old_lower if upper is None else upper - old_upper), still)
        share = (value - old_lower) / (old_upper - old_lower)
        moved = value + ((1 - share) * (lower - old_lower) + share * (upper - old_upper))
        return moved, jnp.broadcast_to(jnp.log(upper - lower), value.shape)

    def _bounds(self, like: jax.Array) -> tuple[Any, Any]:
        return jax.tree.map(lambda bound: jnp.asarray(bound, like.dtype)[..., None], (self.lower, self.upper))


@pytree
class Bounded(_Range):
    """Each entry between its bounds, by a logistic map, or by an exponential where one bound is infinite.

    >>> supports = {"sigma": jaxmc.constraints.positive}
    """

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        lower, upper = self._bounds(free)
        if upper is None:
            return lower + jnp.exp(free), free
        if lower is None:
            return upper - jnp.exp(free), free
        # Measure from the nearer bound, so that precision is kept at both.
        away = jnp.where(free < 0, free, -free)
        gap = (upper - lower) * jax.nn.sigmoid(away)
        return jnp.where(free < 0, lower + gap, upper - gap), jnp.log(upper - lower) + away - 2 * jnp.log1p(
            jnp.exp(away)
        )

    def unconstrain(self, value: jax.Array) -> jax.Array:
        lower, upper = self._bounds(value)
        if upper is None or lower is None:
            return jnp.log(value - lower if upper is None else upper - value)
        return jnp.log(value - lower) - jnp.log(upper - value)

    def contains(self, value: jax.Array) -> jax.Array:
        lower, upper = self._bounds(value)
        return (value > (-jnp.inf if lower is None else lower)) & (value < (jnp.inf if upper is None else upper))


@pytree
class AroundZero(Bounded):
    """Bounds that may lie either side of zero. The map is then shifted so as to take 0 to 0.

    Floats are densest there, so that a value is as precise as with no bounds, however far off they are.

    >>> coefficient = jaxmc.constraints.interval(-1e6, 1e6)
    """

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        around, below, above = self._room(free)
        value, terms = super().constrain(free + self.origin(free), shape)
        small = jnp.clip(free, -2, 2)
        if below is None or above is None:
            central = below * jnp.expm1(small) if above is None else -above * jnp.expm1(small)
        else:
            central = jnp.expm1(small) / (1 / below + jnp.exp(small) / above)
        return jnp.where(around & (jnp.abs(free) < 1), central, value), terms

    def unconstrain(self, value: jax.Array) -> jax.Array:
        around, below, above = self._room(value)
        rise, fall = (0 if room is None else jnp.log1p(sign * value / room) for sign, room in ((1, below), (-1, above)))
        central, outer = fall if below is None else rise - fall, super().unconstrain(value) - self.origin(value)
        return jnp.where(around & (jnp.abs(outer) < 1), central, outer)

    def origin(self, like: jax.Array) -> jax.Array:
        """The shift: where the map of `Bounded` has zero."""
        _, below, above = self._room(like)
        if below is None or above is None:
            return jnp.log(below if above is None else above)
        return jnp.log(below) - jnp.log(above)

    def _room(self, like: jax.Array) -> tuple[Any, Any, Any]:
        """Which entries have zero inside, and its distance from each bound there is, or 1 in the others."""
        lower, upper = self._bounds(like)
        around = (True if lower is None else lower < 0) & (True if upper is None else upper > 0)
        below, above = jax.tree.map(lambda bound: jnp.where(around, jnp.abs(bound), 1), (lower, upper))
        return around, below, above


@pytree
class Periodic(_Range):
    """Each entry on a circle, by x - P floor((x - lower) / P) with P the period. That has no Jacobian.

    >>> angle = jaxmc.constraints.periodic(-jnp.pi, jnp.pi)
    """

    @property
    def period(self) -> Any:
        return self.upper - self.lower

    def wrap(self, value: jax.Array) -> jax.Array:
        lower, upper = self._bounds(value)
        wrapped = value - (upper - lower) * jnp.floor((value - lower) * (1 / (upper - lower)))
        # Rounding can leave a value just outside either end, and both are the same point.
        return jnp.where((wrapped < lower) | (wrapped >= upper), lower, wrapped)

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        return self.wrap(free), jnp.zeros(free.shape[-1], free.dtype)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return value

    def contains(self, value: jax.Array) -> jax.Array:
        lower, upper = self._bounds(value)
        return (value >= lower) & (value < upper)


@pytree
class Simplex(Constraint):
    """Positive entries that sum to one along the last axis: the softmax of coordinates that sum to zero.

    >>> init, supports = {"weights": jnp.ones(3) / 3}, {"weights": jaxmc.constraints.simplex}
    """

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError("a simplex needs a last axis of at least 2.")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        # An orthonormal basis of the plane, so that no entry is special.
        root, total = shape[-1] ** 0.5, free.sum(-2, keepdims=True)
        log_value = jax.nn.log_softmax(jnp.concatenate([free - total / (root * (root + 1)), -total / root], -2), -2)
        return jnp.exp(log_value), log_value + math.log(root) / shape[-1]

    def unconstrain(self, value: jax.Array) -> jax.Array:
        centred = jnp.log(value) - jnp.log(value).mean(-2, keepdims=True)
        return centred[..., :-1, :] - centred[..., -1:, :] / (value.shape[-2] ** 0.5 + 1)

    def contains(self, value: jax.Array) -> jax.Array:
        return (value > 0) & (jnp.abs(value.sum(-2, keepdims=True) - 1) < 1e-3)


@pytree
class Ordered(Constraint):
    """Increasing along the last axis: the first entry, and the logs of the gaps.

    >>> init, supports = {"cuts": jnp.arange(3.0)}, {"cuts": jaxmc.constraints.ordered}
    """

    def free_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("an ordered leaf needs an axis.")
        return shape

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        gaps = free[..., 1:, :]
        return jnp.cumsum(jnp.concatenate([free[..., :1, :], jnp.exp(gaps)], -2), -2), gaps

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1, :], jnp.log(jnp.diff(value, axis=-2))], -2)

    def contains(self, value: jax.Array) -> jax.Array:
        return (jnp.diff(value, axis=-2) > 0) & jnp.isfinite(value[..., 1:, :])


@pytree
class CorrCholesky(Constraint):
    """The Cholesky factor of a correlation matrix: the rows of a unit lower-triangular matrix, scaled to length one.

    Densities are with respect to the entries below the diagonal, as in Stan and NumPyro.

    >>> init, supports = {"factor": jnp.eye(3)}, {"factor": jaxmc.constraints.corr_cholesky}
    """

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
            raise ValueError("a Cholesky factor is a square matrix of at least 2 rows.")
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        size, matrix = shape[-1], _unit_lower(free, shape)
        norms = jnp.sqrt(jnp.sum(matrix**2, -2))
        terms = [jnp.log(jnp.cosh(free)), -(jnp.arange(size, dtype=free.dtype)[:, None] + 2) * jnp.log(norms)]
        return matrix / norms[..., None, :], jnp.concatenate(terms, -2)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return _below_unit_diagonal(value)

    def contains(self, value: jax.Array) -> jax.Array:
        row, column = np.indices(value.shape[-3:-1])[..., None]
        shaped = jnp.where(row == column, value > 0, (row > column) | (value == 0))
        return shaped & (jnp.abs(jnp.sum(value**2, -2, keepdims=True) - 1) < 1e-3)


@pytree
class PositiveDefinite(Constraint):
    """A symmetric positive-definite matrix L L^T, where row i of L is exp(d_i) times a row with 1 on the diagonal.

    So the scale of each variable has one coordinate. For n rows, the Jacobian is 2^n exp((n + 1) sum(d)), times that of
    the entries below the diagonal. Densities are with respect to the lower triangle, as the Wishart's is.

    >>> init, supports = {"covariance": jnp.eye(3)}, {"covariance": jaxmc.constraints.positive_definite}
    """

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError("a positive-definite matrix is square in its last two axes.")
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def constrain(self, free: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
        size = shape[-1]
        logs, below = free[..., :size, :], free[..., size:, :]
        unit = _unit_lower(below, shape)
        factor = unit * jnp.exp(logs)[..., None, :]
        # In a longer row the diagonal is lost to rounding, and a log-density would see a singular matrix.
        logs = jnp.where(jnp.sum(unit**2, -2) * jnp.finfo(free.dtype).eps < 1 / 8, logs, -jnp.inf)
        matrix = jnp.sum(factor[..., None, :, :] * factor[..., None, :, :, :], -2)
        return matrix, jnp.concatenate([(size + 1) * logs + math.log(2), jnp.log(jnp.cosh(below))], -2)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        factor, diagonal = _cholesky(value), np.arange(value.shape[-2])
        return jnp.concatenate([jnp.log(factor[..., diagonal, diagonal, :]), _below_unit_diagonal(factor)], -2)

    def contains(self, value: jax.Array) -> jax.Array:
        diagonal = np.arange(value.shape[-2])
        roots, pivots = (x[..., diagonal, diagonal, :] for x in (jnp.sqrt(jnp.abs(value)), _cholesky(value)))
        symmetric = jnp.abs(value - value.swapaxes(-2, -3)) < 1e-3 * roots[..., None, :] * roots[..., None, :, :]
        return symmetric & (pivots > 0)[..., None, :]

    def outward(self, shape: Shape) -> Any:
        """Shorter off the diagonal, where the steps of all entries add up to make the matrix singular."""
        size = shape[-1]
        return np.where(np.arange(self.free_shape(shape)[-1]) < size, 1, 1 / (2 * size))[:, None]


def _unit_lower(free: jax.Array, shape: Shape) -> jax.Array:
    """Lower-triangular matrices with ones on the diagonal, and below it sinh(free), for exponential tails."""
    rows, columns = np.tril_indices(shape[-1], -1)
    identity = jnp.broadcast_to(jnp.eye(shape[-1], dtype=free.dtype)[..., None], (*shape, free.shape[-1]))
    return identity.at[..., rows, columns, :].set(jnp.sinh(free))


def _below_unit_diagonal(factor: jax.Array) -> jax.Array:
    """The inverse of `_unit_lower`, whatever each row has been multiplied by."""
    rows, columns = np.tril_indices(factor.shape[-2], -1)
    return jnp.arcsinh(factor[..., rows, columns, :] / factor[..., rows, rows, :])


def _cholesky(matrix: jax.Array) -> jax.Array:
    """The lower triangle holds the factor, with a zero for any pivot that is not positive.

    It takes a column at a time for all chains at once, where LAPACK would be called for each chain.
    """

    def eliminate(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        pivot = rest[..., k, k, :][..., None, :]
        column = jnp.where(pivot > 0, rest[..., k, :] * jax.lax.rsqrt(jnp.abs(pivot)), 0)
        return rest - column[..., None, :] * column[..., None, :, :], column

    return jnp.moveaxis(jax.lax.scan(eliminate, matrix, jnp.arange(matrix.shape[-2]))[1], 0, -2)


def interval(lower: Any, upper: Any) -> Constraint:
    """Entries strictly between `lower` and `upper`, which broadcast against the leaf and can be differentiated.

    >>> fraction = jaxmc.constraints.interval(0.0, 1.0)
    """
    lower, upper = (bound if is_traced(bound) else np.asarray(bound, float) for bound in (lower, upper))
    if not is_traced((lower, upper)) and not np.all(lower < upper):
        raise ValueError(f"interval needs lower < upper, not {lower} and {upper}.")
    check_limits(lower, upper, SHIFT)
    bounds = [None if not is_traced(bound) and np.isinf(bound).all() else bound for bound in (lower, upper)]
    if all(bound is None for bound in bounds) or any(
        np.isinf(b).any() for b in bounds if b is not None and not is_traced(b)
    ):
        raise ValueError("Each bound must be finite in every entry or in none, and one must be finite. Split the leaf.")
    around_zero = (is_traced(lower) or (lower < 0).any()) and (is_traced(upper) or (upper > 0).any())
    return (AroundZero if around_zero else Bounded)(*bounds)


def periodic(low: Any, high: Any) -> Constraint:
    """Entries in [`low`, `high`) whose two ends are one point: angles, or places in a periodic box.

    The bounds broadcast against the leaf, and can be differentiated. The log-density sees only values in that range.

    >>> angle = jaxmc.constraints.periodic(-jnp.pi, jnp.pi)
    >>> run = jaxmc.sample(key, lambda x: 20 * jnp.cos(x - 3.1), 3.0, constraints=angle)
    >>> round(run.summary()["x"]["mean"], 1), round(float(run.expectation(lambda x: x < 0).value), 1)
    (3.1, 0.4)
    """
    low, high = (jnp.asarray(bound) if is_traced(bound) else np.asarray(bound, float) for bound in (low, high))
    finite = all(is_traced(bound) or np.isfinite(bound).all() for bound in (low, high))
    if not finite or not (is_traced((low, high)) or np.all(low < high)):
        raise ValueError(f"periodic needs finite bounds with low < high, not {low} and {high}.")
    check_limits(low, high, SHIFT)
    return Periodic(low, high)


def greater_than(lower: Any) -> Constraint:
    """Entries strictly above `lower`.

    >>> degrees_of_freedom = jaxmc.constraints.greater_than(2.0)
    """
    return interval(lower, np.inf)


def less_than(upper: Any) -> Constraint:
    """Entries strictly below `upper`.

    >>> negative = jaxmc.constraints.less_than(0.0)
    """
    return interval(-np.inf, upper)


positive = greater_than(0.0)
simplex = Simplex()
ordered = Ordered()
corr_cholesky = CorrCholesky()
positive_definite = PositiveDefinite()
