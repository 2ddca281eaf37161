"""A few further steps of some chains, to see whether a discrete kernel goes round in cycles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Returns
from jaxmc.convergence.findings import Findings
from jaxmc.core.tree import all_per_chain, is_key, take_chains
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.sharding import shard
from jaxmc.random.noise import Noise

_CHAINS, _STEPS = 256, 16


def look_for_cycles(job: Job, kernel: Kernel, state: Any, key_bits: jax.Array) -> Findings:
    """Only a Metropolis move of the user's can have a period: an exact draw may always repeat the last."""
    plan, dtypes = job.plan, job.model.space.layout.dtypes
    leaves = tuple(
        i for i in plan.rejecting if i not in plan.continuous and not is_key(jax.ShapeDtypeStruct((), dtypes[i]))
    )
    if not leaves or plan.ensemble_size > 1:
        return {}
    return _look(job, kernel, state, key_bits, leaves)


@compiled(quick=True, static=(4,), tiny=lambda job, *_: job.is_tiny(_CHAINS * _STEPS))
def _look(job: Job, kernel: Kernel, state: Any, key_bits: jax.Array, leaves: tuple[int, ...]) -> Findings:
    target, count = job.model.target(), min(_CHAINS, max(job.plan.padded_chains, 64))
    noise = Noise.of(key_bits, count)["cycles"]
    state = take_chains(state, np.arange(count) % job.plan.padded_chains)

    def read(state: Any) -> list[jax.Array]:
        return [jax.tree.leaves(kernel.read(target, state))[i].reshape(-1, count) for i in leaves]

    first = read(state)

    def step(state: Any, number: jax.Array) -> tuple[Any, Any]:
        state, info = kernel.advance(noise.at(number), target, state)
        same = [old == new for old, new in zip(first, read(state), strict=True)]
        wholes = jnp.stack([all_per_chain(entries) for entries in same])
        back = jnp.concatenate([*same, wholes, wholes.all(0)[None]])
        return state, (back.sum(-1, dtype=jnp.int32), (info.accepted == 1).all())

    counts, accepted = jax.lax.scan(step, state, jnp.arange(_STEPS))[1]
    owners = np.concatenate([np.repeat(leaves, [len(x) for x in first]), leaves, leaves[:1]])
    return shard(CHECKS.run(Returns(counts, owners, accepted.all())), job.plan.mesh, None)
