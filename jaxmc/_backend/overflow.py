"""Whether arithmetic on Python ints, once they are traced as fixed-width integers, could differ from Python's."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend import core

from jaxmc._backend.jaxprs import inner_jaxprs

Bound = float | None  # on the size of a scalar that is made of Python ints alone, or None for any other value


def may_overflow(jaxpr: core.Jaxpr, bounds: Sequence[Bound]) -> bool:
    """Given a bound for each input. It errs towards True."""
    try:
        _propagate(jaxpr, bounds)
    except OverflowError:
        return True
    return False


def _propagate(jaxpr: core.Jaxpr, bounds: Sequence[Bound]) -> list[Bound]:
    known = {var: bound for var, bound in zip(jaxpr.invars, bounds, strict=True) if _is_scalar_integer(var)}

    def read(var: core.Var | core.Literal) -> Bound:
        if isinstance(var, core.Literal):
            return abs(float(var.val)) if _is_scalar_integer(var) else None
        return known.get(var)

    for eqn in jaxpr.eqns:
        if all(isinstance(var, core.Literal) or read(var) is None for var in eqn.invars):
            continue
        operands = list(map(read, eqn.invars))
        for var, bound in zip(eqn.outvars, _results(eqn, operands), strict=True):
            if bound is not None and _is_scalar_integer(var):
                if var.aval.dtype != bool and bound > jnp.iinfo(var.aval.dtype).max:
                    raise OverflowError
                known[var] = min(bound, 1) if var.aval.dtype == bool else bound
    return list(map(read, jaxpr.outvars))


def _results(eqn: core.JaxprEqn, operands: list[Bound]) -> list[Bound]:
    name, sizes = eqn.primitive.name, [bound for bound in operands if bound is not None]
    if eqn.params.get("name") == "_randint":  # it clips to the limits of the dtype, and stays within them
        return [None]
    for inner in inner_jaxprs(eqn):
        if name == "jit":
            return _propagate(inner, operands)
        _propagate(inner, operands if len(inner.invars) == len(operands) else [max(sizes)] * len(inner.invars))
    if len(sizes) < len(operands) or len(eqn.outvars) != 1:
        return [None] * len(eqn.outvars)
    if name in ("pow", "shift_left"):
        return [math.inf]
    if name in ("integer_pow", "square"):
        return [sizes[0] ** abs(eqn.params.get("y", 2))]
    return [math.prod(sizes) if name == "mul" else sum(sizes) if name in ("add", "sub", "or", "xor") else max(sizes)]


def _is_scalar_integer(var: core.Var | core.Literal) -> bool:
    """Not an unsigned one, which was cast on purpose, and may be meant to wrap."""
    return getattr(var.aval, "shape", None) == () and getattr(var.aval.dtype, "kind", "") in ("i", "b")
