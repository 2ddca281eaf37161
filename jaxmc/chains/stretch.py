"""Running all chains for a stretch with the frozen kernel: a round of burn-in, or the draws."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains import review
from jaxmc.chains.devices import shard
from jaxmc.chains.job import Job
from jaxmc.chains.report import Findings, any_found
from jaxmc.chains.stores import empty_store
from jaxmc.chains.watch import Monitor
from jaxmc.core.compiled import compiled
from jaxmc.core.noise import Noise
from jaxmc.core.target import Model
from jaxmc.core.tree import PyTree, chains_first, is_float, pytree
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
        return Clock.of(DRAWS, origin, 0, num_draws, thin, max(num_draws // max(32, 2**15 // lanes), 1))

    @property
    def length(self) -> Any:
        return self.draws * self.thin


@pytree
class Chains:
    state: Any
    counts: Info
    monitor: Monitor

    def sharded(self, job: Job) -> "Chains":
        mesh, monitor = job.plan.mesh, self.monitor
        shared = shard((monitor.centre, monitor.scale, monitor.counts), mesh, None)
        return Chains(
            *shard((self.state, self.counts), mesh), Monitor(*shared, *shard((monitor.means, monitor.squares), mesh))
        )


@compiled()
def _transition(model: Model, kernel: Kernel, noise: Noise, state: Any) -> tuple[Any, Info]:
    state, info = kernel.advance(noise, model.target(), state)
    return state, info.counted()


@compiled(brief=True, static=(4, 5))
def prepare(
    job: Job, kernel: Kernel, state: Any, calibration: Any, num_draws: int, refresh: bool
) -> tuple[Chains, Any]:
    """Chains with nothing counted yet, and an empty store."""
    target, lanes = job.model.target(), job.plan.lanes
    if refresh:
        state = kernel.restart(target, kernel.read(target, state), state)
    counts = jax.eval_shape(_transition, job.model, kernel, Noise.of(jnp.zeros(2, jnp.uint32), lanes).at(0), state)[1]
    chains = Chains(
        state, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), counts), Monitor.empty(*calibration, lanes)
    )
    return chains.sharded(job), empty_store(job, num_draws)


@compiled(donate=(3,))
def proceed(
    job: Job, kernel: Kernel, chains: Chains, store: Any, words: jax.Array, clock: Clock, until: Any
) -> tuple[Chains, Any]:
    """The steps of the stretch from `clock.step` to `until`."""
    target, noise = job.model.target(), Noise.of(words, job.plan.lanes).at(clock.stream)
    monitor = chains.monitor
    sums = chains.counts, monitor.counts, monitor.means, monitor.squares
    counts, *moments = jax.tree.map(lambda x: jnp.where(clock.step == 0, 0, x), sums)

    def transition(step: jax.Array, carry: Any) -> Any:
        state, counted = _transition(job.model, kernel, noise.at(clock.origin + step), carry[0])
        return state, jax.tree.map(jnp.add, carry[1], counted)

    def draw(carry: Any) -> Any:
        step, chains, store = carry
        index = jax.lax.div(step, clock.thin)
        end = jnp.minimum(until, (index + 1) * clock.thin)
        state, counts = jax.lax.fori_loop(step, end, transition, (chains.state, chains.counts))
        whole, output = end == (index + 1) * clock.thin, job.output(kernel.read(target, state))
        store = None if store is None else store.add(job, output, index, clock.draws, whole).sharded(job)

        def observe(_: Any, monitor: Monitor) -> Monitor:
            half = (index >= (clock.draws + 1) // 2).astype(jnp.int32)
            return monitor.observe(job.watch.rows(output, kernel.height(target, state)), half)

        # A loop of one trip or none updates in place, where a `cond` may copy.
        due = whole & (jax.lax.rem(index + 1, clock.stride) == 0)
        monitor = jax.lax.fori_loop(jnp.int32(0), due.astype(jnp.int32), observe, chains.monitor)
        return end, Chains(state, counts, monitor).sharded(job), store

    chains = Chains(chains.state, counts, Monitor(monitor.centre, monitor.scale, *moments)).sharded(job)
    _, chains, store = jax.lax.while_loop(lambda carry: carry[0] < until, draw, (clock.step, chains, store))
    return chains.sharded(job), None if store is None else store.sharded(job)


@pytree
class Verdict:
    findings: Findings
    unsettled: jax.Array
    row: jax.Array  # that is furthest from settled
    hopeless: jax.Array
    healthy: jax.Array
    cost: jax.Array
    acceptance_rate: Any


@compiled(brief=True)
def judge(job: Job, kernel: Kernel, chains: Chains, clock: Clock, earlier: Any) -> tuple[Verdict, PyTree]:
    """The verdict on a finished stretch, after `earlier` steps of another stream, and each chain's position and rates."""
    target, steps = job.model.target(), clock.length
    value = kernel.read(target, chains.state)
    floating = all(map(is_float, jax.tree.leaves(value)))
    findings = review.of_mixing(job, chains.monitor) | review.of_floats(job, value, kernel.height(target, chains.state))
    findings |= review.of_events(chains.counts, steps, earlier + clock.origin + steps, floating)
    apart = findings["groups" if job.plan.starts else "chains"]
    verdict = Verdict(
        findings,
        any_found(findings, review.UNSETTLED),
        jnp.where(apart.found, apart.row, findings["drift"].row),
        any_found(findings, review.HOPELESS),
        ~any_found(findings),
        jnp.asarray(kernel.cost(), jnp.float32),
        chains.counts.rate(steps),
    )
    rates = {"acceptance_rate": chains.counts.accepted / steps}
    if divergent := [count for name, count in chains.counts.all_events() if name == "divergent"]:
        rates["divergence_rate"] = sum(divergent) / steps
    return shard(verdict, job.plan.mesh, None), (chains_first(value), rates)


def at_step(clock: Clock, step: Any) -> Clock:
    return dataclasses.replace(clock, step=step)
