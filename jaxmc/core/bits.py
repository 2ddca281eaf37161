"""Random words for a grid of elements and chains, which are the counter of a block cipher.

The generator is Threefry-2x32 with its full 20 rounds (Salmon et al. 2011), the one behind `jax.random`. It is
unrolled here so that XLA vectorises it; JAX's own CPU lowering is a loop. In a run's main loop, where most of the time
goes, chains 2i and 2i + 1 take the two independent words of one counter. Elsewhere a chain takes the first word of its
own, and that must not change: a checkpoint is recognised by its starts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.fusion import VECTOR, WORTH_A_LOOP, apart

_word = np.uint32


class Source(NamedTuple):
    k0: jax.Array
    k1: jax.Array
    first: Any  # in a main loop, the number of the first chain

    @property
    def paired(self) -> bool:
        return self.first is not None


@jax.jit
def threefry(k0: jax.Array, k1: jax.Array, x0: jax.Array, x1: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypt the counters (x0, x1) under the key (k0, k1)."""
    keys = (k0, k1, k0 ^ k1 ^ _word(0x1BD11BDA))
    x0, x1 = x0 + k0, x1 + k1
    for block in range(1, 6):
        for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x0 = lax.add(x0, x1)
            x1 = lax.bitwise_or(lax.shift_left(x1, _word(bits)), lax.shift_right_logical(x1, _word(32 - bits)))
            x1 = lax.bitwise_xor(x1, x0)
        x0, x1 = lax.add(x0, keys[block % 3]), lax.add(x1, lax.add(keys[(block + 1) % 3], _word(block)))
    return x0, x1


def two_words_each(source: Source, rows: int, chains: int) -> tuple[jax.Array, jax.Array]:
    (k0, k1, first), (element, chain) = source, _counters(rows, chains)
    return threefry(k0, k1, element, chain if first is None else chain + first.astype(jnp.uint32))


def one_word_each(source: Source, rows: int, chains: int, transform: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The `transform` of `rows * chains` words, row by row. The branches differ only in how fast they are."""
    if chains < 2 * VECTOR and rows > 1:
        return apart(_in_one_row, (rows, chains, transform), source)[: rows * chains]
    if source.paired and chains > 1:
        return transform(apart(_from_pairs, (rows, chains), source))
    small = rows * chains < WORTH_A_LOOP
    return transform(_in_grid(rows, chains, source) if small else apart(_in_grid, (rows, chains), source))


def _one_word(source: Source, element: jax.Array, chain: jax.Array) -> jax.Array:
    k0, k1, first = source
    if not source.paired:
        return threefry(k0, k1, element, chain)[0]
    even, odd = threefry(k0, k1, element, (chain >> 1) + (first.astype(jnp.uint32) >> 1))
    return lax.select(chain & 1 == 0, even, odd)


def _in_grid(rows: int, chains: int, source: Source) -> jax.Array:
    return _one_word(source, *_counters(rows, chains))


def _in_pairs(rows: int, chains: int, source: Source) -> jax.Array:
    """The compiler unrolls the last axis, and so encrypts once for both chains of a pair."""
    element, pair, side = _counters(rows, (chains + 1) // 2, 2)
    return _one_word(source, element, 2 * pair + side)


def _from_pairs(rows: int, chains: int, source: Source) -> jax.Array:
    """Apart once more, or XLA would carry the pairs' shape into whatever reads the words."""
    return apart(_in_pairs, (rows, chains), source).reshape(rows, chains + chains % 2)[:, :chains]


def _in_one_row(rows: int, chains: int, transform: Any, source: Source) -> jax.Array:
    """Too few chains to fill vectors share them across their elements."""
    (index,) = _counters(-(-rows * chains // VECTOR) * VECTOR)
    return transform(_one_word(source, lax.div(index, _word(chains)), lax.rem(index, _word(chains))))


def _counters(*shape: int) -> list[jax.Array]:
    return [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))]
