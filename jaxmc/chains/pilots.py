"""The first stage of a run: a few pilot chains find the target and tune the kernel, and are then cloned."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains.devices import shard
from jaxmc.chains.job import Job
from jaxmc.chains.report import Finding, Findings
from jaxmc.chains.starts import Starts
from jaxmc.chains.watch import Monitor
from jaxmc.core.compiled import compiled
from jaxmc.core.noise import Noise
from jaxmc.core.tree import PyTree, pytree, take_chains
from jaxmc.kernels.base import Kernel, Needs
from jaxmc.tuning.schedule import Schedule


@pytree
class Pilots:
    kernel: Kernel
    state: Any
    schedule: Schedule | None


def timetable(needs: Needs, num_warmup: int | None, max_warmup: int | None) -> np.ndarray | None:
    """The first window, the longest search and the refinement. Of a given warm-up, a third is left for the clones."""
    if num_warmup == 0:
        return None
    pace, limit = needs.pace, num_warmup or max_warmup
    budget = 50 * pace if limit is None else min(2 * limit // 3, 50 * pace)
    pace = max(min(pace, budget // 4), 1)
    refinement = min(3 * pace // 2, budget // 2) if needs.tunes else 0
    return np.array([pace, budget - refinement, refinement], np.int32)


@compiled(
    brief=lambda job, *_: job.model.width * job.plan.pilots < 2**21, work=lambda job, *_: 4 * job.work(job.plan.pilots)
)
def begin(
    job: Job, kernel: Kernel, starts: Starts, words: jax.Array, times: Any
) -> tuple[Pilots, PyTree, jax.Array, jax.Array]:
    """The pilots, their positions, which of them are usable, and whether the gradient is blind to the density."""
    target, count = job.model.target(), job.plan.pilots
    state, value, usable = starts.place(Noise.of(words, count)["start"], kernel, target)
    blind = jnp.array(False)
    if getattr(state, "gradient", None) is not None:
        blind = jnp.all(state.gradient == 0) & (jnp.ptp(state.logdensity) > 0)
    if times is None:
        return Pilots(kernel, state, None), value, usable, blind
    rows = job.position_watch.rows(value, kernel.height(target, state))
    return Pilots(kernel.begin_tuning(count), state, Schedule.start(rows, *times)), value, usable, blind


def _tuning_work(job: Job, pilots: Pilots, *_: Any) -> float:
    """The work of tuning a kernel with no parts, weighted so that unoptimised it loses a tenth of what it saves."""
    model, plan = job.model, job.plan
    if model.density is None or pilots.kernel.children or not plan.needs.tunes:
        return math.inf
    return plan.needs.pace * plan.pilots * (model.density.program.census.operations / 2 + 10 * model.space.dimension)


@compiled(brief=lambda job, *_: job.model.width * job.plan.pilots < 2**15, work=_tuning_work)
def tune(job: Job, pilots: Pilots, words: jax.Array, budget: jax.Array) -> Pilots:
    """At most `budget` more steps of the schedule."""
    target, noise, watch = job.model.target(), Noise.of(words, job.plan.pilots), job.position_watch
    assert pilots.schedule is not None
    until = pilots.schedule.step + budget
    grain = np.append(~watch.floating[:-1], 0.1).astype(np.float32)

    def step(pilots: Any) -> Pilots:
        kernel, now = pilots.kernel, noise["tune"].at(pilots.schedule.step)
        state, info = kernel.advance(now, target, pilots.state)

        def look() -> tuple[jax.Array, jax.Array | None]:
            return watch.rows(kernel.read(target, state), kernel.height(target, state)), kernel.log_volume()

        schedule, phase = pilots.schedule.tick(now["cull"], look, grain)
        state = state if kernel.log_volume() is None else take_chains(state, phase.parents)
        return Pilots(kernel.update(info, phase), state, schedule)

    return jax.lax.while_loop(lambda p: p.schedule.step < jnp.minimum(until, p.schedule.end), step, pilots)


@compiled(brief=True, work=lambda job, *_: job.work())
def release(job: Job, pilots: Pilots) -> tuple[Kernel, Any, Any, Findings]:
    """The frozen kernel, the state of every chain, the monitor's calibration, and what the tuning has to report."""
    plan, target, kernel, state = job.plan, job.model.target(), pilots.kernel, pilots.state
    some = take_chains(state, slice(128))
    calibration = Monitor.calibrate(job.watch.rows(job.output(kernel.read(target, some)), kernel.height(target, some)))
    findings = {}
    if pilots.schedule is not None:
        volume, discards = kernel.log_volume(), pilots.schedule.discards
        if volume is not None:
            lead = discards.log_mass - jnp.mean(kernel.height(target, state) + volume)
            findings = {
                "discarded": Finding.of(lead > -5, lead),
                "replaced": Finding.of(discards.count > 0, discards.count),
            }
        kernel = kernel.freeze()
    kept = jnp.arange(plan.starts or plan.lanes)
    if len(kept) < min(plan.pilots, 64) and not plan.own_starts:
        rows = job.position_watch.rows(kernel.read(target, state), kernel.height(target, state))
        kept = kept.at[:4].set(_far_apart(rows, min(len(kept), 4)))
    state = take_chains(
        state, kept[jnp.arange(plan.lanes) % len(kept)] if plan.pilots != plan.lanes or plan.starts else slice(None)
    )
    kernel, calibration, findings = shard((kernel, calibration, findings), plan.mesh, None)
    return kernel, shard(state, plan.mesh), calibration, findings


def _far_apart(rows: jax.Array, count: int) -> jax.Array:
    """Pilots, each the furthest from those before it, so that a few chains keep every mode that the pilots found."""
    gaps = jnp.sort(jnp.abs(rows - jnp.roll(rows, 1, -1)), -1)[:, rows.shape[1] // 4, None]  # within a mode
    rows = jnp.where(gaps > 0, rows / gaps, rows)
    chosen, nearest = [jnp.int32(0)], jnp.inf
    for _ in range(count - 1):
        nearest = jnp.minimum(nearest, jnp.sum((rows - rows[:, chosen[-1], None]) ** 2, 0))
        chosen.append(jnp.argmax(nearest).astype(jnp.int32))
    return jnp.stack(chosen)
