"""Advancing the chains on a CPU in blocks, each of which one thread takes through many steps.

XLA would spread each small operation of each step over the cores, and spend much of its time waking them. A block
stays in one core's cache instead, and needs nothing from the others until the chunk ends. In between, the chains are
NumPy arrays, which each thread updates in its own columns.
"""

import concurrent.futures
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmc.chains.job import Job
from jaxmc.chains.shelf import Shelf, laps, ring_size
from jaxmc.chains.stores import Stored
from jaxmc.chains.stretch import Chains, Clock, proceed
from jaxmc.core.compiled import for_threads
from jaxmc.core.traced import is_function
from jaxmc.core.tree import T, has_chain_axis
from jaxmc.kernels.base import Kernel

_LANES = 16  # of the widest vector
_LEAST, _PLENTY = 64, 128  # chains in a block: worth a thread, and enough to hide the cost of starting each operation
_CACHED, _IN_FLIGHT = 2**13, 2**26  # entries: of a block's positions, and of the widest arrays of all threads


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The chains, `size` at a time on `threads`. If those are `all_cores`, XLA is to start none of its own."""

    size: int
    threads: int
    all_cores: bool

    @staticmethod
    def of(job: Job, kernel: Kernel) -> "Blocks":
        lanes, cores, tile = job.plan.lanes, count_cores(), job.model.tiling.size or job.plan.lanes
        functions = filter(is_function, jax.tree.leaves((job, kernel), is_leaf=is_function))
        if not kernel.separable or any(function.calls_out for function in functions):
            return Blocks(lanes, 1, False)
        largest = max(min(_CACHED // job.model.space.layout.size, tile), _PLENTY)
        threads = max(min(cores, lanes // _LEAST, _IN_FLIGHT // (job.model.width * min(largest, tile))), 1)
        count = -(-lanes // (largest * threads)) * threads
        size = lanes if count == 1 else -(-lanes // (count * _LANES)) * _LANES
        return Blocks(size, threads, threads == cores)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Crew:
    def __init__(self, job: Job, kernel: Kernel, words: jax.Array, num_draws: int) -> None:
        self.blocks, self._inputs = Blocks.of(job, kernel), (job, kernel, words)
        self.slots = 0 if job.streaming else ring_size(job.layout.size * self.blocks.size, num_draws)
        # Rows an odd number of cache lines apart do not evict each other when they are read across.
        width = self.blocks.size | _LANES if self.blocks.size >= _LEAST else self.blocks.size
        shapes = [((self.slots, size, width), dtype) for dtype, size in job.layout.pack_sizes.items()]
        self._rings: list[Any] = [
            None if job.streaming else Stored(tuple(np.zeros(*like) for like in shapes))
            for _ in range(self.blocks.threads)
        ]
        self._lap: Any = None

    def advance(self, chains: Chains, moments: Any, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """`chains` and any running `moments` at step `until`, in the arrays that they came in."""
        whole, lanes, size = (chains, moments), self._inputs[0].plan.lanes, self.blocks.size
        leaves, structure = jax.tree.flatten(whole)
        own, firsts = jax.tree.leaves(has_chain_axis(whole)), iter(range(0, lanes, size))
        results = list(leaves)

        def block(first: int) -> Any:
            pairs = zip(leaves, own, strict=True)
            return structure.unflatten(_columns(x, first, size) if split else x for x, split in pairs)

        def work(thread: int, firsts: Iterator[int]) -> None:
            for first in firsts:
                new = jax.tree.leaves(self._take(thread, block(first), first, clock, until, shelf))
                for i, x in enumerate(new):
                    if own[i]:
                        leaves[i][..., first : first + size] = np.asarray(x)[..., : lanes - first]
                    elif first == 0:
                        results[i] = np.asarray(x)

        if self._lap is None:
            example, store = block(0)
            inputs = self._inputs, example, store or self._rings[0], clock, np.int32(0), np.int32(0)
            self._lap = for_threads(_lap, inputs, donate=(1, 2), serial=self.blocks.all_cores)
        with concurrent.futures.ThreadPoolExecutor(self.blocks.threads) as pool:
            others = [pool.submit(work, thread, firsts) for thread in range(1, self.blocks.threads)]
            work(0, firsts)
        for other in others:
            other.result()
        return structure.unflatten(results)

    def _take(self, thread: int, block: Any, first: int, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """One block, to step `until`."""
        chains, store = block[0], block[1] or self._rings[thread]
        for start, end in laps(clock, until, 0 if shelf is None else self.slots):
            chains, store = self._lap(self._inputs, chains, store, start, end, np.int32(first))
            if shelf is not None:
                shelf.put(store, start, end, slice(first, first + self.blocks.size))
        if block[1] is None:
            self._rings[thread], store = store, None
        return chains, store


def _lap(inputs: Any, chains: Chains, store: T, clock: Clock, until: Any, first: Any) -> tuple[Chains, T]:
    job, kernel, words = inputs
    return proceed.__wrapped__(job, kernel, chains, store, words, clock, until, first)  # type: ignore[attr-defined]


def _columns(array: np.ndarray, first: int, count: int) -> np.ndarray:
    """The last block is filled up with copies of its last chain."""
    part = array[..., first : first + count]
    return part if part.shape[-1] == count else array.take(np.arange(first, first + count), -1, mode="clip")
