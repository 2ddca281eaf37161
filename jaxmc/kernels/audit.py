"""Checking a conditional distribution against the joint log-density, without being fooled by rounding."""

import jax
import jax.numpy as jnp

from jaxmc.core.noise import Noise
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float
from jaxmc.distributions.law import Law

_NEAR = (0.003, -0.007, 0.011, -0.013)
_FAR = (1.0, 5.0, -25.0)


def disagrees(noise: Noise, law: Law, target: Target, value: PyTree) -> jax.Array:
    """Whether the log of joint / conditional varies with the block's value, in at least two chains.

    It is compared at a draw a, at the present value, and along the line from a to another draw b. Points very near a
    show how much of a difference is rounding, and points far beyond b magnify a real one.
    """
    given = target.given(value)
    draws, sound = jax.vmap(lambda i: law.draw(noise.at(i), *given))(jnp.arange(2))

    def points(pair: jax.Array, present: jax.Array) -> jax.Array:
        a, b = pair
        line = [(a + t * (b - a)).astype(a.dtype) if is_float(a) else b if t in _FAR else a for t in _NEAR + _FAR]
        return jnp.stack([a, *line, present])

    joint, own = jax.lax.map(
        lambda x: (target.logdensity(x), law.log_prob(x, *given)), jax.tree.map(points, draws, value)
    )
    change, near = joint - joint[0], slice(1, 1 + len(_NEAR))
    gap = jnp.abs(change - (own - own[0]))
    eps = max(jnp.finfo(x.dtype).eps for x in (joint, own, *filter(is_float, jax.tree.leaves(given[0]))))
    rounding = 6 * jnp.max(gap[near], 0, where=jnp.isfinite(gap[near]), initial=0)
    rounding += 8 * eps * (jnp.abs(joint) + jnp.abs(joint[0]) + jnp.abs(own)) + eps**0.45 * (1 + jnp.abs(change))
    wrong = jnp.any(jnp.isfinite(gap) & (gap > rounding), 0)
    # The two must also have one support.
    wrong |= jnp.isfinite(joint[-1]) & (~jnp.isfinite(joint[0]) | (own[-1] == -jnp.inf))
    return jnp.sum(wrong & sound.all(0)) >= 2
