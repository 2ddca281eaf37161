"""The VEGAS map (Lepage 1978, 2021): on each axis, equally likely bins that crowd where the integrand is large."""

import jax
import jax.numpy as jnp

from jaxmc.core.tree import PyTree, matmul

_FLOOR = 0.01  # of the points on each axis stay spread evenly, in case something has been missed


def even_edges(dimension: int, bins: int, dtype: jnp.dtype) -> jax.Array:
    return jnp.broadcast_to(jnp.linspace(0, 1, bins + 1, dtype=dtype), (dimension, bins + 1))


def warp(edges: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The image of the points `u`, shaped `(dimension, point)`, and the Jacobian."""
    bins = edges.shape[1] - 1
    cell = _cells(edges, u)
    left, width = (x.ravel().at[cell].get(mode="promise_in_bounds") for x in (edges[:, :-1], jnp.diff(edges)))
    scaled = u * bins
    point = jnp.minimum(left + width * (scaled - jnp.floor(scaled)), 1 - jnp.finfo(u.dtype).epsneg)
    return point, jnp.prod(width * bins, 0)


def importance(edges: jax.Array, u: jax.Array, terms: PyTree) -> jax.Array:
    """Each bin's share of the squared `terms`, at Sobol points. Every component counts alike, whatever its size."""
    rows = jnp.concatenate([jnp.abs(x).reshape(-1, u.shape[1]) for x in jax.tree.leaves(terms)])
    squares = jnp.nan_to_num(rows / rows.max(1, keepdims=True)) ** 2
    weights = jnp.sum(squares / jnp.maximum(squares.sum(1, keepdims=True), 1), 0).astype(edges.dtype)
    empty, spread = jnp.zeros(edges[:, 1:].size, edges.dtype), jnp.broadcast_to(weights, u.shape)
    return empty.at[_cells(edges, u)].add(spread, mode="promise_in_bounds").reshape(len(edges), -1)


def refine(edges: jax.Array, shares: jax.Array, reach: jax.Array) -> jax.Array:
    """New edges that even out the root of the `shares`, after smoothing them over a fraction `reach` of the bins."""
    bins = shares.shape[1]
    place = jnp.arange(bins, dtype=edges.dtype)
    kernel = jnp.exp(-jnp.abs(place[:, None] - place) / (0.3 + reach * bins))
    weights = jnp.sqrt(matmul(shares, kernel / kernel.sum(0)))
    weights = (1 - _FLOOR) * weights / weights.sum(1, keepdims=True) + _FLOOR * jnp.diff(edges) + 0.1 / bins
    mass = jnp.cumulative_sum(weights, axis=1, include_initial=True)
    new = jax.vmap(jnp.interp, (None, 0, 0))(
        jnp.linspace(0, 1, bins + 1, dtype=edges.dtype), mass / mass[:, -1:], edges
    )
    return jnp.where(jnp.isfinite(new).all(), new.at[:, 0].set(0).at[:, -1].set(1), edges)


def _cells(edges: jax.Array, u: jax.Array) -> jax.Array:
    bins = edges.shape[1] - 1  # a power of two, so that u * bins is exact
    return (u * bins).astype(jnp.int32) + bins * jnp.arange(len(edges), dtype=jnp.int32)[:, None]
