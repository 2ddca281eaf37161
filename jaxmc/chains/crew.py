"""Advancing the chains on a CPU in blocks, each of which one thread takes through many steps.

XLA would spread each small operation of each step over the cores, and spend much of its time waking them. A block
stays in one core's cache instead, and needs nothing from the others until the chunk ends. In between, the chains are
NumPy arrays, which each thread updates in its own columns.
"""

import dataclasses
import queue
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmc.chains.blocks import Blocks
from jaxmc.chains.job import Job
from jaxmc.chains.shelf import Shelf, laps
from jaxmc.chains.stores import Stored
from jaxmc.chains.stretch import Chains, Clock, proceed
from jaxmc.core.tree import has_chain_axis
from jaxmc.kernels.base import Kernel


class Crew:
    """`proceed`, by `blocks`. A store is the running moments of all chains, or the shape of each thread's ring."""

    def __init__(self, job: Job, words: jax.Array, blocks: Blocks) -> None:
        self._job, self._words, self._blocks = job, words, blocks
        self._stage = dataclasses.replace(proceed, serial=blocks.all_cores)
        self._proceed: Any = None
        self._spare_rings: queue.LifoQueue[Stored] = queue.LifoQueue()

    def ahead(self, pool: Executor, kernel: Kernel, chains: Chains, store: Any) -> None:
        """Have `pool` compile for these shapes."""
        self._stage.ahead(pool, *self._example(kernel, chains, store))

    def advance(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """The chains and the store at step `until`. Leaves with a chain axis are written in place."""
        lanes, size, threads = self._job.plan.lanes, self._blocks.size, self._blocks.threads
        if self._proceed is None:
            self._proceed = self._stage.pinned(*self._example(kernel, chains, store))
            for _ in range(0 if self._job.streaming else threads):
                self._spare_rings.put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), store))
        whole = chains, store if self._job.streaming else None
        (leaves, structure), own = jax.tree.flatten(whole), jax.tree.leaves(has_chain_axis(whole))
        shared = {}  # the new values of the other leaves, whose old ones the later blocks still need

        def work(first: int) -> None:
            block = (_columns(x, first, size) if split else x for x, split in zip(leaves, own, strict=True))
            for i, new in enumerate(
                jax.tree.leaves(self._take(kernel, structure.unflatten(block), first, clock, until, shelf))
            ):
                if own[i]:
                    leaves[i][..., first : first + size] = np.asarray(new)[..., : lanes - first]
                elif first == 0:
                    shared[i] = np.asarray(new)

        with ThreadPoolExecutor(threads) as pool:
            list((map if threads == 1 else pool.map)(work, range(0, lanes, size)))
        chains, moments = structure.unflatten(shared.get(i, leaf) for i, leaf in enumerate(leaves))
        return chains, moments if self._job.streaming else store

    def _take(self, kernel: Kernel, block: Any, first: int, clock: Clock, until: int, shelf: Shelf | None) -> Any:
        """One block's chains and any moments, to step `until`."""
        chains, moments = block
        store = self._spare_rings.get() if moments is None else moments
        try:
            for start, end in laps(clock, until, None if shelf is None else store):
                chains, store = self._proceed(
                    self._job, kernel, chains, store, self._words, start, end, np.int32(first)
                )
                if shelf is not None:
                    shelf.put(store, start, end, slice(first, first + self._blocks.size))
        finally:
            if moments is None:
                self._spare_rings.put(store)
        return chains, None if moments is None else store

    def _example(self, kernel: Kernel, chains: Chains, store: Any) -> tuple[Any, ...]:
        """Arguments like those of `proceed` for a block."""

        def narrow(x: Any, split: bool) -> Any:
            return jax.ShapeDtypeStruct((*x.shape[:-1], self._blocks.size) if split else x.shape, x.dtype)

        chains = jax.tree.map(narrow, chains, has_chain_axis(chains))
        store = jax.tree.map(narrow, store, has_chain_axis(store)) if self._job.streaming else store
        return self._job, kernel, chains, store, self._words, Clock.of(*[0] * 6), np.int32(0), np.int32(0)


def _columns(array: np.ndarray, first: int, count: int) -> np.ndarray:
    """The last block is filled up with copies of its last chain."""
    part = array[..., first : first + count]
    return part if part.shape[-1] == count else array.take(np.arange(first, first + count), -1, mode="clip")
