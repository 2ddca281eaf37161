"""Gathering a run's draws in host memory, a ring of them at a time.

On a CPU this is faster than transposing them all at the end, and holds them once: the ring stays in cache.
A `Shelf` is faster again than `fill`, since NumPy asks for huge pages, where XLA pays a page fault for every 4 kB.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.stores import Stored
from jaxmc.chains.stretch import Chains, Clock, proceed
from jaxmc.core.compiled import compiled
from jaxmc.core.fusion import VECTOR
from jaxmc.kernels.base import Kernel

_ALIGNMENT = 64  # bytes
_NEAR = 2**13  # values that stay in the nearest cache while rows are read across, a cache line of each


def ring_room(job: Job, chains: int, num_draws: int) -> tuple[int, int]:
    """The draws and the columns of a ring for that many `chains`.

    Rows that are an odd number of cache lines long do not evict each other when they are read across.
    """
    slots = min(max(2**19 // (job.layout.size * chains), min(num_draws, 8)), 2**14)
    return slots, chains | VECTOR if job.plan.mesh is None and chains > VECTOR else chains


def laps(clock: Clock, until: int, ring: Stored | None) -> Iterator[tuple[Clock, np.int32]]:
    """The way to step `until`, cut wherever the `ring`, if there is one, is full."""
    step, lap = int(clock.step), until if ring is None else len(ring.packs[0]) * int(clock.thin)
    while step < until:
        end = min((step // lap + 1) * lap, until)
        yield dataclasses.replace(clock, step=np.int32(step)), np.int32(end)
        step = end


@compiled(static=(6,))
def fill(
    job: Job, kernel: Kernel, chains: Chains, rings: Stored, words: jax.Array, clock: Clock, num_draws: int
) -> tuple[Chains, tuple[jax.Array, ...]]:
    """Under a trace: the chains after more draws than the rings hold, and the packs that a `Shelf` would have."""
    lanes, slots = job.plan.lanes, len(rings.packs[0])

    def put(pack: jax.Array, ring: jax.Array, start: Any) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(pack, ring[..., :lanes].transpose(2, 0, 1), start, 1)

    def lap(carry: Any, start: jax.Array) -> Any:
        chains, rings, packs = carry
        now, stop = dataclasses.replace(clock, step=start * clock.thin), start + jnp.minimum(slots, num_draws - start)
        chains, rings = proceed(job, kernel, chains, rings, words, now, stop * clock.thin)
        return (chains, rings, jax.tree.map(lambda a, b: put(a, b, stop - slots), packs, rings.packs)), None

    packs = tuple(jnp.zeros((lanes, num_draws, ring.shape[1]), ring.dtype) for ring in rings.packs)
    starts = np.arange(0, num_draws, slots, dtype=np.int32)
    chains, rings, packs = jax.lax.scan(lap, (chains, rings, packs), starts)[0]
    if over := num_draws % slots:  # a short last lap left the latest draws out of order
        packs = jax.tree.map(lambda a, b: put(a, jnp.roll(b, -over, 0), num_draws - slots), packs, rings.packs)
    return chains, packs


class Shelf:
    """A `(chain, draw, entry)` array for each dtype."""

    def __init__(self, job: Job, num_draws: int) -> None:
        self._mesh = job.plan.mesh
        self.packs = [
            host_array((job.plan.lanes, num_draws, size), dtype) for dtype, size in job.layout.pack_sizes.items()
        ]

    def put(self, rings: Stored, clock: Clock, end: Any, chains: slice) -> None:
        """Take the draws of one of the `laps` from the rings of those `chains`."""
        start, stop = int(clock.step // clock.thin), int(end // clock.thin)
        for pack, ring in zip(self.packs, to_host(rings.packs), strict=True):
            place, slot = pack[chains, start:stop], start % len(ring)
            new = ring[slot : slot + stop - start, :, : len(place)]
            piece = max(_NEAR // max(ring[0, :, :VECTOR].size, 1), 1)
            for i in range(0, len(new), piece):
                place[:, i : i + piece] = new[i : i + piece].transpose(2, 0, 1)

    def gathered(self) -> tuple[Any, ...]:
        """The packs, sharded if there is a mesh."""
        if self._mesh is None:
            return tuple(self.packs)
        sharding = NamedSharding(self._mesh, PartitionSpec("chains"))
        return tuple(jax.make_array_from_callback(pack.shape, sharding, pack.__getitem__) for pack in self.packs)


def host_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty NumPy array that JAX can read on a CPU without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
