"""Shaping the loops that XLA makes for a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmc._backend.switch import is_plain

VECTOR = 16  # floats in the widest vector, and in a cache line
WORTH_A_LOOP = 2**12  # elements: for fewer, starting and compiling another loop costs more than it saves


@functools.partial(jax.jit, static_argnums=(0, 1))
def unfused(fn: Callable[..., jax.Array], sizes: tuple[Any, ...], *args: Any) -> jax.Array:
    """`fn(*sizes, *args)`, in a loop of its own on a CPU, and fused with what reads it anywhere else.

    A core overlaps the iterations of a short loop, but one long chain of dependent operations leaves it mostly idle.
    The CPU compiler drops an `optimization_barrier` before it fuses, but it respects a call that may not be inlined.
    """
    if is_plain():
        return fn(*sizes, *args)
    call = jax.jit(functools.partial(fn, *sizes))
    return jax.lax.platform_dependent(
        *args, cpu=lambda *args: set_xla_metadata(call(*args), inlineable="false"), default=call
    )


def without_stall(x: jax.Array) -> jax.Array:
    """`x`, the result of an elementwise operation, made by a loop that does not stall.

    Under JAX 0.10, a CPU loop with no broadcast in it writes half vectors to the stack and reads whole ones back, and
    so takes several times as long. A factor of one that the compiler cannot drop in time is such a broadcast.
    """
    affected = jax.__version_info__ < (0, 11) and x.size >= WORTH_A_LOOP and jnp.issubdtype(x.dtype, jnp.floating)
    return _times_one(x) if affected and not is_plain() else x


@jax.jit
def _times_one(x: jax.Array) -> jax.Array:
    one = np.ones((), x.dtype)
    return x * jax.lax.platform_dependent(cpu=lambda: jax.lax.optimization_barrier(one), default=lambda: one)
