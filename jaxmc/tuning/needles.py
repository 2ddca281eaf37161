"""Modes so narrow that they have no mass when hot, which tempering therefore misses, found by climbing instead."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.circle import shortest, unwrap
from jaxmc.core.target import Model, Target
from jaxmc.core.tree import is_float, pytree, take_chains, where
from jaxmc.random.noise import Noise
from jaxmc.tuning.climb import climb
from jaxmc.tuning.metric import Metric, Scatter, winsorized
from jaxmc.tuning.modes import MAX_SIZE, Modes
from jaxmc.tuning.summits import MAX_SUMMITS, Summits, depth_that_matters

BATCH = 1024  # draws that are screened at once
_PARTY = 64  # climbers
_MAX_DENSE = 64  # coordinates in which a mode's correlations are fitted
_FITS = 16  # rounds, each of which can widen a fit by 1.4 times, or narrow it by 30
# A mode counts as missed if it has this many times its share of the chains, and that much more.
_MISSED_FACTOR, _MISSED_SHARE = 2, 0.002


@pytree
class Slope:
    coordinates: jax.Array
    logdensity: jax.Array
    gradient: jax.Array

    @staticmethod
    def of(target: Target, x: jax.Array) -> "Slope":
        return Slope(x, *target.free_gradient(x))


def may_search(model: Model) -> bool:
    """Whether the position is continuous, and the log-density has a gradient that is safe to take anywhere."""
    space = model.space
    if not all(map(is_float, jax.tree.leaves(space.layout.example()))) or space.dimension > MAX_SIZE:
        return False
    try:
        jax.eval_shape(lambda model: model.target().free_gradient(jnp.zeros((space.dimension, 1), space.dtype)), model)
    except (ValueError, TypeError, NotImplementedError):  # the ways in which JAX refuses a derivative
        return False
    return model.density is not None and not model.density.program.has_open_loop


def search(
    noise: Noise,
    target: Target,
    draw: Callable[[Noise], jax.Array],
    batches: Any,
    cold: jax.Array,
    starts: jax.Array,
    batch: int = BATCH,
) -> Summits:
    """The summits of the coordinates `cold` and `starts`, of the best of many hot draws, and of their mirror images.

    A narrow mode's basin is small, but the gradient in it is steep for its height. So that picks the draws to climb.
    A change of sign is a common symmetry, which a prior or a skew may bend, so the images are of several sizes.
    """
    cold, starts = (x[:, np.arange(_PARTY) * x.shape[1] // _PARTY] for x in (cold, starts))
    periods = target.space.periods
    metric, anchors = _round_metric(unwrap(cold, periods)), Slope.of(target, cold)
    top = anchors.logdensity.max()

    def move(x: jax.Array, step: jax.Array) -> tuple[Slope, jax.Array]:
        point = Slope.of(target, target.space.wrap_coordinates(x + metric.displace(step)))
        return point, metric.force(point.gradient)

    def screen(turn: Any, best: Any) -> Any:
        new = Slope.of(target, draw(noise.resized(batch).at(turn)))
        curvature = jnp.sum(metric.force(new.gradient) ** 2, 0) / (jnp.maximum(top - new.logdensity, 0) + len(cold))
        curvature = jnp.nan_to_num(curvature, posinf=0)
        return where(curvature >= best[0], (curvature, new.coordinates), best)

    nothing = jnp.zeros(batch, top.dtype), jnp.zeros((len(cold), batch), cold.dtype)
    curvatures, x = jax.lax.fori_loop(0, batches, screen, nothing)
    steep = x[:, jnp.arange(_PARTY) * (batch // _PARTY) + curvatures.reshape(_PARTY, -1).argmax(-1)]

    def send(party: Any, summits: Summits) -> Summits:
        floor, found = top - depth_that_matters(len(cold)), np.arange(_PARTY) % jnp.maximum(summits.count, 1)
        mirrored = -summits.point.coordinates[:, found] * np.linspace(0.5, 1.5, _PARTY, dtype=cold.dtype)
        below = jnp.stack([cold, starts, steep, mirrored])[party]
        climbers = climb(move, anchors, below, lambda climbers, turn: climbers.unfinished(turn, floor))
        return summits.visit(move, climbers, floor, periods)[0]

    summits = jax.lax.fori_loop(0, 4, send, Summits.none(anchors))
    return summits._replace(variance=summits.variance * metric.factor[0] ** 2)


def fit(noise: Noise, target: Target, summits: Summits) -> Modes:
    """A Gaussian at each summit, refitted again and again to the gradients at its own draws, as a metric is."""
    size, dtype = summits.point.coordinates.shape[0], summits.point.coordinates.dtype
    periods = target.space.periods
    count = max(_PARTY, 4 * size) if size <= _MAX_DENSE else _PARTY

    def first(k: Any) -> Modes:
        factor = jnp.full(size, jnp.sqrt(summits.variance[k]) / 2, dtype)
        factor, top = jnp.diag(factor) if size <= _MAX_DENSE else factor, take_chains(summits.point, k)
        return Modes(top.coordinates, factor, factor, top.logdensity, None, periods)

    def refit(turn: Any, mode: Modes) -> Modes:
        z, metric = noise.resized(count).at(turn).normal((size,), dtype), Metric(mode.factors)
        point = Slope.of(target, mode.centres[:, None] + metric.displace(z))
        scatter = Scatter.empty(metric, True).add(*winsorized(z, metric.force(point.gradient)))
        new = Modes.fit(point, scatter.refit(metric, 4 * count), periods)
        # The centre moves only once the width is about right, and not far, lest it leave its basin.
        shift = metric.whiten(shortest((new.centres - mode.centres)[:, None], periods))
        near = jnp.sum(shift**2) < 1 + size / 4
        return dataclasses.replace(new, centres=jnp.where(near, new.centres, mode.centres))

    def each(k: Any, modes: Modes) -> Modes:
        mode = jax.lax.fori_loop(0, _FITS, refit, first(k))
        return jax.tree.map(lambda all, one: all.at[k].set(one), modes, mode)

    modes = jax.lax.fori_loop(0, summits.count, each, jax.vmap(first)(jnp.arange(MAX_SUMMITS)))
    return dataclasses.replace(modes, count=summits.count).heaviest()[0]


def missed(modes: Modes, x: jax.Array) -> jax.Array:
    """The modes that claim far too few of the coordinates `x`."""
    shares = jnp.exp(modes.log_claims(x)).mean(-1)
    return modes.in_use & (modes.weights > _MISSED_FACTOR * shares + _MISSED_SHARE)


def _round_metric(x: jax.Array) -> Metric:
    """Another mode need not have the shape of the known ones, so only their size is kept."""
    log_scale = jnp.mean(jnp.log(x.std(-1)))
    return Metric(jnp.full(len(x), jnp.exp(jnp.nan_to_num(log_scale, neginf=0)), x.dtype))
