"""Taking a job through its stages: whole under a trace, and otherwise in chunks that can be saved."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxmc.chains.burn_in import BurnIn
from jaxmc.chains.checkpoint import Checkpoint
from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.pacing import Pacer
from jaxmc.chains.pilots import Pilots, tune
from jaxmc.chains.stretch import Chains, Clock, at_step, judge, proceed
from jaxmc.kernels.base import Kernel


@dataclasses.dataclass
class Traceable:
    """Each stage as one loop, for use inside `jit` or `vmap`."""

    job: Job
    words: jax.Array

    def tune(self, pilots: Pilots) -> Pilots:
        return tune(self.job, pilots, self.words, np.int32(2**30))

    def burn_in(
        self, kernel: Kernel, chains: Chains, store: Any, burn: BurnIn, *bounds: Any
    ) -> tuple[Chains, Any, BurnIn]:
        def one_round(carry: tuple[Chains, BurnIn]) -> tuple[Chains, BurnIn]:
            chains, burn = carry
            # Without the store: under vmap, a loop whose length varies would copy it at every step.
            chains = proceed(self.job, kernel, chains, None, self.words, burn.clock, burn.clock.length)[0]
            return chains, burn.after(
                self.job.plan, judge(self.job, kernel, chains, burn.clock, np.int32(0))[0], *bounds
            )

        chains, burn = jax.lax.while_loop(lambda carry: ~carry[1].over, one_round, (chains, burn))
        return chains, store, burn

    def draw(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock) -> tuple[Chains, Any]:
        return proceed(self.job, kernel, chains, store, self.words, clock, clock.length)


@dataclasses.dataclass
class Chunked(Traceable):
    """The same steps, with the host in between."""

    pacer: Pacer
    checkpoint: Checkpoint | None = None

    def tune(self, pilots: Any) -> Pilots:
        pilots = self._recall("pilots", pilots)
        while (step := int(pilots.schedule.step)) < int(pilots.schedule.search_end) + int(pilots.schedule.refinement):
            pilots = self.pacer.chunk(
                "tuning", lambda p=pilots: tune(self.job, p, self.words, np.int32(self.pacer.budget))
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
                verdict = judge(self.job, kernel, chains, clock, np.int32(0))[0]
                burn = burn.after(self.job.plan, to_host(dataclasses.replace(verdict, findings={})), *bounds)
            self._save({"chains": chains, "burn_in": burn})
        self._hold("burn_in", burn)
        return chains, store, burn

    def draw(self, kernel: Kernel, chains: Chains, store: Any, clock: Clock) -> tuple[Chains, Any]:
        if self.checkpoint is not None and self.checkpoint.has("clock"):
            chains, clock = self._recall("chains", chains), to_host(self._recall("clock", clock))
            store = self.checkpoint.recall_store(store)
        while clock.step < clock.length:
            chains, store, clock = self._chunk("sampling", kernel, chains, store, clock, int(clock.length))
            self._save(
                {"chains": chains, "clock": clock}, store, int(clock.step // clock.thin), clock.step == clock.length
            )
        return chains, store

    def _chunk(self, stage: str, kernel: Kernel, chains: Chains, store: Any, clock: Clock, total: int | None) -> Any:
        until = np.int32(min(int(clock.step) + self.pacer.budget, clock.length))
        chains, store = self.pacer.chunk(
            stage, lambda: proceed(self.job, kernel, chains, store, self.words, clock, until)
        )
        self.pacer.did(int(until - clock.step), int(until if total else clock.origin + until), total)
        return chains, store, at_step(clock, until)

    def _recall(self, name: str, fresh: Any) -> Any:
        return fresh if self.checkpoint is None else self.checkpoint.recall(name, fresh)

    def _hold(self, name: str, tree: Any) -> None:
        if self.checkpoint is not None:
            self.checkpoint.hold(name, tree)

    def _save(self, parts: dict[str, Any], store: Any = None, kept: int = 0, now: Any = False) -> None:
        if (checkpoint := self.checkpoint) is not None:
            self.pacer.save(lambda: checkpoint.save(parts, store, kept), bool(now))
