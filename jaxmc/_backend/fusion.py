"""Shaping the loops that XLA makes for a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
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
