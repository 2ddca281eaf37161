"""The verdict on a finished stretch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains import review
from jaxmc.chains.devices import shard, to_host
from jaxmc.chains.job import Job
from jaxmc.chains.report import Findings, any_found
from jaxmc.chains.stretch import Chains, Clock
from jaxmc.chains.watch import Monitor
from jaxmc.core.compiled import compiled
from jaxmc.core.errors import is_traced
from jaxmc.core.tree import PyTree, chains_first, namespace, pytree
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.info import Info

_UNSETTLED = ("groups", "chains", "drift", "round_trips")  # what more burn-in may cure
_HOPELESS = ("broken", "not_finite", "edge")  # and what it will not
_SMALL = 2**21  # scores in a monitor, up to which NumPy is done before JAX has compiled


@pytree
class Verdict:
    findings: Findings
    unsettled: jax.Array
    row: jax.Array  # that is furthest from settled
    hopeless: jax.Array
    cost: jax.Array
    acceptance_rate: Any
    chain_rates: dict[str, jax.Array]


def judge(job: Job, kernel: Kernel, chains: Chains, clock: Clock) -> tuple[Verdict, PyTree]:
    """The verdict, and the last positions. Outside a trace it is in NumPy."""
    last, findings, cost = examine(job, kernel, chains.state)
    inputs = chains.monitor, chains.counts, findings, cost, clock
    if is_traced(inputs):
        return _decide(job, *inputs), last
    if chains.monitor.squares.size > _SMALL:
        return to_host(compiled(brief=True)(_decide)(job, *inputs)), last
    with np.errstate(all="ignore"):
        return _decide(job, *to_host(inputs)), last


@compiled(brief=True, work=lambda job, *_: job.work())
def examine(job: Job, kernel: Kernel, state: Any) -> tuple[PyTree, Findings, jax.Array]:
    """The last positions, what their floats show, and the cost of a step."""
    target = job.model.target()
    value = kernel.read(target, state)
    findings = review.of_floats(job, value, kernel.height(target, state))
    return chains_first(value), *shard((findings, jnp.asarray(kernel.cost(), jnp.float32)), job.plan.mesh, None)


def _decide(job: Job, monitor: Monitor, counts: Info, findings: Findings, cost: Any, clock: Clock) -> Verdict:
    steps = clock.length
    findings = findings | review.of_mixing(job, monitor)
    findings |= review.of_events(counts, steps)
    apart = findings["groups" if job.plan.starts else "chains"]
    row = namespace(apart).where(apart.found, apart.row, findings["drift"].row)
    totals = {"acceptance_rate": counts.accepted}
    if divergent := [count for name, count in counts.all_events() if name == "divergent"]:
        totals["divergence_rate"] = sum(divergent)
    rates = {name: (total / steps).astype("float32") for name, total in totals.items()}
    return Verdict(
        findings, any_found(findings, _UNSETTLED), row, any_found(findings, _HOPELESS), cost, counts.rate(steps), rates
    )
