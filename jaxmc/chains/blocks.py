"""Cutting the chains into blocks that fit a core's cache and keep every core busy."""

import dataclasses
import math
import os

import jax

from jaxmc.chains.job import Job
from jaxmc.core.traced import is_function
from jaxmc.kernels.base import Kernel

_LANES = 16  # of the widest vector, and of a cache line
_LEAST, _PLENTY = 64, 128  # chains in a block: worth a thread, and enough to hide the cost of starting each operation
_CACHED, _IN_FLIGHT = 2**15, 2**26  # entries: of a block's positions, and of the widest arrays of all threads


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
        if not kernel.separable or any(function.program.census.calls_out for function in functions):
            return Blocks(lanes, 1, False)
        largest = max(min(_CACHED // job.model.space.layout.size, tile), _PLENTY)
        threads = max(min(cores, lanes // _LEAST, _IN_FLIGHT // (job.model.width * min(largest, tile))), 1)
        count = -(-lanes // (largest * threads)) * threads
        unit = math.lcm(
            _LANES, 2 * job.plan.needs.company
        )  # noise is drawn in pairs, and chains that interact stay together
        size = min(-(-lanes // (count * unit)) * unit, lanes)
        threads = min(threads, -(-lanes // size))
        return Blocks(size, threads, threads == cores)

    @property
    def ring_width(self) -> int:
        """Rows that are an odd number of cache lines apart do not evict each other when they are read across."""
        return self.size | _LANES if self.size >= _LEAST else self.size


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
