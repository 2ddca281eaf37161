"""Looking for other modes once the pilots are tuned: scouts climb from well beyond them, and so may they."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.target import Model
from jaxmc.core.tree import namespace, take_chains, while_loop
from jaxmc.kernels.adaptive import Point, Warmup
from jaxmc.mcmc.job import Job
from jaxmc.tuning.climb import climb
from jaxmc.tuning.summits import MAX_SUMMITS, Summits, depth_that_matters

_GLANCE_STEPS = 48  # of a first, cheap climb. If it finds nothing, and the pilots mix, that is the end.
# Otherwise these parties climb, in this order. Those from `_EARLIER` on set out only if there are several summits.
_PILOTS, _SCOUTS, _EARLIER, _PARTIES = 0, 1, 2, 6
_FAR, _NEAR = (2, 100), (1, 4)  # how many times wider than the pilots the first scouts are spread, and the later ones
_CONFINED = 0.75  # the share of pilots that keep to one summit, below which they count as moving freely between them
# Pilots may be in different modes if a coordinate has this correlation with its earlier self, or if one pilot has kept
# to its side of the rest by this many standard errors.
_CORRELATED, _PERSISTENT = 0.6, 8
_FEW = 4  # pilots, which by chance stay outermost in a coordinate about once in 300,000 times


class Survey(NamedTuple):
    summits: Summits
    wanted: Any  # the summits that need pilots of their own
    whole: Any  # whether the present pilots are in one mode, and so can stay
    pilots: Point
    labels: Any  # the summit whose new pilots each of those is to stand for, or -1
    stray: Any  # which of them may matter, and lie in no mode that has been fitted

    @property
    def unfinished(self) -> Any:
        return self.wanted.any() | self.stray.any()


class _Progress(NamedTuple):
    party: Any
    going: Any
    best: Any  # log-density so far
    summits: Summits
    labels: Any  # the summit of each pilot now, and when the search ended


def survey(job: Job, pilots: Any) -> Survey:
    """The summits that the pilots do not move between. Their kernel must be a `Hamiltonian`, or its warm-up."""
    traced, seen = is_traced((job, pilots)), (pilots.state, pilots.schedule.earlier, pilots.schedule.origin)
    point, earlier, origin = seen if traced else to_host(seen)
    xp, x, inputs = namespace(point), point.coordinates, (job.model, _bare(pilots.kernel), _box(job, point))
    latents = inputs[1].latents
    standardized = np.False_ if latents is None else xp.asarray(latents.found.depth) > 0
    depth = xp.asarray(depth_that_matters(len(x), standardized), point.logdensity.dtype)
    program = _move.jitted(*inputs, x, x)  # looked up once, which takes as long as a call

    def move(x: Any, step: Any) -> Any:
        moved = program(*inputs, x, step)
        return moved if traced else to_host(moved)

    def send(old: _Progress) -> _Progress:
        starts = xp.where(old.party == _EARLIER, earlier.astype(x.dtype), _scouts(x, origin, old.party))
        starts, floor = xp.where(old.party == _PILOTS, x, starts), old.best - depth
        climbers = climb(move, point, starts, lambda climbers, turn: climbers.unfinished(turn, floor))
        best = xp.max(climbers.point.logdensity, where=climbers.arrived, initial=old.best)
        summits, reached = old.summits.visit(move, climbers, best - depth)
        labels = xp.where(np.array([[_PILOTS], [_EARLIER]]) == old.party, reached, old.labels)
        return _Progress(
            old.party + 1, old.party + 1 < xp.where(summits.count > 1, _PARTIES, _EARLIER), best, summits, labels
        )

    with np.errstate(all="ignore"):
        glimpsed, persist, split = (
            _glance(*inputs, point, _scouts(x, origin, _SCOUTS)),
            _persist(x, earlier),
            _split(x, earlier),
        )
        suspect = persist | split | _found(point, *(glimpsed if traced else to_host(glimpsed)), depth, standardized)
        unknown = np.full((2, x.shape[1]), -1, np.int32)
        first = _Progress(np.int32(0), suspect, point.logdensity.max(), Summits.none(point), unknown)
        last = while_loop(lambda progress: progress.going, send, first, traced)
        return _choose(point, last.summits, last.labels, last.best - depth, standardized, persist, split)


def _choose(
    pilots: Point, summits: Summits, labels: Any, floor: Any, standardized: Any, persist: Any, split: Any
) -> Survey:
    """A hierarchy has false summits down its necks, so `standardized` pilots must also `persist` for any to count."""
    (now, before), numbers, top, xp = labels, np.arange(MAX_SUMMITS), summits.point, namespace(pilots)
    stayed = (now == before) & ((now >= 0) | (summits.count == MAX_SUMMITS))
    confined, spike = stayed.mean() >= _CONFINED, _above(pilots, top.logdensity)
    whole = (now == 0).all() | (~split & (~confined | (standardized & ~persist)))
    visited = ((numbers[:, None] == now) | (numbers[:, None] == before)).any(-1)
    elsewhere = ~visited & (confined | (~_among(pilots.coordinates, top.coordinates) & ~standardized))
    wanted = xp.where(spike, ~standardized, elsewhere) | (visited & confined & ~whole)
    wanted &= (numbers < summits.count) & (top.logdensity > floor)
    labels = xp.where(spike[now] & ~standardized, -1, now)
    return Survey(summits, wanted, whole, pilots, labels, ~whole & (pilots.logdensity > floor))


def _above(pilots: Point, heights: Any) -> Any:
    """Which `heights` are too great for the summit of a mode that the pilots fill."""
    return heights > pilots.logdensity.max() + len(pilots.coordinates) + 3


@compiled(quick=True)
def _move(model: Model, kernel: Any, box: Any, x: jax.Array, step: jax.Array) -> tuple[Point, jax.Array]:
    point = kernel.evaluate(dataclasses.replace(model.target(), box=box), x + kernel.metric.displace(step))
    return point, kernel.metric.force(point.gradient)


def _bare(kernel: Any) -> Any:
    """Without what it is being tuned by, which would only slow each call."""
    return (kernel.kernel if isinstance(kernel, Warmup) else kernel)._with(tuner=None)


def _box(job: Job, pilots: Point) -> Any:
    """A target with a loop of unknown length, which absurd values may prolong, is evaluated only near the pilots."""
    if job.model.density is None or not job.model.density.program.has_open_loop:
        return None
    low, high = pilots.free.min(-1, keepdims=True), pilots.free.max(-1, keepdims=True)
    return low - (high - low) / 4, high + (high - low) / 4


@compiled(quick=True, tiny=lambda model, *_: model.width <= 16)
def _glance(model: Model, kernel: Any, box: Any, pilots: Point, starts: jax.Array) -> tuple[Point, jax.Array]:
    """Where half of the scouts get to by the cheapest climb, and whether that is a summit."""
    move = functools.partial(_move.fn, model, kernel, box)
    scouts = climb(
        move, *take_chains((pilots, starts), slice(None, None, 2)), lambda _, turn: turn < _GLANCE_STEPS, memory=1
    )
    return scouts.point, scouts.arrived


def _found(pilots: Point, scouts: Point, arrived: Any, depth: Any, standardized: Any) -> Any:
    """Whether scouts are away from the pilots: on a summit that may matter, many of them, or as high as they are.

    That last is what the neck of a `standardized` hierarchy does to them.
    """
    heights, height = pilots.logdensity, scouts.logdensity
    away = ~_among(pilots.coordinates, scouts.coordinates) & (height > heights.max() - depth)
    high = (away & (height > heights.mean())) | _above(pilots, height)
    return (away & arrived).any() | (high.any() & ~standardized) | (away.mean() > 0.25)


def _scouts(x: Any, origin: Any, party: Any) -> Any:
    """The coordinates `x` of the pilots, shuffled between them and spread out.

    Half of the far scouts are spread as if the pilots' sd were 1. The first has their mean with its signs changed,
    which is a common symmetry. Another starts at the `origin`.
    """
    xp, number, far = namespace(x), np.arange(x.shape[1]), party <= _SCOUTS
    shifts = np.random.default_rng(0).integers(len(number), size=(_PARTIES, len(x), 1), dtype=np.int32)
    mean, columns = x.mean(-1, keepdims=True), (number + xp.asarray(shifts)[xp.where(far, 0, party)]) % len(number)
    offsets = xp.take_along_axis(x - mean, columns, -1)
    offsets /= xp.where(far & (number % 4 >= 2), x.std(-1, keepdims=True), 1)
    factors = xp.where(far, *(np.geomspace(*limits, len(number), dtype=x.dtype) for limits in (_FAR, _NEAR)))
    return xp.where(
        number == 0, -mean, xp.where(number == 2, origin.astype(x.dtype)[:, None], mean + factors * offsets)
    )


def _among(x: Any, points: Any) -> Any:
    """Which `points` lie in the box around the pilots' coordinates `x`, made twice as wide."""
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return (abs(2 * points - low - high) <= 2 * (high - low)).all(0)


def _persist(now: Any, earlier: Any) -> Any:
    """Whether the pilots have not simply forgotten where they were."""
    a, b = ((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) for x in (now, earlier))
    return ~((a * b).mean(-1).max() < _CORRELATED) | ((a * b).sum(0).max() > _PERSISTENT * len(a) ** 0.5)


def _split(now: Any, earlier: Any) -> Any:
    """Whether some coordinate divides the pilots into the same two sets as before."""
    xp = namespace(now)
    before = xp.take_along_axis(earlier, xp.argsort(now, -1), -1)
    left, right = xp.maximum.accumulate(before, 1), xp.minimum.accumulate(before[:, ::-1], 1)[:, ::-1]
    return (left[:, _FEW - 1 : -_FEW] < right[:, _FEW : 1 - _FEW]).any()
