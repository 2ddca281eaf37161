"""The few numbers of each chain by which convergence is judged, and their running means."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.circle import unwrap
from jaxmc.core.layout import real_parts, stack_rows
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, is_float, matmul, namespace, pytree
from jaxmc.random.noise import Noise

_POOLED = 8  # the rows of a larger discrete leaf


@dataclasses.dataclass(frozen=True)
class Monitored:
    """The rows that are monitored: the `free` leaves unconstrained, other floats, pooled discrete leaves, and last
    the log-density.
    """

    space: Space
    free: tuple[int, ...]

    def rows(self, value: PyTree, height: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        """Periodic rows are unwrapped around their `centre`, or else around the chains' circular mean."""
        leaves, part = jax.tree.leaves(value), self.space.part(list(self.free))
        rows = [part.space.unconstrain(part.get(value))] if self.free else []
        for i, floating in self._others:
            parts = real_parts(leaves[i], -2)
            rows.append(parts if floating else _pool(parts))
        dtype = jnp.result_type(self.space.dtype, height)
        return unwrap(stack_rows([row.astype(dtype) for row in (*rows, height)]), self.periods, centre)

    @property
    def periods(self) -> jax.Array | None:
        if not self.space.is_periodic:
            return None
        periods = self.space.periods_of([(i, shape) for i, shape, _ in self._blocks])
        return namespace(periods).pad(periods, (0, 1), constant_values=np.inf)

    @property
    def floating(self) -> np.ndarray:
        """Which rows are entries of floating leaves."""
        return np.concatenate([np.full(math.prod(shape), floating) for _, shape, floating in self._blocks] + [[False]])

    @property
    def sizes(self) -> list[tuple[str, int]]:
        """Each leaf's name and number of rows, in their order."""
        return [(self.space.layout.names[i], math.prod(shape)) for i, shape, _ in self._blocks]

    def label(self, row: int) -> str:
        for i, shape, _ in self._blocks:
            if row < math.prod(shape):
                layout = self.space.layout
                whole = shape == layout.real.shapes[i]
                return f"'{layout.label(i, np.unravel_index(row, shape)) if whole else layout.names[i]}'"
            row -= math.prod(shape)
        return "the log-density"

    @property
    def _others(self) -> list[tuple[int, bool]]:
        leaves = jax.tree.leaves(self.space.layout.real.example())
        return [(i, is_float(leaf)) for i, leaf in enumerate(leaves) if i not in self.free]

    @property
    def _blocks(self) -> list[tuple[int, tuple[int, ...], bool]]:
        shapes, free_shapes = self.space.layout.real.shapes, self.space.free_shapes
        others = [(i, shapes[i] if ok or math.prod(shapes[i]) <= _POOLED else (_POOLED,), ok) for i, ok in self._others]
        return [(i, free_shapes[i], True) for i in self.free] + others


def _pool(leaf: jax.Array) -> jax.Array:
    """The sum and a few fixed random projections: single rare entries would raise false alarms."""
    flat = leaf.reshape(-1, leaf.shape[-1]).astype(jnp.float32)
    if len(flat) <= _POOLED:
        return flat
    weights = Noise.of(jnp.zeros(2, jnp.uint32), len(flat)).normal((_POOLED,))
    return matmul(weights.at[0].set(1), flat)


@pytree
class Monitor:
    """Running moments of each row's log(1 + |z|), with z's sign and without: scores that survive any tail."""

    centre: jax.Array
    scale: jax.Array
    counts: jax.Array  # observations in each half of the run
    means: tuple[jax.Array, jax.Array]  # for each half: (score, row, chain)
    squares: jax.Array  # (score, row, chain): about each half's mean
    beyond: jax.Array  # (2, row, chain): observations with |z| over 5, and over 15
    _shared = ("centre", "scale", "counts")

    @staticmethod
    def calibrate(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A centre and a scale for each row, from the quartiles of some chains."""
        seen = jnp.sort(rows[:, :128], -1)
        low, centre, high = (seen[:, k * seen.shape[1] // 4] for k in (1, 2, 3))
        scale = jnp.where(high > low, (high - low) / 1.35, seen[:, -1] - seen[:, 0])
        return centre, jnp.where(scale > 0, scale, 1)

    @staticmethod
    def empty(num_chains: int, centre: jax.Array, scale: jax.Array) -> "Monitor":
        zeros = jnp.zeros((2, len(centre), num_chains), centre.dtype)
        return Monitor(centre, scale, jnp.zeros(2, centre.dtype), (zeros, zeros), zeros, zeros)

    @property
    def peak(self) -> jax.Array:
        """A log-density that few draws exceed."""
        return self.centre[-1] + 1.5 * self.scale[-1]

    def observe(self, rows: jax.Array, late: jax.Array) -> "Monitor":
        z = (rows - self.centre[:, None]) / self.scale[:, None]
        size = jnp.log1p(jnp.abs(z))
        scores = jnp.where(np.arange(2)[:, None, None] == 0, jnp.copysign(size, z), size)
        now = np.arange(2) == late
        counts, (first, second) = self.counts + now, self.means
        shares = now / jnp.maximum(counts, 1)
        squares = self.squares + (scores - jnp.where(late, second, first)) ** 2 * (1 - shares[0] - shares[1])
        means = first + shares[0] * (scores - first), second + shares[1] * (scores - second)
        beyond = self.beyond + (jnp.abs(z) > jnp.array([5, 15], z.dtype)[:, None, None])
        return Monitor(self.centre, self.scale, counts, means, squares, beyond)
