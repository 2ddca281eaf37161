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
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.support import Uncovered
from jaxmc.core.tree import PyTree, nan_where, over_chains, pytree
from jaxmc.independent.problem import COARSE, PILED, Problem, as_draws, as_packs, is_piled
from jaxmc.independent.weighted import WeightedDraws
from jaxmc.random.noise import Noise, seed
from jaxmc.reliability import read_tail

_HEAVY = "A few draws have most of the weight. Use more, or a proposal with heavier tails, as jaxmc.fit_proposal gives."
_EQUAL = 0.01  # of the largest weight: any that differ by less do so by rounding


@pytree
class _ConfinedDraws(WeightedDraws):
    """From a proposal whose support may have an edge. One that covers only a rare event is still right for that."""

    piled: jax.Array
    uncovered: Uncovered | None
    probed: PyTree

    def _covers(self, f: Callable[[PyTree], PyTree] | None) -> jax.Array:
        sound = super()._covers(f) & ~self.piled
        if self.uncovered is None or not (is_traced(self.uncovered) or self.uncovered.found):
            return sound
        values = over_chains(lambda x: as_float_tree(x if f is None else f(x)))(self.uncovered.points(self.probed))
        return sound & ~(self.uncovered.found & jnp.array([x.any() for x in jax.tree.leaves(values)], bool).any())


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
    packs, log_weights, broken, coarse, piled, reliable = _draw(still, key_bits, whole_number("num_draws", num_draws))
    if happened(coarse):
        raise ValueError(COARSE)
    if happened(broken):
        raise ValueError(
            "Importance sampling found no usable weights: the log-density is -inf or NaN at every draw, or +inf at "
            "one, or the proposal's parameters are invalid. Use a proposal that covers the target."
        )
    source = as_draws(problem.model, packs, log_weights, broken)
    if is_traced(rounded := source.rounded(problem.model.density, logdensity, args)):
        source, reliable = dataclasses.replace(source, broken=broken | rounded), reliable & ~rounded
    uncovered, probed = still.uncovered(packs, log_weights)
    advice = PILED if happened(piled) else _HEAVY
    if is_traced(reliable):
        advice += " Or the proposal leaves out part of the target: a call outside jit would say."
    elif uncovered is not None and uncovered.found:
        advice = uncovered.message(problem.law.layout, "proposal")
    reliable = reliable if uncovered is None else reliable & ~uncovered.found
    return _ConfinedDraws(reliable, source, influence(problem.law), advice, piled, uncovered, probed)


@compiled(static=(2,))
def _draw(problem: Problem, key_bits: jax.Array, count: int) -> Any:
    points, sound = problem.law.draw(Noise.of(key_bits, count))
    log_weights = problem.log_ratio(points)[0]
    coarse = problem.coarse(points, log_weights)
    broken = ~jnp.isfinite(log_weights.max()) | ~sound.all() | coarse
    weights = jnp.exp(log_weights - log_weights.max())
    tail, piled = read_tail(weights[None, None]), is_piled(points, weights)
    reliable = ~(broken | piled | ((tail.heavy | tail.few_hits) & (tail.largest > _EQUAL))[0])
    results = nan_where(broken, (as_packs(problem.model, points), log_weights[:, None]))
    return *results, broken, coarse, piled, reliable
