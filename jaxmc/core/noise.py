"""Random numbers for all chains at once, as a pure function of (key, path, element, chain).

The generator is Threefry-2x32 with its full 20 rounds (Salmon et al. 2011), the one behind `jax.random`. It is
unrolled here so that XLA fuses it with what consumes it; JAX's own CPU lowering is a loop. The element and the chain
are the counter, so a chain's numbers do not depend on how many chains there are, or on where they live. In a run's
main loop, where most of the time goes, chains 2i and 2i + 1 take the two independent words of one counter.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.compiled import compiled
from jaxmc.core.fusion import WORTH_A_LOOP, apart
from jaxmc.core.normal import standard_normal
from jaxmc.core.tree import pytree, static

Shape = tuple[int, ...]
_word = np.uint32
_FEW = 32  # chains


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


def unit_interval(word: jax.Array) -> jax.Array:
    """A float32 strictly between 0 and 1, with steps of 2**-31 near 0."""
    odd = lax.bitcast_convert_type(word >> 1 | _word(1), jnp.int32)
    return jnp.minimum(odd.astype(jnp.float32) * 2.0**-31, 1 - 2.0**-24)


def seed(key: Any) -> jax.Array:
    """Spend a JAX key, typed or not, on the two words from which `Noise` derives everything."""
    typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (typed or getattr(key, "dtype", None) == np.uint32) or key.ndim != (0 if typed else 1):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}. Use jax.vmap for many.")
    return _seed(key if typed else jax.random.wrap_key_data(key))


@compiled(brief=True, work=lambda key: 1)
def _seed(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (2,), jnp.uint32)


@pytree
class Noise:
    """A source of draws shaped `(*shape, num_chains)`.

    Asking one source twice gives the same bits. `noise["role"]` and `noise.at(index)` are independent sources.

    >>> noise = jaxmc.extend.Noise.of(jnp.array([1, 2], jnp.uint32), num_chains=5)
    >>> noise["proposal"].normal((3,)).shape, noise.at(7)["accept"].uniform().shape
    ((3, 5), (5,))
    """

    k0: jax.Array
    k1: jax.Array
    num_chains: int = static()
    role: int = static(default=0)
    first: Any = None  # in a run's main loop, the number of the first of these chains, which is even

    @staticmethod
    def of(words: jax.Array, num_chains: int, first: Any = None) -> "Noise":
        return Noise(words[0], words[1], num_chains, 0, first)

    def __getitem__(self, role: str | int) -> "Noise":
        return dataclasses.replace(self, role=zlib.crc32(f"{role}/".encode(), self.role))

    def at(self, index: Any) -> "Noise":
        """The source for a step or a loop's iteration, which may be traced.

        The two Feistel rounds only have to give distinct keys: Threefry makes distinct keys independent.
        """
        k0 = self.k0 ^ _mix(self.k1 + _word(self.role) + _mix(jnp.asarray(index).astype(jnp.uint32) + _word(1)))
        return Noise(k0, self.k1 ^ _mix(k0 + _word(self.role)), self.num_chains, 0, self.first)

    def resized(self, num_chains: int) -> "Noise":
        """That many streams, which every block of chains shares."""
        return dataclasses.replace(self, num_chains=num_chains, first=None)

    def share(self, part: int, whole: int) -> "Noise":
        """The source for `part` of every `whole` consecutive chains."""
        first = None if self.first is None else self.first // whole * part
        return dataclasses.replace(self, num_chains=self.num_chains // whole * part, first=first)

    def words(self, shape: Shape = ()) -> tuple[jax.Array, jax.Array]:
        """Two independent arrays of 32 random bits."""
        element, chain = (x.reshape(*shape, self.num_chains) for x in _counters(math.prod(shape), self.num_chains))
        chain = chain if self.first is None else chain + self.first.astype(jnp.uint32)
        return threefry(self.k0, self.k1 ^ _word(self.role), element, chain)

    def uniform(self, shape: Shape = (), dtype: Any = jnp.float32) -> jax.Array:
        """Uniform draws, never 0 or 1."""
        if dtype == jnp.float64:
            high, low = self.words(shape)
            return (high.astype(dtype) * 2.0**20 + (low >> 12).astype(dtype) + 0.5) * 2.0**-52
        return self._draw(shape, unit_interval)

    def normal(self, shape: Shape = (), dtype: Any = jnp.float32) -> jax.Array:
        if dtype == jnp.float64:
            return math.sqrt(2) * lax.erf_inv(2 * self.uniform(shape, dtype) - 1)
        return self._draw(shape, standard_normal)

    def normal_and_uniform(self, shape: Shape, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """Both for the price of one, where a word would otherwise go unused."""
        if dtype == jnp.float64 or self.first is not None:
            return self["normal"].normal(shape, dtype), self["uniform"].uniform(shape, dtype)
        first, second = self.words(shape)
        return standard_normal(first), unit_interval(second)

    def integers(self, bound: Any, shape: Shape = ()) -> jax.Array:
        """Draws from 0 to `bound` - 1, as uint32."""
        return below(self._draw(shape, jnp.asarray), bound)

    def _draw(self, shape: Shape, transform: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`transform` of one word for each element and chain. The branches differ only in how fast they are."""
        rows, chains = math.prod(shape), self.num_chains
        source = self.k0, self.k1 ^ _word(self.role), self.first
        if chains < _FEW and rows > 1:
            flat = apart(_in_one_row, (rows, chains, transform), source)[: rows * chains]
        elif self.first is not None and chains > 1:
            flat = transform(apart(_in_pairs, (rows, chains), source).reshape(rows, chains + chains % 2)[:, :chains])
        else:
            small = rows * chains < WORTH_A_LOOP
            flat = transform(_in_grid(rows, chains, source) if small else apart(_in_grid, (rows, chains), source))
        return flat.reshape(*shape, chains)


def _one_word(source: Any, element: jax.Array, chain: jax.Array) -> jax.Array:
    k0, k1, first = source
    if first is None:
        return threefry(k0, k1, element, chain)[0]
    even, odd = threefry(k0, k1, element, (chain >> 1) + (first.astype(jnp.uint32) >> 1))
    return lax.select(chain & 1 == 0, even, odd)


def _in_grid(rows: int, chains: int, source: Any) -> jax.Array:
    return _one_word(source, *_counters(rows, chains))


def _in_pairs(rows: int, chains: int, source: Any) -> jax.Array:
    """The compiler unrolls the last axis, and so encrypts once for both chains of a pair."""
    element, pair, side = _counters(rows, (chains + 1) // 2, 2)
    return _one_word(source, element, 2 * pair + side)


def _in_one_row(rows: int, chains: int, transform: Any, source: Any) -> jax.Array:
    """Too few chains to fill vectors of 16 share them across their elements."""
    (index,) = _counters(-(-rows * chains // 16) * 16)
    return transform(_one_word(source, lax.div(index, _word(chains)), lax.rem(index, _word(chains))))


def _counters(*shape: int) -> list[jax.Array]:
    return [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))]


def below(word: jax.Array, bound: Any) -> jax.Array:
    """The high word of the product of random bits and `bound`."""
    bound = jnp.asarray(bound).astype(jnp.uint32)
    a, b, c, d = word >> 16, word & 0xFFFF, bound >> 16, bound & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)


def _mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, a bijection on 32 bits."""
    word = (word ^ word >> 16) * _word(0x85EBCA6B)
    word = (word ^ word >> 13) * _word(0xC2B2AE35)
    return word ^ word >> 16
