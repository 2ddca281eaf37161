"""`sample` and `resume`: checking a call, and taking it through its stages to a `Run`."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import in_own_precision, standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Past, Resumption
from jaxmc.convergence.findings import Finding, Kind
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.devices import to_host
from jaxmc.core.errors import check_positive, happened, warn, whole_number
from jaxmc.core.positions import make_space
from jaxmc.core.precision import NUM_POINTS, Role, check_precision, check_range
from jaxmc.core.probes import inputs_at
from jaxmc.core.target import Model
from jaxmc.core.tiles import Room
from jaxmc.core.traced import as_args, check_current, functions, nodes, snapshots, with_args, with_snapshots
from jaxmc.core.tree import PyTree
from jaxmc.distributions.law import Law
from jaxmc.kernels.base import Kernel, Setting, check_kernel, restart
from jaxmc.kernels.combinator import uses_gradient
from jaxmc.kernels.faults import audit
from jaxmc.kernels.hmc import HMC, hmc
from jaxmc.kernels.jumping import may_jump, without_jumps
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.mcmc import ladder, size, warmup
from jaxmc.mcmc.burn_in import burn_in
from jaxmc.mcmc.checkpointing import checkpointing, saved_choices
from jaxmc.mcmc.cycles import look_for_cycles
from jaxmc.mcmc.driver import Driver, Extras, driving
from jaxmc.mcmc.execution import Execution
from jaxmc.mcmc.geometry import metric_rank, settled, with_rank
from jaxmc.mcmc.init import Starts
from jaxmc.mcmc.job import Job, Plan, free_pilots, padded
from jaxmc.mcmc.loop import Chains, Segment
from jaxmc.mcmc.run import History, Run
from jaxmc.mcmc.sharding import as_mesh
from jaxmc.mcmc.sites import SiteModel, Sites
from jaxmc.mcmc.standardize import may_standardize
from jaxmc.mcmc.stats import stored_names
from jaxmc.mcmc.storage import Streaming, check_memory, device_memory, most_draws, trace_record
from jaxmc.mcmc.tempered import may_search
from jaxmc.mcmc.verdict import judge_draws
from jaxmc.random.noise import seed


class _Default(int):
    """A default that gives way to `per_chain`, and to the cost of the model."""


class _Given(NamedTuple):
    """The user's own objects, whose values nothing has rounded yet. None stands for one that an earlier call saw."""

    logdensity: Any
    record: Any
    kernel: Any
    args: Any


_HMC = hmc()


@in_own_precision
@standard_numerics()
def sample(
    key: jax.Array,
    logdensity: Callable[..., Any] | None,
    init: Any,
    kernel: Kernel = _HMC,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    num_chains: int = _Default(size.CHAINS),
    num_draws: int = _Default(size.DRAWS),
    min_ess: float | None = None,
    num_warmup: int | None = None,
    max_warmup: int | None = None,
    standardize: bool = True,
    thin: int = 1,
    record: Any = None,
    stats: bool | None = None,
    devices: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Run:
    """Run Markov chains on the unnormalised `logdensity(position, *args)`, and judge whether they converged.

    Args:
        init: one position, around which chains are dispersed; a function `key -> position`; or `per_chain(positions)`.
        constraints: a prefix of the position's tree, of members of `jaxmc.constraints`.
        num_chains: by default 1,024, but for `hmc` and `nuts` as few as 64 if the model is costly. A direct call with
            fewer then draws on to a bulk ESS of 1,000, unless `num_draws` is given.
        min_ess: a direct call draws on until every entry has this bulk ESS. Under `jit` it is a condition of
            `converged`.
        num_warmup: None burns in until the chains agree, for at most `max_warmup` steps. An integer is exact, and
            with 0 nothing is tuned or dispersed.
        standardize: whether the warm-up may find the latents of a hierarchy, and sample them in standard units.
        thin: steps for each kept draw.
        record: a function of the position to keep in its place, or `moments(f)` to keep no draws.
        stats: whether to store what `run.stats` cannot get from positions. By default, if the kernel uses gradients.
        devices: a list or a mesh, over which the chains are sharded.
        checkpoint: a file in which the run is saved as it goes, and from which the same call picks up.
        progress: whether to show a bar. By default, in a terminal or notebook after two seconds.

    >>> run = jaxmc.sample(key, lambda x: -jnp.sum((x - 3) ** 2) / 2, jnp.zeros(2))
    >>> run.draws.shape, bool(run.converged), round(float(run.expectation(jnp.sum).value))
    ((1024, 100, 2), True, 6)
    """
    choices, source = saved_choices(checkpoint), logdensity if isinstance(logdensity, SiteModel) else None
    if source is not None and source.as_in_0_4 is not None and not choices.setdefault("sites", 1):
        (logdensity, init, record), constraints, source = source.call_in_0_4(init, record), None, None
    if source is not None:
        init, own, constraints, record = source.completed(init, None if kernel is _HMC else kernel, constraints, record)
        kernel = own or kernel
    given = _Given(logdensity, record, kernel, args)
    key_bits, args, mesh = seed(key), as_args(args), as_mesh(devices)
    default_chains, default_draws = isinstance(num_chains, _Default), isinstance(num_draws, _Default)
    num_draws, thin = _length(num_draws, thin)
    min_ess = _check_min_ess(min_ess, record)
    num_warmup = None if num_warmup is None else whole_number("num_warmup", num_warmup, 0)
    max_warmup = None if max_warmup is None else whole_number("max_warmup", max_warmup)
    starts = Starts.of(init, check_kernel(kernel, "kernel"), disperse=num_warmup != 0)
    if starts.count not in (None, num_chains) and not default_chains:
        raise ValueError(
            f"per_chain gives {starts.count} starts, but num_chains is {num_chains}. Leave num_chains out."
        )
    if num_warmup != 0:  # which looks for modes afresh
        kernel = without_jumps(kernel)
    if not standardize and getattr(kernel, "latents", None) is not None:  # from an earlier run
        kernel = without_jumps(kernel)._with(latents=None)
    num_chains = starts.count or int(whole_number("num_chains", num_chains))

    # Trace the user's functions, and decide where the run executes. Only `live` keeps their derivatives.
    with snapshots():
        model = Model.of(logdensity, make_space(starts.example(), constraints), args)
        recorded = trace_record(record, model.space.layout.example())
        kernel = bound = kernel.bind(Setting.of(model, args, padded(num_chains, mesh)))
        sites = Sites() if source is None else source.traced(model.space.layout.example(), record is None)
    execution = Execution.of(stopped(kernel), stopped((model, recorded, starts, key_bits)), mesh)

    # Plan
    by_cost = default_chains and not starts.count and not isinstance(record, Streaming)
    if by_cost:
        default = size.default_chains(without_jumps(kernel), model, num_draws, execution.platform)
        num_chains = choices.setdefault("default chains", default)
    num_pilots = choices.setdefault("pilots", free_pilots(kernel, model, num_chains, execution.platform))
    rank = choices.setdefault("rank", metric_rank(kernel, model, execution) if num_warmup != 0 else 0)
    plan = Plan.of(kernel, model.space, num_chains, mesh, num_warmup != 0, starts.count is not None, num_pilots)
    room = Room.on(execution.platform, device_memory(model, execution))
    model = model.tiled_for(room, 1 if mesh is None else mesh.size)
    tempering = (
        without_jumps(kernel)._with(kernel=None) if isinstance(without_jumps(kernel), ParallelTempering) else None
    )
    streaming = isinstance(record, Streaming)
    stored = () if streaming else stored_names(kernel, recorded is not None and logdensity is not None)
    live = Job(model, recorded, plan, streaming, tempering, stored)
    if stats is None:  # they are never the reason that a run does not fit
        stats = uses_gradient(kernel) and num_draws <= most_draws(live, execution, thin)
    if not choices.setdefault("stats", int(stats)):
        live = dataclasses.replace(live, stats=())
    check_memory(live, kernel, num_draws, execution)
    goal = size.Goal.of(min_ess, by_cost and default_draws, num_chains, most_draws(live, execution, thin))
    causes, (job, kernel, starts) = influence((live, kernel, starts)), stopped((live, kernel, starts))
    sizes = {
        "num_chains": num_chains,
        "num_draws": num_draws,
        "num_warmup": num_warmup,
        "max_warmup": max_warmup,
        "thin": thin,
        "standardize": bool(standardize),
        "min_ess": min_ess,
    }

    with (
        driving(job, key_bits, num_draws, thin, execution, progress, goal) as driver,
        checkpointing(checkpoint, driver) as attach,
    ):
        # Start
        times = warmup.timetable(kernel.traits(), num_warmup, max_warmup)
        as_given, kernel = kernel, kernel if num_warmup == 0 else with_rank(kernel, rank)
        try:
            pilots, value, start_mass, broken = warmup.start(job, kernel, starts, key_bits, times, execution.traced)
        except ValueError:
            if model.density is not None:
                check_range(model.density, logdensity, given.args)
            raise
        broken |= audit(job.model, kernel, value, key_bits)
        attach(as_given, starts, value, stopped(args), sizes, choices)

        # Tune
        weighed = None
        if num_warmup != 0:
            search_from = value if may_search(job, kernel) else None
            may = Extras(
                standardize and may_standardize(job, kernel, times, execution.traced), may_jump(kernel), search_from
            )
            pilots, weighed = driver.tune(kernel, pilots, times, may)
        kernel, state, calibration, findings = warmup.clone(job, pilots, weighed, start_mass)
        if num_warmup != 0 and not execution.traced:
            kernel = settled(job, kernel, (weighed or pilots).state)
        findings |= _known(look_for_cycles(job, kernel, state, key_bits))
        chains, past = _calibrated(driver, driver.allocate(kernel, state, calibration)), Past(np.int32(0), np.int32(0))

        # Burn in
        if pilots.schedule is not None:
            tuned = _known(pilots.schedule.step if weighed is None else weighed.steps)
            chains, past, capped = burn_in(driver, chains, tuned, num_warmup, max_warmup)
            findings = _known(findings) | capped
            if goal is not None and happened(CHECKS.any_found(capped, Kind.PROBLEM)):  # more draws would not help
                goal.give_up()

        # Draw, and judge
        findings |= {"broken": Finding.of(broken)} | CHECKS.run(Resumption(False, num_draws))
        history = History(
            key_bits, past, np.int32(0), calibration, findings, thin, starts.undispersed, bool(standardize)
        )
        return _draw_and_judge(driver, live, bound, given, causes, chains, history, sites)


@in_own_precision
@standard_numerics()
def resume(run: Run, num_draws: int, *, args: tuple[Any, ...] | None = None, progress: bool | None = None) -> Run:
    """Continue `run` exactly where it stopped. The result holds the new draws only.

    New `args`, shaped like the old, change the target. The chains go on from where they are, with no new burn-in.

    >>> run = jaxmc.sample(key, lambda x: -x**2 / 2, 0.0, num_draws=30)
    >>> jaxmc.resume(run, 20).draws.shape
    (1024, 20)
    """
    if not isinstance(run, Run):
        raise TypeError(f"resume takes the Run that sample returned, not {type(run).__name__}.")
    if np.ndim(run.converged):
        raise ValueError("This Run came from vmap: resume it under jax.vmap too.")
    if run.precomputed is not None:
        raise ValueError(
            "A file or a pickle holds no functions, so this run needs its model again: use jaxmc.load(path, "
            "logdensity), or run.with_model(logdensity)."
        )
    num_draws, _ = _length(num_draws, run.history.thin)
    check_current((run.job, run.kernel))
    live, kernel = (run.job, run.kernel) if args is None else with_args((run.job, run.kernel), as_args(args))
    if args is not None and isinstance(kernel, HMC):
        kernel = kernel._with(centre=None)  # which fitted another target
    causes = influence((live, kernel, run.causes if args is None else None))
    job, kernel, state, history = stopped((live, kernel, run.state, run.history))
    execution = Execution.of(kernel, (job, state, history), job.plan.mesh)
    check_memory(job, kernel, num_draws, execution)
    changed = history.findings["new_args"].found | (args is not None)
    history = dataclasses.replace(history, findings=history.findings | CHECKS.run(Resumption(changed, num_draws)))
    if args is not None:  # the burn-in watched another target's tails
        history = dataclasses.replace(history, warmup=history.warmup._replace(watched=0 * history.warmup.watched))
    with driving(job, history.key_bits, num_draws, history.thin, execution, progress) as driver:
        state = state if args is None else _restart(job.model, kernel, state)
        chains = driver.allocate(kernel, state, history.calibration)
        given = None if args is None else _Given(None, None, None, args)
        return _draw_and_judge(driver, live, kernel, given, causes, chains, history, run.sites)


def _draw_and_judge(
    driver: Driver,
    live: Job,
    bound: Kernel,
    given: _Given | None,
    causes: Any,
    chains: Chains,
    history: History,
    sites: Sites,
) -> Run:
    job, kernel = driver.job, driver.kernel
    steps, (age, watched) = _known((history.steps, history.warmup))
    segment = Segment.for_draws(steps, driver.num_draws, history.thin, job.plan.padded_chains)
    chains, packs = driver.draw(_calibrated(driver, chains), segment)
    num_draws, segment = driver.num_draws, dataclasses.replace(segment, draws=np.int32(driver.num_draws))
    packs, hot, stats = job.split_packs(packs)
    verdict, last = judge_draws(job, kernel, chains, segment, Past(age + steps, watched), packs, history.key_bits)
    if driver.goal is not None:
        verdict = dataclasses.replace(verdict, findings=verdict.findings | driver.goal.findings(packs))
    rounded = given is not None and _check_precision(job, kernel, given, last, packs)
    if happened(verdict.findings["broken"].found):
        names = [name for name, part in chains.counts.innermost() if happened(part.invalid().any())]
        raise ValueError(
            f"The update of {'the kernel' if names[0] is None else f'the block {names[0]!r}'} had no valid draw: its "
            "parameters were invalid or NaN, every value had log-density -inf, or the draw did not fit the leaf's "
            "dtype or constraint."
        )
    # Again where the chains have settled: far from there, rounding can hide a small mistake.
    history = history.after(segment.length, audit(job.model, kernel, last, history.key_bits, settled=True) | rounded)
    store = chains.moments if job.streaming else packs
    rungs = chains.tally and (chains.tally.bridges, hot or chains.tally.moments)
    kernel = with_snapshots(kernel, bound)
    stores, device = (store, rungs, stats), driver.execution.device
    run = Run.of(live, causes, kernel, chains.state, *stores, sites, last, verdict, history, num_draws, device)
    if happened(~_known(run.converged)):
        warn("The chains did not converge. " + " ".join(run.problems.values()))
    return run


def _calibrated(driver: Driver, chains: Chains) -> Chains:
    kernel: Any = driver.kernel
    tally = chains.tally and ladder.calibrated(driver.job, kernel.betas, chains.state, chains.tally)
    return dataclasses.replace(chains, tally=tally)


def _check_precision(job: Job, kernel: Kernel, given: _Given, last: PyTree, packs: Any) -> Any:
    """At the last positions, or if those are few, at the draws. With no joint, the conditionals stand for it."""
    layout, found = job.model.space.layout, np.False_

    def inputs(law: Law | None = None) -> tuple[PyTree, ...]:
        few = job.plan.num_chains < NUM_POINTS and job.keeps_positions
        positions = layout.unpack([pack.reshape(-1, pack.shape[-1]) for pack in packs]) if few else last
        return (positions,) if law is None else inputs_at(law.density or law.source, layout, positions, law.layout)

    if job.record is not None and given.record is not None:
        found |= check_precision(job.record, given.record, (), inputs, "statistic")
    if job.model.density is not None:
        return found | check_precision(job.model.density, given.logdensity, given.args, inputs, "logdensity")
    source = None if functions(given.kernel) else given.kernel
    for law in nodes(kernel, Law):
        role: Role = "logdensity" if law.density else "statistic"  # with no density, its draw is looked at
        found |= check_precision(law.density or law.source, source, given.args, functools.partial(inputs, law), role)
    return found


@compiled(quick=True)
def _restart(model: Model, kernel: Kernel, state: Any) -> Any:
    target = model.target()
    return restart(kernel, target, kernel.read(target, state), state)


def _known(tree: Any) -> Any:
    """In NumPy unless it is traced, since JAX would compile each small operation on it."""
    return tree if is_traced(tree) else to_host(tree)


def _check_min_ess(min_ess: Any, record: Any) -> float | None:
    if min_ess is None:
        return None
    if is_traced(min_ess) or isinstance(min_ess, bool | str) or np.ndim(min_ess):
        raise TypeError(f"min_ess must be a Python number, not {min_ess!r}.")
    check_positive("min_ess", min_ess)
    if isinstance(record, Streaming):
        raise ValueError("min_ess is measured from the draws, and record=jaxmc.moments(f) keeps none.")
    return float(min_ess)


def _length(num_draws: Any, thin: Any) -> tuple[int, int]:
    num_draws, thin = whole_number("num_draws", num_draws), whole_number("thin", thin)
    if num_draws * thin >= 2**31:
        raise ValueError(f"num_draws * thin must be under 2**31, not {num_draws * thin}. Use more chains.")
    return num_draws, thin
