"""The two ways to run a stage: as one loop under a trace, or in chunks with the host in between."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.checkpoint.checkpoint import Checkpoint
from jaxmc.core.devices import to_host
from jaxmc.core.latents import Latents
from jaxmc.core.tree import PyTree, only_if, where
from jaxmc.kernels.adaptive import Warmup
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hmc_warmup import HMCWarmup
from jaxmc.mcmc import host_tuning, loop, populations, standardize, tempered, warmup
from jaxmc.mcmc.blocks import OneBlock, advance_blocks, in_blocks
from jaxmc.mcmc.cases import cases
from jaxmc.mcmc.draw_buffer import HostDraws, advance_and_gather, buffer_shape
from jaxmc.mcmc.execution import Execution
from jaxmc.mcmc.fixed_chunks import FixedChunks
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import Chains, Segment
from jaxmc.mcmc.progress import Pacer
from jaxmc.mcmc.size import Goal
from jaxmc.mcmc.survey import survey
from jaxmc.mcmc.warmup import Pilots, Weighed

Packs = tuple[jax.Array, ...] | None  # of the draws, unless only moments are kept
_NEVER = np.int32(2**30)
_USUAL_BURN_IN = 12  # steps
_MANY_BLOCKS = 50  # for one thread, beyond which chunks last longer, since each visit to a block costs a copy of it


class Extras(NamedTuple):
    """What a warm-up may do besides tuning."""

    standardize: bool
    jump: bool  # send scouts, and tune pilots in each mode
    search_from: PyTree  # if it searches for modes that tempering misses, the starts; otherwise None


@dataclasses.dataclass
class TracedDriver:
    """For use inside `jit` or `vmap`."""

    job: Job
    key_bits: jax.Array
    num_draws: int
    execution: Execution
    goal: Goal | None

    def tune(self, kernel: Any, pilots: Pilots, times: Any, may: Extras) -> tuple[Pilots, Weighed | None]:
        """The tuned pilots, and what takes their place if modes were weighed. The `kernel` is the untuned one."""
        job, key_bits = self.job, self.key_bits
        if may.standardize:
            idle = dataclasses.replace(kernel, latents=Latents.none(kernel.dimension, job.model.space.dtype))
            state = dataclasses.replace(pilots.state, own=pilots.state.coordinates)
            pilots = Pilots(idle.begin_tuning(job.plan.num_pilots), state, pilots.schedule)

        def tune(pilots: Pilots, first: Any) -> Pilots:
            if may.standardize:
                return self._tune_and_standardize(kernel, pilots, times, first)
            return warmup.tune(job, pilots, key_bits, _NEVER, np.True_)

        if not may.jump:
            pilots = tune(pilots, True)
            return pilots, tempered.weigh(
                job, pilots, may.search_from, key_bits
            ) if may.search_from is not None else None

        def begin(pilots: Pilots) -> tuple[Pilots, populations.Populations]:
            return pilots, populations.begin(job, pilots, survey(job, pilots))

        def turn(carry: Any) -> Any:  # one loop for the first pilots and each mode's, so that `tune` is compiled once
            _, first, pilots, surveyed = carry
            pilots = tune(pilots, first)
            original, found = only_if(first, lambda _: begin(pilots), surveyed)
            found, pilots, more = populations.add(job, found, pilots, first, times)
            return more, False, pilots, (original, found)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(begin, pilots))
        pilots, found = jax.lax.while_loop(lambda carry: carry[0], turn, (True, True, pilots, nothing))[-1]
        return pilots, populations.weigh(job, found, pilots, times)

    def _tune_and_standardize(self, kernel: Any, pilots: Pilots, times: Any, looking: Any) -> Pilots:
        """If `looking`, each search is followed by a look for latents."""
        job, latest = self.job, standardize.latest(times)

        def look(carry: tuple[Any, Any]) -> tuple[Any, Pilots]:
            pilots = carry[1]
            latents, state = standardize.examine(job.model, pilots.state.own)
            again = standardize.start_again(job, kernel, latents, state, pilots.schedule, times)
            return latents.found.depth > 0, where(latents.found.depth > 0, again, pilots)

        def turn(carry: Any) -> Any:  # one loop for the searches and the refinement, so that `tune` is compiled once
            _, searching, pilots = carry
            pilots = warmup.tune(job, pilots, self.key_bits, jnp.where(searching, latest, _NEVER), ~searching)
            tuned: Any = pilots.kernel.kernel if isinstance(pilots.kernel, Warmup) else pilots.kernel
            latents = tuned.latents
            due = searching & ((latents.found.depth == 0) | standardize.is_stale(latents, pilots, times))
            return searching, *only_if(due, look, (False, pilots))

        return jax.lax.while_loop(lambda carry: carry[0], turn, (True, looking, pilots))[-1]

    def allocate(self, kernel: Kernel, state: Any, calibration: Any) -> Chains:
        """The chains that the methods below take. From here on, the kernel is fixed."""
        whole = self.num_draws, self.job.plan.padded_chains
        small = buffer_shape(self.job, self.job.plan.padded_chains, self.num_draws)
        shape = small if self.execution.one_cpu and small[0] < self.num_draws else whole
        self.kernel, (chains, self._buffer) = kernel, loop.allocate(self.job, kernel, state, calibration, shape)
        return chains

    def burn_in(self, one_round: Callable[[Chains, Any], tuple[Chains, Any]], chains: Chains, burn: Any) -> Any:
        """The chains and `burn`, after calling `one_round` until `burn.over`."""
        return jax.lax.while_loop(lambda carry: ~carry[1].over, lambda carry: one_round(*carry), (chains, burn))

    def discard(self, chains: Chains, burn: Any) -> Chains:
        """The chains after `burn.segment`. It gets no store, which under `vmap` would be copied at every step."""
        return loop.discard(self.job, self.kernel, chains, self.key_bits, burn.segment, burn.segment.length)

    def draw(self, chains: Chains, segment: Segment) -> tuple[Chains, Packs]:
        job, kernel, buffer = self.job, self.kernel, self._buffer
        if buffer is not None and buffer.capacity < self.num_draws:
            return advance_and_gather(job, kernel, chains, buffer, self.key_bits, segment, self.num_draws)
        if self.execution.platform == "cpu":  # which gains nothing from known lengths, and would compile more
            chains, buffer = loop.advance(job, kernel, chains, buffer, self.key_bits, segment, segment.length)
        else:
            lengths = int(segment.length), int(segment.thin), int(segment.stride)

            def draw_with(kernel: Kernel, carry: Any) -> Any:
                return loop.advance_by(job, kernel, carry[0], carry[1], self.key_bits, segment, *lengths)

            for holds, known in cases(job, kernel):
                chains, buffer = only_if(holds, functools.partial(draw_with, known), (chains, buffer))
        return chains, None if buffer is None else buffer.by_chain(self.execution.mesh)


@dataclasses.dataclass
class HostDriver:
    """The same methods, for a direct call. Between chunks it shows progress, saves, and can be interrupted."""

    job: Job
    key_bits: jax.Array
    num_draws: int  # which grows until the `goal` is met
    thin: int
    execution: Execution
    goal: Goal | None
    pacer: Pacer
    checkpoint: Checkpoint | None = None

    def tune(self, kernel: Any, pilots: Pilots, times: Any, may: Extras) -> tuple[Pilots, Weighed | None]:
        if may.standardize:
            pilots = self._tune_and_standardize(kernel, pilots, times)
        else:
            pilots = self._tune("pilots", self._restore("pilots", pilots), _NEVER, np.True_)
        weighed = self._weigh(pilots, times, may) if may.jump or may.search_from is not None else None
        self.pacer.budget = max(self.pacer.budget * self.job.plan.num_pilots // self.job.plan.padded_chains, 1)
        return pilots, None if weighed is None else weighed.settled()

    def _weigh(self, pilots: Pilots, times: Any, may: Extras) -> Weighed | None:
        """Only the result is saved. Chains that were saved without one go on without one."""
        job, key_bits = self.job, self.key_bits

        def example(pilots: Pilots) -> Weighed | None:
            if not may.jump:
                return tempered.weigh(job, pilots, may.search_from, key_bits)
            return populations.weigh(job, populations.begin(job, pilots, survey(job, pilots)), pilots, times)

        if self.checkpoint is not None and self.checkpoint.has("chains"):
            if not self.checkpoint.has("modes"):
                return None
            return self._restore("modes", jax.eval_shape(example, pilots))
        if not may.jump:
            weighed = tempered.weigh(job, pilots, may.search_from, key_bits)
        elif (surveyed := survey(job, pilots, self._in_numpy(pilots))).unfinished:
            found, sent, more = populations.add(job, populations.begin(job, pilots, surveyed), pilots, np.True_, times)
            while more:
                found, sent, more = populations.add(
                    job, found, self._tune(None, sent, _NEVER, np.True_), np.False_, times
                )
            weighed = populations.weigh(job, found, pilots, times)
        else:
            weighed = None
        self._stage_ended(modes=weighed)
        return weighed

    def _tune_and_standardize(self, kernel: Any, pilots: Any, times: Any) -> Pilots:
        job, latest, part = self.job, standardize.latest(times), "pilots"

        def search(latents: Latents, state: Any, saved: bool) -> Any:
            again = standardize.start_again(job, kernel, latents.settled(), state, pilots.schedule, times)
            return self._tune(
                "standardized", self._restore("standardized", again) if saved else again, latest, np.False_
            )

        pilots = self._tune(part, self._restore(part, pilots), latest, np.False_)
        latents = self._restore("latents", Latents.none(kernel.dimension, job.model.space.dtype))
        if latents.found.depth:
            part, pilots = (
                "standardized",
                search(latents, dataclasses.replace(pilots.state, own=pilots.state.coordinates), True),
            )
            due = standardize.is_stale(latents, pilots, times)
        else:  # pilots that were saved later than this have looked already, or come from a version that did not
            due = int(pilots.schedule.step) == min(latest, int(pilots.schedule.search_end))
        while due:
            latents, state = standardize.examine(job.model, pilots.state.free)
            if not latents.found.depth:
                break
            self._stage_ended(latents=latents)
            part, pilots = "standardized", search(latents, state, False)
            due = standardize.is_stale(latents, pilots, times)
        return self._tune(part, pilots, _NEVER, np.True_)

    def allocate(self, kernel: Kernel, state: Any, calibration: Any) -> Chains:
        job, count = self.job, self.job.plan.padded_chains
        self.kernel, threaded = kernel, None
        if self.execution.threads:
            threaded = in_blocks(job, kernel, self.key_bits, state, calibration, self.num_draws)
        if threaded is not None:
            pool, chains = threaded
            self.pacer.patience = max(count / (pool.blocks.size * pool.blocks.threads) / _MANY_BLOCKS, 1)
            self._blocks: Any = pool
        else:
            shape = buffer_shape(job, count, self.num_draws) if self._draws_on_host else (self.num_draws, count)
            chains, buffer = loop.allocate(job, kernel, state, calibration, shape)
            if self.execution.platform == "cpu":
                self._blocks = OneBlock((job, kernel, self.key_bits), buffer)
            else:
                self._blocks = FixedChunks.of(job, kernel, self.key_bits, chains, buffer)
        restored = self._restore("chains", dataclasses.replace(chains, moments=None))
        return dataclasses.replace(restored, moments=self._restore("moments", chains.moments))

    def burn_in(self, one_round: Callable[[Chains, Any], tuple[Chains, Any]], chains: Chains, burn: Any) -> Any:
        burn = self._restore("burn_in", burn)
        while not burn.over:
            chains, burn = one_round(chains, burn)
        self._stage_ended(burn_in=burn)
        return chains, burn

    def discard(self, chains: Chains, burn: Any) -> Chains:
        """On a CPU it writes to the store too, so as to share the compiled loop of the draws, which overwrite it."""
        segment = burn.segment
        while segment.step < segment.length:
            chains, segment = self._chunk("burn-in", chains, segment, None)
            saved = dataclasses.replace(chains, moments=None)
            self._save(chains=saved, burn_in=dataclasses.replace(burn, segment=segment))
        return chains

    def draw(self, chains: Chains, segment: Segment) -> tuple[Chains, Packs]:
        segment = self._restore("clock", segment)
        self.num_draws = int(segment.draws)
        draws = HostDraws(self.job, self.num_draws) if self._draws_on_host and not self.job.streaming else None
        if draws is not None and self.checkpoint is not None:
            self.checkpoint.track_draws(draws.packs, segment.kept)
        while (segment := self._extended(segment, draws)).step < segment.length:
            chains, segment = self._chunk("sampling", chains, segment, draws)
            saved, last = dataclasses.replace(chains, moments=None), bool(segment.step == segment.length)
            self._save(last, segment.kept, chains=saved, clock=segment, moments=chains.moments)
        blocks, self._blocks = self._blocks, None  # or its buffer would outlive the copy
        if self.job.streaming:
            return chains, None
        return chains, blocks.buffer.by_chain(self.execution.mesh) if draws is None else draws.gathered()

    def _extended(self, segment: Segment, draws: HostDraws | None) -> Segment:
        """A `segment` that has ended short of the goal is made longer, and so are its `draws`."""
        if self.goal is None or draws is None or segment.step < segment.length:
            return segment
        self.num_draws = self.goal.draws_needed(draws.cold)
        draws.lengthen(self.num_draws)
        return dataclasses.replace(segment, draws=np.int32(self.num_draws))

    @property
    def _draws_on_host(self) -> bool:
        """Otherwise one buffer on the device holds them all."""
        return self.execution.one_cpu or self.checkpoint is not None or self.goal is not None

    def _steps_left(self, burn_in: int) -> int:
        """Of all the chains, if the burn-in takes so many more."""
        return burn_in + self.num_draws * self.thin

    def _in_numpy(self, pilots: Pilots) -> bool:
        return isinstance(pilots.kernel, HMCWarmup) and host_tuning.suits(self.job, self.execution)

    def _tune(self, part: str | None, pilots: Any, until: Any, refine: Any) -> Any:
        """Tune in chunks, saving the pilots as that `part` of the checkpoint, if there is one."""
        step, tune = int(pilots.schedule.step), host_tuning.tune if self._in_numpy(pilots) else warmup.tune
        while to_host(pilots.schedule).goes_on(until, refine):
            stop = np.int32(min(step + self.pacer.budget, until))
            pilots = self.pacer.time("tuning", functools.partial(tune, self.job, pilots, self.key_bits, stop, refine))
            before, step = step, int(pilots.schedule.step)
            later = self._steps_left(_USUAL_BURN_IN) * self.job.plan.padded_chains // self.job.plan.num_pilots
            self.pacer.did(step - before, step, None, to_host(pilots.schedule).least_left() + later)
            if part is not None:
                self._save(**{part: pilots})
        if part is not None:
            self._stage_ended(**{part: pilots})
        return pilots

    def _chunk(self, stage: str, chains: Chains, segment: Segment, draws: HostDraws | None) -> tuple[Chains, Segment]:
        """Take the next steps of the segment: on a CPU, as many as the pacer allows."""
        if isinstance(self._blocks, FixedChunks):
            until = self._blocks.stop(segment, draws)
            advance: Callable[..., Chains] = self._blocks.advance
        else:
            until = min(int(segment.step) + self.pacer.budget, int(segment.length))
            advance = functools.partial(advance_blocks, self._blocks)
        chains = self.pacer.time(stage, functools.partial(advance, chains, segment, until, draws))
        done, total = (until, int(segment.length)) if segment.stream == loop.DRAWS else (segment.origin + until, None)
        left = int(segment.length) - until
        self.pacer.did(int(until - segment.step), int(done), total, left if total else self._steps_left(left))
        return chains, segment.at(np.int32(until))

    def _restore[T](self, name: str, fresh: T) -> T:
        return fresh if self.checkpoint is None else self.checkpoint.restore(name, fresh)

    def _stage_ended(self, **parts: Any) -> None:
        if self.checkpoint is not None:
            self.checkpoint.add_to_next_save(parts)

    def _save(self, now: bool = False, num_draws: int = 0, **parts: Any) -> None:
        if self.checkpoint is not None:
            self.pacer.save(functools.partial(self.checkpoint.save, parts, num_draws), now)


Driver = TracedDriver | HostDriver


@contextlib.contextmanager
def driving(
    job: Job,
    key_bits: jax.Array,
    num_draws: int,
    thin: int,
    execution: Execution,
    progress: bool | None,
    goal: Goal | None = None,
) -> Iterator[Driver]:
    if execution.traced:
        yield TracedDriver(job, key_bits, num_draws, execution, goal)
    else:
        there = contextlib.nullcontext() if execution.device is None else jax.default_device(execution.device)
        with there, contextlib.closing(Pacer(progress, execution.mesh)) as pacer:
            yield HostDriver(job, key_bits, num_draws, thin, execution, goal, pacer)
