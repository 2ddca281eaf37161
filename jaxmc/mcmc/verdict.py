"""The verdict on a finished segment: gathering the evidence, and running the checks on it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Events, Ladder, LastDraw, Mixing, Past
from jaxmc.convergence.findings import Findings, Kind
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.devices import to_host
from jaxmc.core.tree import PyTree, chains_first, is_key, namespace, pytree
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.gibbs import draws_exactly
from jaxmc.kernels.info import Info
from jaxmc.kernels.jumping import Jumping
from jaxmc.mcmc import perturbations
from jaxmc.mcmc.follow_up import excuse_short_chains
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import BURN_IN, Chains, Segment
from jaxmc.mcmc.sharding import shard

_SMALL = 2**21  # scores in a monitor, up to which NumPy is done before JAX has compiled


@pytree
class Verdict:
    findings: Findings
    unsettled: jax.Array  # whether something was found that more burn-in may cure
    row: jax.Array  # that is furthest from settled
    hopeless: jax.Array
    disagreement: jax.Array  # the variance between the chains' starts, over that within them, or 0 if they agree
    cost: jax.Array  # of a step
    acceptance_rate: Any
    chain_rates: dict[str, jax.Array]
    mode_shares: Any  # `(mode, replicate)`: the share of the time spent in each, if the chains jump between modes


class Ending(NamedTuple):
    """What the chains' last states and their kernel show."""

    findings: Findings
    cost: jax.Array  # of a step
    latent: Any  # as in `Mixing`
    alike: Any  # as in `Events`
    mode_weights: Any


def judge(job: Job, kernel: Kernel, chains: Chains, segment: Segment, past: Past) -> tuple[Verdict, PyTree]:
    """The verdict, and the last positions. Outside a trace the verdict is in NumPy."""
    last, ending = _check_last_draw(job, kernel, chains.state)
    inputs = chains.monitor, chains.counts, ending, segment, past, chains.tally and chains.tally.monitor
    if is_traced(inputs):
        return _decide(job, *inputs), last
    if chains.monitor.squares.size > _SMALL:
        return to_host(compiled(quick=True)(_decide)(job, *inputs)), last
    with np.errstate(all="ignore"):
        return _decide(job, *to_host(inputs)), last


def judge_draws(
    job: Job, kernel: Kernel, chains: Chains, segment: Segment, past: Past, packs: Any, key_bits: jax.Array
) -> tuple[Verdict, PyTree]:
    """`judge`, and then the checks that cost further evaluations, and so are not made in each round of burn-in."""
    verdict, last = judge(job, kernel, chains, segment, past)
    findings = dict(verdict.findings)
    if perturbations.may_perturb(job):
        new = perturbations.look_for_drift(job, last) | perturbations.look_across_seams(job, last, packs)
        findings |= (new if is_traced(new) else to_host(new)) | perturbations.excuse_padding(job, last, findings)
    findings |= excuse_short_chains(job, kernel, chains, key_bits, segment.length, findings)
    return dataclasses.replace(verdict, findings=findings), last


@compiled(quick=True, tiny=lambda job, *_: job.is_slight(job.plan.padded_chains))
def _check_last_draw(job: Job, kernel: Kernel, state: Any) -> tuple[PyTree, Ending]:
    target, plan, traits, latents = job.model.target(), job.plan, kernel.traits(), getattr(kernel, "latents", None)
    value, height = kernel.read(target, state), kernel.height(target, state) if traits.compares_densities else None
    headroom = None if latents is None else latents.headroom(target, state.free)
    findings = CHECKS.run(LastDraw(target.space, value, height, plan.continuous, plan.rejecting, headroom))
    latent = jnp.asarray(False) if latents is None else job.rows_of(latents.members)
    alike = weights = None
    if not plan.continuous and not draws_exactly(kernel):
        leaves = [leaf for leaf in jax.tree.leaves(value) if not is_key(leaf)]
        alike = jnp.array([(leaf == leaf[..., :1]).all() for leaf in leaves], bool).all()
    if isinstance(kernel, Jumping):
        weights = kernel.modes.weights
    ending = Ending(findings, jnp.asarray(traits.cost(), jnp.float32), latent, alike, weights)
    return chains_first(value), shard(ending, plan.mesh, None)


def _decide(
    job: Job, monitor: Monitor, counts: Info, ending: Ending, segment: Segment, past: Past, rungs: Any
) -> Verdict:
    plan, steps = job.plan, segment.length
    floating = job.monitored.floating if plan.continuous else None
    mixing = Mixing(monitor, plan.shared_starts, plan.independent(plan.padded_chains), floating, ending.latent)
    events = Events(counts, steps, mixing, past, segment.stream == BURN_IN, ending.alike, ending.mode_weights)
    findings = ending.findings | CHECKS.run(mixing) | CHECKS.run(events)
    if rungs is not None:
        findings |= CHECKS.run(Ladder(dataclasses.replace(mixing, monitor=rungs), job.ladder.rungs_matter))
    if "jumps" in findings and job.record is not None and plan.num_groups:
        # What is recorded may be the same in every mode. If not, groups that began in different ones disagree.
        findings["unweighed"] = findings.pop("jumps")
    apart = findings["groups" if plan.num_groups else "chains"]
    row = findings.get("slow_tail", apart).row
    for finding in (findings["drift"], apart):
        row = namespace(finding).where(finding.found, finding.row, row)
    totals = {"acceptance_rate": counts.accepted, "divergence_rate": events.by_chain.get("divergent")}
    rates = {name: (total / steps).astype("float32") for name, total in totals.items() if total is not None}
    unsettled, hopeless = (CHECKS.any_found(findings, kind) for kind in (Kind.UNSETTLED, Kind.HOPELESS))
    disagreement = namespace(apart).where(apart.found, apart.value**2 - 1, 0)
    if "rungs" in findings:
        disagreement = namespace(apart).maximum(disagreement, findings["rungs"].value ** 2 - 1)
    shares = events.by_chain.get("_in_mode")
    shares = None if shares is None else plan.replicates.mean(shares[:, : plan.num_chains] / steps)
    return Verdict(findings, unsettled, row, hopeless, disagreement, ending.cost, counts.rate(steps), rates, shares)
