"""Cutting the chains into blocks that fit a core's cache and keep every core busy."""

import dataclasses
import math
import os

from jaxmc.chains.job import Job
from jaxmc.core.fusion import VECTOR

_LEAST, _PLENTY = 64, 128  # chains in a block: worth a thread, and enough to hide the cost of starting each operation
_CACHED, _IN_FLIGHT = 2**15, 2**26  # entries: of a block's positions, and of the widest arrays of all threads


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The chains, `size` at a time on `threads`. If those are `all_cores`, XLA is to start none of its own."""

    size: int
    threads: int
    all_cores: bool

    @staticmethod
    def of(job: Job) -> "Blocks":
        lanes, cores, tile = job.plan.lanes, count_cores(), job.model.tiling.size or job.plan.lanes
        largest = max(min(_CACHED // job.model.space.layout.size, tile), _PLENTY)
        affordable = _IN_FLIGHT // (job.model.width * min(largest, tile))
        threads = max(min(cores, lanes // _LEAST, affordable), 1)
        # As many blocks for each thread, of whole vectors and of an even number of whole ensembles: noise is in pairs.
        count, unit = math.ceil(lanes / (largest * threads)) * threads, math.lcm(VECTOR, 2 * job.plan.needs.company)
        size = min(math.ceil(lanes / (count * unit)) * unit, lanes)
        threads = min(threads, math.ceil(lanes / size))
        return Blocks(size, threads, threads == cores)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
