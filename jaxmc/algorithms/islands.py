"""The sets of an SMC run's particles that never exchange any, and so give its error bars."""

import jax
import jax.numpy as jnp

from jaxmc.core.groups import Groups

ISLANDS = 16


def islands_of(count: int) -> Groups:
    return Groups(count, ISLANDS, count // ISLANDS)


def are_balanced(log_weights: jax.Array) -> jax.Array:
    """Whether the particles' weight is spread over a third of the islands or more."""
    return 1 / jnp.sum(islands_of(len(log_weights)).sum(jax.nn.softmax(log_weights)) ** 2) > ISLANDS / 3
