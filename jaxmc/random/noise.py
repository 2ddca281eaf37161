"""Random numbers for all chains at once, as a pure function of (key, path, element, chain).

A chain's numbers do not depend on how many chains there are, or on where they live. A run's main loop has a stream
of its own: see `bits`.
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

from jaxmc._backend.compiled import compiled
from jaxmc.core.checksum import mix
from jaxmc.core.tree import is_key, pytree, static
from jaxmc.random import bits
from jaxmc.random.normal import box_muller, standard_normal

Shape = tuple[int, ...]


def unit_interval(word: jax.Array) -> jax.Array:
    """A float32 strictly between 0 and 1, with steps of 2**-31 near 0."""
    odd = lax.bitcast_convert_type(word >> 1 | np.uint32(1), jnp.int32)
    return jnp.minimum(odd.astype(jnp.float32) * 2.0**-31, 1 - 2.0**-24)


def check_key(key: Any) -> jax.Array:
    """One JAX key, typed or not, as a typed one."""
    typed = is_key(key)
    if not (typed or getattr(key, "dtype", None) == np.uint32) or key.ndim != (0 if typed else 1):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}. Use jax.vmap for many.")
    return key if typed else jax.random.wrap_key_data(key)


def seed(key: Any) -> jax.Array:
    """Spend a JAX key on the two words from which `Noise` derives everything."""
    return _seed(check_key(key))


@compiled(quick=True, tiny=lambda key: True)
def _seed(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (2,), jnp.uint32)


@pytree
class Noise:
    """A source of draws shaped `(*shape, num_chains)`: it adds the chain axis to the `shape` that is asked for.

    Asking one source twice gives the same bits. `noise["role"]` and `noise.at(index)` are independent sources.

    >>> noise = jaxmc.extend.Noise.of(jnp.array([1, 2], jnp.uint32), num_chains=5)
    >>> noise["proposal"].normal((3,)).shape, noise.at(7)["accept"].uniform().shape
    ((3, 5), (5,))
    """

    k0: jax.Array
    k1: jax.Array
    num_chains: int = static()
    role: int = static(default=0)
    first: Any = None  # in a run's main loop, the number of the first of these chains, a multiple of four
    shards: int = static(default=1)  # the devices that hold them there, which changes no value

    @staticmethod
    def of(words: jax.Array, num_chains: int, first: Any = None, shards: int = 1) -> "Noise":
        return Noise(words[0], words[1], num_chains, 0, first, shards)

    def __getitem__(self, role: str | int) -> "Noise":
        return dataclasses.replace(self, role=zlib.crc32(f"{role}/".encode(), self.role))

    def at(self, index: Any) -> "Noise":
        """The source for a step or a loop's iteration, which may be traced.

        The two Feistel rounds only have to give distinct keys: Threefry makes distinct keys independent.
        """
        k0 = self.k0 ^ mix(self.k1 + np.uint32(self.role) + mix(jnp.asarray(index).astype(jnp.uint32) + np.uint32(1)))
        return Noise(k0, self.k1 ^ mix(k0 + np.uint32(self.role)), self.num_chains, 0, self.first, self.shards)

    def resized(self, num_chains: int) -> "Noise":
        """That many streams that belong to no chain, and so are the same in every block of chains."""
        return dataclasses.replace(self, num_chains=num_chains, first=None)

    def share(self, part: int, whole: int) -> "Noise":
        """The source for `part` of every `whole` consecutive chains."""
        first = None if self.first is None else self.first // whole * part
        return dataclasses.replace(self, num_chains=self.num_chains // whole * part, first=first)

    def words(self, shape: Shape = ()) -> tuple[jax.Array, jax.Array]:
        """Two independent arrays of 32 random bits."""
        first, second = bits.two_words_each(self._source, math.prod(shape), self.num_chains)
        return first.reshape(*shape, self.num_chains), second.reshape(*shape, self.num_chains)

    def uniform(self, shape: Shape = (), dtype: Any = jnp.float32) -> jax.Array:
        """Uniform draws, never 0 or 1."""
        if dtype == jnp.float64:
            high, low = self.words(shape)
            return (high.astype(dtype) * 2.0**20 + (low >> 12).astype(dtype) + 0.5) * 2.0**-52
        return self._draw(shape, unit_interval)

    def normal(self, shape: Shape = (), dtype: Any = jnp.float32) -> jax.Array:
        if dtype == jnp.float64:
            return math.sqrt(2) * lax.erf_inv(2 * self.uniform(shape, dtype) - 1)
        if self.first is None:
            return self._draw(shape, standard_normal)
        return bits.by_quartets(self._source, math.prod(shape), self.num_chains, box_muller).reshape(
            *shape, self.num_chains
        )

    def normal_and_uniform(self, shape: Shape, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """Both for the price of one, where a word would otherwise go unused."""
        if dtype == jnp.float64 or self.first is not None:
            return self["normal"].normal(shape, dtype), self["uniform"].uniform(shape, dtype)
        first, second = self.words(shape)
        return standard_normal(first), unit_interval(second)

    def integers(self, bound: Any, shape: Shape = ()) -> jax.Array:
        """Draws from 0 to `bound` - 1, as uint32."""
        return below(self.word(shape), bound)

    def word(self, shape: Shape = ()) -> jax.Array:
        """One word of 32 random bits for each draw."""
        return self._draw(shape, jnp.asarray)

    @property
    def _source(self) -> bits.Source:
        return bits.Source(self.k0, self.k1 ^ np.uint32(self.role), self.first, self.shards)

    def _draw(self, shape: Shape, transform: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return bits.one_word_each(self._source, math.prod(shape), self.num_chains, transform).reshape(
            *shape, self.num_chains
        )


def below(word: jax.Array, bound: Any) -> jax.Array:
    """The high word of the product of random bits and `bound`."""
    bound = jnp.asarray(bound).astype(jnp.uint32)
    a, b, c, d = word >> 16, word & 0xFFFF, bound >> 16, bound & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)
