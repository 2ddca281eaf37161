"""Where kept draws go: into arrays, or into running moments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.averages import as_float_tree
from jaxmc.chains.devices import shard
from jaxmc.chains.job import Job
from jaxmc.core.compiled import compiled
from jaxmc.core.layout import stack_rows
from jaxmc.core.machine import memory_bytes
from jaxmc.core.sums import Sum
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree, is_key, matmul, pytree, where
from jaxmc.estimate import Estimate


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
class Stored:
    """A ring of the latest draws: a `(draw, entry, chain)` array for each dtype, so that writes are contiguous."""

    packs: tuple[jax.Array, ...]

    def add(self, job: Job, output: PyTree, index: jax.Array, total: jax.Array, whole: jax.Array) -> "Stored":
        """Write a draw to the first columns. One whose thinning is not yet `whole` will be written again."""
        slot, pairs = (
            jax.lax.rem(index, np.int32(len(self.packs[0]))),
            zip(self.packs, job.layout.pack(output), strict=True),
        )
        return Stored(tuple(jax.lax.dynamic_update_index_in_dim(pack, new, slot, 0) for pack, new in pairs))


@compiled(static=(1,))
def by_chain(store: Stored, mesh: Any) -> tuple[jax.Array, ...]:
    """The packs as `(chain, draw, entry)`."""
    return shard(tuple(pack.transpose(2, 0, 1) for pack in store.packs), mesh, 0)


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
class Running:
    """Welford's recurrences with compensated sums, shaped `(batch, entry, chain)`."""

    counts: jax.Array
    mean: Sum
    squares: Sum
    _shared = ("counts",)

    def add(self, job: Job, output: PyTree, index: jax.Array, total: jax.Array, whole: jax.Array) -> "Running":
        batches = len(self.counts)
        batch = jnp.minimum(index // jnp.maximum(total // batches, 1), batches - 1)
        old = where(index == 0, jax.tree.map(jnp.zeros_like, self), self) if batches > 1 else self
        now = jax.tree.map(lambda x: jnp.where(index == 0, 0, x[batch]), old)
        x = stack_rows([leaf.astype(job.layout.float_type) for leaf in job.layout.pack(output)])
        deviation, count = (x - now.mean.total) + now.mean.lost, now.counts + 1
        share = 1 / count.astype(x.dtype)
        new = Running(count, now.mean.add(deviation * share), now.squares.add(deviation**2 * (1 - share)))
        return jax.tree.map(
            lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, batch, 0), old, where(whole, new, now)
        )

    def estimates(self, job: Job, layout: Any, num_draws: int, reliable: jax.Array) -> Moments:
        groups, used = job.plan.replicates, min(len(self.counts), num_draws)
        means, squares = (x.total[:used, :, : groups.num_chains] for x in (self.mean, self.squares))
        counts = self.counts[:used].astype(means.dtype)
        weights = jnp.outer(counts / counts.sum(), groups.sizes / groups.num_chains).ravel().astype(means.dtype)

        def estimate(values: jax.Array) -> tuple[jax.Array, Estimate]:
            origin = values[0, :, 0]
            parts = jnp.moveaxis(groups.mean(values - origin[:, None]), 1, -1).reshape(len(weights), -1)
            value = origin + matmul(weights, parts)
            return value, Estimate.of(layout.split(value), layout.split(origin + parts), reliable)

        centre, mean = estimate(means)
        parts = estimate(squares / counts[:, None, None] + (means - centre[:, None]) ** 2)[1]
        # A complex number's variance is the sum of its parts'.
        variance = jax.tree.map(lambda x: x.real + x.imag, (parts.value, parts.replicates))
        return Moments(mean, Estimate.of(*variance, reliable))


def empty_store(job: Job, room: tuple[int, int] | None) -> Stored | Running:
    """With `room` for that many draws and columns, or else for moments."""
    lanes, layout = job.plan.lanes, job.layout
    if room is None:
        like = jax.ShapeDtypeStruct((job.plan.batches, layout.size, lanes), layout.float_type)
        return Running(jnp.zeros(job.plan.batches, jnp.int32), Sum.zeros_like(like), Sum.zeros_like(like))
    return Stored(tuple(jnp.zeros((room[0], size, room[1]), dtype) for dtype, size in layout.pack_sizes.items()))


def check_room(job: Job, num_draws: int) -> None:
    """Refuse draws that would take over half the memory: reading them back may need as much again."""
    if job.streaming:
        return
    size = job.plan.lanes * num_draws * sum(dtype.itemsize * count for dtype, count in job.layout.pack_sizes.items())
    devices = [jax.local_devices()[0]] if job.plan.mesh is None else list(job.plan.mesh.devices)
    local = next(device for device in devices if device.process_index == jax.process_index())
    if local.platform != "cpu":
        room = (local.memory_stats() or {}).get("bytes_limit", np.inf) * len(devices)
    else:
        room = memory_bytes() * len({device.process_index for device in devices})
    if 2 * size > room:
        raise MemoryError(
            f"The draws would take {size / 1e9:,.1f} GB, over half of the {room / 1e9:,.1f} GB of memory. Keep fewer "
            "with thin= and a smaller num_draws, keep less of each with record=, or none with record=jaxmc.moments(f)."
        )
