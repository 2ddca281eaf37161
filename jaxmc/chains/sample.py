"""`sample` and `resume`: checking a call, and taking it from its starts to a `Run`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmc.chains import pilots
from jaxmc.chains.agreement import LEAST_SPLIT
from jaxmc.chains.archive import Archive
from jaxmc.chains.auditing import audit
from jaxmc.chains.burn_in import BurnIn
from jaxmc.chains.checkpoint import Checkpoint
from jaxmc.chains.devices import as_mesh, spans_processes, to_host
from jaxmc.chains.driver import Chunked, Traceable
from jaxmc.chains.identity import identify
from jaxmc.chains.job import Job, Plan, lanes_for
from jaxmc.chains.pacing import Pacer
from jaxmc.chains.report import Finding
from jaxmc.chains.run import History, Run
from jaxmc.chains.starts import Starts, complaint
from jaxmc.chains.stores import Streaming, check_room, trace_record
from jaxmc.chains.stretch import Chains, Clock
from jaxmc.chains.threaded import Threaded
from jaxmc.chains.verdict import judge
from jaxmc.core.compiled import staging
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened, is_traced, warn, whole_number
from jaxmc.core.noise import seed
from jaxmc.core.positions import make_space
from jaxmc.core.settings import standard_numerics
from jaxmc.core.target import Model
from jaxmc.core.traced import as_args, with_args
from jaxmc.core.tree import PyTree, chains_last
from jaxmc.kernels.base import Kernel, Setting, check_kernel
from jaxmc.kernels.hmc import hmc


class _Default(int):
    """A default that `per_chain` may overrule."""


@standard_numerics()
def sample(
    key: jax.Array,
    logdensity: Callable[..., Any] | None,
    init: Any,
    kernel: Kernel = hmc(),
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    num_chains: int = _Default(1024),
    num_draws: int = 100,
    num_warmup: int | None = None,
    max_warmup: int | None = None,
    thin: int = 1,
    record: Any = None,
    devices: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Run:
    """Run Markov chains on the unnormalised `logdensity(position, *args)`, and judge whether they converged.

    Args:
        init: one position, around which chains are dispersed; a function `key -> position`; or `per_chain(positions)`.
        constraints: a prefix of the position's tree, of members of `jaxmc.constraints`.
        num_warmup: None burns in until the chains agree, for at most `max_warmup` steps. An integer is exact, and
            with 0 nothing is tuned or dispersed.
        thin: steps for each kept draw.
        record: a function of the position to keep in its place, or `moments(f)` to keep no draws.
        devices: a list or a mesh, over which the chains are sharded.
        checkpoint: a file in which the run is saved as it goes, and from which the same call picks up.
        progress: whether to show a bar. By default, in a terminal or notebook after two seconds.

    >>> run = jaxmc.sample(key, lambda x: -jnp.sum((x - 3) ** 2) / 2, jnp.zeros(2))
    >>> run.draws.shape, bool(run.converged), round(float(run.expectation(jnp.sum).value))
    ((1024, 100, 2), True, 6)
    """
    words, args, mesh = seed(key), as_args(args), as_mesh(devices)
    num_draws, thin = _length(num_draws, thin)
    num_warmup = None if num_warmup is None else whole_number("num_warmup", num_warmup, 0)
    max_warmup = None if max_warmup is None else whole_number("max_warmup", max_warmup)
    starts = Starts.of(init, check_kernel(kernel, "kernel"), disperse=num_warmup != 0)
    if starts.count not in (None, num_chains) and not isinstance(num_chains, _Default):
        raise ValueError(
            f"per_chain gives {starts.count} starts, but num_chains is {num_chains}. Leave num_chains out."
        )
    num_chains = starts.count or int(whole_number("num_chains", num_chains))

    space = make_space(starts.example(), constraints)
    model = Model.of(logdensity, space, args, 1 if mesh is None else mesh.size)
    kernel = kernel.bind(Setting.of(model, args, lanes_for(num_chains, mesh)))
    plan = Plan.of(kernel, space, num_chains, mesh, num_warmup != 0, starts.count is not None)
    live = Job(model, trace_record(record, space.layout.example()), plan, isinstance(record, Streaming))
    check_room(live, num_draws)
    causes = influence((live, kernel, starts))
    job, kernel, starts = stopped((live, kernel, starts))

    with _driver(job, words, num_draws, progress, kernel, starts) as driver, _reserved(checkpoint, mesh):
        population, value, usable, blind = driver.begin(
            kernel, starts, pilots.timetable(plan.needs, num_warmup, max_warmup)
        )
        broken = _check_start(job, kernel, value, usable, blind) | audit(job.model, kernel, value, words)
        if checkpoint is not None:
            if not isinstance(driver, Chunked):
                raise ValueError("checkpoint writes a file, so it cannot be used inside jit or vmap.")
            settings = {
                "num_chains": num_chains,
                "num_draws": num_draws,
                "num_warmup": num_warmup,
                "max_warmup": max_warmup,
                "thin": thin,
            }
            driver.checkpoint = Checkpoint(
                checkpoint, identify(job, kernel, starts, value, words, stopped(args), settings), mesh
            )
        if num_warmup != 0:
            population = driver.tune(population)
        kernel, state, calibration, findings = pilots.release(job, population)
        findings = findings if is_traced(findings) else to_host(findings)
        chains, store = driver.prepare(kernel, state, calibration, False)
        spent = np.int32(0)
        if population.schedule is not None:
            tuned = population.schedule.step if is_traced(population) else np.int32(population.schedule.step)
            bounds = [None if steps is None else steps - tuned for steps in (num_warmup, max_warmup)]
            chains, store, burn = driver.burn_in(kernel, chains, store, BurnIn.start(plan, *bounds), *bounds)
            spent = tuned + burn.clock.origin
            findings["burn_in"] = dataclasses.replace(burn.capped, value=spent.astype(np.float32))
        findings |= {"broken": Finding.of(broken), "new_args": Finding.of(False)}
        alike = tuple(name for i, name in enumerate(space.layout.names) if starts.single and i not in starts.dispersed)
        history = History(words, spent, np.int32(0), calibration, findings, thin, alike)
        return _draw(driver, live, causes, kernel, chains, store, history)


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
    num_draws, _ = _length(num_draws, run.history.thin)
    live, kernel = (run.job, run.kernel) if args is None else with_args((run.job, run.kernel), as_args(args))
    check_room(live, num_draws)
    causes = influence((live, kernel, run.causes if args is None else None))
    job, kernel, state, history = stopped((live, kernel, run.state, run.history))
    unseen = (history.findings["new_args"].found | (args is not None)) & (num_draws < LEAST_SPLIT)
    history = dataclasses.replace(history, findings=history.findings | {"new_args": Finding.of(unseen)})
    with _driver(job, history.words, num_draws, progress, kernel, (state, history)) as driver:
        chains, store = driver.prepare(kernel, state, history.calibration, args is not None)
        return _draw(driver, live, causes, kernel, chains, store, history)


def _length(num_draws: Any, thin: Any) -> tuple[int, int]:
    num_draws, thin = whole_number("num_draws", num_draws), whole_number("thin", thin)
    if num_draws * thin >= 2**31:
        raise ValueError(f"num_draws * thin must be under 2**31, not {num_draws * thin}. Use more chains.")
    return num_draws, thin


@contextlib.contextmanager
def _driver(
    job: Job, words: jax.Array, num_draws: int, progress: bool | None, kernel: Kernel, inputs: Any
) -> Iterator[Traceable]:
    if is_traced((job, words, kernel, inputs)) or staging():
        yield Traceable(job, words, num_draws)
    else:
        with contextlib.closing(Pacer(progress, job.plan.mesh)) as pacer:
            yield (Threaded if Threaded.suits(job, kernel, (words, inputs)) else Chunked)(job, words, num_draws, pacer)


def _reserved(checkpoint: Any, mesh: Any) -> contextlib.AbstractContextManager[None]:
    writes = checkpoint is not None and not (spans_processes(mesh) and jax.process_index() > 0)
    return Archive(checkpoint).reserved() if writes else contextlib.nullcontext()


def _check_start(job: Job, kernel: Kernel, value: PyTree, usable: jax.Array, blind: jax.Array) -> Any:
    if is_traced(usable):
        return ~usable.all() | blind
    if not np.asarray(usable).all():
        raise ValueError(complaint(kernel, job.model.target(), value, usable))
    if blind:
        raise ValueError(
            f"The log-density varies, but its gradient is zero at every start, so {type(kernel).__name__} cannot use "
            "it. Use jaxmc.random_walk() or jaxmc.slice_sampler()."
        )
    return np.False_


def _draw(
    driver: Traceable, live: Job, causes: Any, kernel: Kernel, chains: Chains, store: Any, history: History
) -> Run:
    job, num_draws = driver.job, driver.num_draws
    clock = Clock.for_draws(
        history.steps if is_traced(history.steps) else int(history.steps), num_draws, history.thin, job.plan.lanes
    )
    chains, store = driver.draw(kernel, chains, store, clock)
    verdict, last = judge(job, kernel, chains, clock)
    if happened(verdict.findings["broken"].found):
        names = [name for name, part in chains.counts.ends() if happened(part.invalid().any())]
        raise ValueError(
            f"The update of {'the kernel' if names[0] is None else f'the block {names[0]!r}'} had no valid draw: its "
            "parameters were invalid or NaN, every value had log-density -inf, or the draw did not fit the leaf's "
            "dtype or constraint."
        )
    # Again where the chains have settled: far from there, rounding can hide a small mistake.
    wrong = audit(job.model, kernel, chains_last(last), history.words) if job.plan.needs.audit else np.False_
    run = Run.of(
        live, causes, kernel, chains.state, store, last, verdict, history.after(clock.length, wrong), num_draws
    )
    if not is_traced(run.converged) and not run.converged:
        warn("The chains did not converge. " + " ".join(run.problems.values()))
    return run
