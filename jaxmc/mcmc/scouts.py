"""Scouts, which climb the log-density from well beyond the tuned pilots, to see whether it has other modes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.thread_pool import on_threads
from jaxmc.core.target import Model
from jaxmc.core.tree import namespace, take_chains
from jaxmc.kernels.adaptive import Point, Warmup
from jaxmc.mcmc.execution import count_threads
from jaxmc.mcmc.job import Job
from jaxmc.tuning.climb import Climbers, Move, climb

_GLANCE_STEPS = 48
_FAR, _NEAR = (2, 100), (1, 4)  # how many times wider than the pilots the first party is spread, and later ones
PARTIES = 4


def scatter(x: Any, origin: Any, party: Any) -> Any:
    """The coordinates `x` of the pilots, shuffled between them and spread out.

    Half of the far scouts are spread as if the pilots' sd were 1. The first has their mean with its signs changed,
    which is a common symmetry. Another starts at the `origin`.
    """
    xp, number, far = namespace(x), np.arange(x.shape[1]), party <= 0
    shifts = np.random.default_rng(0).integers(len(number), size=(PARTIES, len(x), 1), dtype=np.int32)
    mean, columns = x.mean(-1, keepdims=True), (number + xp.asarray(shifts)[xp.where(far, 0, party)]) % len(number)
    offsets = xp.take_along_axis(x - mean, columns, -1)
    offsets /= xp.where(far & (number % 4 >= 2), x.std(-1, keepdims=True), 1)
    factors = xp.where(far, *(np.geomspace(*limits, len(number), dtype=x.dtype) for limits in (_FAR, _NEAR)))
    return xp.where(
        number == 0, -mean, xp.where(number == 2, origin.astype(x.dtype)[:, None], mean + factors * offsets)
    )


def bare(kernel: Any) -> Any:
    """Without what it is being tuned by, which would only slow each call."""
    return (kernel.kernel if isinstance(kernel, Warmup) else kernel)._with(tuner=None)


def reach(job: Job, pilots: Point) -> Any:
    """A target with a loop of unknown length, which absurd values may prolong, is evaluated only near the pilots."""
    if job.model.density is None or not job.model.density.program.has_open_loop:
        return None
    low, high = pilots.free.min(-1, keepdims=True), pilots.free.max(-1, keepdims=True)
    return low - (high - low) / 4, high + (high - low) / 4


@compiled(quick=True)
def move_scouts(model: Model, kernel: Any, box: Any, x: jax.Array, step: jax.Array) -> tuple[Point, jax.Array]:
    """A `Move` of climb.py, once it is given the model, a `bare` kernel and their `reach`."""
    point = kernel.evaluate(dataclasses.replace(model.target(), box=box), x + kernel.metric.displace(step))
    return point, kernel.metric.force(point.gradient)


def glance(move: Move, pilots: Point, starts: jax.Array) -> tuple[Point, jax.Array]:
    """Where half of the scouts get to by the cheapest climb, and whether that is a summit."""

    def going(scouts: Climbers, turn: Any) -> Any:
        return turn < _GLANCE_STEPS and not scouts.arrived.all() if namespace(turn) is np else turn < _GLANCE_STEPS

    scouts = climb(move, *take_chains((pilots, starts), slice(None, None, 2)), going, memory=1)
    return scouts.point, scouts.arrived


@compiled(quick=True, tiny=lambda model, *_: model.width <= 16)
def compiled_glance(model: Model, kernel: Any, box: Any, pilots: Point, starts: jax.Array) -> tuple[Point, jax.Array]:
    return glance(functools.partial(move_scouts.fn, model, kernel, box), pilots, starts)


@contextlib.contextmanager
def moving_in_halves(model: Model, kernel: Any, box: Any, x: np.ndarray) -> Iterator[Move]:
    """`move_scouts` in NumPy, for as many points as `x` or for the half that glance, from one program."""
    half = x[:, ::2].shape[1]
    threads = min(count_threads(model, x.shape[1]), 2)
    with on_threads(move_scouts, (model, kernel, box), (x[:, :half], x[:, :half]), threads) as each:

        def move(x: np.ndarray, step: np.ndarray) -> Any:
            if (count := x.shape[1]) == half:
                return each([(x, step)])[0]
            first, last = each([(x[:, part], step[:, part]) for part in (slice(half), slice(count - half, None))])
            return jax.tree.map(lambda a, b: np.concatenate([a[..., : count - half], b], -1), first, last)

        yield move


def found_something(pilots: Point, scouts: Point, arrived: Any, floor: Any, standardized: Any) -> Any:
    """Whether scouts are away from the pilots: on a summit that may matter, many of them, or as high as they are.

    That last is what the neck of a `standardized` hierarchy does to them.
    """
    heights, height = pilots.logdensity, scouts.logdensity
    away = ~among(pilots.coordinates, scouts.coordinates) & (height > floor)
    high = (away & (height > heights.mean())) | above(pilots, height)
    return (away & arrived).any() | (high.any() & ~standardized) | (away.mean() > 0.25)


def above(pilots: Point, heights: Any) -> Any:
    """Which `heights` are too great for the summit of a mode that the pilots fill."""
    high = namespace(pilots).sort(pilots.logdensity)[len(pilots.logdensity) * 7 // 8]  # a few may be on a spike
    return heights > high + len(pilots.coordinates) + 3


def among(x: Any, points: Any) -> Any:
    """Which `points` lie in the box around the pilots' coordinates `x`, made twice as wide."""
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return (abs(2 * points - low - high) <= 2 * (high - low)).all(0)
