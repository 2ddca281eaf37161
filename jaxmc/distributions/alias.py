"""Walker's (1977) alias method, with its table built from running sums instead of a sequential sweep."""

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree
from jaxmc.random.noise import Noise, below


def as_counts(probabilities: jax.Array) -> jax.Array:
    """Shares of a little under 2**32. They add up exactly: a running sum of floats would swallow the rare categories.

    The mantissa is shifted into place, since a CPU converts floats to integers one at a time.
    """
    bits = (probabilities * 0.994 + 2.0**-33).astype(jnp.float32).view(jnp.uint32)
    return (bits << 8 | jnp.uint32(2**31)) >> (126 - (bits >> 23))


@pytree
class AliasTable:
    """Buckets of one `capacity`, how much of each is its `own`, and whose the rest is."""

    capacity: jax.Array
    own: jax.Array
    alias: jax.Array

    @staticmethod
    def of(counts: jax.Array) -> "AliasTable":
        """Light entries are topped up, in order, by the first heavy one that has anything to spare.

        A heavy one that gives too much is topped up by the next.
        """
        size, total = jnp.uint32(len(counts)), counts.sum(dtype=jnp.uint32)
        capacity, rank = (total + size - 1) // size, jnp.cumsum(counts > 0, dtype=jnp.uint32)
        spare = capacity * size - total
        counts += jnp.where(counts > 0, spare // rank[-1] + (rank <= spare % rank[-1]), 0)
        light = counts <= capacity
        lack = jnp.where(light, capacity - counts, 0)
        lacks, excesses = jnp.cumsum(lack), jnp.cumsum(jnp.where(light, 0, counts - capacity))
        alias = jnp.searchsorted(excesses, jnp.where(light, lacks - lack, excesses), side="right")
        given = lacks[jnp.searchsorted(lacks, excesses)] - excesses
        return AliasTable(capacity, jnp.where(light, counts, capacity - given), alias.astype(jnp.int32))

    def draw(self, noise: Noise) -> jax.Array:
        """An index for each chain, in constant time."""
        first, second = noise.words()
        bucket = below(first, len(self.own)).astype(jnp.int32)
        own, alias = (x.at[bucket].get(mode="promise_in_bounds") for x in (self.own, self.alias))
        return jnp.where(below(second, self.capacity) < own, bucket, alias)
