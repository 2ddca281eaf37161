"""Averages over draws that are differentiable to any order in the density they were drawn from.

The draws are held fixed, and each is weighted by exp(l - stop_gradient(l)), where l is its log-density. The weights
are 1, and their derivatives are those of the density, so nothing is differentiated through the sampler. Ratios of
such sums have a bias of order 1 / ESS, which a jackknife over independent groups removes from the derivatives.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import platform
from jaxmc.core.derivatives import stopped, vanish
from jaxmc.core.groups import Groups
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.target import Model
from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import (
    PyTree,
    chains_last,
    float_type,
    is_key,
    matmul,
    nan_where,
    pytree,
    repeat_chains,
    static,
    take_chains,
)
from jaxmc.diagnostics.pareto import heavy_tailed
from jaxmc.estimate import Estimate


@pytree
class Draws:
    """Packs shaped `(chain, draw, entry)`. Chains are dealt into `groups`, and each is cut into `batches` in time.

    Without a `model`, the draws do not respond to any parameter. With `broken`, every estimate is NaN.
    """

    packs: tuple[jax.Array, ...]
    log_weights: jax.Array | None
    model: Model | None
    broken: jax.Array
    layout: Layout = static()
    groups: Groups = static()
    batches: int = static()

    def positions(self) -> PyTree:
        """Of chains that hold one draw each."""
        return self.layout.unpack([pack[..., 0, :] for pack in self.packs])

    @standard_numerics()
    def expectation(self, f: Callable[[PyTree], PyTree] | None, reliable: Any, normalize: bool = True) -> Estimate:
        if not (f is None or callable(f)):
            raise TypeError(f"expectation takes a function of one position, not {type(f).__name__}.")
        traced = trace(lambda x: as_float_tree(x if f is None else f(x)), self.layout.example())
        value, replicates, heavy = _expectation(self, traced, self._tile(traced), normalize)
        reliable = reliable if heavy is None else reliable & ~heavy
        return Estimate.of(*alarmed((value, replicates), self._alarm(traced)), reliable)

    @standard_numerics()
    def log_normalizer(self, reliable: Any) -> Estimate:
        """The log of the mean weight."""
        nothing = trace(lambda x: (), self.layout.example())
        return Estimate.of(
            *alarmed(_log_normalizer(self, nothing, self._tile(nothing)), self._alarm(nothing)), reliable
        )

    def _alarm(self, f: Traced) -> Any:
        return jump_alarm(_integrand, (self.model, f), lambda: _some_points(stopped(self)))

    def _tile(self, f: Traced) -> int:
        width = max(f.width, 1 if self.model is None else self.model.width, self.layout.size)
        return Tiling.of(width, 0, platform(self.packs)).size or 2**14


def as_float_tree(tree: PyTree) -> PyTree:
    """With floats for integers and booleans. A PRNG key has no mean, and becomes None."""
    return jax.tree.map(lambda leaf: None if is_key(leaf) else jnp.asarray(leaf, float_type(leaf)), tree)


def _respond(model: Model | None, points: PyTree) -> tuple[PyTree, Any]:
    """The points, moving with their constraints' bounds, and their log-density in unconstrained space."""
    if model is None or model.density is None:
        return points, jnp.zeros(jax.tree.leaves(points)[0].shape[-1])
    points, log_jacobian = model.space.follow(points, stopped(model.space))
    return points, model.density.over_chains(points) + log_jacobian


def _integrand(parameters: tuple[Model | None, Traced], still: Any, point: PyTree) -> PyTree:
    model, f = parameters
    if model is None or model.density is None:
        return None, f(point)
    point = take_chains(model.space.follow(repeat_chains(point, 1), still[0].space)[0], 0)
    # A declared bound and its copy inside the density move apart here, as separate leaves. That is no jump.
    bounds = zip(*map(jax.tree.leaves, (model.space, still[0].space)), strict=True)
    declared, density = jnp.array([jnp.any(new != old) for new, old in bounds], bool).any(), model.density(point)
    return jnp.where(declared & ~(density > -jnp.inf), jnp.inf, density), f(point)


@compiled(quick=True)
def _some_points(draws: Draws) -> PyTree:
    chains, length = draws.packs[0].shape[:2]
    count = min(MAX_POINTS, chains * length)
    chain, time = jnp.arange(count) % chains, jnp.arange(count) // chains * (length // math.ceil(count / chains))
    if draws.log_weights is not None:
        best = jnp.unravel_index(draws.log_weights.argmax(), (chains, length))
        live = draws.log_weights[chain, time] > -jnp.inf
        chain, time = jnp.where(live, chain, best[0]), jnp.where(live, time, best[1])
    return draws.layout.unpack([pack[chain, time] for pack in draws.packs])


@pytree
class _Sums:
    """Totals by replicate, on the last axis, of weight, weight * (f - centre) and the number of draws."""

    weights: jax.Array
    values: PyTree
    counts: jax.Array
    centre: PyTree
    log_unit: jax.Array  # weights are in units of exp(log_unit)
    heavy: jax.Array | None


def _sums(draws: Draws, f: Traced, size: int, centred: bool) -> _Sums:
    chains, length = draws.packs[0].shape[:2]
    batches = min(draws.batches, length)
    blocks = batches * math.ceil(length / batches / max(size // chains, 1))
    block = math.ceil(length / blocks)
    weighted = draws.log_weights is not None
    log_weights = jnp.zeros((1, 1)) if draws.log_weights is None else draws.log_weights
    top, best = log_weights.max(), jnp.unravel_index(log_weights.argmax(), log_weights.shape)
    anchor = [pack[best] for pack in draws.packs]
    # Measuring the log-density from one draw's keeps its derivatives from cancelling.
    base = _respond(draws.model, repeat_chains(draws.layout.unpack(anchor), 1))[1][0]
    tiling = Tiling(size, 1 if draws.model is None else draws.model.tiling.shards)

    def evaluate(points: PyTree) -> tuple[jax.Array, PyTree]:
        points, logdensity = _respond(draws.model, points)
        return jnp.exp(vanish(logdensity - base)), f.over_chains(points)

    def terms(index: jax.Array) -> tuple[jax.Array, jax.Array, PyTree]:
        """Which draws of a block count, their weights, and f: all with `(chain, draw)` last."""
        start, stop = (i * (length // blocks) + jnp.minimum(i, length % blocks) for i in (index, index + 1))
        first = jnp.minimum(start, length - block)
        time = first + jnp.arange(block)
        counted = jnp.broadcast_to((time >= start) & (time < stop), (chains, block))
        packs = [jax.lax.dynamic_slice_in_dim(pack, first, block, 1) for pack in draws.packs]
        weights = counted.astype(draws.layout.float_type)
        if weighted:
            weights *= jnp.exp(jax.lax.dynamic_slice_in_dim(log_weights, first, block, 1) - top)
            # A draw of no weight may lie where f, or a derivative, is NaN.
            packs = [jnp.where(weights[..., None] > 0, pack, safe) for pack, safe in zip(packs, anchor, strict=True)]
        points = chains_last(draws.layout.unpack([pack.reshape(chains * block, -1) for pack in packs]))
        results = tiling.map(jax.checkpoint(evaluate), points)
        response, values = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], chains, block), results)
        return counted, weights * response, values

    _, weights, values = stopped(terms(jnp.int32(0)))
    centre = jax.tree.map(
        lambda y: jnp.nan_to_num(centred * jnp.sum(y * weights, (-2, -1)) / weights.sum(), False, 0, 0, 0), values
    )

    @jax.checkpoint
    def add(state: Any, index: jax.Array) -> Any:
        totals, extremes = state
        counted, weights, values = terms(index)
        values = jax.tree.map(lambda y, c: weights * (y - c[..., None, None]), values, centre)
        found = weights, values, counted.astype(weights.dtype)
        totals = jax.tree.map(lambda t, x: t.at[..., index // (blocks // batches), :].add(x.sum(-1)), totals, found)
        if weighted:
            sizes = jax.tree.map(jnp.abs, stopped(values))
            extremes = jax.tree.map(jnp.maximum, extremes[0], sizes), jax.tree.map(jnp.hypot, extremes[1], sizes)
        return (totals, extremes), None

    values = jax.tree.map(lambda y: weights * y, values)
    totals = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], batches, chains), x.dtype), (weights, values, weights))
    extremes = (jax.tree.map(lambda y: jnp.zeros_like(y.real), values),) * 2 if weighted else None
    # Of one block of equal weights, XLA would work out the sums while compiling, at 10 s for a million.
    indices = jax.lax.optimization_barrier(jnp.arange(blocks, dtype=jnp.int32))
    (totals, extremes), _ = jax.lax.scan(add, (totals, extremes), indices)
    totals = jax.tree.map(lambda t: jax.lax.collapse(draws.groups.sum(t), -2), totals)
    heavy: Any = None if extremes is None else any_heavy(extremes[0], extremes[1], 0.5, 2)
    if weighted and not centred and jax.tree.leaves(values):  # no draw hit the event
        heavy |= ~jnp.array([x.any() for x in jax.tree.leaves(extremes)]).any()
    return _Sums(totals[0], totals[1], totals[2], centre, top + vanish(base), heavy)


def any_heavy(largest: PyTree, norms: PyTree, limit: float, axes: int) -> jax.Array:
    """Whether any entry is `heavy_tailed`, given the largest term and the norm of the terms in each slot.

    The slots are the last `axes` axes of each leaf.
    """

    def entry(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        unit = pair[0].max()
        return heavy_tailed(pair[0] / unit, jnp.linalg.norm(pair[1] / unit), limit)

    flat = jax.tree.map(lambda x: x.reshape(-1, math.prod(x.shape[-axes:])), (largest, norms))
    pairs = zip(*map(jax.tree.leaves, flat), strict=True)
    return jnp.array([jax.lax.map(entry, pair).any() for pair in pairs], bool).any()


def _jackknife(statistic: Callable[..., jax.Array], *totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`statistic` of the grand totals, with bias-corrected derivatives, and its pseudo-values."""
    count = totals[0].shape[-1]
    whole = statistic(*(t.sum(-1, keepdims=True) for t in totals))
    others = [matmul(t, 1 - jnp.eye(count, dtype=t.dtype)) for t in totals]
    alone = others[-1] == 0  # one replicate has all the weight
    left_out = statistic(*(jnp.where(alone, t.sum(-1, keepdims=True), o) for t, o in zip(totals, others, strict=True)))
    replicates = whole + (count - 1) * (whole - left_out)
    return stopped(whole[..., 0]) + vanish(replicates.mean(-1)), jnp.moveaxis(replicates, -1, 0)


@compiled(static=(2, 3))
def _expectation(draws: Draws, f: Traced, size: int, normalize: bool) -> tuple[PyTree, PyTree, Any]:
    sums = _sums(draws, f, size, normalize)
    unit = 1 if normalize else jnp.exp(sums.log_unit)

    def estimate(values: jax.Array, centre: jax.Array) -> tuple[jax.Array, ...]:
        parts = _jackknife(jnp.divide, values, sums.weights if normalize else sums.counts)
        return tuple((centre + unit * part).astype(centre.dtype) for part in parts)

    leaves, structure = jax.tree.flatten(sums.values)
    pairs = nan_where(draws.broken, list(map(estimate, leaves, jax.tree.leaves(sums.centre))))
    return structure.unflatten(p[0] for p in pairs), structure.unflatten(p[1] for p in pairs), sums.heavy


@compiled(static=(2,))
def _log_normalizer(draws: Draws, nothing: Traced, size: int) -> tuple[jax.Array, jax.Array]:
    sums = _sums(draws, nothing, size, False)
    value, replicates = _jackknife(lambda counts, weights: jnp.log(weights / counts), sums.counts, sums.weights)
    return nan_where(draws.broken, (sums.log_unit + value, sums.log_unit + replicates))
