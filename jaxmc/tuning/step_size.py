"""Steering a step size to an acceptance rate."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.tuning.schedule import Phase


def steer(step_size: jax.Array, acceptance: jax.Array, counted: Any, goal: Any, phase: Phase) -> jax.Array:
    """The pilots' next step sizes.

    While they search, each has its own, since they see very different curvatures. Then they share one, which follows
    the mean acceptance of the `counted` chains.
    """
    log_step = jnp.log(step_size)
    own = log_step + 1.2 * (acceptance - jnp.minimum(goal, 0.65))
    error = jnp.nan_to_num(jnp.mean(acceptance - goal, where=counted))
    shared = log_step.mean() + 0.5 * error
    return jnp.exp(jnp.clip(jnp.where(phase.searching, own[phase.parents], shared), -40, 20)).astype(step_size.dtype)


def pooled(step_size: jax.Array) -> jax.Array:
    return jnp.exp(jnp.log(step_size).mean())
