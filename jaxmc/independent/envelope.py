"""Searching for the largest ratio of a target to its proposal."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.top_k import top_k
from jaxmc.core.tree import is_float, take_chains, where
from jaxmc.independent.problem import Problem
from jaxmc.random.noise import Noise

_PILOT, _CLIMBERS, _STEPS = 4096, 32, 200


def highest_ratio(noise: Noise, problem: Problem) -> jax.Array:
    """The highest log-ratio among some proposals, and on random climbs from the best of them.

    A climber's stride doubles when it gains, so that it runs far out if the proposal's tails are too light.
    """

    def surely(points: Any) -> jax.Array:
        return jnp.subtract(*problem.log_ratio(points))

    points = problem.law.draw(noise["pilot"].resized(_PILOT))[0]
    heights, best = top_k(surely(points), _CLIMBERS)
    leaves, structure = jax.tree.flatten(points)
    spreads = [jnp.abs(x - jnp.roll(x, 1, -1)).mean(-1, keepdims=True) if is_float(x) else None for x in leaves]

    def climb(turn: jax.Array, carry: Any) -> Any:
        points, heights, stride = carry
        now = noise["climb"].at(turn).resized(_CLIMBERS)
        trial = structure.unflatten(
            x if spread is None else (x + stride * spread * now[i].normal(x.shape[:-1])).astype(x.dtype)
            for i, (x, spread) in enumerate(zip(jax.tree.leaves(points), spreads, strict=True))
        )
        new = surely(trial)
        better = (new > heights) & (new < jnp.inf)
        return *where(better, (trial, new), (points, heights)), stride * jnp.where(better, 2, 0.85).astype(stride.dtype)

    return jax.lax.fori_loop(
        0, _STEPS, climb, (take_chains(points, best), heights, jnp.full(_CLIMBERS, 0.1, jnp.float32))
    )[1].max()
