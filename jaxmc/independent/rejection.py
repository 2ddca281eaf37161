"""Accept-reject sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import Draws, unweighted_advice
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import check_positive, happened, whole_number
from jaxmc.core.groups import Groups
from jaxmc.core.sums import Sum
from jaxmc.core.tiles import Room
from jaxmc.core.tree import PyTree, chains_last, each_result, nan_where, pytree, where
from jaxmc.estimate import Estimate, Terms, reported
from jaxmc.independent.envelope import highest_ratio
from jaxmc.independent.problem import COARSE, REPLICATES, Problem, as_draws, as_packs
from jaxmc.random.noise import Noise, seed

_MARGIN = 0.01  # over the highest log-ratio found
_NO_GRADIENT = (
    "Accept-reject draws have no derivative: autodiff would drop that of each decision. Differentiate expectation(f) "
    "or log_normalizer, or put jax.lax.stop_gradient on the parameters."
)
_ADVICE = unweighted_advice("The sampler failed: call it outside jit to see why.")


@pytree
class AcceptedDraws:
    """Exact, independent draws. `log_bound` is the bound that was used.

    >>> result = jaxmc.rejection_sample(key, lambda x: jnp.log(x), dist.Uniform(0.0, 1.0), 10_000, log_bound=0.0)
    >>> round(float(result.acceptance_rate), 1), round(float(result.expectation().value), 1)
    (0.5, 0.7)
    """

    acceptance_rate: jax.Array
    log_bound: jax.Array
    source: Draws
    constant: tuple[jax.Array, jax.Array]  # the log-normaliser and its replicates, without their derivatives

    @property
    def draws(self) -> PyTree:
        return refuse_gradient(self.source.positions(), influence(self.source.model), _NO_GRADIENT)

    @property
    @standard_numerics()
    def log_normalizer(self) -> Estimate:
        """The log of the integral of the unnormalised density, from all the proposals. It is differentiable."""

        def total(one: AcceptedDraws) -> Estimate:
            change, (value, replicates) = one.source.log_normalizer(), one.constant
            terms = Terms(value + change.value, replicates + change.replicates, change.parts)
            return Estimate.of(terms, ~one.source.broken, _ADVICE)

        return reported(self._each(total), "source")

    def expectation(self, f: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """The mean of `f(x)`, or of x. It is differentiable to any order in the target and in `f`."""
        return reported(self._each(lambda one: one.source.expectation(f, ~one.source.broken, _ADVICE)), "source")

    def __repr__(self) -> str:
        return f"AcceptedDraws({self.source.groups.num_chains} draws, acceptance_rate={self.acceptance_rate})"

    def _each(self, fn: Callable[["AcceptedDraws"], Any]) -> Any:
        return each_result(fn, self, self.log_bound)


@standard_numerics()
def rejection_sample(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    num_draws: int,
    *,
    log_bound: Any = None,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    max_proposals: float | None = None,
) -> AcceptedDraws:
    """Draw x from `proposal` g, and keep it with probability f(x) / (M g(x)) (von Neumann 1951).

    f is exp(`logdensity(x, *args)`), and `log_bound` is log M. A bound that is seen to be too low is an error. With
    none, one is searched for, and sampling starts again if a proposal exceeds it. A job that would need more than
    `max_proposals`, by default 10^8 and 1,000 for each draw, is refused as soon as that is clear. So is a proposal
    whose support leaves out part of the target.

    >>> jaxmc.rejection_sample(key, lambda x: -x**4, dist.Normal(), 1000).draws.shape
    (1000,)
    """
    count = whole_number("num_draws", num_draws)
    check_positive("max_proposals", max_proposals)
    if log_bound is not None and (jnp.ndim(log_bound) or happened(~jnp.isfinite(log_bound))):
        raise ValueError(f"log_bound must be one finite number, not {log_bound}.")
    limit = float(1e8 + 1000 * count if max_proposals is None else max_proposals)
    problem = Problem.of(logdensity, proposal, args, constraints)
    packs, value, replicates, rate, bound, needed, faults = _draw(
        *stopped((problem, log_bound)), seed(key), limit, count
    )
    invalid, exceeded, slow, coarse, broken = faults
    if happened(coarse):
        raise ValueError(COARSE)
    if happened(invalid):
        raise ValueError("The proposal gave draws that are not finite: check its parameters.")
    if happened(exceeded):
        raise ValueError(
            f"log_bound = {float(bound):.6g} is too low: logdensity - proposal.log_prob reaches {float(needed):.6g}, "
            "so the bound must be at least that. Leave it out to have one found. If that is huge, the proposal's "
            "tails are too light."
        )
    if happened(slow):
        raise ValueError(
            f"The acceptance rate is about {float(rate):.2g} with log_bound = {float(bound):.6g}, so {count:,} draws "
            f"would take over {limit:.2g} proposals. The bound is too loose, or the proposal misses the target or has "
            "lighter tails. Use a closer and heavier-tailed proposal, or jaxmc.sample, or raise max_proposals."
        )
    wrong = as_draws(problem.model, packs, None, broken).rounded(problem.model.density, logdensity, args)
    if (uncovered := stopped(problem).uncovered(packs)[0]) is not None:
        if happened(uncovered.found):
            raise ValueError(uncovered.message(problem.law.layout, "proposal"))
        wrong |= uncovered.found
    if is_traced(wrong):
        broken, (packs, value, replicates) = broken | wrong, nan_where(wrong, (packs, value, replicates))
    return AcceptedDraws(rate, bound, as_draws(problem.model, packs, None, broken), (value, replicates))


@pytree
class _Tally:
    """What has been gathered under the present bound."""

    bound: jax.Array
    kept: jax.Array
    batches: jax.Array
    chances: Sum  # of acceptance, summed by replicate


def _batch_size(problem: Problem, count: int) -> int:
    """The proposals made at a time. An accelerator's host waits after each batch, so there it is large."""
    room, entries = Room.of(problem), problem.law.layout.size
    if room.is_cpu:
        return min(max(count, 2048), max(2**18 // entries, 2048), 2**15)
    return max(min(max(count, 2**18), room.points(max(entries, problem.model.width))), 2048)


@compiled(static=(4,))
def _draw(problem: Problem, given: Any, key_bits: jax.Array, limit: float, count: int) -> Any:
    size = _batch_size(problem, count)
    noise, groups = Noise.of(key_bits, size), Groups(size, min(count, REPLICATES))
    highest = highest_ratio(noise, problem)
    zero = jnp.int32(0)

    def fresh(bound: jax.Array) -> _Tally:
        return _Tally(bound, zero, zero, Sum.zeros_like(jnp.zeros(groups.count, highest.dtype)))

    def rate(tally: _Tally) -> jax.Array:
        return tally.chances.total.mean() / tally.batches

    def faults(turn: jax.Array, tally: _Tally, highest: jax.Array, sound: jax.Array) -> tuple[jax.Array, ...]:
        tried = turn * jnp.float32(size)
        hopeless = (tally.batches * jnp.float32(size) >= min(2**19, 256 * size)) & ~(rate(tally) * limit >= count)
        return (
            ~sound,
            highest > tally.bound,
            (tally.kept < count) & (hopeless | (tried >= limit) | (highest == jnp.inf)),
        )

    def batch(carry: Any) -> Any:
        turn, tally, highest, sound, packs = carry
        points, valid = problem.law.draw(noise["proposal"].at(turn))
        log_ratio, rounding = problem.log_ratio(points)
        log_chance = jnp.where(log_ratio > -jnp.inf, log_ratio - tally.bound, -jnp.inf)
        accepted = jnp.log(noise["accept"].at(turn).uniform((), log_ratio.dtype)) < log_chance
        places = tally.kept + jnp.cumsum(accepted, dtype=jnp.int32)
        slots = jnp.where(accepted, places - 1, count)
        packs = tuple(
            a.at[slots].set(b, mode="drop") for a, b in zip(packs, as_packs(problem.model, points), strict=True)
        )
        tally = _Tally(tally.bound, places[-1], tally.batches + 1, tally.chances.add(groups.mean(jnp.exp(log_chance))))
        highest = jnp.maximum(highest, jnp.max(log_ratio - rounding))
        if given is None:
            tally = where(highest > tally.bound, fresh(highest + 20 * _MARGIN), tally)
        return turn + 1, tally, highest, sound & valid.all(), packs

    bound = highest + _MARGIN if given is None else jnp.asarray(given, highest.dtype)
    packs = tuple(jnp.zeros((count, 1, width), dtype) for dtype, width in problem.law.layout.pack_sizes.items())
    carry = zero, fresh(bound), highest, jnp.array(True), packs
    *end, packs = jax.lax.while_loop(lambda c: (c[1].kept < count) & ~jnp.any(jnp.stack(faults(*c[:4]))), batch, carry)
    first = chains_last(problem.law.layout.unpack([pack[:1, 0] for pack in packs]))
    tally = end[1]
    found = *faults(*end), (tally.kept > 0) & problem.coarse(first, jnp.zeros(1))
    broken = jnp.any(jnp.stack(found))
    value = tally.bound + jnp.log(rate(tally))
    replicates = value + tally.chances.total / tally.chances.total.mean() - 1
    return *nan_where(broken, (packs, value, replicates)), rate(tally), tally.bound, end[2], (*found, broken)
