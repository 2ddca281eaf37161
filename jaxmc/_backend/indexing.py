"""Telling where a function has a value only because JAX clamps and wraps indices that are out of range."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmc._backend import jaxprs


def within_bounds(logdensity: Callable[[Any], jax.Array], position: Any) -> jax.Array:
    """`logdensity(position)`, but -inf where that rests on an index that is negative or past the end of its array.

    It is evaluated again with such reads giving NaN, or an absurd integer. An index that differs between chains is
    always read by a gather.
    """
    closed, leaves = jax.make_jaxpr(logdensity)(position), jax.tree.leaves(position)
    (height,) = core.jaxpr_as_fun(closed)(*leaves)
    if "gather" not in jaxprs.primitives(closed.jaxpr):
        return height
    origins: dict[Any, tuple[str, Any]] = {}

    def unforgiving(eqn: core.JaxprEqn) -> core.JaxprEqn:
        name, dtype = eqn.primitive.name, getattr(eqn.outvars[0].aval, "dtype", None) if eqn.outvars else None
        if name in ("lt", "add"):
            origins[eqn.outvars[0]] = name, eqn.invars[0]
        elif name == "select_n" and len(eqn.invars) == 3 and jnp.issubdtype(dtype, jnp.signedinteger):
            negative, index, wrapped = eqn.invars  # as in where(index < 0, index + length, index)
            sources = [origins.get(var) for var in (negative, wrapped) if isinstance(var, core.Var)]
            if isinstance(index, core.Var) and sources == [("lt", index), ("add", index)]:
                return eqn.replace(invars=[negative, index, index])
        elif name == "gather" and jnp.issubdtype(dtype, jnp.number):
            fill = jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.nan
            return eqn.replace(params=eqn.params | {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": fill})
        return eqn

    (checked,) = core.jaxpr_as_fun(jaxprs.rewritten(closed, unforgiving))(*leaves)
    return jnp.where(jnp.isfinite(height) & ~jnp.isclose(checked, height, atol=1e-4), -jnp.inf, height)
