"""What `jax.random` does with a key for each chain, to the same bits, by the unrolled Threefry."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxmc._backend.fusion import unfused
from jaxmc._backend.tables import Value, with_chains
from jaxmc._backend.threefry import threefry


def random(eqn: core.JaxprEqn, operands: Sequence[Value], num_chains: int) -> jax.Array | None:
    """`random_bits`, `random_split` or `random_fold_in` of one default key. None for any other, which `vmap` takes."""
    (keys, batched), shape, width = operands[0], eqn.outvars[0].aval.shape, eqn.params.get("bit_width")
    usual = jax.config.jax_threefry_partitionable and eqn.params.get("num_streams", 1) == 1
    if not (usual and batched and keys.ndim == 1 and str(jax.random.key_impl(keys)) == "threefry2x32"):
        return None
    if eqn.primitive.name == "random_fold_in":
        counter = with_chains(operands[1], shape, num_chains).astype(jnp.uint32)
    else:
        counter = lax.broadcasted_iota(jnp.uint32, (math.prod(shape), num_chains), 0).reshape(*shape, num_chains)
    key = jnp.unstack(jax.random.key_data(keys), axis=-1)
    if width is not None and width <= 32:
        return unfused(_xor, (), key, counter).astype(f"uint{width}")
    high, low = (unfused(_word, (i,), key, counter) for i in range(2))
    if width is None:
        return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl="threefry2x32")
    return high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)


def _encrypt(key: Sequence[jax.Array], counter: jax.Array) -> list[jax.Array]:
    return threefry([jnp.broadcast_to(word, counter.shape) for word in key], (jnp.zeros_like(counter), counter))


def _xor(key: Sequence[jax.Array], counter: jax.Array) -> jax.Array:
    return jnp.bitwise_xor(*_encrypt(key, counter))


def _word(number: int, key: Sequence[jax.Array], counter: jax.Array) -> jax.Array:
    return _encrypt(key, counter)[number]
