"""Tuning `hmc` for a costly model on a CPU: only the pilots' trajectories are compiled, and NumPy learns from them.

What is learnt takes XLA several seconds to compile, and NumPy a millisecond a step. Between steps the pilots are also
free to be shared among the cores.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.fusion import VECTOR
from jaxmc._backend.thread_pool import on_threads
from jaxmc.core.devices import to_host
from jaxmc.core.tree import count_chains, take_chains
from jaxmc.kernels.adaptive import Point, with_inverses
from jaxmc.kernels.hmc_warmup import HMCWarmup
from jaxmc.kernels.info import Info
from jaxmc.mcmc import warmup
from jaxmc.mcmc.execution import Execution, count_threads
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.warmup import Pilots
from jaxmc.random.noise import Noise
from jaxmc.tuning.normality import normal_centre


def suits(job: Job, execution: Execution) -> bool:
    return execution.threads and job.is_costly


def tune(job: Job, pilots: Any, key_bits: jax.Array, until: Any, refine: Any) -> Pilots:
    """As `warmup.tune`."""
    count = job.plan.num_pilots
    seen = dataclasses.replace(job, model=dataclasses.replace(job.model, space=to_host(job.model.space)))  # by NumPy
    threads = count_threads(job.model, count)
    size = count // threads if count % (threads * VECTOR) == 0 else count
    blocks = [slice(first, first + size) for first in range(0, count, size)]
    pilots = with_inverses(to_host(pilots), True)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(pilots)]

    def inputs(block: slice) -> tuple[Any, ...]:
        integers = np.array([pilots.schedule.step, block.start], np.int32)
        return pilots.kernel.for_moving(block), take_chains(pilots.state, block), integers

    with np.errstate(all="ignore"), on_threads(_move, (job, key_bits), inputs(blocks[0]), len(blocks)) as move:
        while pilots.schedule.goes_on(until, refine):
            moved = move(list(map(inputs, blocks)))
            state, info, picks = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *moved)
            learnt: Any = warmup.learn(seen, pilots, state, dataclasses.replace(info, evidence=state), picks.copy)
            if learnt.schedule.step < learnt.schedule.search_end and _has_arrived(learnt):
                learnt = dataclasses.replace(learnt, schedule=learnt.schedule.cut_short())
            leaves, structure = jax.tree.flatten(learnt)
            pilots = structure.unflatten(map(np.asarray, leaves, dtypes))  # NumPy widens more readily than JAX
    return with_inverses(pilots, False)


def _has_arrived(pilots: Any) -> bool:
    """Whether they fill a normal, with steps and trajectories that have come near to what suits one.

    It is asked just before each fit, since a metric flatters the points that it was fitted to.
    """
    kernel = pilots.kernel.kernel
    due = kernel.tuner.steps_since_fit + 1 == kernel.tuner.interval(kernel.metric, len(kernel.step_size))
    long_steps = np.median(kernel.step_size) > kernel.default_step(kernel.dimension)
    ready = due and long_steps and 1 / 2 < pilots.kernel.lengths.variance < 2
    return bool(ready) and kernel.latents is None and normal_centre(pilots.state, kernel.metric) is not None


@compiled(quick=lambda job, *_: job.model.cost < 2e-5)
def _move(job: Job, key_bits: jax.Array, kernel: HMCWarmup, state: Point, integers: Any) -> tuple[Point, Info, Any]:
    step, first = integers
    noise = Noise.of(key_bits, count_chains(state), first)["tune"].at(step)
    state, info = kernel.advance(noise, job.model.target(), state)
    return state, info.without_evidence(), warmup.picks(job, noise)
