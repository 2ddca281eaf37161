"""Gathering a run's draws on a CPU, or for a checkpoint, by emptying a small buffer again and again.

On a CPU that is faster than transposing them all at the end, since the buffer stays in cache, and it holds them
only once.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc._backend.compiled import compiled
from jaxmc._backend.fusion import VECTOR
from jaxmc._backend.thread_pool import aligned_empty
from jaxmc.core.devices import to_host
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import Chains, Segment, advance
from jaxmc.mcmc.storage import DrawBuffer

_BUFFERED = 2**19  # values: 2 MB of float32, which a core's own caches about hold
_NEAREST = 2**13  # values that stay in the first-level cache while rows are read across, a cache line of each


def buffer_shape(job: Job, chains: int, num_draws: int) -> tuple[int, int]:
    """The capacity in draws, and the columns, of a buffer for that many `chains`.

    Rows that are an odd number of cache lines long do not evict each other when they are read across.
    """
    capacity = min(max(_BUFFERED // (sum(size for _, size in job.pack_sizes) * chains), min(num_draws, 8)), 2**14)
    return capacity, chains | VECTOR if job.plan.mesh is None and chains > VECTOR else chains


class HostDraws:
    """A `(chain, draw, entry)` NumPy array for each dtype. NumPy asks for huge pages, which XLA does not."""

    def __init__(self, job: Job, num_draws: int) -> None:
        self._mesh, self._cold, sizes = job.plan.mesh, len(job.layout.packs), job.pack_sizes
        self.packs = [aligned_empty((job.plan.padded_chains, num_draws, size), dtype) for dtype, size in sizes]

    @property
    def cold(self) -> list[np.ndarray]:
        """The packs but for those of any hot rungs and stats."""
        return self.packs[: self._cold]

    def lengthen(self, num_draws: int) -> None:
        """The list of packs stays the same object, since a checkpoint holds it."""
        for i, old in enumerate(self.packs):
            if num_draws > old.shape[1]:
                self.packs[i] = aligned_empty((len(old), num_draws, old.shape[2]), old.dtype)
                self.packs[i][:, : old.shape[1]] = old

    @staticmethod
    def spans(segment: Segment, until: int, buffer: DrawBuffer) -> Iterator[tuple[int, int]]:
        """The steps up to `until`, cut wherever the buffer is full."""
        start, full = int(segment.step), buffer.capacity * int(segment.thin)
        while start < until:
            stop = min((start // full + 1) * full, until)
            yield start, stop
            start = stop

    def put(self, buffer: DrawBuffer, start: int, stop: int, chains: slice) -> None:
        """Take the draws from `start` to `stop` out of the buffer of those `chains`."""
        for pack, held in zip(self.packs, to_host(buffer.packs), strict=True):
            place, slot = pack[chains, start:stop], start % len(held)
            new = held[slot : slot + stop - start, :, : len(place)]
            piece = max(_NEAREST // max(held[0, :, :VECTOR].size, 1), 1)
            for i in range(0, len(new), piece):
                place[:, i : i + piece] = new[i : i + piece].transpose(2, 0, 1)

    def gathered(self) -> tuple[Any, ...]:
        """The packs, sharded if there is a mesh."""
        if self._mesh is None:
            return tuple(self.packs)
        sharding = NamedSharding(self._mesh, PartitionSpec("chains"))
        return tuple(jax.make_array_from_callback(pack.shape, sharding, pack.__getitem__) for pack in self.packs)


@compiled(static=(6,))
def advance_and_gather(
    job: Job, kernel: Kernel, chains: Chains, buffer: DrawBuffer, key_bits: jax.Array, segment: Segment, num_draws: int
) -> tuple[Chains, tuple[jax.Array, ...]]:
    """Under a trace: the chains after more draws than the buffer holds, and the packs that `HostDraws` would have."""
    count, capacity = job.plan.padded_chains, buffer.capacity

    def put(pack: jax.Array, held: jax.Array, start: Any) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(pack, held[..., :count].transpose(2, 0, 1), start, 1)

    def refill(carry: Any, start: jax.Array) -> Any:
        chains, buffer, packs = carry
        stop = start + jnp.minimum(capacity, num_draws - start)
        now, until = segment.at(start * segment.thin), stop * segment.thin
        chains, buffer = advance(job, kernel, chains, buffer, key_bits, now, until)
        return (chains, buffer, jax.tree.map(lambda a, b: put(a, b, stop - capacity), packs, buffer.packs)), None

    packs = tuple(jnp.zeros((count, num_draws, held.shape[1]), held.dtype) for held in buffer.packs)
    starts = np.arange(0, num_draws, capacity, dtype=np.int32)
    chains, buffer, packs = jax.lax.scan(refill, (chains, buffer, packs), starts)[0]
    if over := num_draws % capacity:  # a short last filling left the latest draws out of order
        packs = jax.tree.map(lambda a, b: put(a, jnp.roll(b, -over, 0), num_draws - capacity), packs, buffer.packs)
    return chains, packs
