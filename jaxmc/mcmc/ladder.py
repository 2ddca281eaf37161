"""What the main loop gathers from every rung of a tempering ladder. Rungs are hottest first, as in the kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.launches import FULL_LAUNCH
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.devices import to_host
from jaxmc.core.layout import stack_rows
from jaxmc.core.sums import Sum
from jaxmc.core.tree import PyTree, pytree, take_chains, where
from jaxmc.kernels.tempering import Rungs, each_rung, log_swap_ratios
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.sharding import shard
from jaxmc.mcmc.storage import RunningMoments

_CALIBRATING = 128  # chains
_ITERATIONS = 24  # towards Bennett's constant, each of which about halves the distance
_REACH = 2  # of that constant below the cold draws, since a few hot ones may all lie far out in a heavy tail


@pytree
class Bridges:
    """The sums behind Bennett's (1976) ratio of the normalisers of each two neighbouring rungs.

    Let e be the log-density less the reference's, d the gap in beta, and s the logistic function. For any shift c,

        Z_hot / Z_cold = exp(-c) E_cold[s(c - d e)] / E_hot[s(d e - c)].

    The best c makes the two means equal. It is fixed before the draws, so that they need not be stored.
    """

    shifts: jax.Array
    drawing: jax.Array  # whether the draws have begun
    counts: jax.Array  # of draws, in each batch
    sums: Sum  # `(batch, term, pair, chain)`, of the cold term, the hot term, and the probability of a swap
    _shared = ("shifts", "drawing", "counts")

    def add(self, betas: jax.Array, excess: jax.Array, index: Any, total: Any, whole: Any) -> "Bridges":
        swap = jnp.exp(jnp.minimum(log_swap_ratios(betas, excess), 0))
        terms = jnp.stack([*map(jax.nn.sigmoid, _arguments(betas, excess, self.shifts)), swap])
        batches = len(self.counts)
        now = whole & (jnp.arange(batches) == jnp.minimum(index // jnp.maximum(total // batches, 1), batches - 1))
        sums = where(now[:, None, None, None], self.sums.add(terms.astype(self.shifts.dtype)), self.sums)
        return dataclasses.replace(self, counts=self.counts + now, sums=sums)


def _arguments(betas: jax.Array, excess: jax.Array, shifts: jax.Array) -> tuple[jax.Array, jax.Array]:
    gaps = jnp.diff(betas)[:, None]
    return shifts[:, None] - gaps * excess[1:], gaps * excess[:-1] - shifts[:, None]


def _best_shifts(betas: jax.Array, excess: jax.Array) -> jax.Array:
    def improve(_: Any, shifts: jax.Array) -> jax.Array:
        cold, hot = (jax.nn.logsumexp(jax.nn.log_sigmoid(x), -1) for x in _arguments(betas, excess, shifts))
        return shifts + (hot - cold) / 2

    cold = jnp.diff(betas)[:, None] * excess[1:]
    best = jax.lax.fori_loop(0, _ITERATIONS, improve, cold.max(-1))
    return jnp.nan_to_num(jnp.maximum(best, cold.min(-1) - _REACH))


@pytree
class Tally:
    monitor: Monitor  # of `rows`
    bridges: Bridges
    moments: RunningMoments | None  # of each rung but the coldest, on a leading axis

    @staticmethod
    def empty(job: Job, state: Rungs) -> "Tally":
        (size, chains), like = state.excess.shape, jax.eval_shape(rows, job, state)
        unknown, batches, dtype = jnp.zeros(len(like), like.dtype), job.plan.batches, state.excess.dtype
        sums = Sum.zeros_like(jax.ShapeDtypeStruct((batches, 3, size - 1, chains), dtype))
        bridges = Bridges(jnp.zeros(size - 1, dtype), jnp.array(False), jnp.zeros(batches, jnp.int32), sums)
        moments = None
        if job.streaming and job.kept_rungs > 1:
            moments = jax.vmap(lambda: RunningMoments.empty(job, chains), axis_size=size - 1)()
        return Tally(Monitor.empty(chains, unknown, unknown), bridges, moments)

    def reset(self) -> "Tally":
        monitor, bridges = self.monitor, self.bridges
        counts, sums = jax.tree.map(jnp.zeros_like, (bridges.counts, bridges.sums))
        return Tally(
            Monitor.empty(sums.total.shape[-1], monitor.centre, monitor.scale),
            dataclasses.replace(bridges, counts=counts, sums=sums),
            self.moments,
        )

    def add(self, job: Job, betas: jax.Array, state: Rungs, drawing: Any, *when: Any) -> "Tally":
        """`when` is the draw's index, their total, and whether its thinning is whole."""
        bridges = dataclasses.replace(self.bridges.add(betas, state.excess, *when), drawing=jnp.asarray(drawing))
        moments = self.moments and _each_output(job, lambda x, own: own.add(job, x, *when), state.hot, self.moments)
        return Tally(self.monitor, bridges, moments)

    def observe(self, job: Job, state: Rungs, late: jax.Array) -> "Tally":
        return dataclasses.replace(self, monitor=self.monitor.observe(rows(job, state), late))


def hot_packs(job: Job, state: Rungs) -> tuple[jax.Array, ...]:
    """What is stored of a draw besides the coldest rung."""
    if job.kept_rungs == 1:
        return ()
    return tuple(stack_rows([x]) for x in _each_output(job, job.layout.pack, state.hot))


def rows(job: Job, state: Rungs) -> jax.Array:
    """What is monitored: each rung's excess, or all its rows if it is kept, and then the rows' means over the rungs.

    Swaps leave those means alone. So they show a ladder whose rungs only trade modes that none of them can leave.
    """
    if not job.ladder.rungs_matter:
        return state.excess
    centre = jnp.zeros(len(job.monitored.floating), state.excess.dtype)  # of angles, the same for every block of chains
    each = _each_output(job, lambda x, excess: job.monitored.rows(x, excess, centre), state.values, state.excess)
    return stack_rows([each if job.kept_rungs > 1 else each[:, -1], each.mean(0)])


def _each_output(job: Job, fn: Callable[..., Any], values: PyTree, *stacked: Any) -> Any:
    """`fn(output, *item)`, for what is recorded of each rung."""
    tile = None if job.record is None else max(FULL_LAUNCH // max(job.record.width, 1), 1)
    return each_rung(lambda value, *item: fn(job.output(value), *item), tile, values, *stacked)


def label(job: Job, row: int) -> str:
    """For the user, who counts rungs from the coldest."""
    size, each = job.ladder.size, len(job.monitored.floating) if job.kept_rungs > 1 else 1
    if row >= size * each:
        return f"{job.monitored.label(row - size * each)}, averaged over the rungs"
    return f"{job.monitored.label(row % each) if each > 1 else 'the log-density'} at rung {size - 1 - row // each}"


def calibrated(job: Job, betas: jax.Array, state: Rungs, tally: Tally) -> Tally:
    """With units for a monitor that has none, and with the best shifts unless the draws have begun."""
    monitor, bridges = tally.monitor, tally.bridges
    found = _calibrate(job, betas, state, (monitor.centre, monitor.scale), bridges.shifts, bridges.drawing)
    centre, scale, shifts = to_host(found) if isinstance(bridges.sums.total, np.ndarray) else found  # for threads
    monitor = dataclasses.replace(monitor, centre=centre, scale=scale)
    return Tally(monitor, dataclasses.replace(bridges, shifts=shifts), tally.moments)


@compiled(quick=True, tiny=lambda job, *_: job.is_tiny(_CALIBRATING * job.ladder.size))
def _calibrate(job: Job, betas: jax.Array, state: Rungs, units: Any, shifts: jax.Array, drawing: Any) -> Any:
    state = take_chains(state, slice(_CALIBRATING))
    units = where(units[1] > 0, units, Monitor.calibrate(rows(job, state)))
    shifts = jnp.where(drawing, shifts, _best_shifts(betas, state.excess).astype(shifts.dtype))
    return shard((*units, shifts), job.plan.mesh, None)
