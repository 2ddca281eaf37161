"""Cutting the chains into blocks that fit a core's cache and keep every core busy."""

import dataclasses
import math

from jaxmc.chains.job import Job
from jaxmc.core.bits import QUARTET, grain
from jaxmc.core.machine import count_cores
from jaxmc.core.tiles import power_of_two

_LEAST, _PLENTY = 64, 128  # chains in a block: worth a thread, and enough to hide the cost of starting each operation
_CACHED, _IN_FLIGHT = 2**15, 2**26  # entries: of a block's positions, and of the widest arrays of all threads
_SPARE = 2**13  # entries of all positions for each core, from which it gets a second thread


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The chains, `size` at a time on `threads`. If those fill `all_cores`, XLA is to start none of its own.

    XLA hands each call to a thread of its own and back. A second thread for each core works through those gaps.
    """

    size: int
    threads: int
    all_cores: bool

    @staticmethod
    def of(job: Job) -> "Blocks":
        lanes, entries, cores = job.plan.lanes, job.model.space.layout.size, count_cores()
        tile = job.model.tiling.size or lanes
        largest = max(min(power_of_two(_CACHED // entries), tile), _PLENTY)
        affordable = _IN_FLIGHT // (job.model.width * min(largest, tile))
        wanted = 2 * cores if cores > 1 and min(lanes * entries / _SPARE, lanes / (2 * _PLENTY)) >= cores else cores
        threads = max(min(wanted, lanes // _LEAST, affordable), 1)
        # As many blocks for each thread, of whole vectors and whole ensembles. Each half of these has whole quartets.
        count = math.ceil(lanes / (largest * threads)) * threads
        company = job.plan.needs.company
        unit = math.lcm(grain(lanes / count), company * QUARTET // math.gcd(QUARTET, company // 2, company))
        size = min(math.ceil(lanes / (count * unit)) * unit, lanes)
        threads = min(threads, math.ceil(lanes / size))
        return Blocks(size, threads, threads >= cores)
