"""Running a compiled function on a CPU over blocks of chains, each of which one thread takes through many steps.

XLA would spread each small operation of each step over the cores, and spend much of its time waking them. A block stays
in one core's cache instead. Between calls the chains are NumPy arrays, which each thread updates in its own columns.
"""

import contextlib
import dataclasses
import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import Compiled, compiled
from jaxmc._backend.jaxprs import primitives
from jaxmc._backend.machine import count_cores
from jaxmc._backend.primitives import THREAD_SAFE
from jaxmc._backend.switch import is_plain

_ALIGNMENT = 64  # bytes, at which JAX reads a NumPy array without copying it

Step = Callable[[Any, Any, np.ndarray], tuple[Any, Any]]  # from (chains, scratch, integers) to (chains, scratch)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The chains, `size` at a time on `threads`. If those fill `all_cores`, XLA is to start none of its own."""

    size: int
    threads: int
    all_cores: bool


def may_use_threads(tree: Any) -> bool:
    """Not under any mesh, whose collectives two threads could enter in different orders."""
    shardings = [x.sharding for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    alone = all(s.num_devices == 1 and not isinstance(s, jax.NamedSharding) for s in shardings)
    return alone and jax.sharding.get_abstract_mesh().empty and not jax.config.jax_disable_jit and not is_plain()


def parallel_map(fn: Callable[[Any], Any], items: Iterable[Any], threads: int | None = None) -> list[Any]:
    if threads == 1 or is_plain():
        return list(map(fn, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fn, items))


@contextlib.contextmanager
def on_threads(
    fn: Compiled[..., Any], shared: tuple[Any, ...], example: tuple[Any, ...], threads: int
) -> Iterator[Callable[[list[Any]], list[Any]]]:
    """A function that gives `fn(*shared, *args)` in NumPy, for each of a list of `args` that are like the `example`.

    They are worked out at once if that is known to be safe.
    """
    first = *shared, *example
    traced = dataclasses.replace(fn, one_core=threads >= count_cores()).jitted(*first).trace(*first)
    program, x64 = traced.lower().compile(), jax.config.jax_enable_x64  # JAX's settings belong to a thread

    def call(args: Any) -> Any:
        with jax.enable_x64(x64):
            return jax.tree.map(np.asarray, program(*shared, *args))

    if threads == 1 or not primitives(traced.jaxpr.jaxpr) <= THREAD_SAFE:
        yield lambda items: list(map(call, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        yield lambda items: list(pool.map(call, items))


class ThreadPool:
    """`fn(shared, chains, scratch, integers) -> (chains, scratch)`, for any block of the chains.

    `example` holds the shapes of one block's arguments. `per_chain` marks the leaves of its `chains` that have a chain
    axis; every block must give the others the same values. Each thread has its own `scratch`. A pool that is not `safe`
    must not be used.
    """

    def __init__(
        self, fn: Callable[..., Any], shared: Any, example: tuple[Any, Any, Any], per_chain: Any, blocks: Blocks
    ) -> None:
        chains, scratch, integers = example
        (self._shared, of_shared), (leaves, of_chains) = jax.tree.flatten(shared), jax.tree.flatten(chains)
        args = (fn, of_shared, of_chains), self._shared, leaves, scratch, integers
        traced = dataclasses.replace(_on_leaves, one_core=blocks.all_cores).jitted(*args).trace(*args)
        self.safe = primitives(traced.jaxpr.jaxpr) <= THREAD_SAFE
        # Compiled here, since JAX's settings belong to a thread.
        self._program: Any = traced.lower().compile() if self.safe else None
        self._x64, self.blocks, self._per_chain = jax.config.jax_enable_x64, blocks, jax.tree.leaves(per_chain)
        self._scratch: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(blocks.threads):  # JAX copies a NumPy array that is donated to it
            self._scratch.put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), scratch))

    def map(self, visit: Callable[[Step, Any, Any, slice], tuple[Any, Any]], chains: Any) -> Any:
        """The `chains`, with `visit(step, block, scratch, columns)` applied to each block, in place."""
        (leaves, structure), size = jax.tree.flatten(chains), self.blocks.size
        count = next(x.shape[-1] for x, own in zip(leaves, self._per_chain, strict=True) if own)
        common = {}  # the new values of the other leaves, whose old ones the later blocks still need

        def work(first: int) -> None:
            block = [_columns(x, first, size) if own else x for x, own in zip(leaves, self._per_chain, strict=True)]
            scratch = self._scratch.get()
            try:
                with jax.enable_x64(self._x64):
                    block, scratch = visit(self._step, block, scratch, slice(first, first + size))
            finally:
                self._scratch.put(scratch)
            for i, new in enumerate(block):
                if self._per_chain[i]:
                    leaves[i][..., first : first + size] = np.asarray(new)[..., : count - first]
                elif first == 0:
                    common[i] = np.asarray(new)

        parallel_map(work, range(0, count, size), self.blocks.threads)
        return structure.unflatten(common.get(i, leaf) for i, leaf in enumerate(leaves))

    def _step(self, block: list[Any], scratch: Any, integers: np.ndarray) -> tuple[list[Any], Any]:
        return self._program(self._shared, block, scratch, integers)


@compiled(static=(0,), donate=(2, 3))
def _on_leaves(settings: Any, shared: list[Any], chains: list[Any], scratch: Any, integers: Any) -> Any:
    """`fn` on bare leaves, since each call would pay for every node of the trees."""
    fn, of_shared, of_chains = settings
    new, scratch = fn(of_shared.unflatten(shared), of_chains.unflatten(chains), scratch, integers)
    return jax.tree.leaves(new), scratch


def _columns(array: np.ndarray, first: int, count: int) -> np.ndarray:
    """The last block is filled up with copies of its last chain."""
    part = array[..., first : first + count]
    return part if part.shape[-1] == count else array.take(np.arange(first, first + count), -1, mode="clip")


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A NumPy array that JAX can read on a CPU without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
