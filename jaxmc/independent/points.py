"""Points in the unit cube for many independent replicates, a block at a time: random, or scrambled Sobol.

A coordinate u is held as u below 1/2 and as u - 1 above, so that floats resolve both ends of an axis alike.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.fusion import unfused
from jaxmc.random.noise import Noise

MAX_SOBOL = 21201  # dimensions
_word = np.uint32


def random_block(
    noise: Noise, dimension: int, replicates: int, size: int, block: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """Shaped `(dimension, replicate, size)`."""
    return _signed(*noise.at(block).resized(size).words((dimension, replicates)), dtype)


def sobol_block(
    noise: Noise, dimension: int, replicates: int, size: int, block: jax.Array, dtype: jnp.dtype, length: int
) -> jax.Array:
    """Points `block * size` onwards of a sequence of `length`, both powers of two.

    Each replicate has its own nested scramble (Owen 1995), by the hash of Laine and Karras with Burley's (2020)
    constants. That hash lets low bits change high ones, so the digits are held in reverse.
    """
    # XLA would otherwise repeat the hash in every loop that reads the points.
    return unfused(_sobol_block, (dimension, replicates, size, dtype, length), noise, block)


def _sobol_block(
    dimension: int, replicates: int, size: int, dtype: jnp.dtype, length: int, noise: Noise, block: jax.Array
) -> jax.Array:
    directions, inner = _reversed_directions(dimension, max(length - 1, 1).bit_length()), size.bit_length() - 1
    table = np.zeros((dimension, 1), _word)
    for bit in range(inner):
        table = np.concatenate([table, table ^ directions[bit, :, None]], 1)
    base = jnp.zeros(dimension, _word)
    for bit, direction in enumerate(directions[inner:]):
        base ^= jnp.where(block >> bit & 1, direction, _word(0))
    shift, factor = (x[..., None] for x in noise["scramble"].resized(replicates).words((dimension,)))
    x = (table ^ base[:, None])[:, None]
    x = ((x ^ x * _word(0x3D20ADEA)) + shift) * (factor | _word(1))
    for constant in (0x6C50B47C, 0xB82F1E52, 0xC7AFE638, 0x8D22F6E6):
        x ^= x * _word(constant)
    return _signed(_reverse(x), noise.at(block).resized(size).words((dimension, replicates))[0], dtype)


def unsigned(z: jax.Array) -> jax.Array:
    """The coordinate u itself."""
    return jnp.minimum(z + (z < 0), 1 - jnp.finfo(z.dtype).epsneg)


def _signed(word: jax.Array, finer: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Never 0. Only float64 has room for the `finer` bits."""
    fraction = (finer >> 12).astype(dtype) * 2.0**-20 + 2.0**-21 if dtype == jnp.float64 else 0.5
    return (jax.lax.bitcast_convert_type(word, jnp.int32).astype(dtype) + fraction) * 2.0**-32


def _reverse(x: jax.Array | np.ndarray) -> jax.Array:
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF)):
        x = (x >> _word(width) & _word(mask)) | (x & _word(mask)) << _word(width)
    return x


@functools.lru_cache(maxsize=32)
def _reversed_directions(dimension: int, bits: int) -> np.ndarray:
    """Joe and Kuo's direction numbers. In SciPy's Gray-code order, point 2^(k + 1) - 1 is the k-th of them."""
    from scipy.stats import qmc

    engine, points = qmc.Sobol(dimension, scramble=False, bits=32), []
    engine.random(1)
    for bit in range(bits):
        if bit:
            engine.fast_forward(2**bit - 1)
        points.append(engine.random(1)[0] * 2.0**32)
    return np.asarray(_reverse(np.array(points).astype(_word)))
