"""The result of `sample`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import in_own_precision
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import Draws, unweighted_advice
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Past
from jaxmc.convergence.findings import Finding, Findings, Kind
from jaxmc.core.derivatives import refuse_gradient
from jaxmc.core.devices import placed_like, to_device
from jaxmc.core.errors import warn
from jaxmc.core.layout import Layout
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, each_result, nan_where, pytree, static
from jaxmc.estimate import Estimate, Terms, reported
from jaxmc.kernels.base import NO_GRADIENT, Kernel
from jaxmc.kernels.jumping import without_jumps
from jaxmc.kernels.tempering import FixedTempering
from jaxmc.mcmc import stats
from jaxmc.mcmc.derived import Packs, at_draws
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.report import Report, sentences
from jaxmc.mcmc.rungs import NO_SCORE, RungResults
from jaxmc.mcmc.sites import Sites, narrowed, seeing, sites_that_fit
from jaxmc.mcmc.storage import Moments, RunningMoments
from jaxmc.mcmc.summary import Summary, summarize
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
class Precomputed:
    """All that a loaded run would need its model for, as it was worked out when the run was saved."""

    report: Report
    sites: Packs  # at every draw, if there is a view
    lp: Any
    args: tuple[Any, ...] | None  # unless they hold something that cannot be saved
    probe: Any  # values by which the model is recognised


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
    stats_store: Any  # the pack of `job.stats`
    sites: Sites
    num_draws: int = static()
    _x64: bool = static()  # whether `jax_enable_x64` was on
    precomputed: Precomputed | None = None  # if it was loaded without its model
    saved_log_likelihood: dict[str, Any] | None = None

    @staticmethod
    def of(
        job: Job,
        causes: Any,
        kernel: Kernel,
        state: Any,
        store: Any,
        rung_store: Any,
        stats_store: Any,
        sites: Sites,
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
                stores = store, rung_store and rung_store[1], stats_store
                store, hot, stats_store = jax.tree.map(lambda x: x[: job.plan.num_chains], stores)
                rung_store = rung_store and (rung_store[0], hot)
        if is_traced(broken):
            store, stats_store, last = nan_where(broken, (store, stats_store, last))
        results = ~CHECKS.any_found(findings, Kind.PROBLEM), verdict.acceptance_rate, rates, state, store, last
        results, rung_store, stats_store = to_device((results, rung_store, stats_store), device)
        converged, rate, rates, state, store, last = results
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
            stats_store,
            sites,
            num_draws,
            jax.config.jax_enable_x64,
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
    @in_own_precision
    def draws(self) -> PyTree:
        """The position, or what was recorded, with leaves shaped `(chain, draw, ...)`."""
        if is_traced((self.packs, self.sites.view)):
            return refuse_gradient(Layout.unpack(*self.shown()), self.causes, NO_GRADIENT)
        return refuse_gradient(jax.tree.map(lambda x: x, self._unpacked), self.causes, NO_GRADIENT)

    @property
    @in_own_precision
    def stats(self) -> dict[str, jax.Array]:
        """`(chain, draw)` arrays: the log-density `lp`, and where the kernel has them, `diverging` and `energy`.

        `lp` has no Jacobian. `diverging` says whether any step since the draw before diverged.
        """
        if self.job.streaming:
            raise ValueError("This run kept only moments, and has no statistics for each draw: read run.chain_rates.")
        found = stats.unpack(self.job.stats, self.stats_store)
        if "divergence_rate" not in self.chain_rates:
            found.pop("diverging", None)
        if self._differentiable:
            found["lp"] = self._at_draws(lambda run: run.job.model.density, "lp", "Keep fewer draws.")[0][..., 0]
        elif self.precomputed is not None and self.precomputed.lp is not None:
            found["lp"] = self.precomputed.lp
        return refuse_gradient(dict(sorted(found.items())), self.causes, NO_GRADIENT)

    @in_own_precision
    def expectation(self, f: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """The mean of `f(position)`, or of the position. It is differentiable to any order in the target and in `f`."""
        if self.job.streaming and f is None:
            return self.moments.mean

        def estimate(run: Run) -> Estimate:
            return run._as_draws().expectation(seeing(run.sites.view, f), run.converged, _ADVICE, record=run.job.record)

        return reported(self._each(lambda run: run._guarded(estimate(run))), "source")

    @property
    def log_normalizer_change(self) -> jax.Array:
        """Zero, with the derivatives of the log of the target's normalising constant."""
        return self.log_normalizer_estimate.value

    @property
    @in_own_precision
    def log_normalizer_estimate(self) -> Estimate:
        """`log_normalizer_change` as an `Estimate`, to which `jaxmc.gradient` gives error bars."""
        return self._each(
            lambda run: run._guarded(Estimate.of(run._as_draws().log_normalizer(), run.converged, _ADVICE))
        )

    @property
    @in_own_precision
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
        stores = bridges, self.store, hot
        return RungResults(
            self.job, live, *stores, sound, broken, self.causes, self.sites.view, self.num_draws, self._x64
        )

    @property
    def problems(self) -> dict[str, str]:
        """Why `converged` is false: a sentence, with what to do, under the name of each check that failed."""
        if self._single("A report").precomputed is not None:
            return dict(self.report.problems)
        return sentences(self, Kind.PROBLEM)

    @in_own_precision
    def summary(self, names: str | Iterable[str] | None = None) -> Summary:
        """A table of the mean, sd, quantiles, error bar, ESS and R-hat of all entries, or of the entries or leaves
        `names`, and then any modes and problems.
        """
        report, num_warmup = self.report, int(self.num_warmup)
        names = names if names is None or isinstance(names, str) else list(names)
        layout, kept = (
            (self.job.layout, self._moments(self.job.layout.real)) if self.job.streaming else self.shown(names)
        )
        chosen = None if names is None else layout.find(names)
        return summarize(self.job, layout, kept, chosen, self.num_draws, num_warmup, report)

    @in_own_precision
    def to_arviz(self, log_likelihood: Any = None, coords: Any = None, dims: Any = None, pool: bool = True) -> Any:
        """The draws, their statistics, and any pointwise log-likelihoods and observed data, for ArviZ.

        Args:
            log_likelihood: `log_likelihood(position, *args)` gives an array of terms, or a dict of them. A NumPyro or
                PyMC model has its own, which False leaves out.
            coords, dims: the labels along each dimension, and the dimensions of each variable, as ArviZ takes them.
            pool: whether the short chains that shared a start are joined into one, as ArviZ's diagnostics need.
        """
        from jaxmc.interop.arviz import to_arviz

        return to_arviz(self._single("to_arviz"), log_likelihood, coords or {}, dims or {}, pool)

    @in_own_precision
    def plot(self, kind: str = "overview", names: Any = None) -> "Figure":
        """The "overview", "trace", "marginal", "pairs" or "convergence" of the entries or leaves `names`."""
        from jaxmc.interop.plots import plot_run

        return plot_run(self._single("plot"), kind, names)

    def save(self, path: str | os.PathLike[str], log_likelihood: Any = None) -> None:
        """Write the run to a file for `jaxmc.load`. Any file at `path` is replaced only once the new one is whole.

        `log_likelihood` is as in `to_arviz`. A model's own is left out if it would not fit in memory.
        """
        from jaxmc.saving.runs import save

        save(self._single("save"), path, log_likelihood)

    def with_model(
        self,
        logdensity: Any,
        init: Any = None,
        kernel: Any = None,
        *,
        args: tuple[Any, ...] | None = None,
        constraints: PyTree = None,
        record: Any = None,
    ) -> "Run":
        """A loaded or unpickled run with its functions again, so that it can be resumed and differentiated.

        The arguments are those that `sample` had. Only the functions are needed: `logdensity`, any `record`, and a
        `kernel` that holds some of yours. They are refused unless they give the same values at a few last
        positions.
        """
        from jaxmc.saving.models import with_model

        return with_model(self, logdensity, init, kernel, args, constraints, record)

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxmc.saving.runs import pickled

        return pickled(self._single("pickle"))

    def __copy__(self, memo: Any = None) -> "Run":
        return self  # which is immutable, and would lose its model if it were copied by pickling

    __deepcopy__ = __copy__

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

    def shown(self, names: Any = None) -> tuple[Layout, Packs]:
        """The layout and the packs of `draws`, which with a model's sites are more than is stored.

        Given `names`, sites that they do not pick may be missing.
        """
        view = self.sites.view
        if view is None:
            return self.job.layout, self.packs
        if self.precomputed is not None:
            return Layout.of(view.output), self.precomputed.sites
        if names is not None:
            layout = Layout.of(view.output)
            leaves = set(layout.owners()[np.concatenate(layout.find(names))])
            return self._sites_at_draws([k for k, own in layout.numbered().items() if leaves & {*jax.tree.leaves(own)}])
        return self._sites_at_draws(self._sites_that_fit()) if is_traced((self.packs, view)) else self._all_sites

    @property
    def report(self) -> Report:
        return Report.of(self._single("A report")) if self.precomputed is None else self.precomputed.report

    def _sites_that_fit(self) -> list[str]:
        view: Any = self.sites.view
        kept = sites_that_fit(view, self.job.layout.example(), self.job.plan.num_chains * self.num_draws)
        if others := [name for name in view.output if name not in kept]:
            warn(
                f"The draws of the deterministic sites {others} would not fit in memory, so they are left out. "
                "run.expectation(f) still has them."
            )
        return kept

    def _sites_at_draws(self, names: list[str]) -> tuple[Layout, Packs]:
        view: Any = self.sites.view
        position, remedy = self.job.layout.example(), "Use run.expectation(f), or keep fewer draws."
        packs = self._at_draws(lambda run: narrowed(run.sites.view, position, names), f"The draws of {names}", remedy)
        return Layout.of({name: view.output[name] for name in names}), packs

    def _at_draws(self, function: Callable[[Any], Any], what: str, remedy: str) -> Packs:
        packs = self._each(lambda run: at_draws(function(run), run.job.layout, run.packs, what, remedy))
        return tuple(placed_like(pack, self.packs[0]) for pack in packs)

    @functools.cached_property
    def _all_sites(self) -> tuple[Layout, Packs]:
        with jax.core.eval_context():
            return self._sites_at_draws(self._sites_that_fit())

    @functools.cached_property
    def _unpacked(self) -> PyTree:
        layout, packs = self.shown()
        with jax.ensure_compile_time_eval():
            return (_unpack if len(layout.names) > 1 else _unpack.fn)(packs, layout)

    @property
    def _differentiable(self) -> bool:
        return self.job.keeps_positions and isinstance(self.job.model.density, Traced)

    def _as_draws(self) -> Draws:
        model, plan = self.job.model if self._differentiable else None, self.job.plan
        layout, packs = (self.job.layout, self.packs) if self.precomputed is None else self.shown()
        return Draws(packs, None, model, self.findings["broken"].found, layout, plan.replicates, plan.batches)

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


@compiled(quick=True, static=(1,))
def _unpack(packs: tuple[jax.Array, ...], layout: Layout) -> PyTree:
    return layout.unpack(packs)


@compiled(quick=True, static=(2, 3))
def _moment_terms(store: RunningMoments, job: Job, layout: Layout, num_draws: int) -> tuple[Terms, Terms]:
    return store.terms(job, layout, num_draws)
