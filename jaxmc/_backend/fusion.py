"""Shaping the loops that XLA makes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmc._backend.switch import is_plain
from jaxmc._backend.tracers import platform

VECTOR = 16  # floats in the widest vector, and in a cache line
WORTH_A_LOOP = 2**12  # elements: for fewer, starting and compiling another loop costs more than it saves
_LATTICE = 256  # sites, from which summing the rows first is faster


_ALL_FUSED = jax.make_user_context(default_value=False)


def all_fused() -> Any:
    """A context in which `unfused` is a plain call, for code that is to be rearranged."""
    return _ALL_FUSED(True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def unfused(fn: Callable[..., jax.Array], sizes: tuple[Any, ...], *args: Any) -> jax.Array:
    """`fn(*sizes, *args)`, in a loop of its own on a CPU, and fused with what reads it anywhere else.

    A core overlaps the iterations of a short loop, but one long chain of dependent operations leaves it mostly idle.
    The CPU compiler drops an `optimization_barrier` before it fuses, but it respects a call that may not be inlined.
    """
    if is_plain() or _ALL_FUSED.value:
        return fn(*sizes, *args)
    return _call_apart(functools.partial(fn, *sizes), *args)


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, which a CPU would otherwise compute again in each loop that reads it, and may round differently in each."""
    return _call_apart(jnp.negative, -x)


def _call_apart(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    call = jax.jit(fn)
    return jax.lax.platform_dependent(
        *args, cpu=lambda *args: set_xla_metadata(call(*args), inlineable="false"), default=call
    )


def row_major(x: jax.Array) -> jax.Array:
    """On a GPU, XLA would otherwise lay out a loop's buffer as it is read afterwards, which scatters every write.

    A flat array has only one layout. A layout constraint would say so directly, but `jax.export` refuses those.
    """
    return x if is_plain() or platform() == "cpu" else jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def is_lattice_sum(eqn: Any) -> bool:
    """Whether it sums the whole of a large array of two axes or more."""
    if eqn.primitive.name != "reduce_sum":
        return False
    operand = eqn.invars[0].aval
    return operand.ndim == len(eqn.params["axes"]) > 1 and operand.size >= _LATTICE


def lattice_sum(x: jax.Array) -> jax.Array:
    """Over all axes but the last. XLA leaves one such sum in scalar code, and vectorises a sum over the first axis."""
    return unfused(_sum_of_rows, (), x).sum(tuple(range(x.ndim - 2)), x.dtype)


def _sum_of_rows(x: jax.Array) -> jax.Array:
    return x.sum(0, x.dtype)
