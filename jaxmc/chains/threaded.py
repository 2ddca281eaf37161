"""The driver for a CPU, which keeps all its cores busy: with compiling at first, and then with blocks of chains."""

import dataclasses
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmc.chains.crew import Crew
from jaxmc.chains.devices import host_array
from jaxmc.chains.driver import Chunked
from jaxmc.chains.job import Job
from jaxmc.chains.pilots import Pilots, begin, release, tune
from jaxmc.chains.shelf import Shelf
from jaxmc.chains.starts import Starts
from jaxmc.chains.stretch import Chains, Clock, prepare
from jaxmc.chains.verdict import inspect
from jaxmc.core.compiled import platform
from jaxmc.kernels.base import Kernel

_VISITS = 50  # blocks to a thread, beyond which chunks last longer, since each visit costs a copy of the block


class Threaded(Chunked):
    _foreseen: Any = None  # on a first call: the shapes of the frozen kernel, its crew, and those of the chains

    @staticmethod
    def suits(job: Job, inputs: Any) -> bool:
        """Not for data that are spread over devices, whose collectives two threads could enter in different orders."""
        arrays = [x for x in jax.tree.leaves((job, inputs)) if isinstance(x, jax.Array)]
        one_device = job.plan.mesh is None and all(x.sharding.num_devices == 1 for x in arrays)
        return one_device and platform(arrays) == "cpu" and not jax.config.jax_disable_jit

    @property
    def _shelved(self) -> bool:
        return not self.job.streaming

    def begin(self, kernel: Kernel, starts: Starts, times: Any) -> Any:
        """On a first call, later stages are traced while earlier ones compile. The slow ones wait for a sound start."""
        inputs = self.job, kernel, starts, self.words, times
        if begin.is_new(*inputs):
            with ThreadPoolExecutor() as pool:
                self._foreseen = self._foresee(pool, begin.ahead(pool, *inputs)[0])
        return super().begin(kernel, starts, times)

    def tune(self, pilots: Any) -> Pilots:
        if self._foreseen is not None:
            kernel, crew, (chains, store) = self._foreseen
            with ThreadPoolExecutor() as pool:
                crew.ahead(pool, chains, store)
                tune.ahead(pool, self.job, pilots, self.words, np.int32(0))
                inspect.ahead(pool, self.job, kernel, chains.state)
        return super().tune(pilots)

    def prepare(self, kernel: Kernel, state: Any, calibration: Any, refresh: bool) -> tuple[Chains, Any]:
        self._crew = Crew(self.job, kernel, self.words, self.num_draws)
        blocks = self._crew.blocks
        self.pacer.stretch = max(self.job.plan.lanes / (blocks.size * blocks.threads) / _VISITS, 1)
        leaves, structure = jax.tree.flatten(prepare(self.job, kernel, state, calibration, refresh, 0, blocks.size))
        for i, leaf in enumerate(leaves):  # one at a time, so that there are never two of all
            leaves[i] = host_array(leaf.shape, leaf.dtype)
            leaves[i][...] = leaf
        chains, store = structure.unflatten(leaves)
        return chains, store if self.job.streaming else None

    def draw(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock) -> tuple[Chains, Any]:
        chains, store = super().draw(kernel, chains, store, clock)
        return dataclasses.replace(chains, state=jax.device_put(chains.state)), jax.device_put(store)

    def _advance(
        self, kernel: Kernel, chains: Chains, store: Any, clock: Clock, until: int, shelf: Shelf | None
    ) -> Any:
        return self._crew.advance(chains, store, clock, until, shelf)

    def _foresee(self, pool: Executor, pilots: Pilots) -> Any:
        kernel, state, calibration, _ = release.ahead(pool, self.job, pilots)
        crew = Crew(self.job, kernel, self.words, self.num_draws)
        return kernel, crew, prepare.ahead(pool, self.job, kernel, state, calibration, False, 0, crew.blocks.size)
