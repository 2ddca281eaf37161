"""The main loop: all chains take steps with the frozen kernel, in a round of burn-in or for the draws."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import platform
from jaxmc._backend.work import Work
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.target import Model
from jaxmc.core.tree import count_chains, pytree, where
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.info import Info
from jaxmc.mcmc import stats
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.ladder import Tally, hot_packs
from jaxmc.mcmc.sharding import shard_chains
from jaxmc.mcmc.spans import KnownSpan, OpenSpan, Span, quotient
from jaxmc.mcmc.storage import DrawBuffer, RunningMoments
from jaxmc.random.noise import Noise

BURN_IN, DRAWS = 0, 1  # the two streams of noise
# On an accelerator, steps of so few operations compile quickly. So many are unrolled, and share their small launches.
_FEW_OPERATIONS, _UNROLL = 1500, 3


@pytree
class Segment:
    """`draws` * `thin` steps, of which `step` are done. Every `stride`-th draw is shown to the monitor.

    These are data, not structure, so that burn-in and draws share one compiled loop.
    """

    stream: Any
    origin: Any  # steps of this stream before the segment
    step: Any
    draws: Any
    thin: Any
    stride: Any

    @staticmethod
    def of(*fields: Any) -> "Segment":
        return Segment(*(x.astype(jnp.int32) if isinstance(x, jax.Array) else np.int32(x) for x in fields))

    @staticmethod
    def for_draws(origin: Any, num_draws: int, thin: int, num_chains: int) -> "Segment":
        observations = min(max(2**15 // num_chains, 20), 2**12)  # monitoring a draw costs more than a cheap step
        return Segment.of(DRAWS, origin, 0, num_draws, thin, max(num_draws // observations, 1))

    @property
    def length(self) -> Any:
        return self.draws * self.thin

    @property
    def kept(self) -> int:
        """The draws so far."""
        return int(self.step // self.thin)

    def at(self, step: Any) -> "Segment":
        return dataclasses.replace(self, step=step)

    def next_stop(self, most: int) -> int:
        """As far as `most` steps allow: whole observations, or else whole draws of one, or else steps of one draw."""
        step, stop = int(self.step), int(self.length)
        for unit in (int(self.thin * self.stride), int(self.thin)):
            if step % unit == 0 and unit <= most:
                return min(step + most // unit * unit, stop)
            stop = min((step // unit + 1) * unit, stop)
        return min(step + most, stop)


@pytree
class Chains:
    """The kernel's state, and what has been gathered since the segment began."""

    state: Any
    counts: Info
    monitor: Monitor
    moments: RunningMoments | None
    tally: Tally | None  # of a tempered run's rungs


@compiled()
def _transition(model: Model, kernel: Kernel, noise: Noise, state: Any, peak: jax.Array) -> tuple[Any, Info, Any]:
    """The state, counts and energy. Compiled on its own so that `allocate` and `advance` share one trace of it.

    Large energy errors from above the height `peak` are counted apart: they come from the neck of a funnel.
    """
    target = model.target()
    new, info = kernel.advance(noise, target, state)
    if rough := [part.events["_rough"] > 0 for _, part in info.innermost() if "_rough" in part.events]:
        high = kernel.height(target, state) > peak
        info = info.with_events(_high=high, _rough_when_high=high & functools.reduce(operator.or_, rough))
    return new, info.counted(), info.energy


def _any_transition(job: Job, kernel: Kernel, state: Any, peak: jax.Array) -> tuple[Any, Info, Any]:
    """One step of the main loop, to be traced and looked at."""
    noise = Noise.of(jnp.zeros(2, jnp.uint32), count_chains(state), np.int32(0), job.model.tiling.shards).at(0)
    return _transition(job.model, kernel, noise, state, peak)


@compiled(quick=True, static=(4,))
def allocate(
    job: Job, kernel: Kernel, state: Any, calibration: Any, buffer_shape: tuple[int, int]
) -> tuple[Chains, DrawBuffer | None]:
    """The chains in `state` with nothing gathered yet, and unless only moments are kept, a buffer for their draws."""
    count = count_chains(state)
    monitor = Monitor.empty(count, *calibration)
    counts = jax.tree.map(jnp.zeros_like, jax.eval_shape(_any_transition, job, kernel, state, monitor.peak)[1])
    moments, buffer = (
        (RunningMoments.empty(job, count), None) if job.streaming else (None, DrawBuffer.empty(job, *buffer_shape))
    )
    tally = job.ladder and Tally.empty(job, state)
    return shard_chains((Chains(state, counts, monitor, moments, tally), buffer), job.plan.mesh)


@compiled(donate=(2, 3))
def advance(
    job: Job,
    kernel: Any,
    chains: Chains,
    buffer: DrawBuffer | None,
    key_bits: jax.Array,
    segment: Segment,
    until: Any,
    first_chain: Any = np.int32(0),
) -> tuple[Chains, Any]:
    """The steps from `segment.step` to `until`, of all the chains or of a block that begins at `first_chain`."""
    return _advance(job, kernel, chains, buffer, key_bits, segment, OpenSpan(segment.step, until), first_chain)


def _advance(
    job: Job,
    kernel: Any,
    chains: Chains,
    buffer: DrawBuffer | None,
    key_bits: jax.Array,
    segment: Segment,
    span: Span,
    first_chain: Any = np.int32(0),
) -> tuple[Chains, Any]:
    """Three loops are nested: over observations by the monitor, over draws, and over steps."""
    target, mesh, count = job.model.target(), job.plan.mesh, count_chains(chains.counts)
    noise = Noise.of(key_bits, count, first_chain, target.tiling.shards).at(segment.stream)
    period, peak = segment.thin * segment.stride, chains.monitor.peak

    def reset(chains: Chains) -> Chains:
        monitor = Monitor.empty(count, chains.monitor.centre, chains.monitor.scale)
        counts, tally = jax.tree.map(jnp.zeros_like, chains.counts), chains.tally and chains.tally.reset()
        return dataclasses.replace(chains, counts=counts, monitor=monitor, tally=tally)

    def step(number: jax.Array, carry: tuple[Any, Info, Any]) -> tuple[Any, Info, Any]:
        state, counts, last = carry
        state, new, energy = _transition(job.model, kernel, noise.at(segment.origin + number), state, peak)
        return state, jax.tree.map(jnp.add, counts, new), None if last is None else energy.astype(last.dtype)

    def to_draw(index: Any, span: Span, whole: Any, carry: Any) -> Any:
        state, counts, store, tally = carry
        energy = jnp.zeros(count, target.space.dtype) if "energy" in job.stats and store is not None else None
        state, counts, energy = span.each_step(step, (state, counts, energy))
        if store is not None:
            output = job.output(kernel.read(target, state))
            if job.streaming:
                store = store.add(job, output, index, segment.draws, whole)
            else:
                measured = (stats.measure(job.stats, kernel, target, state, counts, energy),) if job.stats else ()
                store = store.add(job.layout.pack(output) + hot_packs(job, state) + measured, index)
        tally = tally and tally.add(job, kernel.betas, state, segment.stream == DRAWS, index, segment.draws, whole)
        return shard_chains((state, counts, store, tally), mesh)

    def to_observation(index: Any, span: Span, whole: Any, carry: Any) -> Any:
        state, counts, monitor, store, tally = carry
        if isinstance(segment.stride, int) and segment.stride == 1:
            state, counts, store, tally = to_draw(index, span, whole, (state, counts, store, tally))
        else:
            state, counts, store, tally = span.each_piece(segment.thin, to_draw, (state, counts, store, tally))
        late = index >= quotient(quotient(segment.draws, segment.stride) + 1, 2)
        monitor = _when(whole, lambda monitor: monitor.observe(job.rows(kernel, state, monitor.centre), late), monitor)
        tally = tally and _when(whole, lambda tally: tally.observe(job, state, late), tally)
        return shard_chains((state, counts, monitor, store, tally), mesh)

    chains = shard_chains(_when(segment.step == 0, reset, chains), mesh)
    carry: Any = chains.state, chains.counts, chains.monitor, chains.moments if job.streaming else buffer, chains.tally
    state, counts, monitor, store, tally = span.each_piece(period, to_observation, carry)
    moments, buffer = (store, None) if job.streaming else (None, store)
    return shard_chains((Chains(state, counts, monitor, moments, tally), buffer), mesh)


@compiled(donate=(2,))
def discard(job: Job, kernel: Kernel, chains: Chains, key_bits: jax.Array, segment: Segment, until: Any) -> Chains:
    """`advance` through a round of burn-in, in which every draw is monitored and none is stored."""
    bare, segment = dataclasses.replace(chains, moments=None), dataclasses.replace(segment, stride=1)
    moved, _ = _advance(job, kernel, bare, None, key_bits, segment, OpenSpan(segment.step, until))
    return dataclasses.replace(moved, moments=chains.moments)


@compiled(static=(6, 7, 8), donate=(2, 3))
def advance_by(
    job: Job,
    kernel: Kernel,
    chains: Chains,
    buffer: DrawBuffer | None,
    key_bits: jax.Array,
    segment: Segment,
    steps: int,
    thin: int,
    stride: int,
) -> tuple[Chains, DrawBuffer | None]:
    """`advance` by so many `steps`, with them and the segment's `thin` and `stride` fixed while compiling.

    Every loop then has a known length. The steps must be those that `Segment.next_stop` allows.
    """
    segment = dataclasses.replace(segment, stream=DRAWS, thin=thin, stride=stride)
    span = KnownSpan(segment.step, steps, _UNROLL if step_work(job, kernel, chains).operations < _FEW_OPERATIONS else 1)
    with jax.named_scope("draws"):
        return _advance(job, kernel, chains, buffer, key_bits, segment, span)


def step_work(job: Job, kernel: Kernel, chains: Chains) -> Work:
    return Work.of(_any_transition, job, kernel, chains.state, chains.monitor.peak)


def _when[T](condition: Any, fn: Callable[[T], T], value: T) -> T:
    """An accelerator calls `fn` regardless, since its host would have to wait for the `condition`."""
    if isinstance(condition, bool):
        return fn(value) if condition else value
    if platform() != "cpu":
        return where(condition, fn(value), value)
    return jax.lax.cond(condition, fn, lambda same: same, value)
