"""Giving a loaded run its functions again, and telling whether they are the ones that it was drawn with."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import in_own_precision, standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.checkpoint.identity import values_nearby
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout, stack_rows
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.core.traced import Absent, Traced, as_args, functions, snapshots
from jaxmc.core.tree import PyTree, chains_last, nan_where
from jaxmc.kernels.base import Kernel, Setting, check_kernel
from jaxmc.kernels.jumping import Jumping, without_jumps
from jaxmc.kernels.leapfrog import Hamiltonian
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.mcmc.checkpointing import probe
from jaxmc.mcmc.init import Starts
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.run import Run
from jaxmc.mcmc.sites import SiteModel
from jaxmc.mcmc.storage import Streaming, trace_record
from jaxmc.saving.outline import StandIn, children_of

# By which two devices, or two versions of JAX, may round a value apart: relative to it in float32, and absolutely. Also
# a gradient, relative to that coordinate's largest.
_RELATIVE, _ABSOLUTE, _OF_GRADIENT = 2e-5, 1e-4, 1e-2
_CHAINS, _ENTRIES = 8, 64  # that are looked at, the latter of each site


def fingerprint(job: Job, kernel: Kernel, view: Traced | None, last: PyTree) -> dict[str, Any]:
    """What the user's functions give at a few last positions, and the kernel's near the first.

    A large log-density rounds away a change in a prior, which its gradient still shows.
    """
    job, kernel, view, few = stopped((job, kernel, view, jax.tree.map(lambda x: x[:_CHAINS], last)))
    found = _at_positions(job, kernel, view, few)
    if functions(kernel):
        bare = dataclasses.replace(job.model, density=None)
        found["kernel"] = values_nearby(bare, kernel, jax.tree.map(lambda x: x[0], few))
    return found if is_traced(found) else to_host(found)


@compiled(quick=True)
def _at_positions(job: Job, kernel: Kernel, view: Traced | None, positions: PyTree) -> dict[str, Any]:
    target, value = job.model.target(), chains_last(positions)
    found = {"values": probe(job, kernel, value)}
    if isinstance(without_jumps(kernel), Hamiltonian):
        found["gradient"] = target.free_gradient(target.space.unconstrain(value))[1]
    if view is not None:
        rows = [stack_rows([leaf]) for leaf in jax.tree.leaves(view.over_chains(value)) if leaf.size]
        found["sites"] = stack_rows([x[:: len(x) // _ENTRIES + 1] for x in rows])
    return found


@in_own_precision
@standard_numerics()
def with_model(run: Run, logdensity: Any, init: Any, kernel: Any, args: Any, constraints: PyTree, record: Any) -> Run:
    saved, job, sites = run.precomputed, run.job, run.sites
    if saved is None:
        raise ValueError("This run has its model already. For other args, use jaxmc.resume(run, num_draws, args=).")
    if args is None and saved.args is None:
        raise ValueError("This run's args held something that could not be saved. Give them again, as args=.")
    args, source = (
        as_args(saved.args if args is None else args),
        logdensity if isinstance(logdensity, SiteModel) else None,
    )
    if job.streaming and not isinstance(record, Streaming):
        record = Streaming(record)
    if source is not None:
        init, kernel, constraints, record = source.completed(init, kernel, constraints, record)

    with snapshots():
        position = _position(job.model.space.layout, init, run.kernel)
        space = job.model.space if constraints is None else make_space(position, constraints)
        _need("constraints", _has_gaps(space.constraints))
        _need("logdensity", logdensity is None and job.model.density is not None)
        model = Model.of(logdensity, dataclasses.replace(space, layout=Layout.of(position)), args)
        recorded = None if job.record is None else trace_record(record, position)
        _need("record", recorded is None and job.record is not None)
        _need("kernel", kernel is None and _has_gaps(run.kernel))
        setting = Setting.of(model, args, job.plan.padded_chains)
        bound = None if kernel is None else without_jumps(check_kernel(kernel, "kernel")).bind(setting)
        if source is not None:
            sites = source.traced(position, job.keeps_positions)
    _need("logdensity, from from_numpyro or from_pymc", isinstance(sites.view, Absent))

    tuned = _filled(run.kernel, bound)
    ladder = _filled(job.ladder, bound._with(kernel=None) if isinstance(bound, ParallelTempering) else None)
    job = dataclasses.replace(job, model=model, record=recorded, ladder=ladder)
    last = jax.tree.structure(position).unflatten(jax.tree.leaves(run.last_position))
    state = run.state
    if _has_gaps(state):
        state = _filled(state, jax.eval_shape(lambda: tuned.start(model.target(), chains_last(last))))
    other = _differs(saved.probe, fingerprint(job, tuned, sites.view, last))
    if not is_traced(other) and other:
        raise ValueError(
            "This is not the model that the run was drawn from: it gives other values at the last positions. Check the "
            "functions, the data and the constraints. To start another model from there, call sample with "
            "jaxmc.per_chain(run.last_position)."
        )
    store = nan_where(other, run.store) if is_traced(other) else run.store
    changes = {"job": job, "kernel": stopped(tuned), "state": state, "last_position": last, "sites": sites}
    converged = run.converged & ~other
    return dataclasses.replace(
        run, **changes, store=store, converged=converged, causes=influence((job, tuned)), precomputed=None
    )


def _need(name: str, missing: bool) -> None:
    if missing:
        raise ValueError(f"A file or a pickle holds no functions, so this run needs its {name} again.")


def _position(layout: Layout, init: Any, kernel: Kernel) -> PyTree:
    """The shapes of a position, in the user's own classes if there is an `init` to take them from."""
    if init is None:
        return layout.example()
    given = Layout.of(Starts.of(init, kernel, False).example())
    if (given.names, given.shapes) != (layout.names, layout.shapes):
        found, wanted = (dict(zip(x.names, x.shapes, strict=True)) for x in (given, layout))
        raise ValueError(f"This model's position is {found}, but the run's is {wanted}.")
    return given.structure.unflatten(jax.tree.leaves(layout.example()))


def _has_gaps(tree: PyTree) -> bool:
    def is_gap(node: Any) -> bool:
        return isinstance(node, Absent | StandIn)

    return any(map(is_gap, jax.tree.leaves(tree, is_gap)))


def _filled(saved: Any, given: Any) -> Any:
    """`saved`, with the functions and the classes that it lacks taken from the same places in `given`."""
    if not _has_gaps(saved):
        return saved
    if isinstance(saved, Absent) and functions(given):
        return given
    if isinstance(saved, Jumping):
        return saved._with(kernel=_filled(saved.kernel, given))
    (ours, structure), (theirs, own) = children_of(saved), children_of(given)
    if ours.keys() != theirs.keys() or not (isinstance(saved, StandIn) or type(saved) is type(given)):
        raise ValueError(f"This is not the kernel that the run had: {type(given).__name__} does not fit its place.")
    return (own if isinstance(saved, StandIn) else structure).unflatten(_filled(ours[k], theirs[k]) for k in theirs)


def _differs(saved: dict[str, Any], now: dict[str, Any]) -> Any:
    if jax.tree.map(np.shape, saved) != jax.tree.map(np.shape, now):
        return np.True_
    xp = jnp if is_traced(now) else np

    def is_alike(name: str, old: np.ndarray) -> Any:
        slack = _OF_GRADIENT * np.nan_to_num(abs(old)).max(-1, keepdims=True) if name == "gradient" else 0
        relative = _RELATIVE if old.dtype != np.float64 else _RELATIVE**2
        return xp.isclose(now[name], old, relative, _ABSOLUTE + slack, True).all()

    return ~xp.stack([is_alike(name, np.asarray(old)) for name, old in saved.items()]).all()
