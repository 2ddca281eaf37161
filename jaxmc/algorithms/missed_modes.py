"""The end of `smc`: a search for modes that its particles missed, which importance sampling then fills in.

The space is cut in two, by the mode that claims a point most. Half of the particles go on standing for the part that
they found. The other half are replaced by draws from a Student t at each missed mode, which stand for the rest.
Each island is then resampled.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced, platform
from jaxmc.algorithms.islands import are_balanced, islands_of, resample
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import PyTree, only_if, take_chains, where
from jaxmc.distributions.discrete import Categorical
from jaxmc.independent.problem import Problem, as_packs
from jaxmc.random.noise import Noise
from jaxmc.tuning import needles
from jaxmc.tuning.modes import FREEDOM
from jaxmc.tuning.summits import Summits

_DRAWS = 32  # of the prior that are screened, for each particle
_LEAST_EFFECTIVE = 0.05  # share of the new draws


class Weighted(NamedTuple):
    packs: tuple[jax.Array, ...]
    log_weights: jax.Array  # `(particle, 1)`
    reliable: jax.Array


def include_missed_modes(problem: Problem, particles: PyTree, result: Weighted, key_bits: jax.Array) -> Weighted:
    """The `result` of these `particles`, unchanged unless they missed a mode."""
    if not needles.may_search(problem.model):
        return result
    summits = _search(problem, particles, key_bits)
    several = summits.count > 1 if is_traced(summits) else int(summits.count) > 1
    return only_if(several, lambda result: _include(problem, particles, result, summits, key_bits), result)


@compiled(quick=True)
def _search(problem: Problem, particles: PyTree, key_bits: jax.Array) -> Summits:
    target, cold = problem.model.target(), problem.model.space.unconstrain(particles)

    def draw(noise: Noise) -> jax.Array:
        return target.space.unconstrain(problem.law.draw(noise)[0])

    count = cold.shape[1]
    batch = needles.BATCH if platform() == "cpu" else max(needles.BATCH, power_of_two(count))
    starts, batches = draw(Noise.of(key_bits, count)["prior"]), math.ceil(_DRAWS * count / batch)
    return needles.search(Noise.of(key_bits, 1)["needles"], target, draw, batches, cold, starts, batch)


@compiled(quick=True)
def _include(problem: Problem, particles: PyTree, old: Weighted, summits: Summits, key_bits: jax.Array) -> Weighted:
    target, x, log_weights = problem.model.target(), problem.model.space.unconstrain(particles), old.log_weights[:, 0]
    noise = Noise.of(key_bits, x.shape[1])["missed"]
    modes = needles.fit(noise["fit"], target, summits)
    missed = needles.missed(modes, x) & ~jnp.isnan(log_weights).any()
    log_shares = jax.nn.log_softmax(modes.log_masses, where=missed)[:, None]
    widths = jnp.mean(noise["width"].normal((FREEDOM,), x.dtype) ** 2, 0) ** -0.5
    labels = Categorical.draw(noise["mode"], log_shares)
    y = modes.restore(labels, widths * noise.normal(x.shape[:1], x.dtype))
    log_ratios = target.free_logdensity(y) - jax.nn.logsumexp(log_shares + modes.log_densities(y), 0)
    log_ratios = jnp.where(modes.reaches(labels, y), log_ratios, -jnp.inf)
    new = jnp.arange(x.shape[1]) % 2 == 1
    in_part = missed[modes.log_claims(jnp.where(new, y, x)).argmax(0)] == new
    log_weights = jnp.where(new, log_ratios - jnp.log(new.mean()), log_weights - jnp.log((~new).mean()))
    log_weights = jnp.where(in_part & ~jnp.isnan(log_weights), log_weights, -jnp.inf).astype(old.log_weights.dtype)
    effective = 1 / jnp.sum(jax.nn.softmax(log_weights, where=new) ** 2)
    islands, both = islands_of(len(new)), where(new & (log_weights > -jnp.inf), target.space.constrain(y)[0], particles)
    log_evidence, parents = resample(noise["resample"], islands, log_weights)
    packs, log_weights = as_packs(problem.model, take_chains(both, parents)), log_evidence[islands.members]
    reliable = are_balanced(log_weights) & (effective > _LEAST_EFFECTIVE * new.sum())
    result = Weighted(packs, log_weights[:, None].astype(old.log_weights.dtype), reliable)
    return where(missed.any(), result, old)
