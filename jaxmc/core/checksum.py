"""A checksum of traced functions and the arrays that they read, which can be worked out under `jit`."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.layout import real_parts
from jaxmc.core.traced import functions
from jaxmc.core.tree import PyTree

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio, whose multiples are far apart


def checksum(tree: PyTree) -> jax.Array:
    """An odd uint32, which any change to the code or to a bit of a leaf alters, but for a chance of 2**-31."""
    total = jnp.uint32(zlib.crc32(repr([function.program.code for function in functions(tree)]).encode()))
    for leaf in jax.tree.leaves(tree):
        words = _words(real_parts(leaf)).ravel()
        places = _GOLDEN * jnp.arange(1, words.size + 1, dtype=jnp.uint32)
        total = mix(total) + mix(words + places).sum(dtype=jnp.uint32)
    return mix(total) | np.uint32(1)


def mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, a bijection on 32 bits."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


def _words(leaf: jax.Array) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return jax.lax.bitcast_convert_type(leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf, jnp.uint32)
