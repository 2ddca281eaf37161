"""Advancing the chains on a CPU in blocks, each of which one thread takes through many steps.

XLA would spread each small operation of each step over the cores, and spend much of its time waking them. A block
stays in one core's cache instead, and needs nothing from the others until the chunk ends. In between, the chains are
NumPy arrays, which each thread updates in its own columns.
"""

import concurrent.futures
import dataclasses
import queue
from typing import Any

import jax
import numpy as np

from jaxmc.chains.blocks import Blocks
from jaxmc.chains.job import Job
from jaxmc.chains.shelf import Shelf, laps, ring_size
from jaxmc.chains.stores import Stored
from jaxmc.chains.stretch import Chains, Clock, proceed
from jaxmc.core.tree import has_chain_axis
from jaxmc.kernels.base import Kernel


class Crew:
    def __init__(self, job: Job, kernel: Kernel, words: jax.Array, num_draws: int) -> None:
        self.blocks, self._job, self._kernel, self._words = Blocks.of(job, kernel), job, kernel, words
        self._slots = ring_size(job.layout.size * self.blocks.size, num_draws)
        self._rings: queue.LifoQueue[Stored] = queue.LifoQueue()  # that no thread is using
        for _ in range(0 if job.streaming else self.blocks.threads):
            sizes, width = job.layout.pack_sizes.items(), self.blocks.ring_width
            self._rings.put(Stored(tuple(np.zeros((self._slots, size, width), dtype) for dtype, size in sizes)))
        self._stage = dataclasses.replace(proceed, serial=self.blocks.all_cores)
        self._proceed: Any = None

    def ahead(self, pool: concurrent.futures.Executor, chains: Chains, moments: Any) -> None:
        """Have `pool` compile for chains and moments of these shapes."""
        self._stage.ahead(pool, *self._example(chains, moments))

    def advance(self, chains: Chains, moments: Any, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """`chains` and any running `moments` at step `until`, in the arrays that they came in."""
        lanes, size, threads = self._job.plan.lanes, self.blocks.size, self.blocks.threads
        leaves, structure = jax.tree.flatten((chains, moments))
        own, results = jax.tree.leaves(has_chain_axis((chains, moments))), list(leaves)
        self._proceed = self._proceed or self._stage.pinned(*self._example(chains, moments))

        def work(first: int) -> None:
            block = (_columns(x, first, size) if split else x for x, split in zip(leaves, own, strict=True))
            for i, new in enumerate(
                jax.tree.leaves(self._take(structure.unflatten(block), first, clock, until, shelf))
            ):
                if own[i]:
                    leaves[i][..., first : first + size] = np.asarray(new)[..., : lanes - first]
                elif first == 0:
                    results[i] = np.asarray(new)

        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list((map if threads == 1 else pool.map)(work, range(0, lanes, size)))
        return structure.unflatten(results)

    def _take(self, block: Any, first: int, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """One block, to step `until`."""
        chains, store = block[0], block[1] if self._job.streaming else self._rings.get()
        try:
            for start, end in laps(clock, until, 0 if shelf is None else self._slots):
                chains, store = self._proceed(
                    self._job, self._kernel, chains, store, self._words, start, end, np.int32(first)
                )
                if shelf is not None:
                    shelf.put(store, start, end, slice(first, first + self.blocks.size))
        finally:
            if not self._job.streaming:
                self._rings.put(store)
        return chains, store if self._job.streaming else None

    def _example(self, chains: Chains, moments: Any) -> tuple[Any, ...]:
        """Arguments like those of `proceed`."""

        def narrow(x: Any, split: bool) -> Any:
            return jax.ShapeDtypeStruct((*x.shape[:-1], self.blocks.size) if split else x.shape, x.dtype)

        chains, moments = jax.tree.map(narrow, (chains, moments), has_chain_axis((chains, moments)))
        store, zero = moments if self._job.streaming else self._rings.queue[0], np.int32(0)
        return self._job, self._kernel, chains, store, self._words, Clock.of(*[0] * 6), zero, zero


def _columns(array: np.ndarray, first: int, count: int) -> np.ndarray:
    """The last block is filled up with copies of its last chain."""
    part = array[..., first : first + count]
    return part if part.shape[-1] == count else array.take(np.arange(first, first + count), -1, mode="clip")
