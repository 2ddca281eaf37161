"""Importance sampling."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import as_float_tree
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened, warn, whole_number
from jaxmc.core.support import Uncovered
from jaxmc.core.tree import PyTree, each_result, nan_where, over_chains, pytree
from jaxmc.diagnostics.pareto import heavy_tailed
from jaxmc.estimate import Estimate
from jaxmc.independent.problem import COARSE, Problem, as_draws, as_packs
from jaxmc.independent.weighted import WeightedDraws
from jaxmc.random.noise import Noise, seed

_HEAVY = "A few draws dominate it, by their Pareto k. Use more, or heavier tails, as jaxmc.fit_proposal gives."


@pytree
class _ConfinedDraws(WeightedDraws):
    """From a proposal whose support may have an edge. One that covers only a rare event is still right for that."""

    uncovered: Uncovered
    probed: PyTree

    @standard_numerics()
    def expectation(
        self, f: Callable[[PyTree], PyTree] | None = None, *, self_normalize: bool = True, **options: Any
    ) -> Estimate:
        estimate = super().expectation(f, self_normalize=self_normalize, **options)
        if self_normalize or not (is_traced(self.uncovered) or happened(self.uncovered.found)):
            return estimate

        def matters(one: _ConfinedDraws) -> jax.Array:
            values = over_chains(lambda x: as_float_tree(x if f is None else f(x)))(one.uncovered.points(one.probed))
            return one.uncovered.found & jnp.array([jnp.any(x != 0) for x in jax.tree.leaves(values)], bool).any()

        missed = each_result(matters, self, self.reliable)
        if happened(missed & estimate.reliable):
            warn(f"This result is unreliable. {self.advice}")
        return dataclasses.replace(estimate, reliable=estimate.reliable & ~missed)


@standard_numerics()
def importance_sample(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    num_draws: int,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
) -> WeightedDraws:
    """Draw x from `proposal`, and weight it by exp(`logdensity(x, *args)`) over the proposal's density.

    A draw whose log-density is NaN, or that lies outside `constraints`, has no weight. If the proposal's support
    leaves out part of the target, the result is unreliable.

    >>> result = jaxmc.importance_sample(key, dist.Normal().log_prob, dist.Normal(5.0), 100_000)
    >>> f"{result.expectation(lambda x: x > 5, self_normalize=False).value:.0e}"
    '3e-07'
    """
    problem = Problem.of(logdensity, proposal, args, constraints)
    still, key_bits = stopped(problem), seed(key)
    packs, log_weights, broken, coarse, reliable = _draw(still, key_bits, whole_number("num_draws", num_draws))
    if happened(coarse):
        raise ValueError(COARSE)
    if happened(broken):
        raise ValueError(
            "Importance sampling found no usable weights: the log-density is -inf or NaN at every draw, or +inf at "
            "one, or the proposal's parameters are invalid. Use a proposal that covers the target."
        )
    source, causes = as_draws(problem.model, packs, log_weights, broken), influence(problem.law)
    uncovered, probed = still.uncovered(packs, log_weights)
    if uncovered is None:
        return WeightedDraws(reliable, source, causes, _HEAVY)
    if is_traced(uncovered):
        advice = f"{_HEAVY} Or the proposal leaves out part of the target: a call outside jit would say where."
    else:
        advice = uncovered.message(problem.law.layout, "proposal") if uncovered.found else _HEAVY
    return _ConfinedDraws(reliable & ~uncovered.found, source, causes, advice, uncovered, probed)


@compiled(static=(2,))
def _draw(problem: Problem, key_bits: jax.Array, count: int) -> Any:
    points, sound = problem.law.draw(Noise.of(key_bits, count))
    log_weights = problem.log_ratio(points)[0]
    coarse = problem.coarse(points, log_weights)
    broken = ~jnp.isfinite(log_weights.max()) | ~sound.all() | coarse
    weights = jnp.exp(log_weights - log_weights.max())
    reliable = ~broken & ~heavy_tailed(weights, jnp.linalg.norm(weights), 0.5)
    return *nan_where(broken, (as_packs(problem.model, points), log_weights[:, None])), broken, coarse, reliable
