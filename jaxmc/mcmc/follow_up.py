"""A longer run of a few chains, for draws that are too short for each chain to mix by itself.

Many short chains from good starts are as sound as a few long ones, but split R-hat cannot tell them from chains that
are stuck. So some are run on until they pass it. The draws then stand if they agree with that longer run.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.convergence import statistics
from jaxmc.convergence.checks import CHECKS, MAX_LAG
from jaxmc.convergence.findings import Findings, Kind
from jaxmc.convergence.monitor import Monitor
from jaxmc.convergence.statistics import Variances
from jaxmc.core.devices import to_host
from jaxmc.core.tree import take_chains
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import Chains
from jaxmc.mcmc.sharding import shard
from jaxmc.random.noise import Noise

_OF_LENGTH = "chains", "slow_tail"  # the checks that short chains fail however sound they are
_FOLLOWED = 128  # chains, of which half are the outermost, since any that are stuck in a rare mode are among those
_MIN_CHAINS = 256
_WORK = 4  # the most transitions, over those of the draws
_UNSEEN, _SEEN = 16, 64  # strides of each round


def excuse_short_chains(
    job: Job, kernel: Kernel, chains: Chains, key_bits: jax.Array, steps: Any, findings: Findings
) -> Findings:
    """The `findings` that a longer run overrules. It is made only if nothing else is wrong."""
    plan = job.plan
    if plan.num_groups or plan.ensemble_size > 1 or plan.num_chains < _MIN_CHAINS:
        return {}
    doubts = {name: findings[name] for name in _OF_LENGTH if name in findings}
    others = {name: finding for name, finding in findings.items() if name not in doubts}
    wanted = CHECKS.any_found(doubts, Kind.PROBLEM) & ~CHECKS.any_found(others, Kind.PROBLEM)
    if not is_traced(wanted) and not wanted:
        return {}
    sound = _follow(job, kernel, chains, key_bits, steps, wanted)
    sound = sound if is_traced(sound) else to_host(sound)
    return {name: dataclasses.replace(finding, found=finding.found & ~sound) for name, finding in doubts.items()}


@compiled(quick=True)
def _follow(job: Job, kernel: Kernel, chains: Chains, key_bits: jax.Array, steps: Any, wanted: Any) -> jax.Array:
    """Whether the followed chains mix, in rounds of doubling length, and then agree with the draws."""
    target, noise, short = job.model.target(), Noise.of(key_bits, _FOLLOWED)["follow up"], Variances.of(chains.monitor)
    empty = Monitor.empty(_FOLLOWED, chains.monitor.centre, chains.monitor.scale)
    budget = jnp.float32(steps) * (_WORK * job.plan.num_chains / _FOLLOWED)

    def one_round(carry: Any) -> Any:
        stride, state, *_ = carry

        def observe(turn: jax.Array, carry: Any) -> Any:
            state, monitor = carry
            now = noise.at(stride).at(turn)
            state = jax.lax.fori_loop(0, stride, lambda i, state: kernel.advance(now.at(i), target, state)[0], state)
            seen = monitor.observe(job.rows(kernel, state, monitor.centre), turn >= _UNSEEN + _SEEN // 2)
            return state, jax.tree.map(lambda new, old: jnp.where(turn < _UNSEEN, old, new), seen, monitor)

        state, monitor = jax.lax.fori_loop(0, _UNSEEN + _SEEN, observe, (state, empty))
        long = Variances.of(monitor)
        lag = jnp.where(job.monitored.floating, statistics.crossing_time(long, _FOLLOWED), 0).max()
        mixed = (statistics.between_halves(long)[0].max() <= 1) & ((lag < MAX_LAG) | (not job.plan.continuous))
        return 2 * stride, state, mixed, statistics.between_runs(short, long).max() <= 1

    def going(carry: Any) -> jax.Array:
        stride, _, mixed, _ = carry
        return wanted & ~mixed & (jnp.float32(stride) * (_UNSEEN + _SEEN) <= budget)

    stride = jnp.maximum(jnp.int32(steps) // (_SEEN // 2), 1)
    first = stride, take_chains(chains.state, _chosen(short)), jnp.array(False), jnp.array(False)
    *_, mixed, agree = jax.lax.while_loop(going, one_round, first)
    return shard(mixed & agree, job.plan.mesh, None)


def _chosen(short: Variances) -> jax.Array:
    """The outermost chains, and as many that are spread evenly through the rest."""
    spread = jnp.sqrt(jnp.where(short.variance > 0, short.variance, 1))
    order, half = jnp.argsort(-jnp.max(abs(short.offsets) / spread[..., None], (0, 1))), _FOLLOWED // 2
    return jnp.concatenate([order[:half], order[half + jnp.arange(half) * ((len(order) - half) // half)]])
