"""Examining a stretch of the chains for everything that would make its draws untrustworthy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.chains import agreement
from jaxmc.chains.job import Job
from jaxmc.chains.report import Finding, Findings
from jaxmc.chains.watch import Monitor
from jaxmc.core.groups import Groups
from jaxmc.core.layout import stack_rows
from jaxmc.core.tree import PyTree, all_per_chain, is_float, namespace
from jaxmc.kernels.info import Info


def of_mixing(job: Job, monitor: Monitor) -> Findings:
    xp = namespace(monitor)

    def worst(excess: jax.Array, value: jax.Array) -> Finding:
        place = xp.argmax(excess)
        return Finding.of(excess.max() > 1, value.ravel()[place], place % excess.shape[1])

    plan, seen, spread = job.plan, monitor.counts.sum(), agreement.Spread.of(monitor)
    finite = xp.isfinite(spread.offsets[..., 0]).all(0)  # which is measured from the mean of all
    findings = {"not_finite": Finding.of(~finite.all(), row=xp.argmin(finite))}
    company = plan.needs.company  # walkers drift together, so only whole ensembles are independent
    units = (
        Groups(plan.lanes, plan.starts or min(plan.lanes, 64))
        if company == 1
        else Groups(plan.lanes, plan.lanes // company, company)
    )
    findings["drift"] = worst(*agreement.drift(spread, units))
    if plan.starts:
        findings["groups"] = worst(*agreement.between_groups(spread, Groups(plan.lanes, plan.starts)))
    else:
        excess, rhat = agreement.between_halves(spread)
        findings["chains"] = worst(xp.where(seen < agreement.LEAST_SPLIT, 0, excess), rhat)
        findings["too_short"] = Finding.of(seen < agreement.LEAST_SPLIT)
    if plan.continuous:
        far = agreement.lingering(monitor) * job.watch.floating
        findings["tails"] = Finding.of(far.max() > 0.003, far.max(), far.argmax())
    return findings


def of_events(counts: Info, steps: jax.Array) -> Findings:
    """From the totals over `steps` transitions."""
    events: dict[str, Any] = {}
    for name, count in counts.all_events():
        events[name] = events.get(name, 0) + count.sum(dtype=np.float32)
    xp, chains = namespace(counts), counts.accepted.shape[-1]
    total = steps.astype(np.float32) * chains
    findings: Findings = {
        name: Finding.of(events[name] > 0, events[name]) for name in ("nan", "wall", "divergent") if name in events
    }
    findings["broken"] = Finding.of(events.get("invalid", 0) > 0)
    if "infinite" in events:
        findings["infinite"] = Finding.of(events["infinite"] > 1e-4 * total, events["infinite"] / total)
    if "divergent" in events:
        rate = events["divergent"] / total
        findings["divergences"] = Finding.of(rate > xp.where(events.get("finest", 0) > 0, 0.1, 1e-3), rate)
    if "finest" in events:
        findings["curvature"] = _too_curved(
            sum(n for name, n in counts.all_events() if name == "rough_at_finest"), events["finest"]
        )
    if "cramped" in events:
        findings["step_size"] = Finding.of(events["cramped"] > 0.5 * total)
    if "round_trip" in events:
        findings["trips"] = Finding.of(True, events["round_trip"] / chains)
        findings["round_trips"] = Finding.of(events["never_hot"] > 0.02 * total, events["never_hot"] / total)

    # A chain is stuck if it accepted nothing where the others' rate promised plenty, or if nothing ever moved.
    stuck = (counts.accepted.sum() == 0) & (total >= 200) & xp.ones(chains, bool)
    for _, part in counts.ends():
        stuck |= (part.accepted == 0) & (part.accepted.mean() >= 20)
    findings["stuck"] = Finding.of(stuck.sum() > chains / 2048, stuck.sum())
    return findings


def _too_curved(failures: Any, tries: Any) -> Finding:
    """From each chain's large energy errors in the `tries` at quarter steps.

    Divergences at the full step are harmless where quarter steps get through. So are errors that any chain may make
    in passing. Errors that cluster in the same chains come from a region which is hard to leave, and so to enter.
    """
    xp, failures = namespace(failures), failures.astype(np.float32)
    rate = failures.sum() / xp.maximum(tries, 2000)
    clustered = (failures.var() > 1.3 * failures.mean()) | (len(failures) < 256)
    return Finding.of((rate > 0.03) | ((rate > 1e-3) & clustered), rate)


def of_floats(job: Job, value: PyTree, height: jax.Array) -> Findings:
    """From the last position. Rows here are the continuous leaves' unconstrained coordinates."""
    findings = {}
    if job.plan.needs.density:
        size = jnp.abs(height).mean()
        findings["precision"] = Finding.of(size * jnp.finfo(height.dtype).eps > 0.125, size)
    leaves, constraints = jax.tree.leaves(value), job.model.space.constraints
    moving = [i for i in job.plan.rejecting if is_float(leaves[i]) and getattr(constraints[i], "elementwise", True)]
    if moving and len(height) > 1:
        rows = stack_rows([leaves[i] for i in moving])
        same, owners = (
            jnp.all(rows == rows[:, :1], -1),
            np.repeat(moving, [leaves[i].size // len(height) for i in moving]),
        )
        findings["constant"] = Finding.of(same.any(), row=jnp.asarray(owners)[same.argmax()])
    if job.plan.continuous:
        part = job.model.space.part(list(job.plan.continuous))
        free, limits = part.space.unconstrain(part.get(value)), jnp.finfo(part.space.dtype)
        beyond = ~(jnp.abs(free) < limits.max**0.4)
        if any(constraint is not None for constraint in part.space.constraints):
            beyond |= _near_bound(part.space, free)
        count = beyond.sum(-1)
        findings["edge"] = Finding.of(count.max() > 0.003 * len(height), count.max(), count.argmax())
        if len(height) >= 16:
            spread = jnp.abs(free - free[:, :1]).mean(-1)
            coarse = (spread > 0) & (spread < 2 * limits.eps * jnp.abs(free[:, 0]))
            findings["resolution"] = Finding.of(coarse.any(), row=coarse.argmax())
    return findings


def _near_bound(space: Any, free: jax.Array) -> jax.Array:
    """The coordinates of leaves that three more units either way would round out of their constraint."""
    shifted = [jax.tree.leaves(space.constrain(free + shift)[0]) for shift in (-3, 3)]
    rows = []
    for i, (constraint, shape) in enumerate(zip(space.constraints, space.free_shapes, strict=True)):
        inside = jnp.ones((*shape, free.shape[-1]), bool)
        for leaves in shifted if constraint is not None else ():
            held = constraint.contains(leaves[i])
            inside &= held if constraint.elementwise else all_per_chain(held)
        rows.append(~inside.reshape(-1, free.shape[-1]))
    return jnp.concatenate(rows)
