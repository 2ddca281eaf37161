"""The VEGAS map (Lepage 1978, 2021): on each axis, equally likely bins that crowd where the integrand is large.

It suits one peak, so each peak has a map of its own, its channel. The bins are laid along t = asinh((x - centre) /
width), in which power tails and a pole at the centre both fall off exponentially. A quadratic B-spline through them
gives a continuous Jacobian, which Sobol points repay.

Arrays have axes `(dimension, channel, ...)`, and points `(dimension, replicate, chunk, point)`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import matmul, pytree
from jaxmc.independent.peaks import Height
from jaxmc.independent.points import unsigned

RUNGS = 24  # at which each axis is first profiled
CELLS = 64  # equal runs of bins, in which the terms are gathered
_TEMPER = 0.7  # the power of the first profile, which sees only a line through a peak that may be tilted
_SMOOTHING = 0.4  # the share of the cells that one point is smoothed over. More points need less.
_TRUST = 6.0  # the effective number of points that counts for as much as the map that they came from
_GRADING = 1.5  # bins that are added for each factor e between the widths of neighbours
_FLOOR = 0.01  # of the bins stay spread over the whole of each axis


class Mapped(NamedTuple):
    x: jax.Array
    jacobians: jax.Array  # on each axis
    t: jax.Array


@pytree
class Maps:
    centres: jax.Array
    widths: jax.Array
    count: jax.Array  # of the channels that are in use. The others are spare.
    reach: jax.Array  # the least and the greatest x, on a leading axis
    edges: Any = None  # of the bins, in t
    log_densities: Any = None  # of x, roughly, between the points of `_grid`

    def profiled(self, measure: Height, bins: int) -> "Maps":
        """With bins that fit the integrand along each axis through each peak."""
        rungs, edges = self._grid(RUNGS - 1), self._grid(bins)
        line = jnp.clip(self.centres[..., None] + self.widths[..., None] * jnp.sinh(rungs), *self.reach[..., None])
        axes = jnp.eye(len(line), dtype=bool)[..., None, None]
        logs = measure(jnp.where(axes, line, self.centres[:, None, :, None])) + jnp.log(jnp.cosh(rungs))
        logs = jnp.nan_to_num(jnp.maximum(logs - logs.max(-1, keepdims=True), -20))
        spreading = _interpolation(RUNGS, (np.arange(bins) + 0.5) / bins * (RUNGS - 1)).astype(logs.dtype)
        blank = dataclasses.replace(self, edges=edges, log_densities=jnp.zeros_like(edges[..., 1:]))
        return blank._rebinned(lambda k, old: jnp.exp(_TEMPER * matmul(logs[:, k], spreading)) * jnp.diff(old))

    def refined(self, squares: jax.Array, effective: jax.Array) -> "Maps":
        """Given the sum of the squared terms in each cell, from an `effective` number of points in each channel."""
        place = jnp.arange(CELLS, dtype=self.edges.dtype)
        spreading = _interpolation(CELLS, (np.arange(self.bins) + 0.5) * CELLS / self.bins - 0.5).astype(place.dtype)

        def weights(k: jax.Array, edges: jax.Array) -> jax.Array:
            kernel = jnp.exp(-jnp.abs(place[:, None] - place) / (CELLS * _SMOOTHING * (1 + effective[k]) ** -0.4))
            found = jnp.nan_to_num(_normalized(jnp.sqrt(matmul(squares[:, k], kernel / kernel.sum(0)))))
            shares = matmul((effective[k] * found + _TRUST / CELLS) / (effective[k] + _TRUST), spreading) * CELLS
            # A wide bin beside narrow ones would hide the foot of a peak at one of its ends.
            gaps = jnp.pad(jnp.diff(edges), [(0, 0), (1, 1)], constant_values=jnp.inf)
            jumps = jnp.log(gaps[:, 1:-1] / jnp.minimum(gaps[:, :-2], gaps[:, 2:]))
            return shares + _GRADING * jnp.where((jumps > 0) & (jumps < jnp.inf), jumps, 0)

        return self._rebinned(weights)

    @property
    def bins(self) -> int:
        return self.edges.shape[-1] - 1

    @property
    def ends(self) -> jax.Array:
        """As near to the `reach` as the rounding of t lets each channel's points come."""
        inset = 4 * jnp.finfo(self.reach.dtype).eps * (jnp.abs(self.reach - self.centres) + self.widths)
        return self.reach + inset * jnp.array([1, -1], inset.dtype)[:, None, None]

    def warp(self, z: jax.Array, channel: jax.Array) -> Mapped:
        """The images of points of the cube, given each chunk's `channel`."""
        centre, width, first, last = (x[:, None, channel, None] for x in (self.centres, self.widths, *self.ends))
        middles = self.edges[..., 1:] / 2 + self.edges[..., :-1] / 2
        mirrored = [2 * self.edges[..., end] - middles[..., end] for end in (np.s_[:1], np.s_[-1:])]
        gaps, place = jnp.diff(middles, prepend=mirrored[0], append=mirrored[1]), unsigned(z) * self.bins
        middle, before, after = (self._look_up(x, channel, place) for x in (middles, gaps[..., :-1], gaps[..., 1:]))
        past = place - jnp.floor(place)
        t = middle + (after * past**2 - before * (1 - past) ** 2) / 2
        growth = jnp.exp(t)
        x = jnp.clip(centre + width * (growth - 1 / growth) / 2, first, last)
        return Mapped(x, width * (growth + 1 / growth) / 2 * (self.bins * (before + (after - before) * past)), t)

    def coordinate(self, x: jax.Array, channel: jax.Array) -> jax.Array:
        """t."""
        z = (x - self.centres[:, None, channel, None]) / self.widths[:, None, channel, None]
        size = jnp.abs(z)  # not arcsinh, which takes three times as long
        return jnp.sign(z) * jnp.log(size + jnp.where(size < 1e4, jnp.sqrt(1 + size**2), size))

    def log_density(self, t: jax.Array, channel: jax.Array) -> jax.Array:
        """Of x, roughly."""
        start, stop = self._roots[:, :, None, channel, None]
        place = (jnp.sign(t) * jnp.sqrt(jnp.abs(t)) - start) * (self.bins / (stop - start))
        return self._look_up(self.log_densities, channel, jnp.clip(jnp.nan_to_num(place), 0, self.bins - 1)).sum(0)

    def cells(self, z: jax.Array, channel: jax.Array) -> jax.Array:
        """Each coordinate's place among the `CELLS` of all axes and channels."""
        return self._index(channel, unsigned(z) * CELLS, CELLS)

    def _index(self, channel: jax.Array, place: jax.Array, length: int) -> jax.Array:
        row = jnp.arange(len(place), dtype=jnp.int32)[:, None, None, None] * self.centres.shape[1] + channel[:, None]
        return row * length + place.astype(jnp.int32)

    def _look_up(self, table: jax.Array, channel: jax.Array, place: jax.Array) -> jax.Array:
        return table.ravel().at[self._index(channel, place, self.bins)].get(mode="promise_in_bounds")

    @property
    def _roots(self) -> jax.Array:
        t = jnp.arcsinh((self.reach - self.centres) / self.widths)
        return jnp.sign(t) * jnp.sqrt(jnp.abs(t))

    def _grid(self, count: int) -> jax.Array:
        """The ends of `count` intervals of t that are even in its root, and so shortest near the peak."""
        start, stop = self._roots[..., None]
        roots = start + (stop - start) * np.linspace(0, 1, count + 1, dtype=start.dtype)
        ends = jnp.arcsinh((self.reach - self.centres) / self.widths)
        return (roots * jnp.abs(roots)).at[..., 0].set(ends[0]).at[..., -1].set(ends[1])

    def _rebinned(self, weights: Callable[[jax.Array, jax.Array], jax.Array]) -> "Maps":
        """With bins that share evenly the `weights(channel, edges)` of the old ones, and a floor."""
        grid, levels = self._grid(self.bins), np.linspace(0, 1, self.bins + 1, dtype=self.edges.dtype)

        def one(k: jax.Array, maps: Maps) -> Maps:
            old, at = maps.edges[:, k], grid[:, k]
            shares = _normalized(weights(k, old)) + _FLOOR * _normalized(jnp.diff(jnp.arcsinh(old / 4)))
            mass = jnp.cumulative_sum(_normalized(shares), axis=-1, include_initial=True)
            new, below = jax.vmap(jax.vmap(jnp.interp))(
                jnp.stack([jnp.broadcast_to(levels, at.shape), at]), jnp.stack([mass, old]), jnp.stack([old, mass])
            )
            new = jnp.where(jnp.isfinite(new) & (levels > 0) & (levels < 1), new, old)
            lengths = maps.widths[:, k, None] * jnp.diff(at) * jnp.cosh(at[:, 1:])
            logs = jnp.nan_to_num(jnp.log(jnp.maximum(jnp.diff(below), 1e-7)) - jnp.log(lengths), posinf=0)
            return dataclasses.replace(
                maps, edges=maps.edges.at[:, k].set(new), log_densities=maps.log_densities.at[:, k].set(logs)
            )

        return jax.lax.fori_loop(jnp.int32(0), self.count, one, self)


def _normalized(weights: jax.Array) -> jax.Array:
    return weights / weights.sum(-1, keepdims=True)


def _interpolation(count: int, places: np.ndarray) -> np.ndarray:
    """The matrix that takes values at 0, 1, ..., `count` - 1 to values at the `places`, linearly."""
    return np.maximum(1 - np.abs(np.clip(places, 0, count - 1) - np.arange(count)[:, None]), 0)
