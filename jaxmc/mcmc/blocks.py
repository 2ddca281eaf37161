"""How the host driver advances the chains on a CPU: all at once, or in blocks that keep every core busy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.machine import count_cores, memory_bytes
from jaxmc._backend.thread_pool import Blocks, Step, ThreadPool, aligned_empty
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import has_chain_axis, is_key
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.draw_buffer import HostDraws, buffer_shape
from jaxmc.mcmc.execution import count_threads
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import Chains, Segment, advance, allocate
from jaxmc.mcmc.storage import DrawBuffer
from jaxmc.random.bits import QUARTET, vector_multiple

_MIN_BLOCK, _GOOD_BLOCK = 64, 128  # chains: worth a thread, and enough to hide the cost of starting each operation
_CACHED = 2**15  # entries of a block's positions, so that all that is made from them stays in a core's cache
_IN_FLIGHT = 2**26  # entries of the widest arrays of all threads together, to bound memory
_SECOND_THREAD = 2**13  # entries of all positions for each core, from which it gets a second thread


def instructions(segment: Segment, until: int, first_chain: int) -> np.ndarray:
    """The integer arguments of `advance` as one array, since a call pays for each transfer."""
    return np.array([*jax.tree.leaves(segment), until, first_chain], np.int32)


@compiled(donate=(1, 2))
def _advance(shared: Any, chains: Chains, buffer: DrawBuffer | None, integers: Any) -> tuple[Chains, Any]:
    (job, kernel, key_bits), (*segment, until, first_chain) = shared, integers
    return advance.fn(job, kernel, chains, buffer, key_bits, Segment(*segment), until, first_chain)


@dataclasses.dataclass
class OneBlock:
    """All the chains in one call, with the `map` of a `ThreadPool`."""

    shared: tuple[Job, Kernel, jax.Array]
    buffer: DrawBuffer | None

    def map(self, visit: Callable[[Step, Any, Any, slice], tuple[Any, Any]], chains: Chains) -> Chains:
        chains, self.buffer = visit(functools.partial(_advance, self.shared), chains, self.buffer, slice(0, None))
        return chains


def advance_blocks(
    blocks: OneBlock | ThreadPool, chains: Chains, segment: Segment, until: int, draws: HostDraws | None
) -> Chains:
    """The chains at the step `until`. Each block's buffer is emptied into `draws` whenever it is full."""
    thin = int(segment.thin)

    def visit(step: Step, block: Any, buffer: Any, columns: slice) -> tuple[Any, Any]:
        for start, stop in [(int(segment.step), until)] if draws is None else draws.spans(segment, until, buffer):
            block, buffer = step(block, buffer, instructions(segment.at(start), stop, columns.start))
            if draws is not None:
                draws.put(buffer, start // thin, stop // thin, columns)
        return block, buffer

    return blocks.map(visit, chains)


def in_blocks(
    job: Job, kernel: Kernel, key_bits: jax.Array, state: Any, calibration: Any, num_draws: int
) -> tuple[ThreadPool, Chains] | None:
    """A pool of threads, and the chains as its NumPy arrays. None, if a step is not known to be safe on threads."""
    if any(map(is_key, jax.tree.leaves(state))):
        return None
    blocks = choose_blocks(job)
    narrow = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], blocks.size), x.dtype), state)
    args = job, kernel, narrow, calibration, buffer_shape(job, blocks.size, num_draws)
    block, buffer = allocate.jitted(*args).eval_shape(*args)
    example, per_chain = (block, buffer, instructions(Segment.of(*[0] * 6), 0, 0)), has_chain_axis(block)
    pool = ThreadPool(_advance.fn, (job, kernel, key_bits), example, per_chain, blocks)
    if not pool.safe:
        return None

    def widened(like: Any, own: bool) -> np.ndarray:
        array = aligned_empty((*like.shape[:-1], job.plan.padded_chains) if own else like.shape, like.dtype)
        array[...] = 0
        return array

    chains = jax.tree.map(widened, block, per_chain)
    jax.tree.map(np.copyto, (chains.state, (chains.monitor.centre, chains.monitor.scale)), (state, calibration))
    return pool, chains


def choose_blocks(job: Job) -> Blocks:
    chains, entries, cores = job.plan.padded_chains, job.model.space.layout.size, count_cores()
    tile = job.model.tiling.size or chains
    largest = max(min(power_of_two(_CACHED // entries), tile), _GOOD_BLOCK)
    tapes = job.model.tape * min(largest, job.model.tiling.differentiated().size or largest)
    affordable = min(_IN_FLIGHT // (job.model.width * min(largest, tile)), memory_bytes() / max(2 * tapes, 1))
    # XLA hands each call to a thread of its own and back. A second thread for each core works through those gaps.
    plenty = cores > 1 and min(chains * entries / _SECOND_THREAD, chains / (2 * _GOOD_BLOCK)) >= cores
    threads = max(
        min(
            2 * cores if plenty else cores, max(chains // _MIN_BLOCK, count_threads(job.model, chains)), int(affordable)
        ),
        1,
    )
    # As many blocks for each thread, of whole vectors and whole ensembles. Each half of these has whole quartets.
    count, ensemble = math.ceil(chains / (largest * threads)) * threads, job.plan.ensemble_size
    unit = math.lcm(vector_multiple(chains / count), ensemble * QUARTET // math.gcd(QUARTET, ensemble // 2, ensemble))
    size = min(math.ceil(chains / (count * unit)) * unit, chains)
    threads = min(threads, math.ceil(chains / size))
    return Blocks(size, threads, threads >= cores)
