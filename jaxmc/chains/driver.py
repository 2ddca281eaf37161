"""Taking a job through its stages: whole under a trace, and otherwise in chunks that can be saved."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxmc.chains.burn_in import BurnIn
from jaxmc.chains.checkpoint import Checkpoint
from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.pacing import Pacer
from jaxmc.chains.pilots import Pilots, begin, tune
from jaxmc.chains.shelf import Shelf, fill, laps, ring_room
from jaxmc.chains.starts import Starts
from jaxmc.chains.stores import by_chain
from jaxmc.chains.stretch import DRAWS, Chains, Clock, prepare, proceed
from jaxmc.chains.verdict import judge
from jaxmc.core.compiled import platform
from jaxmc.kernels.base import Kernel


@dataclasses.dataclass
class Traceable:
    """Each stage as one loop, for use inside `jit` or `vmap`."""

    job: Job
    words: jax.Array
    num_draws: int

    def begin(self, kernel: Kernel, starts: Starts, times: Any) -> Any:
        return begin(self.job, kernel, starts, self.words, times)

    def prepare(self, kernel: Kernel, state: Any, calibration: Any, refresh: bool) -> tuple[Chains, Any]:
        """The chains and the store that `burn_in` and `draw` take."""
        return prepare(self.job, kernel, state, calibration, refresh, self._block, self._room)[:2]

    def tune(self, pilots: Pilots) -> Pilots:
        return tune(self.job, pilots, self.words, np.int32(2**30))

    def burn_in(
        self, kernel: Kernel, chains: Chains, store: Any, burn: BurnIn, *bounds: Any
    ) -> tuple[Chains, Any, BurnIn]:
        def one_round(carry: tuple[Chains, BurnIn]) -> tuple[Chains, BurnIn]:
            chains, burn = carry
            # Without the store: under vmap, a loop whose length varies would copy it at every step.
            chains = proceed(self.job, kernel, chains, None, self.words, burn.clock, burn.clock.length)[0]
            return chains, burn.after(self.job.plan, judge(self.job, kernel, chains, burn.clock)[0], *bounds)

        chains, burn = jax.lax.while_loop(lambda carry: ~carry[1].over, one_round, (chains, burn))
        return chains, store, burn

    def draw(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock) -> tuple[Chains, Any]:
        """The chains at the end, and the packs of their draws or their running moments."""
        if self._shelved:
            return fill(self.job, kernel, chains, store, self.words, clock, self.num_draws)
        chains, store = proceed(self.job, kernel, chains, store, self.words, clock, clock.length)
        return chains, store if self.job.streaming else by_chain(store, self.job.plan.mesh)

    @property
    def _block(self) -> int:
        """The chains that proceed at once."""
        return self.job.plan.lanes

    @property
    def _on_host(self) -> bool:
        return self.job.plan.mesh is None and platform(self.job) == "cpu"

    @property
    def _shelved(self) -> bool:
        """Whether draws pass through a ring."""
        many = self.num_draws > ring_room(self.job, self._block, self.num_draws)[0]
        return not self.job.streaming and self._on_host and many

    @property
    def _room(self) -> tuple[int, int] | None:
        """The draws and the columns of the store, unless it keeps moments."""
        if self._shelved:
            return ring_room(self.job, self._block, self.num_draws)
        return None if self.job.streaming else (self.num_draws, self._block)


@dataclasses.dataclass
class Chunked(Traceable):
    """The same steps, with the host in between."""

    pacer: Pacer
    checkpoint: Checkpoint | None = None

    @property
    def _shelved(self) -> bool:
        return not self.job.streaming and (self._on_host or self.checkpoint is not None)

    def tune(self, pilots: Any) -> Pilots:
        pilots = self._recall("pilots", pilots)
        while (step := int(pilots.schedule.step)) < int(pilots.schedule.search_end) + int(pilots.schedule.refinement):
            pilots = self.pacer.chunk(
                "tuning", functools.partial(tune, self.job, pilots, self.words, np.int32(self.pacer.budget))
            )
            self.pacer.did(int(pilots.schedule.step) - step, int(pilots.schedule.step), None)
            self._save({"pilots": pilots})
        self._hold("pilots", pilots)
        self.pacer.budget = max(self.pacer.budget * self.job.plan.pilots // self.job.plan.lanes, 1)
        return pilots

    def burn_in(
        self, kernel: Kernel, chains: Chains, store: Any, burn: BurnIn, *bounds: Any
    ) -> tuple[Chains, Any, BurnIn]:
        chains, burn = self._recall("chains", chains), to_host(self._recall("burn_in", burn))
        while not burn.over:
            # Burn-in writes to the store too, so as to share the compiled loop of the draws, which overwrite it.
            chains, store, clock = self._chunk("burn-in", kernel, chains, store, burn.clock, None)
            burn = dataclasses.replace(burn, clock=clock)
            if clock.step == clock.length:
                verdict = judge(self.job, kernel, chains, clock)[0]
                burn = burn.after(self.job.plan, verdict, *bounds)
            self._save({"chains": chains, "burn_in": burn})
        self._hold("burn_in", burn)
        return chains, store, burn

    def draw(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock) -> tuple[Chains, Any]:
        shelf = Shelf(self.job, self.num_draws) if self._shelved else None
        if self.checkpoint is not None and self.checkpoint.has("clock"):
            chains, clock = self._recall("chains", chains), self._recall("clock", clock)
            if shelf is None:
                store = self._recall("moments", store)
            else:
                self.checkpoint.restock(shelf, clock.kept)
        while clock.step < clock.length:
            chains, store, clock = self._chunk("sampling", kernel, chains, store, clock, shelf)
            parts = {"chains": chains, "clock": clock} | ({"moments": store} if self.job.streaming else {})
            self._save(parts, shelf, clock.step == clock.length)
        if shelf is not None:
            return chains, shelf.gathered()
        return chains, store if self.job.streaming else by_chain(store, self.job.plan.mesh)

    def _chunk(self, stage: str, kernel: Kernel, chains: Chains, store: Any, clock: Clock, shelf: Shelf | None) -> Any:
        until = min(int(clock.step) + self.pacer.budget, int(clock.length))
        chains, store = self.pacer.chunk(stage, lambda: self._advance(kernel, chains, store, clock, until, shelf))
        done, total = (until, int(clock.length)) if clock.stream == DRAWS else (clock.origin + until, None)
        self.pacer.did(int(until - clock.step), int(done), total)
        return chains, store, dataclasses.replace(clock, step=np.int32(until))

    def _advance(
        self, kernel: Kernel, chains: Chains, store: Any, clock: Clock, until: int, shelf: Shelf | None
    ) -> Any:
        for start, end in laps(clock, until, None if shelf is None else store):
            chains, store = proceed(self.job, kernel, chains, store, self.words, start, end)
            if shelf is not None:
                shelf.put(store, start, end, slice(None))
        return chains, store

    def _recall(self, name: str, fresh: Any) -> Any:
        return fresh if self.checkpoint is None else self.checkpoint.recall(name, fresh)

    def _hold(self, name: str, tree: Any) -> None:
        if self.checkpoint is not None:
            self.checkpoint.hold(name, tree)

    def _save(self, parts: dict[str, Any], shelf: Shelf | None = None, now: Any = False) -> None:
        if (checkpoint := self.checkpoint) is not None:
            self.pacer.save(lambda: checkpoint.save(parts, shelf), bool(now))
