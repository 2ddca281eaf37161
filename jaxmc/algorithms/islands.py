"""The sets of an SMC run's particles that never exchange any, and so give its error bars."""

import jax
import jax.numpy as jnp

from jaxmc.core.groups import Groups
from jaxmc.random.noise import Noise

ISLANDS = 16


def islands_of(count: int) -> Groups:
    return Groups(count, ISLANDS, count // ISLANDS)


def are_balanced(log_weights: jax.Array) -> jax.Array:
    """Whether the particles' weight is spread over a third of the islands or more."""
    return 1 / jnp.sum(islands_of(len(log_weights)).sum(jax.nn.softmax(log_weights)) ** 2) > ISLANDS / 3


def resample(noise: Noise, islands: Groups, log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each island's log mean weight, and parents from the same island by systematic resampling."""
    members, sizes = islands.members, islands.sizes

    def greatest(values: jax.Array) -> jax.Array:
        """On each island. In a scatter, a GPU's threads would queue for the same few places."""
        return jnp.where(members == jnp.arange(islands.count)[:, None], values, values.min()).max(1)

    tops = greatest(log_weights)
    weights = jnp.where(jnp.isfinite(tops)[members], jnp.exp(log_weights - tops[members]), 1)
    means = islands.mean(weights)
    firsts = (sizes.cumsum() - sizes)[members]
    # Scaled to a mean of 1 on each island, the running sum passes each island's last index as it leaves it.
    ends = jnp.cumsum(weights / means[members])
    ticks = jnp.arange(len(members)) + noise.resized(islands.count).uniform()[members]
    parents = jnp.clip(jnp.searchsorted(ends, ticks), firsts, firsts + sizes[members] - 1)
    alive = greatest(jnp.where(weights > 0, jnp.arange(len(members)), 0))
    return tops + jnp.log(means), jnp.where(
        weights[parents] > 0, parents, alive[members]
    )  # rounding may pick a dead one
