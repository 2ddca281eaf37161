"""Averages over draws that are differentiable to any order in the density they were drawn from.

The draws are held fixed, and each is weighted by exp(l - stop_gradient(l)), where l is its log-density. The weights
are 1, and their derivatives are those of the density, so nothing is differentiated through the sampler. Ratios of
such sums have a bias of order 1 / ESS, which a jackknife over independent groups removes from the derivatives.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.continuity import may_jump
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import refuse_gradient, stopped, vanish
from jaxmc.core.errors import happened
from jaxmc.core.groups import MAX_GROUPS, MIN_GROUPS, Groups
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.positions import PerChain, as_position, count_positions, make_space, one_position
from jaxmc.core.precision import Role, check_precision
from jaxmc.core.target import Model
from jaxmc.core.tiles import SECOND_ORDER, Room, Tiling, power_of_two
from jaxmc.core.traced import Traced, as_args, functions, trace
from jaxmc.core.tree import (
    PyTree,
    chains_last,
    finite_chains,
    float_type,
    is_key,
    matmul,
    nan_where,
    pytree,
    repeat_chains,
    static,
)
from jaxmc.core.void import is_void
from jaxmc.estimate import Advice, Estimate, Terms, reported
from jaxmc.probing import boundary_points, moved_integrand, typical_points
from jaxmc.reliability import MAX_PARTS, as_parts

_LEAST_WIDTH = 8  # numbers that are worked out for each draw, however small it is
_LEAST_PART = 16  # draws of one chain in a part, so that a stay at one point seldom spans two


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
    jumps: Literal["search", "screen", "ignore"] = static(default="search")  # "screen" reads the code before a search

    def positions(self) -> PyTree:
        """Of chains that hold one draw each."""
        return self.layout.unpack([pack[..., 0, :] for pack in self.packs])

    def rounded(self, function: Any, fn: Any, args: tuple[Any, ...], role: Role = "logdensity") -> Any:
        """`check_precision` at some of the draws."""
        return check_precision(function, fn, args, lambda: (typical_points(stopped(self)),), role)

    @standard_numerics()
    def expectation(
        self,
        f: Callable[[PyTree], PyTree] | None,
        sound: Any,
        advice: Advice,
        normalize: bool = True,
        record: Traced | None = None,
    ) -> Estimate:
        """`record` is the function that made the draws from positions, if any."""
        traced, dtypes = trace_averaged(f, self.layout.example())
        source = record if f is None else traced
        pairs = () if source is None else zip(source.varying, jax.tree.leaves(source.output), strict=True)
        varying = tuple(varies for varies, leaf in pairs if not is_key(leaf))
        terms, one_hit = _expectation(self, traced, self._tile(traced), normalize, dtypes, source is None)
        if is_traced(rounded := self.rounded(traced, f or as_float_tree, (), "statistic")):
            terms = nan_where(rounded, terms)
        return Estimate.of(alarmed(terms, self._alarm(traced)), sound, advice, varying, one_hit)

    @standard_numerics()
    def log_normalizer(self) -> Terms:
        """The log of the mean weight."""
        nothing = trace(lambda x: (), self.layout.example())
        return alarmed(_log_normalizer(self, nothing, self._tile(nothing)), self._alarm(nothing))

    def _alarm(self, f: Traced) -> Any:
        def points() -> PyTree:
            chains, length = self.packs[0].shape[:2]
            if length == 1 and chains <= MAX_POINTS and self.log_weights is None:
                return self.positions()
            return boundary_points(*stopped((self, f)), self._tile(f))

        if self.jumps == "ignore" or not is_traced((self.model, f)):
            return None
        still = self.model is None or not is_traced(self.model.space)  # or else the draws follow their bounds
        doubts = (may_jump(x.program, len(x.constants + x.args)) for x in functions((self.model, f)))
        smooth = self.jumps == "screen" and still and not any(doubts)
        return jump_alarm(moved_integrand, (self.model, f), points, smooth)

    def _tile(self, f: Traced) -> int:
        """The draws that are evaluated at a time."""
        room, evaluated = Room.of(self.packs), functions((self.model, f))
        width = max(self.layout.size, *(x.width for x in evaluated))
        size = 2**14 if room.is_cpu and width <= 32 else room.points(max(width, _LEAST_WIDTH))
        tape = sum(x.full_tape for x in evaluated) if is_traced((self.model, f)) else 0
        return min(size, power_of_two(room.tape // (SECOND_ORDER * tape))) if tape else size


def unweighted_advice(source: str) -> Advice:
    return Advice(
        heavy_tail="Average something bounded, such as an indicator, or use importance_sample with a proposal there.",
        few_hits="Take more draws, or for a rare event use importance_sample with a proposal that makes it common.",
        source=source,
    )


_FEW = unweighted_advice(f"An error bar from under {MIN_GROUPS} positions is too rough to trust. Use more chains.")
_IMPROBABLE = unweighted_advice("A position, or the log-density there, is not finite: these are not its draws.")
_NO_DENSITY = "average cannot be differentiated without the log-density, from which its derivatives come. Give it one."


@standard_numerics()
def average(
    f: Callable[[PyTree], PyTree] | None,
    logdensity: Any,
    positions: PyTree,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    check: bool = True,
) -> Estimate:
    """The mean of `f(position)` over `positions`: independent draws from `logdensity`, on a leading axis.

    It is differentiable to any order in the target and in `f`, as `run.expectation` is: the first derivative is
    E[f'] + Cov[f, logdensity']. The positions are held fixed, and nothing tests that their chains have converged.
    `check=False` skips the search for a jump that moves with a parameter, for functions that are known to have none.

    >>> x = jax.random.normal(key, (4096,))
    >>> round(float(jaxmc.average(jnp.square, lambda x: -x**2 / 2, x).value))
    1
    """
    if callable(positions) or not (f is None or callable(f)):
        raise TypeError("Write average(f, logdensity, positions), where f is a function of one position.")
    if hasattr(positions, "position") and hasattr(positions, "valid"):
        raise TypeError("average takes positions, not a state: pass state.position.")
    positions = positions.positions if isinstance(positions, PerChain) else positions
    positions = stopped(as_position(positions, lambda _: ()))
    if (count := count_positions(positions, "average")) < 2:
        raise ValueError("average needs at least two positions for an error bar, on a leading axis.")
    model = Model.of(logdensity, make_space(one_position(positions), constraints), as_args(args))
    packs, outside, improbable = _examine(stopped(model), positions)
    if happened(outside):
        raise ValueError(
            f"Position {np.argmax(outside)} is NaN, outside its constraints, or of a chain that is not valid."
        )
    groups, broken = Groups(count, min(count, MAX_GROUPS)), outside.any() if is_traced(outside) else np.False_
    draws = Draws(packs, None, model, broken, model.space.layout, groups, 1, "screen" if check else "ignore")
    sound = ~(broken | improbable) if is_traced(improbable) else not happened(improbable)
    estimate = draws.expectation(f, sound & (count >= MIN_GROUPS), _FEW if count < MIN_GROUPS else _IMPROBABLE)
    return reported(estimate if logdensity is not None else refuse_gradient(estimate, estimate, _NO_DENSITY))


@compiled(quick=True)
def _examine(model: Model, positions: PyTree) -> tuple[tuple[jax.Array, ...], jax.Array, jax.Array]:
    """The packs; which positions are not in the space; and whether any has no density."""
    value, space = chains_last(positions), model.space
    outside = is_void(value, space.layout) | ~space.contains(value)
    heights = () if model.density is None else model.target().logdensity(value)
    return tuple(pack.T[:, None] for pack in space.layout.pack(value)), outside, ~finite_chains((value, heights)).all()


def trace_averaged(f: Callable[[PyTree], PyTree] | None, position: PyTree) -> tuple[Traced, tuple[Any, ...]]:
    """`f`, or for None the position itself, with floats for results, and the dtypes that those had."""
    if not (f is None or callable(f)):
        raise TypeError(f"expectation takes a function of one position, not {type(f).__name__}.")
    dtypes: list[Any] = []

    def floats(x: PyTree) -> PyTree:
        value = x if f is None else f(x)
        dtypes[:] = [jnp.result_type(leaf) for leaf in jax.tree.leaves(value) if not is_key(leaf)]
        return as_float_tree(value)

    return trace(floats, position), tuple(dtypes)


def values_seen(values: jax.Array) -> jax.Array:
    """Whether any is not 0, and whether any is neither 0 nor 1."""
    return jnp.stack([values.any(), jnp.any(values * values != values)])


def is_count(dtype: Any, is_position: bool, nonzero: jax.Array, other: jax.Array) -> Any:
    """Whether a leaf's unit is known to be 1, given its `values_seen`. One that was always 0 could have any."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return nonzero & ~other & (not is_position)
    return nonzero | is_position | (dtype == jnp.bool_)


def as_float_tree(tree: PyTree) -> PyTree:
    """With floats for integers and booleans. A PRNG key has no mean, and becomes None."""
    return jax.tree.map(lambda leaf: None if is_key(leaf) else jnp.asarray(leaf, float_type(leaf)), tree)


def _respond(model: Model | None, points: PyTree) -> tuple[PyTree, Any]:
    """The points, moving with their constraints' bounds, and their log-density in unconstrained space."""
    if model is None or model.density is None:
        return points, jnp.zeros(jax.tree.leaves(points)[0].shape[-1])
    points, log_jacobian = model.space.follow(points, stopped(model.space))
    return points, model.density.over_chains(points) + log_jacobian


@pytree
class _Sums:
    """Totals of weight, weight * (f - centre) and the number of draws, with `(span of time, chain)` last."""

    weights: jax.Array
    values: PyTree
    counts: jax.Array
    centre: PyTree
    log_unit: jax.Array  # weights are in units of exp(log_unit)
    seen: list[jax.Array]  # the `values_seen` of each leaf of f


def _sums(draws: Draws, f: Traced, size: int, centred: bool) -> _Sums:
    chains, length = draws.packs[0].shape[:2]
    batches = min(draws.batches, length)
    spans = batches * max(min(MAX_PARTS // chains, length // _LEAST_PART) // batches, 1)
    blocks = spans * math.ceil(length / spans / max(size // chains, 1))
    block = math.ceil(length / blocks)
    weighted, small = draws.log_weights is not None, length == 1 and chains <= size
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
        results = evaluate(points) if small else tiling.map(jax.checkpoint(evaluate), points)
        response, values = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], chains, block), results)
        return counted, weights * response, values

    _, weights, values = stopped(terms(jnp.int32(0)))

    def middle(y: jax.Array) -> jax.Array:
        """The mean of the first block: exactly so, if f is constant."""
        offsets = jnp.sum((y - y[..., :1, :1]) * weights, (-2, -1)) / weights.sum()
        return jnp.nan_to_num(centred * (y[..., 0, 0] + offsets), False, 0, 0, 0)

    centre = jax.tree.map(middle, values)

    def add(totals: Any, index: jax.Array) -> Any:
        counted, weights, values = terms(index)
        seen = list(map(values_seen, jax.tree.leaves(stopped(values))))
        values = jax.tree.map(lambda y, c: weights * (y - c[..., None, None]), values, centre)
        found = weights, values, counted.astype(weights.dtype)
        return jax.tree.map(lambda t, x: t.at[..., index // (blocks // spans), :].add(x.sum(-1)), totals, found), seen

    values = jax.tree.map(lambda y: weights * y, values)
    totals = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-2], spans, chains), x.dtype), (weights, values, weights))
    # Of one block of equal weights, XLA would work out the sums while compiling, at 10 s for a million.
    indices = jax.lax.optimization_barrier(jnp.arange(blocks, dtype=jnp.int32))
    totals, seen = add(totals, indices[0]) if small else jax.lax.scan(jax.checkpoint(add), totals, indices)
    return _Sums(totals[0], totals[1], totals[2], centre, top + vanish(base), [x.reshape(-1, 2).any(0) for x in seen])


def _by_replicate(draws: Draws, totals: jax.Array) -> jax.Array:
    batches = min(draws.batches, draws.packs[0].shape[1])
    totals = totals.reshape(*totals.shape[:-2], batches, totals.shape[-2] // batches, totals.shape[-1]).sum(-2)
    return jax.lax.collapse(draws.groups.sum(totals), -2)


def _jackknife(statistic: Callable[..., jax.Array], *totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`statistic` of the grand totals, with bias-corrected derivatives, and its pseudo-values."""
    count = totals[0].shape[-1]
    whole = statistic(*(t.sum(-1, keepdims=True) for t in totals))
    others = [matmul(t, 1 - jnp.eye(count, dtype=t.dtype)) for t in totals]
    alone = others[-1] == 0  # one replicate has all the weight
    left_out = statistic(*(jnp.where(alone, t.sum(-1, keepdims=True), o) for t, o in zip(totals, others, strict=True)))
    replicates = whole + (count - 1) * (whole - left_out)
    return stopped(whole[..., 0]) + vanish(replicates.mean(-1)), jnp.moveaxis(replicates, -1, 0)


@compiled(static=(2, 3, 4, 5))
def _expectation(
    draws: Draws, f: Traced, size: int, normalize: bool, dtypes: tuple[Any, ...], is_position: bool
) -> Any:
    """The `Terms`, and `one_hit` as `Estimate.of` takes it."""
    sums = _sums(draws, f, size, normalize)
    unit, below = (1, sums.weights) if normalize else (jnp.exp(sums.log_unit), sums.counts)

    def estimate(values: jax.Array, centre: jax.Array) -> list[jax.Array]:
        value, replicates = _jackknife(jnp.divide, _by_replicate(draws, values), _by_replicate(draws, below))
        results = centre + unit * value, centre + unit * replicates, unit * as_parts(values, below)
        return nan_where(draws.broken, [x.astype(centre.dtype) for x in results])

    leaves, structure = jax.tree.flatten(sums.values)
    results = list(map(estimate, leaves, jax.tree.leaves(sums.centre)))
    return Terms(*(structure.unflatten(x[i] for x in results) for i in range(3))), [
        (normalize and varies) * is_count(dtype, is_position, *seen) * below.max() / below.sum()
        for dtype, varies, seen in zip(dtypes, f.varying, sums.seen, strict=True)
    ]


@compiled(static=(2,))
def _log_normalizer(draws: Draws, nothing: Traced, size: int) -> Terms:
    sums = _sums(draws, nothing, size, False)
    totals = (_by_replicate(draws, x) for x in (sums.counts, sums.weights))
    value, replicates = _jackknife(lambda counts, weights: jnp.log(weights / counts), *totals)
    parts = as_parts(sums.weights, sums.counts) * (sums.counts.sum() / sums.weights.sum())
    return nan_where(draws.broken, Terms(sums.log_unit + value, sums.log_unit + replicates, parts))
