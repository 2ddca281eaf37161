"""Checking a conditional distribution against the joint log-density, without being fooled by rounding."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float
from jaxmc.distributions.law import Law
from jaxmc.kernels.images import nearby, wrapped_log_prob
from jaxmc.random.noise import Noise

_NEAR = (0.003, -0.007, 0.011, -0.013)
_FAR = (1.0, 5.0, -25.0)
_NUDGES = (3, -4, 7, -9)  # in floats


def disagrees(noise: Noise, law: Law, target: Target, value: PyTree) -> jax.Array:
    """Whether the log of joint / conditional varies with the block's value, in at least two chains.

    It is compared at a draw a, at the present value, and along the line from a to another draw b, or for a discrete
    block at b and at reflections of a. Points very near a, with the other blocks nudged by a few floats, show how much
    of a difference is rounding. Points far beyond b magnify a real one.
    """
    given, floating = target.given(value), all(map(is_float, jax.tree.leaves(value)))
    draws, sound = jax.vmap(lambda i: law.draw(noise.at(i), *given))(jnp.arange(2))

    def points(pair: jax.Array, present: jax.Array) -> jax.Array:
        a, b = pair
        line = [a + t * (b - a) for t in _NEAR + _FAR] if is_float(a) else [a] * len(_NEAR) + [b, 1 - a, 0 - a]
        return jnp.stack([x.astype(a.dtype) for x in (a, *line, present)])

    def evaluate(point: tuple[PyTree, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        def nudge(x: jax.Array) -> jax.Array:
            return (x * (1 + point[1] * jnp.finfo(x.dtype).eps)).astype(x.dtype) if is_float(x) else x

        nudged = dataclasses.replace(target, context=jax.tree.map(nudge, target.context))
        x = nearby(target.space, point[0], jax.tree.map(lambda pair: pair[0], draws))
        return nudged.logdensity(target.space.wrap(x)), wrapped_log_prob(law, target.space, x, given), law.rounding(x)

    nudges = jnp.array([0, *_NUDGES, *[0] * (len(_FAR) + 1)])
    joint, own, known = jax.lax.map(evaluate, (jax.tree.map(points, draws, value), nudges))
    change, near = joint - joint[0], slice(1, 1 + len(_NEAR))
    gap = jnp.abs(change - (own - own[0]))
    eps = max(jnp.finfo(x.dtype).eps for x in (joint, own, *filter(is_float, jax.tree.leaves(given[0]))))
    rounding = 6 * jnp.max(gap[near], 0, where=jnp.isfinite(gap[near]), initial=0)
    rounding += 8 * eps * (jnp.abs(joint) + jnp.abs(joint[0]) + jnp.abs(own)) + eps**0.45 * (1 + jnp.abs(change))
    if not floating:  # with no floats to nudge, terms that cancel go unseen
        rounding += eps**0.25
    wrong = jnp.any(jnp.isfinite(gap) & (gap > rounding + known + known[0]), 0)
    # The joint must allow the conditional's draws, and the conditional the present value.
    excluded = (own[-1] == -jnp.inf) & (not target.space.is_periodic)  # where `nearby` has not moved it
    wrong |= jnp.isfinite(joint[-1]) & ((~(joint[0] > -jnp.inf) & (known[0] < 1)) | excluded)
    return jnp.sum(wrong & sound.all(0)) >= 2
