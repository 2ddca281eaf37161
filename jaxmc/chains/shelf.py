"""Gathering a run's draws in host memory, a ring of them at a time.

On a CPU this is several times faster than one large XLA buffer: the ring stays in cache, and NumPy asks for huge
pages, where XLA pays a page fault for every 4 kB.
"""

import math

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.stores import Stored, by_chain

_ALIGNMENT = 64  # bytes, for JAX to adopt an array without copying it


def ring_size(job: Job, num_draws: int) -> int:
    return min(max(2**21 // (job.layout.size * job.plan.lanes), min(num_draws, 8)), 4096)


class Shelf:
    """`(chain, draw, entry)` arrays, of which the first `kept` draws are filled."""

    def __init__(self, job: Job, num_draws: int) -> None:
        self._mesh, self.kept = job.plan.mesh, 0
        self.packs = [_empty((job.plan.lanes, num_draws, size), dtype) for dtype, size in job.layout.pack_sizes.items()]

    def extend(self, packs: list[np.ndarray]) -> None:
        count = packs[0].shape[1]
        for own, new in zip(self.packs, packs, strict=True):
            own[:, self.kept : self.kept + count] = new
        self.kept += count

    def collect(self, store: Stored, kept: int) -> None:
        """Take the draws up to `kept`, which must not wrap around the ring."""
        first, count = self.kept % len(store.packs[0]), kept - self.kept
        if count * sum(pack[:, 0].size for pack in self.packs) > 2**19:  # XLA transposes faster, once it has compiled
            self.extend([pack[:, first : first + count] for pack in to_host(by_chain(store, self._mesh))])
        elif count:
            self.extend([pack[first : first + count].transpose(2, 0, 1) for pack in to_host(store.packs)])

    def to_device(self) -> tuple[jax.Array, ...]:
        if self._mesh is None:
            return tuple(jax.device_put(pack, may_alias=True) for pack in self.packs)
        sharding = NamedSharding(self._mesh, PartitionSpec("chains"))
        return tuple(jax.make_array_from_callback(pack.shape, sharding, pack.__getitem__) for pack in self.packs)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
