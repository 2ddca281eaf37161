"""Advancing the chains on a CPU in blocks, each of which one thread takes through many steps.

XLA would spread each small operation of each step over the cores, and spend much of its time waking them. A block
stays in one core's cache instead, and needs nothing from the others until the chunk ends. In between, the chains are
NumPy arrays, which each thread updates in its own columns.
"""

import dataclasses
import functools
import queue
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmc.chains.blocks import Blocks
from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.shelf import Shelf, host_array, laps
from jaxmc.chains.stores import Stored
from jaxmc.chains.stretch import Chains, Clock, Notes, proceed
from jaxmc.core.compiled import compiled
from jaxmc.core.tree import has_chain_axis
from jaxmc.kernels.base import Kernel


class Crew:
    """`proceed`, by `blocks`. A store is the running moments of all chains, or None: the rings are the crew's."""

    def __init__(self, job: Job, words: jax.Array, blocks: Blocks) -> None:
        self._job, self._words, self._blocks = job, words, blocks
        self._stage = dataclasses.replace(_visit, serial=blocks.all_cores)
        self._spare_rings: queue.LifoQueue[Any] = queue.LifoQueue()

    def ahead(self, pool: Executor, kernel: Kernel, chains: Chains, store: Any) -> None:
        """Have `pool` compile for these shapes."""
        self._stage.ahead(pool, *self._example(kernel, chains, store))

    def enlist(self, kernel: Kernel, chains: Chains, store: Any, notes: Notes) -> tuple[Chains, Any]:
        """What `prepare` made, as NumPy arrays for all the chains. Each thread gets a ring like its own."""
        (whole, ring), fixed = self._part(chains, store), jax.tree.leaves((self._job, kernel, self._words))
        kept = _kept(notes, self._blocks, *(x.sharding for x in fixed if getattr(x, "committed", False)))
        if not kept:
            kept.append((self._stage.pinned(*self._example(kernel, chains, store)), has_chain_axis(whole)))
        program, marks = kept[0]
        self._visit, self._own = functools.partial(program, fixed), jax.tree.leaves(marks)
        for _ in range(self._blocks.threads):
            self._spare_rings.put(to_host(ring))  # JAX copies a NumPy array that is donated to it

        def widen(x: jax.Array, own: bool) -> np.ndarray:
            wide = host_array((*x.shape[:-1], self._job.plan.lanes) if own else x.shape, x.dtype)
            wide[...] = x if x.shape == wide.shape else 0
            return wide

        return jax.tree.map(widen, whole, marks)

    def advance(self, chains: Chains, store: Any, clock: Clock, until: int, shelf: Shelf | None) -> tuple[Chains, Any]:
        """The chains and the store at step `until`. Leaves with a chain axis are written in place."""
        lanes, size, threads = self._job.plan.lanes, self._blocks.size, self._blocks.threads
        leaves, structure = jax.tree.flatten((chains, store))
        shared = {}  # the new values of the other leaves, whose old ones the later blocks still need

        def work(first: int) -> None:
            for i, new in enumerate(self._take(leaves, first, clock, until, shelf)):
                if self._own[i]:
                    leaves[i][..., first : first + size] = np.asarray(new)[..., : lanes - first]
                elif first == 0:
                    shared[i] = np.asarray(new)

        with ThreadPoolExecutor(threads) as pool:
            list((map if threads == 1 else pool.map)(work, range(0, lanes, size)))
        return structure.unflatten(shared.get(i, leaf) for i, leaf in enumerate(leaves))

    def _take(self, leaves: list[Any], first: int, clock: Clock, until: int, shelf: Shelf | None) -> list[jax.Array]:
        """One block of the `leaves`, at step `until`."""
        size, ring = self._blocks.size, self._spare_rings.get()
        try:
            block = [_columns(x, first, size) if own else x for x, own in zip(leaves, self._own, strict=True)]
            for start, end in laps(clock, until, None if shelf is None else ring):
                block, ring = self._visit(block, ring, np.array([*jax.tree.leaves(start), end, first], np.int32))
                if shelf is not None:
                    shelf.put(ring, start, end, slice(first, first + size))
        finally:
            self._spare_rings.put(ring)
        return block

    def _part(self, chains: Chains, store: Any) -> tuple[tuple[Chains, Any], Any]:
        """What is cut into blocks, and any ring."""
        return ((chains, store), None) if self._job.streaming else ((chains, None), store)

    def _example(self, kernel: Kernel, chains: Chains, store: Any) -> tuple[Any, ...]:
        """Arguments like those of `_visit`."""

        def narrow(x: Any, split: bool) -> Any:
            return jax.ShapeDtypeStruct((*x.shape[:-1], self._blocks.size) if split else x.shape, x.dtype)

        whole, ring = self._part(chains, store)
        fixed, of_fixed = jax.tree.flatten((self._job, kernel, self._words))
        block, of_block = jax.tree.flatten(jax.tree.map(narrow, whole, has_chain_axis(whole)))
        return (of_fixed, of_block), fixed, block, jax.tree.map(lambda x: narrow(x, False), ring), np.zeros(8, np.int32)


@functools.lru_cache(maxsize=32)
def _kept(notes: Notes, blocks: Blocks, *devices: Any) -> list[Any]:
    """A place for a program, so that a repeated call need not trace to find it. Each holds many memory maps."""
    return []


@compiled(static=(0,), donate=(2, 3))
def _visit(structures: Any, fixed: list[Any], block: list[Any], ring: Stored | None, numbers: Any) -> Any:
    """`proceed` on bare leaves, with its integers in one array: a call pays for each node and each transfer."""
    (job, kernel, words), (chains, moments) = structures[0].unflatten(fixed), structures[1].unflatten(block)
    *clock, until, first = numbers
    chains, store = proceed.fn(job, kernel, chains, ring or moments, words, Clock(*clock), until, first)
    return (jax.tree.leaves((chains, store)), None) if ring is None else (jax.tree.leaves(chains), store)


def _columns(array: np.ndarray, first: int, count: int) -> np.ndarray:
    """The last block is filled up with copies of its last chain."""
    part = array[..., first : first + count]
    return part if part.shape[-1] == count else array.take(np.arange(first, first + count), -1, mode="clip")
