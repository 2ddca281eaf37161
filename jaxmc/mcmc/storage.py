"""The two stores that the main loop writes to: a buffer of draws, or running moments."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.fusion import row_major
from jaxmc._backend.machine import memory_bytes
from jaxmc._backend.tape import EXCESS
from jaxmc.averages import as_float_tree
from jaxmc.core.devices import accelerator_memory
from jaxmc.core.layout import stack_rows
from jaxmc.core.sums import Sum
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree, is_key, matmul, pytree, where
from jaxmc.estimate import Estimate, Terms
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import uses_gradient
from jaxmc.mcmc.execution import Execution
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.sharding import shard
from jaxmc.reliability import as_parts

_STATES = 3  # copies of a position that any kernel holds: the start, the current one, and the next
_SUMS, _SCORES = 4, 8  # numbers for each entry in `RunningMoments`, and for each row in a `Monitor`


@dataclasses.dataclass(frozen=True)
class Streaming:
    f: Callable[[PyTree], PyTree] | None


def moments(f: Callable[[PyTree], PyTree] | None = None) -> Streaming:
    """For `record=`: keep the running mean and variance of `f(position)`, or of the position, and store no draws.

    >>> run = jaxmc.sample(key, lambda x: -x**2 / 8, 0.0, record=jaxmc.moments())
    >>> round(abs(float(run.moments.mean.value))), round(float(run.moments.variance.value))
    (0, 4)
    """
    return Streaming(f)


def trace_record(record: Any, position: PyTree) -> Traced | None:
    fn = record.f if isinstance(record, Streaming) else record
    if fn is None and isinstance(record, Streaming) and any(map(is_key, jax.tree.leaves(position))):
        fn = as_float_tree
    if fn is None:
        return None
    if not callable(fn) or fn is moments:
        raise TypeError(f"record must be a function of one position, or jaxmc.moments(f), not {record!r}.")
    convert = as_float_tree if isinstance(record, Streaming) else lambda tree: jax.tree.map(jnp.asarray, tree)
    traced = trace(lambda x: convert(fn(x)), position)
    if not sum(leaf.size for leaf in jax.tree.leaves(traced.output)):
        raise ValueError("record returned no values.")
    return traced


@pytree
class DrawBuffer:
    """A ring of the latest draws: a `(draw, entry, chain)` array for each dtype, so that writes are contiguous."""

    packs: tuple[jax.Array, ...]

    @staticmethod
    def empty(job: Job, capacity: int, columns: int) -> "DrawBuffer":
        return DrawBuffer(tuple(jnp.zeros((capacity, size, columns), dtype) for dtype, size in job.pack_sizes))

    @property
    def capacity(self) -> int:
        return self.packs[0].shape[0]

    def add(self, packs: tuple[jax.Array, ...], index: jax.Array) -> "DrawBuffer":
        """Write a draw to the first columns. One whose thinning is not yet whole will be written again."""
        slot, pairs = jax.lax.rem(index, np.int32(self.capacity)), zip(self.packs, packs, strict=True)
        return DrawBuffer(tuple(jax.lax.dynamic_update_index_in_dim(pack, new, slot, 0) for pack, new in pairs))

    def by_chain(self, mesh: Any) -> tuple[jax.Array, ...]:
        """The packs as `(chain, draw, entry)`."""
        return _by_chain(self, mesh)


@compiled(static=(1,))
def _by_chain(buffer: DrawBuffer, mesh: Any) -> tuple[jax.Array, ...]:
    packs = buffer.packs if mesh is not None else map(row_major, buffer.packs)  # which would gather the shards
    return shard(tuple(pack.transpose(2, 0, 1) for pack in packs), mesh, 0)


@pytree
class Moments:
    """The `mean` and the `variance` of what a run recorded, each an `Estimate`.

    >>> run = jaxmc.sample(key, lambda x: -x**2 / 2, 0.0, record=jaxmc.moments(jnp.abs))
    >>> round(float(run.moments.mean.value), 1)
    0.8
    """

    mean: Estimate
    variance: Estimate


@pytree
class RunningMoments:
    """Welford's recurrences with compensated sums, shaped `(batch, entry, chain)`."""

    counts: jax.Array
    mean: Sum
    squares: Sum
    _shared = ("counts",)

    @staticmethod
    def empty(job: Job, num_chains: int) -> "RunningMoments":
        like = jax.ShapeDtypeStruct((job.plan.batches, job.layout.size, num_chains), job.layout.float_type)
        return RunningMoments(jnp.zeros(job.plan.batches, jnp.int32), Sum.zeros_like(like), Sum.zeros_like(like))

    def add(self, job: Job, output: PyTree, index: jax.Array, total: jax.Array, whole: jax.Array) -> "RunningMoments":
        batches = len(self.counts)
        batch = jnp.minimum(index // jnp.maximum(total // batches, 1), batches - 1)
        old = where(index == 0, jax.tree.map(jnp.zeros_like, self), self) if batches > 1 else self
        now = jax.tree.map(lambda x: jnp.where(index == 0, 0, x[batch]), old)
        x = stack_rows([leaf.astype(job.layout.float_type) for leaf in job.layout.pack(output)])
        deviation, count = (x - now.mean.total) + now.mean.lost, now.counts + 1
        share = 1 / count.astype(x.dtype)
        new = RunningMoments(count, now.mean.add(deviation * share), now.squares.add(deviation**2 * (1 - share)))
        return jax.tree.map(
            lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, batch, 0), old, where(whole, new, now)
        )

    def terms(self, job: Job, layout: Any, num_draws: int) -> tuple[Terms, Terms]:
        """Of the mean, and of the variance."""
        groups, used = job.plan.replicates, min(len(self.counts), num_draws)
        means, squares = (x.total[:used, :, : groups.num_chains] for x in (self.mean, self.squares))
        counts = self.counts[:used].astype(means.dtype)
        weights = jnp.outer(counts / counts.sum(), groups.sizes / groups.num_chains).ravel().astype(means.dtype)

        def average(values: jax.Array) -> tuple[jax.Array, Terms]:
            origin = values[0, :, 0]
            offsets = values - origin[:, None]
            replicates = jnp.moveaxis(groups.mean(offsets), 1, -1).reshape(len(weights), -1)
            value, parts = (
                origin + matmul(weights, replicates),
                as_parts(offsets.swapaxes(0, 1), jnp.ones_like(offsets[:, 0])),
            )
            return value, Terms(*map(layout.split, (value, origin + replicates, parts)))

        centre, mean = average(means)
        variance = average(squares / counts[:, None, None] + (means - centre[:, None]) ** 2)[1]
        return mean, jax.tree.map(lambda x: x.real + x.imag, variance)  # of a complex number, the sum of its parts'


def device_memory(inputs: PyTree, execution: Execution) -> float | None:
    """The bytes that each device of a run has, if that is known. A host's CPU devices share its memory."""
    mesh = execution.mesh
    if execution.platform != "cpu":
        return accelerator_memory(inputs, execution.device if mesh is None else mesh)
    return memory_bytes() / (1 if mesh is None else len(mesh.local_devices))


def most_draws(job: Job, execution: Execution, thin: int) -> int:
    """That a run may grow to. It holds the old draws beside the new, and reading them may need as much again."""
    each_draw = job.plan.padded_chains * sum(dtype.itemsize * count for dtype, count in job.pack_sizes)
    return int(
        min(
            min(memory_bytes(), device_memory(job, execution) or math.inf) / (3 * max(each_draw, 1)),
            (2**31 - 1) // thin,
        )
    )


def check_memory(job: Job, kernel: Kernel, num_draws: int, execution: Execution) -> None:
    """Refuse a run that cannot fit. The draws count twice, since reading them back may need as much again."""
    if (each := device_memory(job, execution)) is None:
        return
    model, chains, devices = job.model, job.plan.padded_chains, 1 if execution.mesh is None else execution.mesh.size
    position, draw = (
        sum(dtype.itemsize * count for dtype, count in sizes)
        for sizes in (model.space.layout.pack_sizes.items(), job.pack_sizes)
    )
    draws = 0 if job.streaming else chains * num_draws * draw
    states = chains * _STATES * position * (1 if job.ladder is None else job.ladder.size)
    states += chains * _SUMS * job.plan.batches * draw * job.streaming
    states += chains * _SCORES * sum(size for _, size in job.monitored.sizes) * np.dtype(model.space.dtype).itemsize
    draws_held = draws if execution.one_cpu else 2 * draws
    # The tape's size may be too high, and nothing that could run is to be refused.
    tape = devices * model.tape // EXCESS * uses_gradient(kernel)
    memory = f"the {each * devices / 1e9:,.1f} GB of memory"
    if 2 * draws > each * devices:
        raise MemoryError(
            f"The draws would take {draws / 1e9:,.1f} GB, over half of {memory}. Keep fewer with thin= and a smaller "
            "num_draws, keep less of each with record=, or none with record=jaxmc.moments(f)."
        )
    if tape > each * devices:
        raise MemoryError(
            f"The gradient of even one chain would keep at least {tape / 1e9:,.1f} GB for its backward pass, more than "
            f"{memory}. Put jax.checkpoint around runs of a loop's steps, or use a kernel with no gradient, such as "
            "jaxmc.random_walk()."
        )
    if draws_held + states + tape > each * devices:
        raise MemoryError(
            f"The states of {chains:,} chains would take at least {states / 1e9:,.1f} GB, and the draws and gradients "
            f"{(draws_held + tape) / 1e9:,.1f} GB, together more than {memory}. Lower num_chains."
        )
