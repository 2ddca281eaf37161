"""Looking for other modes once the pilots are tuned: they climb, and so do scouts from well beyond them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc.core.target import Target
from jaxmc.kernels.adaptive import Point
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.warmup import Pilots
from jaxmc.random.noise import Noise
from jaxmc.tuning.climb import climb
from jaxmc.tuning.summits import MAX_SUMMITS, Summits, floor_below

# The parties that climb, in this order. Those from `_EARLIER` on set out only if there is more than one summit.
_PILOTS, _SCOUTS, _EARLIER, _PARTIES = 0, 1, 2, 6
_FAR, _NEAR = (2, 100), (1, 4)  # how many times wider than the pilots the first scouts are spread, and the later ones
_MIRRORED = 4  # scouts that start at a summit's coordinates with their signs changed, a common symmetry
_CONFINED = 0.75  # the share of pilots that keep to one summit, below which they count as moving freely between them


class Survey(NamedTuple):
    summits: Summits
    wanted: jax.Array  # the summits that need pilots of their own
    whole: jax.Array  # whether the present pilots are in one mode, and so can stay


@compiled(quick=True, tiny=lambda job, *_: job.model.width <= 16 and job.is_tiny(32 * job.plan.num_pilots))
def survey(job: Job, pilots: Pilots, key_bits: jax.Array) -> Survey:
    """The summits that the pilots do not move between. Their kernel must be a `Hamiltonian`, or its warm-up."""
    kernel: Any = pilots.kernel.freeze()
    x, schedule, noise = pilots.state.coordinates, pilots.schedule, Noise.of(key_bits, job.plan.num_pilots)["scouts"]
    assert schedule is not None
    evaluate = functools.partial(kernel.evaluate, within_reach(job, pilots.state))

    def going(carry: Any) -> jax.Array:
        party, _, summits, _ = carry
        return party < jnp.where(summits.count > 1, _PARTIES, _EARLIER)

    def send(carry: Any) -> Any:
        party, best, summits, labels = carry
        scouts = _scouts(noise.at(party), x, summits, party)
        starts = jnp.where(party == _EARLIER, schedule.earlier.astype(x.dtype), scouts)
        climbers = climb(evaluate, kernel.metric, x, jnp.where(party == _PILOTS, x, starts), floor_below(best, len(x)))
        best = jnp.maximum(best, jnp.max(climbers.point.logdensity, where=climbers.arrived, initial=-jnp.inf))
        summits, reached = summits.visit(evaluate, climbers, floor_below(best, len(x)))
        return party + 1, best, summits, jnp.where(jnp.array([[_PILOTS], [_EARLIER]]) == party, reached, labels)

    unknown = jnp.full((2, x.shape[1]), -1, jnp.int32)
    first = jnp.int32(0), pilots.state.logdensity.max(), Summits.none(pilots.state), unknown
    _, best, summits, (now, before) = jax.lax.while_loop(going, send, first)
    numbers, point = jnp.arange(MAX_SUMMITS), summits.point
    visited = ((numbers[:, None] == now) | (numbers[:, None] == before)).any(-1)
    confined = jnp.mean(now == before, where=now >= 0) >= _CONFINED
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    outside = (jnp.abs(2 * point.coordinates - low - high) > 2 * (high - low)).any(0)
    whole = ~confined | ((now == 0) | ((now < 0) & (pilots.state.logdensity > floor_below(best, len(x))))).all()
    wanted = (numbers < summits.count) & (point.logdensity > floor_below(best, len(x))) & (summits.count > 1)
    return Survey(summits, wanted & ~(whole & visited) & (confined | outside), whole)


def within_reach(job: Job, point: Point) -> Target:
    """The target. If it has a loop of unknown length, which absurd values may prolong, only among the pilots."""
    target, density = job.model.target(), job.model.density
    if density is None or not density.program.has_open_loop:
        return target
    low, high = point.free.min(-1, keepdims=True), point.free.max(-1, keepdims=True)
    return dataclasses.replace(target, box=(low - (high - low) / 4, high + (high - low) / 4))


def _scouts(noise: Noise, x: jax.Array, summits: Summits, party: jax.Array) -> jax.Array:
    """Spread about the pilots at `x`, in units of their sd. For every other one of the first party, that is 1."""
    number, first = np.arange(x.shape[1]), party == _SCOUTS
    factors = jnp.where(first, *(np.geomspace(*limits, len(number), dtype=x.dtype) for limits in (_FAR, _NEAR)))
    unit = jnp.where(first & (number % 2 == 0), 1, x.std(-1, keepdims=True))
    offsets = 3**0.5 * (2 * noise.uniform(x.shape[:1], x.dtype) - 1)
    mirrored = -summits.point.coordinates[:, (number + party * _MIRRORED) % jnp.maximum(summits.count, 1)]
    return jnp.where(number < _MIRRORED, mirrored, x + factors * unit * offsets)
