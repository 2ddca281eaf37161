"""The driver for a CPU, which keeps all its cores busy: with compiling at first, and then with blocks of chains."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxmc.chains.blocks import Blocks
from jaxmc.chains.crew import Crew
from jaxmc.chains.driver import Chunked
from jaxmc.chains.job import Job
from jaxmc.chains.pilots import Pilots, begin, release, tune
from jaxmc.chains.shelf import Shelf
from jaxmc.chains.starts import Starts
from jaxmc.chains.stretch import Chains, Clock, prepare
from jaxmc.chains.verdict import examine
from jaxmc.core.compiled import compilers, platform
from jaxmc.core.primitives import THREAD_SAFE
from jaxmc.core.traced import is_function
from jaxmc.kernels.base import Kernel

_VISITS = 50  # blocks to a thread, beyond which chunks last longer, since each visit costs a copy of the block


@dataclasses.dataclass
class Threaded(Chunked):
    def __post_init__(self) -> None:
        self._blocks = Blocks.of(self.job)
        self._crew = Crew(self.job, self.words, self._blocks)
        self._shapes: tuple[Kernel, Chains, Any] | None = None  # after tuning, if `begin` was a first call

    @staticmethod
    def suits(job: Job, kernel: Kernel, inputs: Any) -> bool:
        """Not on a mesh, whose collectives two threads could enter in different orders, nor for unknown operations."""
        leaves = jax.tree.leaves((job, kernel, inputs), is_leaf=is_function)
        arrays = [x for x in jax.tree.leaves(leaves) if isinstance(x, jax.Array)]
        return (
            bool(kernel.separable)
            and platform(arrays) == "cpu"
            and job.plan.mesh is None
            and job.model.space.layout.real is job.model.space.layout
            and jax.sharding.get_abstract_mesh().empty
            and all(x.sharding.num_devices == 1 and not isinstance(x.sharding, jax.NamedSharding) for x in arrays)
            and all(x.program.census.primitives <= THREAD_SAFE for x in leaves if is_function(x))
            and not jax.config.jax_disable_jit
        )

    def begin(self, kernel: Kernel, starts: Starts, times: Any) -> Any:
        """On a first call, later stages are traced while earlier ones compile. The slow ones wait for a sound start."""
        job, inputs = self.job, (self.job, kernel, starts, self.words, times)
        if begin.is_new(*inputs):
            with compilers() as pool:
                frozen, state, calibration, _ = release.ahead(pool, job, begin.ahead(pool, *inputs)[0])
                chains, store, _ = prepare.ahead(pool, job, frozen, state, calibration, False, self._block, self._room)
            self._shapes = frozen, chains, store
        return super().begin(kernel, starts, times)

    def tune(self, pilots: Any) -> Pilots:
        if self._shapes is not None:
            frozen, chains, store = self._shapes
            with compilers() as pool:
                self._crew.ahead(pool, frozen, chains, store)
                tune.ahead(pool, self.job, pilots, self.words, np.int32(0))
                examine.ahead(pool, self.job, frozen, chains.state)
        return super().tune(pilots)

    def prepare(self, kernel: Kernel, state: Any, calibration: Any, refresh: bool) -> tuple[Chains, Any]:
        self.pacer.stretch = max(self.job.plan.lanes / (self._block * self._blocks.threads) / _VISITS, 1)
        chains, store, self._notes = prepare(self.job, kernel, state, calibration, refresh, self._block, self._room)
        return self._crew.enlist(kernel, chains, store, self._notes)

    @property
    def _block(self) -> int:
        return self._blocks.size

    def _chunk(self, stage: str, kernel: Kernel, chains: Chains, store: Any, clock: Clock, shelf: Shelf | None) -> Any:
        """Where a step always costs the same, a repeated call needs no short chunk to find its pace."""
        paces, kind = self._notes.paces if self._notes.steady else {}, (self._blocks, int(clock.thin))
        if kind in paces:
            self.pacer.fit(paces[kind])
        result = super()._chunk(stage, kernel, chains, store, clock, shelf)
        paces[kind] = self.pacer.pace
        return result

    def _advance(
        self, kernel: Kernel, chains: Chains, store: Any, clock: Clock, until: int, shelf: Shelf | None
    ) -> Any:
        return self._crew.advance(chains, store, clock, until, shelf)
