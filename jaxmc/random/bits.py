"""Random words for a grid of elements and chains, which are the counter of a block cipher.

In a run's main loop, where most of the time goes, four chains that need one word each share the four independent words
of a Threefry-4x32 counter. Otherwise a chain has a Threefry-2x32 counter of its own. Outside the main loop that must
not change: a checkpoint is recognised by its starts.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc._backend.fusion import VECTOR, WORTH_A_LOOP, unfused
from jaxmc._backend.threefry import threefry
from jaxmc.core.tree import pytree, static

QUARTET = 4  # chains to a counter
_MANY = 512  # chains, from which rows stay apart, so that they can be sharded

Transform = Callable[[jax.Array], jax.Array]
Share = Callable[[list[jax.Array], jax.Array], jax.Array]  # from a quartet's words and a chain's member in it


@pytree
class Source:
    k0: jax.Array
    k1: jax.Array
    first: Any  # in a main loop, the number of the first chain
    shards: int = static(default=1)  # over which the chains are spread


def vector_multiple(chains: float) -> int:
    """What about that many chains should be a multiple of, for them and their quartets to fill whole vectors."""
    return VECTOR if chains < _MANY else QUARTET * VECTOR


def two_words_each(source: Source, rows: int, chains: int) -> list[jax.Array]:
    first, (element, chain) = source.first, _counters(rows, chains)
    return threefry((source.k0, source.k1), (element, chain if first is None else chain + first.astype(jnp.uint32)))


def one_word_each(source: Source, rows: int, chains: int, transform: Transform) -> jax.Array:
    """The `transform` of `rows * chains` words, row by row. Outside a main loop, the branches differ only in speed."""
    if source.first is not None:
        return transform(by_quartets(source, rows, chains, _own_word))
    if chains < 2 * VECTOR and rows > 1:
        return unfused(_in_one_row, (rows, chains, transform), source)[: rows * chains]
    small = rows * chains < WORTH_A_LOOP
    return transform(_in_grid(rows, chains, source) if small else unfused(_in_grid, (rows, chains), source))


def by_quartets(source: Source, rows: int, chains: int, share: Share) -> jax.Array:
    """Each chain's `share` of its quartet's words."""
    if source.shards == 1 or chains % source.shards:
        return unfused(_from_quartets, (rows, chains, share), source)
    # Each shard makes all the quartets that it touches, or one that straddled two would pass between devices.
    local = chains // source.shards
    spare = QUARTET - math.gcd(local, QUARTET)

    def shard(first: jax.Array) -> jax.Array:
        values = by_quartets(Source(source.k0, source.k1, first), rows, local + spare, share)
        return lax.select_n(lax.rem(first, np.int32(QUARTET)), *(values[:, i : i + local] for i in range(spare + 1)))

    firsts = source.first + local * jnp.arange(source.shards, dtype=jnp.int32)
    return jax.vmap(shard, out_axes=1)(firsts).reshape(rows, chains)


def _own_word(words: list[jax.Array], member: jax.Array) -> jax.Array:
    return lax.select(member < 2, lax.select(member == 0, *words[:2]), lax.select(member == 2, *words[2:]))


def _from_quartets(rows: int, chains: int, share: Share, source: Source) -> jax.Array:
    """Unfused once more, or XLA would carry the quartets' shape into whatever reads the result."""
    count = -(-chains // QUARTET)
    values = unfused(_in_quartets, (rows, count, share), source).ravel()[: rows * count * QUARTET]
    return values.reshape(rows, count * QUARTET)[:, :chains]


def _in_quartets(rows: int, count: int, share: Share, source: Source) -> jax.Array:
    """The compiler unrolls the last axis, and so encrypts once for all four chains."""
    if count % VECTOR and count * QUARTET < _MANY and rows * count > 1:
        element, quartet, member = _end_to_end(rows, count, QUARTET)
    else:
        element, quartet, member = _counters(rows, count, QUARTET)
    zero = jnp.zeros_like(member)
    counter = zero, zero, element, quartet + (source.first.astype(jnp.uint32) >> 2)
    return share(threefry((source.k0, source.k1, np.uint32(0), np.uint32(0)), counter), member)


def _in_grid(rows: int, chains: int, source: Source) -> jax.Array:
    return two_words_each(source, rows, chains)[0]


def _in_one_row(rows: int, chains: int, transform: Transform, source: Source) -> jax.Array:
    return transform(threefry((source.k0, source.k1), _end_to_end(rows, chains))[0])


def _end_to_end(rows: int, columns: int, *rest: int) -> list[jax.Array]:
    """The `_counters` of rows that are too short to fill vectors, joined into one row of whole vectors."""
    index, *others = _counters(-(-rows * columns // VECTOR) * VECTOR, *rest)
    return [lax.div(index, np.uint32(columns)), lax.rem(index, np.uint32(columns)), *others]


def _counters(*shape: int) -> list[jax.Array]:
    return [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))]
