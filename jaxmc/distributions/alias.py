"""Walker's (1977) alias method, with its table built from running sums instead of a sequential sweep."""

import jax
import jax.numpy as jnp

from jaxmc.core.noise import Noise, below


def alias_draw(noise: Noise, counts: jax.Array) -> jax.Array:
    """For each chain, an index in proportion to the uint32 `counts`, in constant time."""
    capacity, own, alias = _table(counts)
    first, second = noise.words()
    bucket, coin = below(first, len(counts)).astype(jnp.int32), below(second, capacity)
    return jnp.where(
        coin < own.at[bucket].get(mode="promise_in_bounds"), bucket, alias.at[bucket].get(mode="promise_in_bounds")
    )


def _table(counts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Buckets of one capacity, how much of each is its own, and whose the rest is.

    Light entries are topped up, in order, by the first heavy one that has anything to spare. A heavy one that gives
    too much is topped up by the next (Huebschle-Schneider and Sanders 2019).
    """
    size, total, rank = jnp.uint32(len(counts)), counts.sum(dtype=jnp.uint32), jnp.cumsum(counts > 0, dtype=jnp.uint32)
    capacity = (total + size - 1) // size
    spare = capacity * size - total
    counts += jnp.where(counts > 0, spare // rank[-1] + (rank <= spare % rank[-1]), 0)
    light = counts <= capacity
    lack = jnp.where(light, capacity - counts, 0)
    lacks, excesses = jnp.cumsum(lack), jnp.cumsum(jnp.where(light, 0, counts - capacity))
    alias = jnp.searchsorted(excesses, jnp.where(light, lacks - lack, excesses), side="right")
    given = lacks[jnp.searchsorted(lacks, excesses)] - excesses
    return capacity, jnp.where(light, counts, capacity - given), alias.astype(jnp.int32)
