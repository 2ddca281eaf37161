"""The memory that reverse mode needs for one point: the values that it keeps for the backward pass, its tape.

What a loop keeps depends on every rule in it, so its gradient is traced and measured. A function with no loop is taken
to keep all that it computes, which is several times too much, but spares every small model that trace.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmc._backend.jaxprs import dependent, inner_jaxprs, primitives

EXCESS = 4  # about the most by which the figure is too high
_POINTS = 10_007  # a prime, so that the arrays that grow with the points can be told by their size


def tape_bytes(closed: core.ClosedJaxpr, num_data: int, of_data: bool) -> int:
    """For a jaxpr of data and then a point, differentiated in the point, and if `of_data` in the data too."""
    if "scan" not in primitives(closed.jaxpr):
        return sum(map(_made, dependent(closed.jaxpr, num_data)))
    avals = closed.in_avals
    chosen = [i for i, x in enumerate(avals) if (of_data or i >= num_data) and _is_inexact(x)]

    def total(*inputs: Any) -> jax.Array:
        outputs = jax.vmap(core.jaxpr_as_fun(closed), (None,) * num_data + (0,) * (len(avals) - num_data))(*inputs)
        return sum((y.real.sum() for y in outputs if _is_inexact(y)), jnp.zeros(()))

    points = (jax.ShapeDtypeStruct((_POINTS, *x.shape), x.dtype, weak_type=x.weak_type) for x in avals[num_data:])
    try:
        gradient = jax.make_jaxpr(jax.grad(total, chosen))(*avals[:num_data], *points)
    except Exception:  # a rule may refuse in any way, and then there is no gradient to keep anything
        return 0
    return _peak(gradient.jaxpr, lambda var: 0 if _bytes(var) % _POINTS else _bytes(var) // _POINTS)


def _made(eqn: core.JaxprEqn) -> int:
    inner = [other for jaxpr in inner_jaxprs(eqn) for other in jaxpr.eqns]
    return sum(map(_made, inner)) if inner else sum(map(_bytes, eqn.outvars))


def _peak(jaxpr: core.Jaxpr, size: Callable[[Any], int]) -> int:
    """The greatest `size` of all that has been computed and is still needed, at any one time."""
    needed = {var for var in jaxpr.outvars if not isinstance(var, core.Literal)}
    given, peak = {*jaxpr.invars, *jaxpr.constvars}, 0
    held = sum(map(size, needed - given))
    for eqn in reversed(jaxpr.eqns):
        if not (results := needed.intersection(eqn.outvars)):
            continue
        inside = max((_peak(inner, size) for inner in inner_jaxprs(eqn)), default=0)
        after, made = held, sum(map(size, results))
        reads = {var for var in eqn.invars if not isinstance(var, core.Literal)} - needed - given
        needed |= reads
        held += sum(map(size, reads)) - made
        peak = max(peak, after, held + max(inside, made))
    return peak


def _is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _bytes(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ())) * getattr(getattr(var.aval, "dtype", None), "itemsize", 0)
