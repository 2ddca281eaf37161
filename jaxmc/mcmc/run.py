"""The result of `sample`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import Draws, unweighted_advice
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Past
from jaxmc.convergence.findings import Finding, Findings, Kind
from jaxmc.convergence.remedy import advice
from jaxmc.core.derivatives import refuse_gradient
from jaxmc.core.devices import to_device, to_host
from jaxmc.core.layout import Layout
from jaxmc.core.tree import PyTree, each_result, nan_where, pytree, static
from jaxmc.estimate import Estimate, Terms, reported
from jaxmc.kernels.base import NO_GRADIENT, Kernel
from jaxmc.kernels.jumping import without_jumps
from jaxmc.kernels.tempering import FixedTempering
from jaxmc.mcmc import ladder
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.rungs import NO_SCORE, RungResults
from jaxmc.mcmc.storage import Moments, RunningMoments
from jaxmc.mcmc.summary import Summary, list_modes, summarize
from jaxmc.mcmc.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ADVICE = unweighted_advice("The chains did not converge: run.problems says why.")


@pytree
class History:
    """What a run carries over from its warm-up, and into `resume`."""

    key_bits: jax.Array
    warmup: Past
    steps: Any  # since the warm-up
    calibration: Any
    findings: Findings
    thin: int = static()
    undispersed: tuple[str, ...] = static()  # the leaves that had the same start in every chain
    standardize: bool = static()

    def after(self, steps: Any, wrong: Any) -> "History":
        broken = dataclasses.replace(self.findings["broken"], found=self.findings["broken"].found | wrong)
        return dataclasses.replace(self, steps=self.steps + steps, findings=self.findings | {"broken": broken})


@pytree
class Run:
    """Draws, the verdict on them, and estimates from them. It is a pytree, so `jit` and `vmap` can return it.

    Attributes:
        converged: false for anything that makes the draws untrustworthy. `problems` says what.
        acceptance_rate: over every transition after the warm-up, and for Gibbs by block.
        chain_rates: each chain's rate of acceptance, and of divergence if the kernel can diverge.
        kernel: as the warm-up left it.
        last_position: of every chain, on a leading axis, with gradients stopped.

    >>> run = jaxmc.sample(key, lambda x: -x**2 / 2, 0.0)
    >>> run.draws.shape, run.problems, round(float(run.expectation(jnp.square).value))
    ((1024, 100), {}, 1)
    """

    converged: jax.Array
    acceptance_rate: Any
    chain_rates: dict[str, jax.Array]
    kernel: Kernel
    last_position: PyTree
    job: Job
    causes: Any  # zero, but it responds to everything that the chains depend on
    state: Any
    store: Any  # the packs of draws, or `RunningMoments`
    rung_store: Any  # if tempered: the `Bridges`, and the store of the hot rungs if they are kept
    findings: Findings
    mode_shares: Any  # as in `Verdict`
    history: History
    num_draws: int = static()

    @staticmethod
    def of(
        job: Job,
        causes: Any,
        kernel: Kernel,
        state: Any,
        store: Any,
        rung_store: Any,
        last: PyTree,
        verdict: Verdict,
        history: History,
        num_draws: int,
        device: Any,
    ) -> "Run":
        broken = verdict.findings["broken"].found | history.findings["broken"].found
        findings, rates = verdict.findings | history.findings | {"broken": Finding.of(broken)}, verdict.chain_rates
        if job.plan.padded_chains > job.plan.num_chains:
            last, rates = jax.tree.map(lambda x: x[: job.plan.num_chains], (last, rates))
            if not job.streaming:
                store, hot = jax.tree.map(lambda x: x[: job.plan.num_chains], (store, rung_store and rung_store[1]))
                rung_store = rung_store and (rung_store[0], hot)
        if is_traced(broken):
            store, last = nan_where(broken, (store, last))
        results = ~CHECKS.any_found(findings, Kind.PROBLEM), verdict.acceptance_rate, rates, state, store, last
        (converged, rate, rates, state, store, last), rung_store = to_device((results, rung_store), device)
        return Run(
            converged,
            rate,
            rates,
            kernel,
            last,
            job,
            causes,
            state,
            store,
            rung_store,
            findings,
            verdict.mode_shares,
            history,
            num_draws,
        )

    @property
    def num_warmup(self) -> Any:
        """The steps of tuning and burn-in that were used."""
        return self.history.warmup.age

    @property
    def groups(self) -> np.ndarray | None:
        """For each chain, the group with which it shared a start. None if they shared none."""
        plan = self.job.plan
        return np.arange(plan.num_chains) % plan.num_groups if plan.num_groups else None

    @property
    def draws(self) -> PyTree:
        """The position, or what was recorded, with leaves shaped `(chain, draw, ...)`."""
        if is_traced(self.packs):
            return refuse_gradient(self.job.layout.unpack(self.packs), self.causes, NO_GRADIENT)
        return refuse_gradient(jax.tree.map(lambda x: x, self._unpacked), self.causes, NO_GRADIENT)

    def expectation(self, f: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """The mean of `f(position)`, or of the position. It is differentiable to any order in the target and in `f`."""
        if self.job.streaming and f is None:
            return self.moments.mean
        estimate = self._each(
            lambda run: run._guarded(run._as_draws().expectation(f, run.converged, _ADVICE, record=run.job.record))
        )
        return reported(estimate, "source")

    @property
    def log_normalizer_change(self) -> jax.Array:
        """Zero, with the derivatives of the log of the target's normalising constant."""
        return self.log_normalizer_estimate.value

    @property
    def log_normalizer_estimate(self) -> Estimate:
        """`log_normalizer_change` as an `Estimate`, to which `jaxmc.gradient` gives error bars."""
        return self._each(
            lambda run: run._guarded(Estimate.of(run._as_draws().log_normalizer(), run.converged, _ADVICE))
        )

    @property
    def moments(self) -> Moments:
        """The mean and variance that `record=jaxmc.moments(f)` kept."""
        if not self.job.streaming:
            raise ValueError("This run stored draws, not moments: use run.expectation(f).")
        record = self.job.record
        varying = () if record is None else record.varying
        moments = self._each(lambda run: run._guarded(run._moments(run.job.layout, varying)))
        reported(moments.mean, "source")
        return moments

    @property
    def rungs(self) -> RungResults:
        """Of `parallel_tempering`: the `betas`, `swap_rates`, `log_normalizers` and `expectation(f)`, coldest first."""
        if (live := self.job.ladder) is None:
            raise ValueError("This run has no rungs: its kernel is not a jaxmc.parallel_tempering.")
        if not isinstance(live, FixedTempering):  # its ladder is held where the warm-up left it
            tuned: Any = without_jumps(self.kernel)
            reference = dataclasses.replace(tuned.reference, prior=live.reference.prior)
            live = live._with(betas=tuned.betas, reference=reference)
        (bridges, hot), broken = self.rung_store, self.findings["broken"].found
        sound = self.converged & ~self.findings["rungs" if live.rungs_matter else "hot_rungs"].found
        return RungResults(self.job, live, bridges, self.store, hot, sound, broken, self.causes, self.num_draws)

    @property
    def problems(self) -> dict[str, str]:
        """Why `converged` is false: a sentence, with what to do, under the name of each check that failed."""
        return self._say(Kind.PROBLEM)

    def summary(self) -> Summary:
        """A table of each entry's mean, sd, quantiles, error bar, ESS and R-hat, and then any modes and problems."""
        problems, notes = list(self.problems.values()), list(self._say(Kind.NOTE).values())
        if (latents := getattr(self.kernel, "latents", None)) is not None and (
            members := to_host(latents).members
        ).any():
            leaves = dict.fromkeys(map(self.job.model.space.leaf_of, np.flatnonzero(members).tolist()))
            notes.append(
                f"The warm-up found a hierarchy, and the chains moved {members.sum():,} latents, in "
                f"{', '.join(map(repr, list(leaves)[:10]))}, in standard units. standardize=False switches that off."
            )
        if self.history.undispersed:
            names = ", ".join(f"'{name}'" for name in self.history.undispersed[:10])
            notes.append(
                f"Every chain started {names} at one value. To look for other modes, give init as a function of a key."
            )
        kept = self._moments(self.job.layout.real) if self.job.streaming else self.packs
        modes = list_modes(self.job, self.kernel, self.mode_shares)
        return summarize(self.job, kept, self.num_draws, int(self.num_warmup), problems, notes, modes)

    def to_arviz(self) -> Any:
        """The draws and their statistics, as ArviZ's `DataTree`."""
        from jaxmc.interop.arviz import to_arviz

        return to_arviz(self._single("to_arviz"))

    def plot(self, kind: str = "overview", names: Any = None) -> "Figure":
        """The "overview", "trace", "marginal", "pairs" or "convergence" of the entries or leaves `names`."""
        from jaxmc.interop.plots import plot_run

        return plot_run(self._single("plot"), kind, names)

    def __repr__(self) -> str:
        return f"Run({self.job.plan.num_chains} chains, {self.num_draws} draws, converged={self.converged})"

    @property
    def packs(self) -> tuple[jax.Array, ...]:
        """The draws as they are stored: a `(chain, draw, entry)` array for each dtype."""
        if self.job.streaming:
            raise ValueError(
                "This run kept only moments, and has no draws: read run.moments, or put f into jaxmc.moments(f)."
            )
        return self.store

    @functools.cached_property
    def _unpacked(self) -> PyTree:
        with jax.ensure_compile_time_eval():
            return (_unpack if len(self.job.layout.names) > 1 else _unpack.fn)(self.packs, self.job.layout)

    @property
    def _differentiable(self) -> bool:
        return self.job.record is None and self.job.model.density is not None and not self.job.streaming

    def _as_draws(self) -> Draws:
        model, plan = self.job.model if self._differentiable else None, self.job.plan
        return Draws(
            self.packs, None, model, self.findings["broken"].found, self.job.layout, plan.replicates, plan.batches
        )

    def _moments(self, layout: Layout, varying: tuple[bool, ...] = ()) -> Moments:
        terms = _moment_terms(self.store, self.job, layout, self.num_draws)
        return Moments(*(Estimate.of(x, self.converged, _ADVICE, varying) for x in terms))

    def _guarded(self, result: Any) -> Any:
        return result if self._differentiable else refuse_gradient(result, self.causes, NO_SCORE)

    def _each(self, fn: Callable[["Run"], Any]) -> Any:
        return each_result(fn, self, self.converged)

    def _single(self, what: str) -> "Run":
        if is_traced(self.converged) or np.ndim(self.converged):
            raise ValueError(
                f"{what} needs one finished run, outside jit. Take one from vmap with jax.tree.map(lambda x: x[i], "
                "run)."
            )
        return self

    def _say(self, kind: Kind) -> dict[str, str]:
        job = self.job
        labels: dict[str, Callable[[int], str]] = {
            "rows": job.monitored.label,
            "coordinate": job.monitored_position.label,
            "rung": functools.partial(ladder.label, job),
            "leaf": lambda i: f"'{job.model.space.layout.names[i]}'",
        }
        findings = self._single("A report").findings
        return CHECKS.sentences(
            findings, kind, labels, advice(self.kernel, self.num_warmup > 0, self.history.standardize)
        )


@compiled(quick=True, static=(1,))
def _unpack(packs: tuple[jax.Array, ...], layout: Layout) -> PyTree:
    return layout.unpack(packs)


@compiled(quick=True, static=(2, 3))
def _moment_terms(store: RunningMoments, job: Job, layout: Layout, num_draws: int) -> tuple[Terms, Terms]:
    return store.terms(job, layout, num_draws)
