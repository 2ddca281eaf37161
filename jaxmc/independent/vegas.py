"""The VEGAS map (Lepage 1978, 2021): on each axis, equally likely bins that crowd where the integrand is large.

It suits one peak, so each peak has a map of its own, its channel. The bins are laid along t = asinh((x - centre) /
width), in which power tails and a pole at the centre both fall off exponentially. A quadratic B-spline through them
gives a continuous Jacobian, which Sobol points repay.

Arrays have axes `(dimension, channel, ...)`, and points `(dimension, replicate, chunk, point)`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.fusion import unfused
from jaxmc._backend.tracers import platform
from jaxmc.core.tree import matmul, pytree
from jaxmc.independent.peaks import Height
from jaxmc.independent.points import unsigned

CELLS = 64  # equal runs of bins, in which the terms are gathered
_SMOOTHING = 0.4  # the share of the cells that one point is smoothed over. More points need less.
_TRUST = 3.0  # the effective number of points, for each axis, that counts for as much as the map that they came from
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
    span: jax.Array  # the same of t
    edges: Any = None  # of the bins, in t
    controls: Any = None
    log_densities: Any = None  # of x, roughly, between the points of `_grid`
    shear: Any = None  # a matrix that takes offsets from the centre along the axes to those in x, and its inverse
    sheared: Any = None  # the one channel that has it, or -1

    @staticmethod
    def around(centres: jax.Array, widths: jax.Array, count: jax.Array, reach: jax.Array, bins: int) -> "Maps":
        """With bins that have yet to be fitted."""
        maps = Maps(centres, widths, count, reach, jnp.arcsinh((reach - centres) / widths))
        blank = (jnp.zeros((*centres.shape, length), reach.dtype) for length in (bins + 2, bins))
        return Maps(centres, widths, count, reach, maps.span, maps._grid(bins), *blank)

    def profile(self, measure: Height, count: int) -> jax.Array:
        """The log of the integrand's density in t at `count` rungs along each axis of each peak, less its greatest."""
        rungs = self._grid(count - 1)
        x, slopes = _sinh(rungs)
        offsets = jnp.eye(len(x), dtype=x.dtype)[..., None, None] * (self.widths[..., None] * x)
        lines = self.centres[:, None, :, None] + self._shear(offsets, jnp.arange(x.shape[1]), 0)
        logs = measure(jnp.clip(lines, *self.reach[..., None, None])) + jnp.log(slopes)
        return jnp.fmax(logs - logs.max(-1, keepdims=True), -60)

    def refined(self, fresh: jax.Array, profile: jax.Array, squares: jax.Array, effective: jax.Array) -> "Maps":
        """With bins fitted to the `profile` if they are `fresh`, and otherwise to the terms of a round.

        Those are given as the sum of their `squares` in each cell, and their `effective` number in each channel.
        """
        dtype, bins, trust = self.edges.dtype, self.bins, _TRUST * len(self.edges)
        tail_share = min(1, 5 / len(self.edges))  # a point is wasted if it is in the tail of any axis
        grid, levels, middles = (
            self._grid(bins),
            np.linspace(0, 1, bins + 1, dtype=dtype),
            (np.arange(bins) + 0.5) / bins,
        )
        from_rungs, from_cells = (
            _interpolation(profile.shape[-1], middles * (profile.shape[-1] - 1)),
            _interpolation(CELLS, middles * CELLS - 0.5),
        )
        apart = np.abs(np.arange(CELLS, dtype=dtype)[:, None] - np.arange(CELLS, dtype=dtype))

        def weights(k: jax.Array, edges: jax.Array) -> jax.Array:
            kernel = jnp.exp(-apart / (CELLS * _SMOOTHING * (1 + effective[k]) ** -0.4))
            found = _normalized(jnp.sqrt(matmul(squares[:, k], kernel) / kernel.sum(0)) + 1e-20)
            shares = (effective[k] * CELLS * found + trust) / (effective[k] + trust)
            # A wide bin beside narrow ones would hide the foot of a peak at one of its ends.
            gaps = jnp.pad(jnp.diff(edges), [(0, 0), (1, 1)], constant_values=jnp.inf)
            jumps = jnp.log(gaps[:, 1:-1] / jnp.minimum(gaps[:, :-2], gaps[:, 2:]))
            later = matmul(shares, from_cells.astype(dtype)) + tail_share * _GRADING * jnp.where(
                (jumps > 0) & (jumps < jnp.inf), jumps, 0
            )
            first = jnp.exp(matmul(profile[:, k], from_rungs.astype(dtype))) * gaps[:, 1:-1]
            return _normalized(jnp.where(fresh, first, later)) + tail_share * _FLOOR * _normalized(
                jnp.diff(jnp.arcsinh(edges / 4))
            )

        def rebin(k: jax.Array, maps: Maps) -> Maps:
            old, at = maps.edges[:, k], grid[:, k]
            mass = jnp.cumulative_sum(weights(k, old), axis=-1, include_initial=True) / (1 + tail_share * _FLOOR)
            new, below = jax.vmap(jax.vmap(jnp.interp))(
                jnp.stack([jnp.broadcast_to(levels, at.shape), at]), jnp.stack([mass, old]), jnp.stack([old, mass])
            )
            new = jnp.where(jnp.isfinite(new) & (levels > 0) & (levels < 1), new, old)
            lengths = maps.widths[:, k, None] * jnp.diff(at) * _sinh(at[:, 1:])[1]
            logs = jnp.nan_to_num(jnp.log(jnp.maximum(jnp.diff(below), 1e-7)) - jnp.log(lengths), posinf=0)
            changes = {"edges": new, "controls": _controls(new), "log_densities": logs}
            return dataclasses.replace(maps, **{name: vars(maps)[name].at[:, k].set(x) for name, x in changes.items()})

        return jax.lax.fori_loop(jnp.int32(0), self.count, rebin, self)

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
        place = unsigned(z) * self.bins
        past, index = place - jnp.floor(place), self._index(channel, place, self.bins + 2)
        left, middle, right = (_look_up(self.controls, index + i) for i in range(3))
        before, after = middle - left, right - middle
        t = middle + (after * past**2 - before * (1 - past) ** 2) / 2
        x, slope = _sinh(t)
        jacobians = width * slope * (self.bins * (before + (after - before) * past))
        x = centre + self._shear(width * x, channel, 0)
        # A shear can take a point out of the box.
        jacobians = self._where_sheared(channel, lambda y: jnp.where((x < first) | (x > last), 0, y), jacobians)
        return Mapped(jnp.clip(x, first, last), jacobians, t)

    def scattered(self, channel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One point of each `channel`, in the middle of some bin on each axis, and its Jacobians. It needs no key."""
        rows = np.arange(len(self.edges))[:, None]
        bins = np.random.default_rng(0).integers(self.bins // 8, self.bins * 7 // 8, (len(rows), len(channel)))
        left, right = self.edges[rows, channel, bins + np.arange(2)[:, None, None]]
        (x, slope), width = _sinh((left + right) / 2), self.widths[:, channel]
        return self.centres[:, channel] + width * x, width * slope * self.bins * (right - left)

    def coordinate(self, x: jax.Array, channel: jax.Array) -> jax.Array:
        """t."""
        return jnp.arcsinh(
            self._shear(x - self.centres[:, None, channel, None], channel, 1) / self.widths[:, None, channel, None]
        )

    def log_density(self, t: jax.Array, channel: jax.Array) -> jax.Array:
        """Of x, roughly."""
        start, stop = _root(self.span)[:, :, None, channel, None]
        place = (_root(t) - start) * (self.bins / (stop - start))
        index = self._index(channel, jnp.clip(jnp.nan_to_num(place), 0, self.bins - 1), self.bins)
        logs = _look_up(self.log_densities, index)
        # A shear leaves corners of the box beyond the map.
        logs = self._where_sheared(channel, lambda y: jnp.where((place < 0) | (place > self.bins), -1e3, y), logs)
        return logs.sum(0)

    def histogram(self, z: jax.Array, channel: jax.Array, terms: jax.Array) -> jax.Array:
        """The sum of the points' `terms` in each of the `CELLS` of each axis and channel."""
        place, shape = unsigned(z) * CELLS, (*self.centres.shape, CELLS)
        if platform() == "cpu":
            sums = jnp.zeros(math.prod(shape), terms.dtype)
            return sums.at[self._index(channel, place, CELLS)].add(jnp.broadcast_to(terms, z.shape)).reshape(shape)
        # A GPU's scatter adds in no set order, and so would round otherwise in each run.
        inside = place.astype(jnp.int32)[..., None] == jnp.arange(CELLS)
        member = (channel == jnp.arange(shape[1])[:, None]).astype(terms.dtype)
        return matmul(member, jnp.where(inside, terms[..., None], 0).sum((1, 3)))

    def _shear(self, offsets: jax.Array, channel: jax.Array, inverse: int) -> jax.Array:
        return self._where_sheared(
            channel, lambda y: matmul(self.shear[inverse], y.reshape(len(y), -1)).reshape(y.shape), offsets
        )

    def _where_sheared(self, channel: jax.Array, change: Callable[[jax.Array], jax.Array], y: jax.Array) -> jax.Array:
        """`y`, changed in the sheared channel. Without the `cond`, every integral would take five times as long."""
        if self.shear is None:
            return y
        chosen = self.sheared == channel[:, None]
        return jax.lax.cond(chosen.any(), lambda: jnp.where(chosen, change(y), y), lambda: y)

    def _index(self, channel: jax.Array, place: jax.Array, length: int) -> jax.Array:
        row = jnp.arange(len(place), dtype=jnp.int32)[:, None, None, None] * self.centres.shape[1] + channel[:, None]
        return row * length + place.astype(jnp.int32)

    def _grid(self, count: int) -> jax.Array:
        """The ends of `count` intervals of t that are even in its root, and so shortest near the peak."""
        (low, high), (start, stop) = self.span[..., None], _root(self.span)[..., None]
        levels = np.linspace(0, 1, count + 1, dtype=start.dtype)
        roots = start + (stop - start) * levels
        return jnp.where(levels == 0, low, jnp.where(levels == 1, high, roots * jnp.abs(roots)))


def _look_up(table: jax.Array, index: jax.Array) -> jax.Array:
    """In a loop of its own, since XLA would not vectorise one that has a gather in it."""
    return unfused(_gather, (), table.ravel(), index)


def _gather(table: jax.Array, index: jax.Array) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _controls(edges: jax.Array) -> jax.Array:
    """The spline's control points: the middles of the bins, and their mirror images at both ends."""
    middles = edges[..., 1:] / 2 + edges[..., :-1] / 2
    return jnp.concatenate(
        [2 * edges[..., :1] - middles[..., :1], middles, 2 * edges[..., -1:] - middles[..., -1:]], -1
    )


def _sinh(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """And cosh, from the same exponential."""
    growth = jnp.exp(t)
    return (growth - 1 / growth) / 2, (growth + 1 / growth) / 2


def _root(t: jax.Array) -> jax.Array:
    return jnp.sign(t) * jnp.sqrt(jnp.abs(t))


def _normalized(weights: jax.Array) -> jax.Array:
    return weights / weights.sum(-1, keepdims=True)


def _interpolation(count: int, places: np.ndarray) -> np.ndarray:
    """The matrix that takes values at 0, 1, ..., `count` - 1 to values at the `places`, linearly."""
    return np.maximum(1 - np.abs(np.clip(places, 0, count - 1) - np.arange(count)[:, None]), 0)
