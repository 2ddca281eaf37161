"""The survey after tuning: which summits the pilots and scouts climb to, and which of those the pilots cannot reach.

If a glance by the scouts finds nothing and the pilots mix, nobody else climbs.
"""

import dataclasses
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.circle import circular_mean, unwrap
from jaxmc.core.devices import to_host
from jaxmc.core.tree import namespace, while_loop
from jaxmc.kernels.adaptive import Point
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.scouts import (
    PARTIES,
    above,
    among,
    bare,
    compiled_glance,
    found_something,
    glance,
    move_scouts,
    moving_in_halves,
    reach,
    scatter,
)
from jaxmc.tuning.climb import climb
from jaxmc.tuning.summits import MAX_SUMMITS, Summits, depth_that_matters, height_gap

# Who climbs, in this order: the pilots and the first party of scouts. If there are then several summits, the pilots as
# they were when the search ended, and the other parties.
_PILOTS, _EARLIER, _ROUNDS = 0, 2, PARTIES + 2
_GENTLE = 0.01  # a pilot's first steps, as a share of its way to the summit, since it must end on its own
_CONFINED = 0.75  # the share of pilots that keep to one summit, below which they count as moving freely between them
# Pilots may be in different modes if a coordinate has this correlation with its earlier self, or if one pilot has kept
# to its side of the rest by this many standard errors.
_CORRELATED, _PERSISTENT = 0.6, 8
_FEW = 4  # pilots, which by chance stay outermost in a coordinate about once in 300,000 times


class Survey(NamedTuple):
    summits: Summits
    wanted: Any  # the summits that need pilots of their own
    spike: Any  # those that rise far above the pilots, as the neck of a funnel does too
    whole: Any  # whether the present pilots are in one mode, and so can stay
    pilots: Point
    labels: Any  # the summit whose new pilots each of those is to stand for, or -1
    stray: Any  # which of them may matter, and lie in no mode that has been fitted

    @property
    def unfinished(self) -> Any:
        return self.wanted.any() | self.stray.any()


class _Progress(NamedTuple):
    round: Any
    going: Any
    summits: Summits
    labels: Any  # the summit of each pilot now, and when the search ended


def survey(job: Job, pilots: Any, in_numpy: bool = False) -> Survey:
    """The summits that the pilots do not move between. Their kernel must be a `Hamiltonian`, or its warm-up.

    Pilots that were tuned `in_numpy` glance in it too, which saves compiling the model once more.
    """
    traced, seen = is_traced((job, pilots)), (pilots.state, pilots.schedule.earlier, pilots.schedule.origin)
    point, earlier, origin = seen if traced else to_host(seen)
    periods = job.model.space.periods if traced else to_host(job.model.space).periods
    centre = None if periods is None else circular_mean(point.coordinates, periods)

    def unwrapped(point: Point) -> Point:
        """With any angles around the pilots', so that the two can be compared."""
        return dataclasses.replace(point, coordinates=unwrap(point.coordinates, periods, centre))

    point, earlier = unwrapped(point), unwrap(earlier, periods, centre)
    xp, x, inputs = namespace(point), point.coordinates, (job.model, bare(pilots.kernel), reach(job, point))
    latents = inputs[1].latents
    standardized = np.False_ if latents is None else xp.asarray(latents.found.depth) > 0
    floor = point.logdensity.max() - xp.asarray(depth_that_matters(len(x), standardized), point.logdensity.dtype)
    program = move_scouts.jitted(*inputs, x, x)  # looked up once, which takes as long as a call

    def move_all(x: Any, step: Any) -> Any:
        moved = program(*inputs, x, step)
        return moved if traced else to_host(moved)

    def send(old: _Progress) -> _Progress:
        scouts = scatter(x, origin, xp.maximum(old.round - _EARLIER, 0))
        starts = xp.where(old.round == _PILOTS, x, xp.where(old.round == _EARLIER, earlier.astype(x.dtype), scouts))
        radius = xp.where((old.round == _PILOTS) | (old.round == _EARLIER), _GENTLE * len(x) ** 0.5, np.inf).astype(
            x.dtype
        )
        climbers = climb(
            move, point, starts, lambda climbers, turn: climbers.unfinished(turn, floor), first_radius=radius
        )
        summits, reached = old.summits.visit(move, climbers, floor, periods)
        labels = xp.where(np.array([[_PILOTS], [_EARLIER]]) == old.round, reached, old.labels)
        going = old.round + 1 < xp.where(summits.count > 1, _ROUNDS, _EARLIER)
        return _Progress(old.round + 1, going, summits, labels)

    with np.errstate(all="ignore"), moving_in_halves(*inputs, x) if in_numpy else nullcontext(move_all) as move:
        starts = scatter(x, origin, 0)
        glimpsed = glance(move, point, starts) if in_numpy else compiled_glance(*inputs, point, starts)
        scouts, arrived = glimpsed if traced else to_host(glimpsed)
        persist, split = _persist(x, earlier), _split(x, earlier) | _on_two_levels(point)
        suspect = persist | split | found_something(point, unwrapped(scouts), arrived, floor, standardized)
        unknown = np.full((2, x.shape[1]), -1, np.int32)
        first = _Progress(np.int32(0), suspect, Summits.none(point), unknown)
        last = while_loop(lambda progress: progress.going, send, first, traced)
        summits = last.summits._replace(point=unwrapped(last.summits.point))
        return _choose(point, summits, last.labels, floor, standardized, persist, split)


def _choose(
    pilots: Point, summits: Summits, labels: Any, floor: Any, standardized: Any, persist: Any, split: Any
) -> Survey:
    """What to tune, by what the pilots do.

    - They all climb to one summit: they stay, and the other summits are tried.
    - They are confined to several: each is tried, and then any pilot that those modes do not cover.
    - They move between summits, but are `split`: pilots are tried until all are covered, and the summits beyond them.
    - They move between summits, and mix: they stay, and the summits beyond them are tried.

    Spikes are always tried, except that a `standardized` hierarchy has false summits down its necks. Those count only
    if its pilots are confined to them, and `persist`.
    """
    (now, before), numbers, top, xp = labels, np.arange(MAX_SUMMITS), summits.point, namespace(pilots)
    stayed = (now == before) & ((now >= 0) | (summits.count == MAX_SUMMITS))
    confined, spike = stayed.mean() >= _CONFINED, above(pilots, top.logdensity)
    whole = (now == 0).all() | (~split & (~confined | (standardized & ~persist)))
    visited = ((numbers[:, None] == now) | (numbers[:, None] == before)).any(-1)
    elsewhere = ~visited & (confined | (~among(pilots.coordinates, top.coordinates) & ~standardized))
    wanted = xp.where(spike, ~standardized, elsewhere) | (visited & confined & ~whole)
    wanted &= numbers < summits.count
    labels = xp.where((spike[now] & ~standardized) | (now != before), -1, now)
    return Survey(summits, wanted, spike & ~standardized, whole, pilots, labels, ~whole & (pilots.logdensity > floor))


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


def _on_two_levels(pilots: Point) -> Any:
    """Whether the pilots' log-densities have a gap that one mode would not leave."""
    xp = namespace(pilots)
    return xp.diff(xp.sort(pilots.logdensity)).max() > height_gap(len(pilots.coordinates))
