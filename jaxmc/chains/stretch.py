"""Running all chains for a stretch with the frozen kernel: a round of burn-in, or the draws."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains.devices import shard_chains
from jaxmc.chains.job import Job
from jaxmc.chains.stores import empty_store
from jaxmc.chains.watch import Monitor
from jaxmc.core.census import Census
from jaxmc.core.compiled import compiled
from jaxmc.core.noise import Noise
from jaxmc.core.target import Model
from jaxmc.core.tree import count_chains, pytree, take_chains
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.info import Info

BURN_IN, DRAWS = 0, 1


@pytree
class Clock:
    """A stretch of `draws` * `thin` steps, of which `step` are done. Every `stride`-th draw is shown to the monitor.

    These are data, not structure, so that burn-in and draws share one compiled loop.
    """

    stream: Any
    origin: Any  # steps of this stream before the stretch
    step: Any
    draws: Any
    thin: Any
    stride: Any

    @staticmethod
    def of(*fields: Any) -> "Clock":
        return Clock(*(x.astype(jnp.int32) if isinstance(x, jax.Array) else np.int32(x) for x in fields))

    @staticmethod
    def for_draws(origin: Any, num_draws: int, thin: int, lanes: int) -> "Clock":
        observations = min(max(2**15 // lanes, 20), 2**12)
        return Clock.of(DRAWS, origin, 0, num_draws, thin, max(num_draws // observations, 1))

    @property
    def length(self) -> Any:
        return self.draws * self.thin

    @property
    def kept(self) -> int:
        """The draws so far."""
        return int(self.step // self.thin)


@pytree
class Chains:
    state: Any
    counts: Info
    monitor: Monitor


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Notes:
    """On one trace of `prepare`, which returns this very object until a shape or one of JAX's settings changes.

    JAX's own caches keep thousands of these alive, so nothing large may be put in one.
    """

    steady: bool  # whether a step costs the same whatever the chains and the data are
    paces: dict[Any, float] = dataclasses.field(default_factory=dict)  # of the steps, as drivers have timed them


@compiled()
def _transition(model: Model, kernel: Kernel, noise: Noise, state: Any) -> tuple[Any, Info]:
    state, info = kernel.advance(noise, model.target(), state)
    return state, info.counted()


@compiled(brief=True, static=(4, 5, 6))
def prepare(
    job: Job, kernel: Kernel, state: Any, calibration: Any, refresh: bool, block: int, room: tuple[int, int] | None
) -> tuple[Chains, Any, Notes]:
    """The chains, and an empty store.

    The counts and the monitor are empty too, and only as wide as the `block` of chains that will proceed at once.
    """
    target, lanes = job.model.target(), job.plan.lanes
    if refresh:
        state = kernel.restart(target, kernel.read(target, state), state)
    noise = Noise.of(jnp.zeros(2, jnp.uint32), block, np.int32(0), target.tiling.shards).at(0)
    some = state if block == lanes else take_chains(state, slice(block))
    # A trace that `proceed` reuses.
    step, (_, counts) = jax.make_jaxpr(_transition, return_shape=True)(job.model, kernel, noise, some)
    chains = Chains(state, jax.tree.map(jnp.zeros_like, counts), Monitor.empty(block, *calibration))
    watched = (fn.program.census for fn in (job.model.density, job.record) if fn is not None)
    steady = all(census.operations < np.inf for census in (Census.of(step.jaxpr), *watched))
    return *shard_chains((chains, empty_store(job, room)), job.plan.mesh), Notes(steady)


@compiled(donate=(2, 3))
def proceed(
    job: Job,
    kernel: Kernel,
    chains: Chains,
    store: Any,
    words: jax.Array,
    clock: Clock,
    until: Any,
    first: Any = np.int32(0),
) -> tuple[Chains, Any]:
    """The steps of the stretch from `clock.step` to `until`, for all chains or a block that begins at `first`."""
    target, mesh, count = job.model.target(), job.plan.mesh, count_chains(chains.counts)
    noise = Noise.of(words, count, first, target.tiling.shards).at(clock.stream)

    def reset(chains: Chains) -> Chains:
        monitor = Monitor.empty(count, chains.monitor.centre, chains.monitor.scale)
        return Chains(chains.state, jax.tree.map(jnp.zeros_like, chains.counts), monitor)

    def transition(step: jax.Array, carry: Any) -> Any:
        state, counted = _transition(job.model, kernel, noise.at(clock.origin + step), carry[0])
        return state, jax.tree.map(jnp.add, carry[1], counted)

    def draw(end: jax.Array, carry: Any) -> Any:
        step, state, counts, store = carry
        index = jax.lax.div(step, clock.thin)
        stop = jnp.minimum(end, (index + 1) * clock.thin)
        state, counts = jax.lax.fori_loop(step, stop, transition, (state, counts))
        if store is not None:
            output = job.output(kernel.read(target, state))
            store = store.add(job, output, index, clock.draws, stop == (index + 1) * clock.thin)
        return stop, *shard_chains((state, counts, store), mesh)

    def to_observation(carry: Any) -> Any:
        step, chains, store = carry
        period = clock.thin * clock.stride
        due = (jax.lax.div(step, period) + 1) * period
        end, carry = jnp.minimum(until, due), (step, chains.state, chains.counts, store)
        _, state, counts, store = jax.lax.while_loop(lambda c: c[0] < end, functools.partial(draw, end), carry)

        def observe(monitor: Monitor) -> Monitor:
            rows = job.watch.rows(job.output(kernel.read(target, state)), kernel.height(target, state))
            observations = jax.lax.div(clock.draws, clock.stride)
            return monitor.observe(rows, due > jax.lax.div(observations + 1, np.int32(2)) * period)

        monitor = jax.lax.cond(end == due, observe, lambda same: same, chains.monitor)
        return end, shard_chains(Chains(state, counts, monitor), mesh), store

    chains = shard_chains(jax.lax.cond(clock.step == 0, reset, lambda same: same, chains), mesh)
    _, chains, store = jax.lax.while_loop(lambda c: c[0] < until, to_observation, (clock.step, chains, store))
    return shard_chains((chains, store), mesh)
