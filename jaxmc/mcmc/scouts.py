"""Looking for other modes once the pilots are tuned: scouts climb from well beyond them, and so may they."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.target import Model
from jaxmc.core.tree import either, namespace, only_if, while_loop
from jaxmc.kernels.adaptive import Point, Warmup
from jaxmc.mcmc.job import Job
from jaxmc.tuning.climb import MAX_STEPS, Climbers, climb
from jaxmc.tuning.summits import MAX_SUMMITS, Summits, floor_below

# The parties that climb, in this order. The first is of scouts who stop once they are among the pilots. If they all
# do, and the pilots mix, that is the end. The parties from `_EARLIER` on set out only if there are several summits.
_GLANCE, _PILOTS, _SCOUTS, _EARLIER, _PARTIES = 0, 1, 2, 3, 7
_GLANCE_STEPS = 10  # that every party takes. The first then goes on only if it is `_promising`
_FAR, _NEAR = (2, 100), (1, 4)  # how many times wider than the pilots the first scouts are spread, and the later ones
_CONFINED = 0.75  # the share of pilots that keep to one summit, below which they count as moving freely between them
# Pilots may be in different modes if a coordinate has this correlation with its earlier self, or if one pilot has kept
# to its side of the rest by this many standard errors.
_CORRELATED, _PERSISTENT = 0.6, 8


class Survey(NamedTuple):
    summits: Summits
    wanted: Any  # the summits that need pilots of their own
    whole: Any  # whether the present pilots are in one mode, and so can stay


class _Progress(NamedTuple):
    party: Any
    going: Any
    best: Any  # log-density so far
    summits: Summits
    labels: Any  # the summit of each pilot now, and when the search ended


def survey(job: Job, pilots: Any) -> Survey:
    """The summits that the pilots do not move between. Their kernel must be a `Hamiltonian`, or its warm-up."""
    traced, seen = is_traced((job, pilots)), (pilots.state, pilots.schedule.earlier)
    point, earlier = seen if traced else to_host(seen)
    xp, x = namespace(point), point.coordinates

    inputs = job.model, _bare(pilots.kernel), _box(job, point)
    program = _move.jitted(*inputs, x, x)  # looked up once, which takes as long as a call

    def move(x: Any, step: Any) -> Any:
        moved = program(*inputs, x, step)
        return moved if traced else to_host(moved)

    def send(old: _Progress) -> _Progress:
        floor, glance = floor_below(old.best, len(x)), old.party == _GLANCE

        def going(climbers: Climbers, turn: Any) -> Any:
            def later(glance: bool) -> Any:
                if not glance:
                    return climbers.unfinished(turn, floor)
                return (turn < MAX_STEPS) & _promising(point, climbers, floor, ~climbers.arrived)

            return either(turn < _GLANCE_STEPS, lambda early: np.True_ if early else either(glance, later))

        def visit(old: _Progress) -> _Progress:
            best = xp.max(climbers.point.logdensity, where=climbers.arrived, initial=old.best)
            summits, reached = old.summits.visit(move, climbers, floor_below(best, len(x)))
            labels = xp.where(np.array([[_PILOTS], [_EARLIER]]) == old.party, reached, old.labels)
            return old._replace(best=best, summits=summits, labels=labels)

        starts = xp.where(old.party == _EARLIER, earlier.astype(x.dtype), _scouts(x, old.party))
        climbers = climb(move, point, xp.where(old.party == _PILOTS, x, starts), going)
        new, height = only_if(~glance, visit, old), climbers.point.logdensity
        found = (climbers.arrived & (height > floor) & ~_is_home(point, climbers.point)).any()
        suspect = found | _promising(point, climbers, floor, True) | _persist(x, earlier)
        last = xp.where(new.summits.count > 1, _PARTIES, _EARLIER) - 1
        return new._replace(party=old.party + 1, going=xp.where(glance, suspect, old.party < last))

    with np.errstate(all="ignore"):
        unknown = np.full((2, x.shape[1]), -1, np.int32)
        first = _Progress(np.int32(0), np.True_, point.logdensity.max(), Summits.none(point), unknown)
        *_, best, summits, (now, before) = while_loop(lambda progress: progress.going, send, first, traced)
        numbers, floor = np.arange(MAX_SUMMITS), floor_below(best, len(x))
        visited = ((numbers[:, None] == now) | (numbers[:, None] == before)).any(-1)
        confined = xp.sum((now == before) & (now >= 0)) >= _CONFINED * xp.sum(now >= 0)
        whole = ~confined | ((now == 0) | ((now < 0) & (point.logdensity > floor))).all()
        wanted = (numbers < summits.count) & (summits.point.logdensity > floor) & (summits.count > 1)
        outside = ~_among(x, summits.point.coordinates)
        return Survey(summits, wanted & ~(whole & visited) & (confined | outside), whole)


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


def _is_home(pilots: Point, scouts: Point) -> Any:
    """Which scouts are among the pilots, at a height that the summit of their mode accounts for."""
    heights, size = pilots.logdensity, len(pilots.coordinates)
    level = (scouts.logdensity > heights.mean()) & (scouts.logdensity < heights.max() + size + 3)
    return level & _among(pilots.coordinates, scouts.coordinates)


def _promising(pilots: Point, scouts: Climbers, floor: Any, counted: Any) -> Any:
    """Whether any `counted` scout is away from home and as high as the pilots, or many are above the `floor`."""
    height, away = scouts.point.logdensity, counted & ~_is_home(pilots, scouts.point)
    return (away & (height > pilots.logdensity.mean())).any() | ((away & (height > floor)).mean() > 0.4)


def _scouts(x: Any, party: Any) -> Any:
    """The coordinates `x` of the pilots, shuffled between them and spread out.

    Half of the far scouts are spread as if the pilots' sd were 1. The first has their mean with its signs changed,
    which is a common symmetry.
    """
    xp, number, far = namespace(x), np.arange(x.shape[1]), party <= _SCOUTS
    shifts = np.random.default_rng(0).integers(len(number), size=(_PARTIES, len(x), 1), dtype=np.int32)
    mean, columns = x.mean(-1, keepdims=True), (number + xp.asarray(shifts)[xp.where(far, 0, party)]) % len(number)
    offsets = xp.take_along_axis(x - mean, columns, -1)
    offsets /= xp.where(far & (number % 2 == 1), x.std(-1, keepdims=True), 1)
    factors = xp.where(far, *(np.geomspace(*limits, len(number), dtype=x.dtype) for limits in (_FAR, _NEAR)))
    return xp.where(number == 0, -mean, mean + factors * offsets)


def _among(x: Any, points: Any) -> Any:
    """Which `points` lie in the box around the pilots' coordinates `x`, made twice as wide."""
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return (abs(2 * points - low - high) <= 2 * (high - low)).all(0)


def _persist(now: Any, earlier: Any) -> Any:
    """Whether the pilots have not simply forgotten where they were."""
    a, b = ((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) for x in (now, earlier))
    return ~((a * b).mean(-1).max() < _CORRELATED) | ((a * b).sum(0).max() > _PERSISTENT * len(a) ** 0.5)
