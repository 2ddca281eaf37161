"""The end of a tempered warm-up: a search for modes that the ladder missed, to which the coldest rung then jumps."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.tree import PyTree
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.jumping import JumpingTempering
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.warmup import Pilots, Weighed
from jaxmc.random.noise import Noise
from jaxmc.tuning import needles
from jaxmc.tuning.summits import Summits

_DRAWS = 512  # of the reference that are screened, for each chain: a few percent of a run's evaluations
_MIN_CHAINS = 256


def may_search(job: Job, kernel: Kernel) -> bool:
    return isinstance(kernel, ParallelTempering) and needles.may_search(job.model)


def weigh(job: Job, pilots: Pilots, starts: PyTree, key_bits: jax.Array) -> Weighed | None:
    """Outside a trace, None if there is but one summit. It climbs from the `starts` too: heat drains a narrow mode."""
    summits, cold = _search(job, pilots, starts, key_bits)
    if not is_traced(summits) and summits.count <= 1:
        return None
    return _weigh(job, pilots, key_bits, summits, cold)


@compiled(quick=True)
def _search(job: Job, pilots: Any, starts: PyTree, key_bits: jax.Array) -> tuple[Summits, jax.Array]:
    target, noise = job.model.target(), Noise.of(key_bits, 1)["needles"]
    cold = target.space.unconstrain(pilots.kernel.read(target, pilots.state))
    draw = functools.partial(pilots.kernel.reference.scatter, space=target.space)
    batches = _DRAWS * max(job.plan.num_chains, _MIN_CHAINS) // needles.BATCH
    return needles.search(noise, target, draw, batches, cold, target.space.unconstrain(starts)), cold


@compiled(quick=True)
def _weigh(job: Job, pilots: Any, key_bits: jax.Array, summits: Summits, cold: jax.Array) -> Weighed:
    summits = summits._replace(count=jnp.where(summits.count > 1, summits.count, 0))
    modes = needles.fit(Noise.of(key_bits, 1)["fit"], job.model.target(), summits)
    unseen = needles.missed(modes, cold) & (summits.count > 1)
    count = jnp.where(unseen.any(), modes.count, 1)
    modes = dataclasses.replace(modes, count=count)
    kernel = JumpingTempering(pilots.kernel.freeze(), modes, unseen & (count > 1))
    return Weighed(kernel, pilots.state, pilots.schedule.step, jnp.array(False))
