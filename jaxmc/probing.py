"""The few of a sampler's `Draws` at which its functions are examined, for rounding and for moving boundaries."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc.core.jumps import MAX_POINTS
from jaxmc.core.layout import stack_rows
from jaxmc.core.precision import NUM_POINTS
from jaxmc.core.target import Model
from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import Traced
from jaxmc.core.tree import (
    PyTree,
    chains_last,
    is_float,
    matmul,
    repeat_chains,
    take_chains,
)

_EXTREMES = MAX_POINTS // 8  # at each end, of the entries and again of f
_NEAR = 16  # times its move: how near to a declared bound a draw may be shut out by a copy of that bound


def moved_integrand(parameters: tuple[Model | None, Traced], still: Any, point: PyTree) -> PyTree:
    """For `jump_alarm`: the log-density and f at a draw that follows any declared bounds."""
    model, f = parameters
    if model is None or model.density is None:
        return None, f(point)
    old, space = repeat_chains(point, 1), still[0].space
    point = take_chains(model.space.follow(old, space)[0], 0)
    # A declared bound and its copy inside the density move apart here, as separate leaves. That is no jump.
    further = (jax.tree.map(lambda a, b, k=k: b + k * (a - b), model.space, space) for k in (-_NEAR, _NEAR))
    declared, density = ~jnp.all(jnp.stack([moved.contains(old) for moved in further])), model.density(point)
    return jnp.where(declared & ~(density > -jnp.inf), jnp.inf, density), f(point)


def _spread(draws: Any, count: int) -> jax.Array:
    """The flat indices of draws from all chains and times."""
    chains, length = draws.packs[0].shape[:2]
    count = min(count, chains * length)
    return jnp.arange(count) % chains * length + jnp.arange(count) // chains * (length // math.ceil(count / chains))


def _take(draws: Any, index: jax.Array) -> PyTree:
    """The draws at flat indices, on a leading axis, with the heaviest in place of any that has no weight."""
    if draws.log_weights is not None:
        index = jnp.where(draws.log_weights.ravel()[index] > -jnp.inf, index, draws.log_weights.argmax())
    return draws.layout.unpack([pack[jnp.divmod(index, pack.shape[1])] for pack in draws.packs])


def by_weight(log_weights: jax.Array, count: int) -> jax.Array:
    """Flat indices, by systematic resampling."""
    totals = jnp.cumsum(jax.nn.softmax(log_weights.ravel()))
    return jnp.searchsorted(totals, (jnp.arange(count, dtype=totals.dtype) + 0.5) / count * totals[-1])


@compiled(quick=True)
def typical_points(draws: Any) -> PyTree:
    """Spread through the draws, by their weights."""
    weighted = draws.log_weights is not None
    return _take(draws, by_weight(draws.log_weights, NUM_POINTS) if weighted else _spread(draws, NUM_POINTS))


@compiled(quick=True, static=(2,))
def boundary_points(draws: Any, f: Traced, size: int) -> PyTree:
    """Half are spread through the draws. The others are extreme in an entry or in `f`, since a boundary may be rare."""
    flat = [pack.reshape(-1, pack.shape[-1]) for pack in draws.packs]

    def summed(points: PyTree) -> jax.Array:
        values = (y.real.reshape(-1, y.shape[-1]) for y in jax.tree.leaves(f.over_chains(points)))
        return stack_rows([matmul(np.linspace(1, 2, len(y), dtype=y.dtype), y) for y in values])

    def extremes(columns: jax.Array) -> jax.Array:
        columns = columns[:, :: -(-columns.shape[1] // _EXTREMES)]
        runs = min(_EXTREMES // columns.shape[1], len(columns))
        length = len(columns) // runs
        both = jnp.stack([columns, -columns], 1)
        if draws.log_weights is not None:
            both = jnp.where(draws.log_weights.reshape(-1, 1, 1) > -jnp.inf, both, -jnp.inf)
        return (both[: runs * length].reshape(runs, length, -1).argmax(1) + length * np.arange(runs)[:, None]).ravel()

    tables = [pack for pack in flat if is_float(pack)]
    if jax.tree.leaves(f.output):
        tables.append(Tiling(size).map(summed, chains_last(draws.layout.unpack(flat))).T)
    return _take(draws, jnp.concatenate([_spread(draws, MAX_POINTS // 2), *map(extremes, tables)]))
