"""Running pairs of coupled chains, one some steps ahead of the other, until they have all met."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import platform
from jaxmc.core.target import Model, Target
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, all_per_chain, is_float, pytree, where
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.init import Starts
from jaxmc.random.noise import Noise

_STEPS_PER_WAIT = 16  # few beside the tens or hundreds that pairs take to meet


@pytree
class Pairs:
    lag: jax.Array
    step: jax.Array
    ahead: PyTree
    behind: PyTree
    times: jax.Array  # of meeting, counted from when the second chain sets off, or -1
    estimates: PyTree  # the mean of f over steps lag to 3 lag, and its correction for bias
    usable: jax.Array
    invalid: jax.Array


@compiled(static=(7,))
def run_pairs(
    model: Model, kernel: Kernel, starts: Starts, f: Traced, key_bits: jax.Array, lag: Any, max_steps: Any, count: int
) -> Pairs:
    """With a `lag` of 0, trials choose it. A short one gives a loose bound, so it grows past most meetings."""

    def trial(turn: Any, lag: jax.Array) -> Pairs:
        return _run(Noise.of(key_bits, count).at(turn), model.target(), kernel, starts, f, lag, max_steps)

    def again(carry: tuple[jax.Array, Pairs]) -> tuple[jax.Array, Pairs]:
        turn, last = carry
        longer = jnp.clip(2 * jnp.maximum(jnp.sort(last.times)[9 * count // 10], last.lag), 8, max_steps)
        return turn + 1, trial(turn, jnp.where(lag > 0, lag, longer))

    def unfinished(carry: tuple[jax.Array, Pairs]) -> jax.Array:
        turn, last = carry
        loose = (jnp.mean(last.times > last.lag) >= 0.1) & (last.lag < max_steps)
        return (turn == 0) | ((lag == 0) & ((turn == 1) | loose) & (last.times >= 0).all())

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(trial, lag, lag))
    return jax.lax.while_loop(unfinished, again, (jnp.int32(0), nothing))[1]


def _run(
    noise: Noise, target: Target, kernel: Kernel, starts: Starts, f: Traced, lag: jax.Array, max_steps: Any
) -> Pairs:
    (_, origin, usable), (_, other, also) = (starts.place(noise[name], kernel, target) for name in "xy")
    first, last = lag, 3 * lag

    def met(x: PyTree, y: PyTree) -> jax.Array:
        """Two chains that have not left one start are equal too, which shows nothing."""
        triples = zip(*map(jax.tree.leaves, (x, y, origin)), strict=True)
        return jnp.stack(
            [all_per_chain(a == b) & ~(is_float(a) & all_per_chain(a == start)) for a, b, start in triples]
        ).all(0)

    def step(pairs: Pairs) -> Pairs:
        (x, moved), info = kernel.couple(noise["move"].at(pairs.step), (target, target), (pairs.ahead, pairs.behind))
        t = pairs.step + 1
        y = where(pairs.times >= 0, x, where(t > lag, moved, pairs.behind))
        times = jnp.where((pairs.times < 0) & met(x, y) & (t >= lag), t - lag, pairs.times)
        # How many of the telescoping sums that start at steps `first` to `last` have a term here.
        weight = jnp.where(t >= first + lag, (t - first) // lag + -jnp.maximum(lag, t - last) // lag + 1, 0)

        def add(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            term = jnp.where((t >= first) & (t <= last), a, 0) + jnp.where(weight > 0, weight * (a - b), 0)
            return total + term / (last - first + 1)

        estimates = jax.tree.map(add, pairs.estimates, f.over_chains(x), f.over_chains(y))
        return Pairs(lag, t, x, y, times, estimates, pairs.usable, pairs.invalid | info.invalid().any())

    def going(pairs: Pairs) -> jax.Array:
        waiting = (pairs.times < 0).any() & (pairs.step < lag + max_steps)
        return ((pairs.step < last) | waiting) & pairs.usable.all() & ~pairs.invalid

    def several(pairs: Pairs) -> Pairs:
        """An accelerator's host waits for each test of `going`. Steps after the last are thrown away."""
        return jax.lax.fori_loop(0, _STEPS_PER_WAIT, lambda _, old: where(going(old), step(old), old), pairs)

    zeros = jax.tree.map(lambda leaf: jnp.zeros((*leaf.shape, noise.num_chains), leaf.dtype), f.output)
    unmet, behind = jnp.full(noise.num_chains, -1, jnp.int32), where(usable, other, origin)
    start = Pairs(lag, jnp.int32(0), origin, behind, unmet, zeros, usable & also, jnp.array(False))
    return jax.lax.while_loop(going, step if platform() == "cpu" else several, start)
