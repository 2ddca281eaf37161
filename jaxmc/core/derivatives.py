"""Small pieces with which the samplers shape, or refuse, derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.tree import PyTree, is_inexact


@jax.custom_jvp
def vanish(x: jax.Array) -> jax.Array:
    """Zero, with the derivatives of `x`. Unlike `x - stop_gradient(x)`, it costs nothing until differentiated."""
    # Not `zeros_like`: under `vmap` that has no mapped axis where its derivative has one, and JAX then mixes up shapes.
    return jax.lax.select(False, x, jnp.zeros_like(x))


@vanish.defjvp
def _vanish_rule(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # The value is not `vanish(x)`: reverse mode through a loop drops the rules in it, and so all further derivatives.
    x = jnp.where(jnp.isfinite(*primals), *primals, 0)
    return x - jax.lax.stop_gradient(x), tangents[0]


def stopped[T](tree: T) -> T:
    """`stop_gradient`, leaving alone what is not traced."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) and is_inexact(x) else x, tree)


def influence(tree: PyTree) -> Any:
    """A zero that responds to every traced float in `tree`, and so stands for them all in `refuse_gradient`."""
    traced = (x for x in jax.tree.leaves(tree) if is_traced(x) and is_inexact(x))
    return sum((vanish(x).real.sum(dtype=jnp.float32) for x in traced), np.float32(0))


def refuse_gradient[T](value: T, causes: PyTree, message: str) -> T:
    """`value`, unless any of `causes` is being differentiated, which raises `TypeError`."""
    traced = [leaf for leaf in jax.tree.leaves(causes) if is_traced(leaf) and is_inexact(leaf)]
    if not traced:
        return value

    @jax.custom_jvp
    def guard(value: Any, causes: Any) -> Any:
        return value

    @guard.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    return guard(value, traced)
