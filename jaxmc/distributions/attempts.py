"""Rejection sampling in bulk, for the families that need it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.launches import FULL_LAUNCH
from jaxmc._backend.tracers import platform
from jaxmc.random.noise import Noise

REJECTED = -1  # in place of a draw. No family here has negative values.
_MOST_TURNS = 100
_RARELY = 0.01  # the share of calls that may enter the loop on an accelerator


def until_accepted(
    noise: Noise,
    attempt: Callable[[Noise], jax.Array],
    rejection_rate: float,
    dtype: Any,
    centre: jax.Array,
    wanted: Any = True,
) -> jax.Array:
    """For each entry, the first of `attempt(noise.at(0))`, `attempt(noise.at(1))`, ... that is not `REJECTED`.

    A CPU loops until every entry has one. An accelerator's host would wait at each turn of that loop, so there a fixed
    number of attempts come first, and the loop is rarely entered. In a chain's main loop they are so many that all fail
    less often than the accept test's own uniform can resolve. The loop is then left out, and such an entry is `centre`.

    Args:
        rejection_rate: a bound on the chance that an attempt is rejected, for all valid parameters.
        dtype: of the uniforms.
        wanted: other entries are left at zero, and keep no other waiting.
    """

    def again(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        turn, values = state
        return turn + 1, jnp.where(values == REJECTED, attempt(noise.at(turn)), values)

    like = jax.eval_shape(attempt, noise)
    start = jnp.int32(0), jnp.full(like.shape, REJECTED * wanted, like.dtype)
    if platform() != "cpu":
        if noise.first is not None:
            values = _in_bulk(noise, attempt, num_attempts(rejection_rate, resolution(dtype)), start[1])
            return jnp.where(values == REJECTED, centre, values)
        # One at a time, since a caller's `vmap` may hide how many draws there are.
        count = num_attempts(rejection_rate, _RARELY / max(like.size, 1))
        start = jax.lax.fori_loop(0, count, lambda _, state: again(state), start)
    return jax.lax.while_loop(lambda state: (state[0] < _MOST_TURNS) & jnp.any(state[1] == REJECTED), again, start)[1]


def resolution(dtype: Any) -> float:
    """Half the least step of `Noise.uniform`."""
    return 2.0**-53 if dtype == jnp.float64 else 2.0**-32


def num_attempts(rejection_rate: float, chance: float) -> int:
    """So many that all are rejected with no more than that `chance`."""
    return math.ceil(math.log(chance, rejection_rate))


def _in_bulk(noise: Noise, attempt: Callable[[Noise], jax.Array], count: int, values: jax.Array) -> jax.Array:
    """At least `count` attempts at the `values` that are `REJECTED`, as many at once as make a full launch.

    XLA stores the noise of all the attempts that it makes at once.
    """
    turns = math.ceil(count / max(FULL_LAUNCH // max(values.size, 1), 1))
    at_once = math.ceil(count / turns)

    def turn(number: jax.Array, values: jax.Array) -> jax.Array:
        attempts = jax.vmap(lambda i: attempt(noise.at(number * at_once + i)))(jnp.arange(at_once, dtype=jnp.int32))
        return jnp.where(values == REJECTED, _first_accepted(attempts), values)

    return jax.lax.fori_loop(np.int32(0), np.int32(turns), turn, values)


def _first_accepted(attempts: jax.Array) -> jax.Array:
    """Along the first axis. It is one launch, where an argmax and a gather would be two."""
    count = np.int32(len(attempts))
    turns = jnp.where(attempts == REJECTED, count, jax.lax.broadcasted_iota(jnp.int32, attempts.shape, 0))

    def earlier(a: Any, b: Any) -> Any:
        return jnp.minimum(a[0], b[0]), jnp.where(a[0] < b[0], a[1], b[1])

    return jax.lax.reduce((turns, attempts), (count, np.array(REJECTED, attempts.dtype)), earlier, (0,))[1]
