"""Importance sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.tree import PyTree, nan_where
from jaxmc.diagnostics.pareto import heavy_tailed
from jaxmc.independent.problem import COARSE, Problem, as_draws, as_packs
from jaxmc.independent.weighted import WeightedDraws
from jaxmc.random.noise import Noise, seed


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

    A draw whose log-density is NaN, or that lies outside `constraints`, has no weight.

    >>> result = jaxmc.importance_sample(key, dist.Normal().log_prob, dist.Normal(5.0), 100_000)
    >>> f"{result.expectation(lambda x: x > 5, self_normalize=False).value:.0e}"
    '3e-07'
    """
    problem = Problem.of(logdensity, proposal, args, constraints)
    packs, log_weights, broken, coarse, reliable = _draw(
        stopped(problem), seed(key), whole_number("num_draws", num_draws)
    )
    if happened(coarse):
        raise ValueError(COARSE)
    if happened(broken):
        raise ValueError(
            "Importance sampling found no usable weights: the log-density is -inf or NaN at every draw, or +inf at "
            "one, or the proposal's parameters are invalid. Use a proposal that covers the target."
        )
    advice = "A few draws dominate it, by their Pareto k. Use more, or heavier tails, as jaxmc.fit_proposal gives."
    return WeightedDraws(reliable, as_draws(problem.model, packs, log_weights, broken), influence(problem.law), advice)


@compiled(static=(2,))
def _draw(problem: Problem, key_bits: jax.Array, count: int) -> Any:
    points, sound = problem.law.draw(Noise.of(key_bits, count))
    log_weights = problem.log_ratio(points)[0]
    coarse = problem.coarse(points, log_weights)
    broken = ~jnp.isfinite(log_weights.max()) | ~sound.all() | coarse
    weights = jnp.exp(log_weights - log_weights.max())
    reliable = ~broken & ~heavy_tailed(weights, jnp.linalg.norm(weights), 0.5)
    return *nan_where(broken, (as_packs(problem.model, points), log_weights[:, None])), broken, coarse, reliable
