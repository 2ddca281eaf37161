"""The VEGAS map (Lepage 1978, 2021): on each axis of each box, equally likely bins that crowd where the integrand is.

The bins are laid along t = asinh((x - centre) / width), in which power tails and a pole at the centre both fall off
exponentially. A quadratic B-spline through them gives a continuous Jacobian, which Sobol points repay.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.tree import matmul, pytree
from jaxmc.independent.boxes import Boxes, containing
from jaxmc.independent.peaks import Height
from jaxmc.independent.points import unsigned

RUNGS = 24  # at which each axis is first profiled
_FLOOR = 0.02  # of the bins stay spread over the whole of each axis
_GRADING = 0.5  # bins that are added for each factor e between the widths of neighbours
_TRUST = 6.0  # the effective number of points that counts for as much as the map that they came from
_TEMPER = 0.7  # the power of the first profile, which sees only a line through a peak that may be tilted


class Mapped(NamedTuple):
    x: jax.Array
    jacobians: jax.Array  # on each axis
    spacing: jax.Array  # their product, roughly: the same function of x as `Map.locate` gives
    t: jax.Array


@pytree
class Map:
    boxes: Boxes
    edges: jax.Array  # of the bins in t, shaped `(dimension, box, bins + 1)`

    @staticmethod
    def of(boxes: Boxes, measure: Height, bins: int) -> "Map":
        """Fitted to the integrand along each axis through each box's peak."""
        low, high = (jnp.arcsinh((end - boxes.centres) / boxes.widths)[..., None] for end in boxes[:2])
        fine = low + (high - low) * jnp.linspace(0, 1, 4 * bins + 1, dtype=low.dtype)
        inner = jnp.linspace(0, 1, RUNGS, dtype=low.dtype)
        # Denser near the peak, unless a pole puts it at one end
        power = jnp.where(jnp.minimum(-low, high) > 3, 2.0, 1.4).astype(low.dtype)
        start, stop = -((-low) ** (1 / power)), high ** (1 / power)
        rungs = start + (stop - start) * inner
        rungs = jnp.sign(rungs) * jnp.abs(rungs) ** power
        line = boxes.centres[..., None] + boxes.widths[..., None] * jnp.sinh(rungs)
        line = jnp.clip(line, boxes.lower[..., None], boxes.upper[..., None])
        axes = jnp.eye(len(line), dtype=bool)[..., None, None]
        logs = measure(jnp.where(axes, line, boxes.centres[:, None, :, None])) + jnp.log(jnp.cosh(rungs))
        logs = jnp.nan_to_num(jnp.maximum(logs - logs.max(-1, keepdims=True), -20))
        weights = jnp.exp(_TEMPER * _interpolate(fine[..., 1:] / 2 + fine[..., :-1] / 2, rungs, logs))
        return Map(boxes, _quantiles(fine, _normalized(weights) + 2 * _FLOOR * _floor(fine), bins))

    @property
    def bins(self) -> int:
        return self.edges.shape[-1] - 1

    @property
    def inset(self) -> jax.Array:
        """How near to each end of a box the rounding of t lets a point come."""
        boxes = self.boxes
        return 4 * jnp.finfo(self.edges.dtype).eps * (jnp.abs(jnp.stack(boxes[:2]) - boxes.centres) + boxes.widths)

    def warp(self, z: jax.Array, box: jax.Array) -> Mapped:
        """The images of points shaped `(dimension, ..., chunk, point)`, for chunks that each go to one `box`."""
        shape = (len(z), *[1] * (z.ndim - 3), -1, 1)
        inset, boxes = self.inset, self.boxes
        ends = boxes.lower + inset[0], boxes.upper - inset[1]
        centre, width, first, last = (x[:, box].reshape(shape) for x in (boxes.centres, boxes.widths, *ends))
        points, cell = self._control_points(), self.cells(z, box)
        middle, before, after = (
            x.ravel().at[cell].get(mode="promise_in_bounds")
            for x in (points[..., 1:-1], jnp.diff(points)[..., :-1], jnp.diff(points)[..., 1:])
        )
        scaled = unsigned(z) * self.bins
        past = scaled - jnp.floor(scaled)
        t = middle + (after * past**2 - before * (1 - past) ** 2) / 2
        growth = jnp.exp(t)
        slope = width * self.bins * (growth + 1 / growth) / 2
        x = jnp.clip(centre + width * (growth - 1 / growth) / 2, first, last)
        spacing = jnp.prod(slope * jnp.where(t < middle, before, after), 0)
        return Mapped(x, slope * (before + (after - before) * past), spacing, t)

    def locate(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For points shaped `(dimension, point)`: their boxes, and their `spacing` and `t`."""
        boxes, points = self.boxes, self._control_points()
        box = containing(boxes.lower, boxes.upper, boxes.count, x)
        offsets, widths = x - boxes.centres[:, box], boxes.widths[:, box]
        t, flat = jnp.arcsinh(offsets / widths), points.ravel()
        first = (jnp.arange(len(x), dtype=jnp.int32)[:, None] * points.shape[1] + box) * points.shape[2]

        def halve(turn: jax.Array, index: jax.Array) -> jax.Array:
            trial = index + (self.bins >> turn + 1).astype(jnp.int32)
            return jnp.where(flat[trial + 1] <= t, trial, index)

        index = jax.lax.fori_loop(0, self.bins.bit_length() - 1, halve, first)
        index += flat[index + 1] <= t
        return box, jnp.prod(jnp.hypot(offsets, widths) * self.bins * (flat[index + 1] - flat[index]), 0), t

    def cells(self, z: jax.Array, box: jax.Array) -> jax.Array:
        """Each coordinate's place among the bins of all axes and boxes."""
        axis = jnp.arange(len(z), dtype=jnp.int32).reshape(-1, *[1] * (z.ndim - 1))
        return (axis * self.edges.shape[1] + box[:, None]) * self.bins + (unsigned(z) * self.bins).astype(jnp.int32)

    def refined(self, squares: jax.Array, effective: jax.Array) -> "Map":
        """Given each bin's mean squared term, from an `effective` number of points in each box."""
        place = jnp.arange(self.bins, dtype=self.edges.dtype)
        reach = (0.5 + self.bins * 0.3 * (1 + effective) ** -0.4)[:, None, None]
        kernel = jnp.exp(-jnp.abs(place[:, None] - place) / reach)
        smoothed = matmul(squares.swapaxes(0, 1), kernel / kernel.sum(1, keepdims=True)).swapaxes(0, 1)
        trust = (effective / (effective + _TRUST))[:, None]
        weights = trust * jnp.nan_to_num(_normalized(jnp.sqrt(smoothed))) + (1 - trust) / self.bins
        # A wide bin beside narrow ones would hide the foot of a peak at one of its ends.
        jumps = jnp.nan_to_num(jnp.diff(jnp.log(jnp.diff(self.edges))), posinf=0, neginf=0)
        sides = [
            jnp.pad(jnp.maximum(sign * jumps, 0), [(0, 0), (0, 0), pad]) for sign, pad in ((1, (1, 0)), (-1, (0, 1)))
        ]
        weights += _GRADING / self.bins * sum(sides) + _FLOOR * _floor(self.edges)
        return dataclasses.replace(self, edges=_quantiles(self.edges, weights, self.bins))

    def _control_points(self) -> jax.Array:
        """The middles of the bins, and their mirror images at both ends."""
        edges = self.edges
        middles = edges[..., 1:] / 2 + edges[..., :-1] / 2
        return jnp.concatenate(
            [2 * edges[..., :1] - middles[..., :1], middles, 2 * edges[..., -1:] - middles[..., -1:]], -1
        )


def _floor(edges: jax.Array) -> jax.Array:
    return _normalized(jnp.diff(jnp.arcsinh(edges / 4)))


def _normalized(weights: jax.Array) -> jax.Array:
    return weights / weights.sum(-1, keepdims=True)


def _quantiles(edges: jax.Array, weights: jax.Array, bins: int) -> jax.Array:
    """The edges of `bins` that share evenly the `weights` between the old `edges`."""
    mass = jnp.cumulative_sum(_normalized(weights), axis=-1, include_initial=True)
    levels = jnp.linspace(0, 1, bins + 1, dtype=edges.dtype)
    new = _interpolate(jnp.broadcast_to(levels, (*edges.shape[:-1], bins + 1)), mass, edges)
    return jnp.where(jnp.isfinite(new) & (levels > 0), new, edges[..., :1]).at[..., -1].set(edges[..., -1])


_interpolate = jax.vmap(jax.vmap(jnp.interp))
