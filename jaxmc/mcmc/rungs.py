"""The results of a tempered run at every temperature."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import in_own_precision, standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import Draws, unweighted_advice
from jaxmc.core.derivatives import refuse_gradient
from jaxmc.core.heat import tempered
from jaxmc.core.target import Model
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree, each_result, nan_where, pytree, repeat_chains, static
from jaxmc.estimate import Advice, Estimate, Terms, reported, standard_error
from jaxmc.kernels.reference import Reference
from jaxmc.mcmc.job import Job, Plan
from jaxmc.mcmc.ladder import Bridges
from jaxmc.mcmc.sites import seeing
from jaxmc.mcmc.storage import RunningMoments
from jaxmc.reliability import as_parts

# Two rungs overlap enough if each of Bennett's sums is worth this many draws in common, and is known to this relative
# error. The bias of its logarithm, which is half the square of that, is then a tenth of the error bar.
_LEAST_OVERLAP, _MOST_ERROR = 25, 0.2
_UNSETTLED = "The chains did not converge at every rung: run.summary() says why."
_CLOSER = "Put the betas closer together, raise num_rungs, or take more draws."
_ADVICE = Advice(
    _CLOSER,
    _CLOSER,
    _UNSETTLED,
    "Check that the log-density is finite wherever the kernel can go.",
    (("overlap", f"Some neighbouring rungs hardly overlap: see run.rungs.swap_rates. {_CLOSER}"),),
)
_NO_SLOPE = (
    "The swap rates and log_normalizers of a ladder have no derivative. That of a rung's log Z is the mean derivative "
    "of its log-density: use run.rungs.expectation(f), or for the first rung run.log_normalizer_change."
)
NO_SCORE = (
    "This run cannot be differentiated: its derivatives come from the joint log-density at the stored positions. "
    "Give sample the logdensity, leave out record=, and put the function into run.expectation(f)."
)


@pytree
class RungResults:
    """What `run.rungs` is. Every rung axis begins with the coldest, which is the target."""

    job: Job
    ladder: Any  # the tempering kernel, whose reference and betas keep their derivatives
    bridges: Bridges
    cold: Any  # the run's store
    hot: Any  # that of the other rungs, if they were kept
    sound: jax.Array
    broken: jax.Array
    causes: Any
    view: Any  # as in `Sites`
    num_draws: int = static()
    _x64: bool = static()

    @property
    def betas(self) -> jax.Array:
        return jnp.flip(self.ladder.betas, -1)

    @property
    @in_own_precision
    def swap_rates(self) -> jax.Array:
        """The probability that a swap of rungs r and r + 1 is accepted."""
        rates = each_result(lambda own: _swap_rates(own.bridges, own.job.plan, own.broken), self, self.sound)
        return refuse_gradient(rates, self.causes, _NO_SLOPE)

    @property
    @in_own_precision
    def log_normalizers(self) -> Estimate:
        """log Z(beta) - log Z(betas[0]), where Z is the integral of reference^(1 - beta) * density^beta."""

        def estimate(own: RungResults) -> Estimate:
            terms, apart = _log_normalizers(own.bridges, own.job.plan, own.broken)
            return refuse_gradient(Estimate.of(terms, own.sound, _ADVICE, overlap=apart), own.causes, _NO_SLOPE)

        return reported(each_result(estimate, self, self.sound))

    @in_own_precision
    @standard_numerics()
    def expectation(self, f: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """`run.expectation(f)` at each rung. It is differentiable in the same way, and also in given `betas`."""
        if self.hot is None:
            raise ValueError("Only the first rung was kept. Give parallel_tempering keep_rungs=True.")
        if self.job.streaming and f is not None:
            raise ValueError("This run kept only moments: call expectation(), or put f into jaxmc.moments(f).")
        return reported(each_result(lambda own: own._expectation(f), self, self.sound), "source")

    def __repr__(self) -> str:
        return f"RungResults(betas={self.betas})"

    def _expectation(self, f: Any) -> Estimate:
        job, advice = self.job, unweighted_advice(_UNSETTLED)
        differentiable = job.keeps_positions and isinstance(job.model.density, Traced)

        def at_rung(number: Any) -> Estimate:
            beta, store = _rung(self.ladder.betas, self.cold, self.hot, number)
            if job.streaming:
                varying = () if job.record is None else job.record.varying
                return Estimate.of(_mean_terms(store, job, self.num_draws), self.sound, advice, varying)
            model = _tempered(job.model, self.ladder.reference, beta) if differentiable else None
            draws = Draws(store, None, model, self.broken, job.layout, job.plan.replicates, job.plan.batches)
            return draws.expectation(seeing(self.view, f), self.sound, advice, record=job.record)

        if is_traced(self.cold):
            each = jax.vmap(at_rung)(jnp.arange(job.kept_rungs))
        else:  # one at a time, so that a fault raises, and the draws are not copied all at once
            each = _stacked([at_rung(np.int32(number)) for number in range(job.kept_rungs)])
        estimate = _joined(each)
        return estimate if differentiable else refuse_gradient(estimate, self.causes, NO_SCORE)


@compiled(quick=True)
def _rung(betas: jax.Array, cold: Any, hot: Any, number: Any) -> tuple[jax.Array, Any]:
    """The beta and the store of the rung with that number, counted from the coldest."""
    count = len(betas) - 1

    def pick(first: jax.Array, others: jax.Array) -> jax.Array:
        if not isinstance(cold, RunningMoments):
            others = jnp.moveaxis(others.reshape(*first.shape[:2], count, -1), 2, 0)
        return jnp.where(number == 0, first, others[count - jnp.maximum(number, 1)])

    return betas[count - number], jax.tree.map(pick, cold, hot)


@compiled(quick=True, static=(2,))
def _mean_terms(store: RunningMoments, job: Job, num_draws: int) -> Terms:
    return store.terms(job, job.layout, num_draws)[0]


def _tempered(model: Model, reference: Reference, beta: jax.Array) -> Model:
    def logdensity(position: PyTree) -> jax.Array:
        assert model.density is not None
        return tempered(beta, model.density(position), reference.logdensity(model.space, repeat_chains(position, 1))[0])

    return dataclasses.replace(model, density=trace(logdensity, model.space.layout.example()))


@compiled(quick=True, tiny=lambda _: True)
def _stacked(estimates: list[Estimate]) -> Estimate:
    return jax.tree.map(lambda *x: jnp.stack(x), *estimates)


@compiled(quick=True, tiny=lambda _: True)
def _joined(each: Estimate) -> Estimate:
    """One estimate with a leading rung axis, from a stack of them."""
    terms = dataclasses.replace(
        each.terms,
        replicates=jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), each.terms.replicates),
        parts=jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), each.terms.parts),
    )
    flags, hitless = jax.tree.map(lambda x: x.any(0), (each.flags, each.hitless))
    return dataclasses.replace(each, terms=terms, reliable=each.reliable.all(), flags=flags, hitless=hitless)


@compiled(quick=True, static=(1,))
def _swap_rates(bridges: Bridges, plan: Plan, broken: jax.Array) -> jax.Array:
    totals = bridges.sums.total[:, 2, ::-1, : plan.num_chains]
    return nan_where(broken, totals.mean(-1).sum(0) / bridges.counts.sum())


@compiled(quick=True, static=(1,))
def _log_normalizers(bridges: Bridges, plan: Plan, broken: jax.Array) -> tuple[Terms, jax.Array]:
    """The terms, to first order in each replicate's share of the sums, and whether some rungs hardly overlap."""
    sums = jnp.moveaxis(bridges.sums.total[:, :2, ::-1, : plan.num_chains], 0, 2)  # (term, pair, batch, chain)
    totals, shifts = sums.sum((2, 3)), bridges.shifts[::-1]
    shares = sums / jnp.maximum(totals, jnp.finfo(totals.dtype).tiny)[..., None, None]
    by_replicate = jnp.moveaxis(jax.lax.collapse(plan.replicates.sum(shares), -2), -1, 0)
    offsets = len(by_replicate) * (by_replicate[:, 0] - by_replicate[:, 1])
    steps = jnp.log(totals[0]) - jnp.log(totals[1]) - shifts
    rounding = 2 * jnp.finfo(steps.dtype).eps * jnp.abs(shifts)
    terms = Terms(steps, steps + offsets, jax.vmap(as_parts, out_axes=-1)(*shares), rounding)
    enough = (totals >= _LEAST_OVERLAP).all() & (standard_error(offsets) <= _MOST_ERROR).all()
    terms = jax.tree.map(lambda x: jnp.cumulative_sum(x, axis=-1, include_initial=True), terms)
    return nan_where(broken, terms), ~enough & ~broken
