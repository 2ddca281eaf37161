"""Direct sampling of any one-dimensional density, by numerical inversion of its CDF."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import stopped, vanish
from jaxmc.core.errors import happened
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.precision import check_limits, check_precision
from jaxmc.core.target import trace_density
from jaxmc.core.traced import Traced, as_args
from jaxmc.core.tree import nan_where, pytree
from jaxmc.distributions.alias import AliasTable, as_counts
from jaxmc.distributions.base import as_floats, as_shape, supported
from jaxmc.distributions.mesh import find_knots, log_mass_beyond
from jaxmc.random.noise import Noise, Shape, seed


@pytree
class Table:
    """Cells with their exact share of the mass, within each of which the density is linear."""

    knots: jax.Array
    masses: jax.Array
    tilts: jax.Array  # at a fraction t across a cell, the density is proportional to 1 + tilt (2 t - 1)
    below: jax.Array  # the mass before each cell
    log_normalizer: jax.Array
    error: jax.Array

    def place(self, cell: jax.Array, share: jax.Array) -> jax.Array:
        """The point that has `share` of its cell's mass before it."""
        tilt, left = self.tilts[cell], self.knots[cell]
        return left + (self.knots[cell + 1] - left) * 2 * share / (
            1 - tilt + jnp.sqrt((1 - tilt) ** 2 + 4 * tilt * share)
        )


@jax.tree_util.register_pytree_node_class
class InverseCDF:
    """The distribution on (`lower`, `upper`) whose unnormalised log-density is `logdensity(x, *args)`.

    The bounds may be infinite. The mass is found by an adaptive search, and `error` estimates the largest error of
    the CDF. A density that cannot be resolved to `tolerance` raises `ValueError`, or under `jit` gives NaN. NaN
    counts as zero density. Draws, `cdf` and `quantile` are differentiable in the density's parameters and the bounds.

    >>> peak = dist.InverseCDF(lambda x: -0.5 * (x - 500.0) ** 2, -jnp.inf, jnp.inf)
    >>> round(float(peak.quantile(0.975)), 2), bool(peak.error < 1e-4)
    (501.96, True)
    """

    @standard_numerics()
    def __init__(
        self,
        logdensity: Callable[..., Any],
        lower: Any,
        upper: Any,
        *,
        args: tuple[Any, ...] = (),
        tolerance: float = 1e-3,
    ) -> None:
        check_limits(lower, upper)
        self.lower, self.upper = as_floats(lower, upper)
        if self.lower.shape or self.upper.shape or happened(~(self.lower < self.upper)):
            raise ValueError(f"InverseCDF needs scalar bounds with lower < upper, not {lower} and {upper}.")
        self._density = trace_density(logdensity, self.lower, as_args(args))
        parts = self._density, self.lower, self.upper
        mesh = *_search(*stopped(parts)), tolerance

        def points() -> jax.Array:
            return _quantile(
                _tabulate(*stopped(parts), *mesh), jnp.linspace(0.001, 0.999, MAX_POINTS, dtype=mesh[0].dtype)
            )

        self._table = alarmed(_tabulate(*parts, *mesh), jump_alarm(_moved, parts, points))
        rounded = check_precision(self._density, logdensity, args, lambda: (points(),), "logdensity")
        if is_traced(rounded):
            self._table = nan_where(rounded, self._table)
        if happened(~(self.error <= tolerance)):
            raise ValueError(_complaint(float(self.error), tolerance))

    @property
    def error(self) -> jax.Array:
        return stopped(self._table.error)

    @property
    def log_normalizer(self) -> jax.Array:
        """The log of the integral of the unnormalised density."""
        return self._table.log_normalizer

    def sample(self, key: jax.Array, sample_shape: int | Shape = ()) -> jax.Array:
        return _sample(self._table, seed(key), as_shape(sample_shape))

    @standard_numerics()
    def log_prob(self, x: Any) -> jax.Array:
        x = jnp.asarray(x, self.lower.dtype)
        safe = stopped(self._table.knots[jnp.argmax(self._table.masses)])
        inside = (x >= self.lower) & (x <= self.upper)
        return supported(inside, x, safe, functools.partial(_evaluate, self._density)) - self.log_normalizer

    def cdf(self, x: Any) -> jax.Array:
        return _cdf(self._table, jnp.asarray(x, self.lower.dtype))

    @standard_numerics()
    def quantile(self, p: Any) -> jax.Array:
        p = jnp.asarray(p, self.lower.dtype)
        inner = _quantile(self._table, jnp.where((p > 0) & (p < 1), p, 0.5))
        return jnp.select([p == 0, p == 1, (p > 0) & (p < 1)], [self.lower, self.upper, inner], jnp.nan)

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.lower, self.upper, self._density, self._table), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "InverseCDF":
        self = object.__new__(cls)
        self.lower, self.upper, self._density, self._table = children
        return self


def _complaint(error: float, tolerance: float) -> str:
    if math.isnan(error):
        return (
            "InverseCDF found no mass: the log-density was -inf or NaN wherever it looked, or +inf. Narrow the bounds."
        )
    if math.isinf(error):
        return "The density has no finite integral: it does not decay, or has a pole that is not integrable."
    return (
        f"InverseCDF cannot resolve this density: the CDF may be off by {error:.2g}, and the tolerance is "
        f"{tolerance:g}. Narrow the bounds, move a peak or a pole to 0 where floats are dense, or use float64."
    )


def _evaluate(density: Traced, x: jax.Array) -> jax.Array:
    logs = jax.lax.map(density, x.ravel(), batch_size=max(1, 2**22 // density.width)).reshape(x.shape).astype(x.dtype)
    return jnp.where(jnp.isnan(logs), -jnp.inf, logs)


def _follow(x: jax.Array, lower: jax.Array, upper: jax.Array, still: Any) -> jax.Array:
    """`x`, carried along as the finite bounds move away from `still`."""
    finite = jnp.isfinite(still[0]), jnp.isfinite(still[1])
    a, b = (jnp.where(ok, new - old, 0) for ok, new, old in zip(finite, (lower, upper), still, strict=True))
    share = jnp.where(finite[0] & finite[1], (x - still[0]) / (still[1] - still[0]), finite[1])
    return x + (1 - share) * a + share * b


def _moved(parts: Any, still: Any, x: jax.Array) -> tuple[jax.Array, None]:
    return parts[0](_follow(x, parts[1], parts[2], still[1:])), None


@compiled(quick=True)
def _search(density: Traced, lower: jax.Array, upper: jax.Array) -> tuple[jax.Array, jax.Array]:
    return find_knots(functools.partial(_evaluate, density), lower, upper)


@compiled(quick=True)
def _tabulate(
    density: Traced, lower: jax.Array, upper: jax.Array, knots: jax.Array, log_error: Any, tolerance: Any
) -> Table:
    still, fixed = stopped((lower, upper)), functools.partial(_evaluate, stopped(density))
    nodes = jnp.stack([knots[:-1], knots[:-1] + jnp.diff(knots) / 2, knots[1:]])
    logs = fixed(nodes)
    top = logs.max()
    # Derivatives come only from where there is mass: elsewhere they may be NaN.
    live = logs > top - 80
    moving = _follow(jnp.where(live, nodes, nodes.ravel()[logs.argmax()]), lower, upper, still)
    p = jnp.where(live, jnp.exp(logs - top + vanish(_evaluate(density, moving))), 0)
    span = jnp.where(jnp.isfinite(still[1] - still[0]), upper - lower, 1)
    stretch = jnp.exp(vanish(jnp.log(span)))
    masses = jnp.diff(knots) * (p[0] + 4 * p[1] + p[2]) / 6
    beyond = jnp.exp(jnp.stack([log_mass_beyond(fixed, knots[-i], still[i], knots[i - 1]) for i in (0, 1)]) - top)
    near = jnp.isfinite(jnp.stack(still))  # mass within rounding of a bound is drawn at the bound
    masses = masses.at[jnp.array([0, -1])].add(jnp.where(near, beyond, 0))
    total = masses.sum()
    rounding = jnp.finfo(top.dtype).eps * (4 + jnp.abs(top) / 8)
    error = (jnp.exp(log_error - top) + beyond.sum()) / total + rounding
    error = jnp.where(jnp.isposinf(beyond).any(), jnp.inf, error)
    masses = masses / total
    ends = p[0] + p[2]
    unit = 1 / stopped(jnp.where(ends > 1e-18, ends, 1))  # so that powers of it in derivatives stay in range
    tilts = 0.9999 * ((p[2] - p[0]) * unit) / jnp.where(ends > 1e-18, ends * unit, 1)
    table = _follow(knots, lower, upper, still), masses, tilts, _before(masses), top + jnp.log(total * stretch)
    return Table(*nan_where(~(error <= tolerance), table), error)


def _before(masses: jax.Array) -> jax.Array:
    """The mass before each cell. Its derivative is summed from the nearer end, where it keeps its precision."""
    below, above = jnp.cumsum(masses) - masses, jnp.cumsum(masses[::-1])[::-1]
    return jax.lax.cummax(stopped(below)) + vanish(jnp.where(below < 0.5, below, -above))


@compiled(static=(2,))
def _sample(table: Table, key_bits: jax.Array, shape: Shape) -> jax.Array:
    # The cell and the share within it come from separate bits, so that both tails are resolved beyond 1e-7.
    noise = Noise.of(key_bits, math.prod(shape))
    cell = AliasTable.of(as_counts(stopped(table.masses))).draw(noise["cell"])
    share, mass = noise["share"].uniform((), table.knots.dtype), table.masses[cell]
    return table.place(cell, share + vanish((share * stopped(mass) - vanish(table.below)[cell]) / mass)).reshape(shape)


@compiled(quick=True)
def _quantile(table: Table, p: jax.Array) -> jax.Array:
    occupied = jax.lax.cummax(jnp.where(table.masses > 0, jnp.arange(len(table.masses)), 0))
    cell = occupied[jnp.searchsorted(table.below, p, side="right") - 1]
    share = (p - table.below[cell]) / table.masses[cell]
    return table.place(cell, jnp.clip(stopped(share), 0, 1) + vanish(share))


@compiled(quick=True)
def _cdf(table: Table, x: jax.Array) -> jax.Array:
    inside = (x >= table.knots[0]) & (x < table.knots[-1])
    safe = jnp.where(inside, x, table.knots[0])
    cell = jnp.searchsorted(table.knots, safe, side="right") - 1
    t = (safe - table.knots[cell]) / (table.knots[cell + 1] - table.knots[cell])
    value = table.below[cell] + table.masses[cell] * t * (1 + table.tilts[cell] * (t - 1))
    outside = jnp.where(jnp.isnan(x + table.log_normalizer), jnp.nan, x >= table.knots[-1])
    return jnp.where(inside, jnp.where(value > 1, 1, value), outside)
