"""Changing the numbers that are written into a jaxpr."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmc._backend.jaxprs import rewritten


def edited(closed: core.ClosedJaxpr, value: Callable[[Any], Any], conversion: Any = None) -> core.ClosedJaxpr:
    """With `value` applied to each literal and constant, and `conversion` for each one from 32-bit integers to float32.

    A literal zero or infinity is left alone unless it is a factor, since elsewhere it stands for itself.
    """

    def atom(var: Any, factor: bool) -> Any:
        if not isinstance(var, core.Literal) or var.aval.dtype not in (np.float32, np.int32):
            return var
        with np.errstate(over="ignore"):
            old = np.array(var.val, var.aval.dtype)
        new = value(old) if factor or (old.all() and np.isfinite(old).all()) else old
        return var if new is old else core.Literal(new, var.aval)

    def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        name = eqn.primitive.name
        if conversion and name == "convert_element_type" and eqn.params["new_dtype"] == np.float32:
            given = eqn.invars[0].aval
            if given.dtype in (np.int32, np.uint32):
                (call,) = jax.make_jaxpr(jax.jit(conversion))(given).eqns
                return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        operands = [atom(var, name in ("mul", "div")) for var in eqn.invars]
        return eqn if all(a is b for a, b in zip(operands, eqn.invars, strict=True)) else eqn.replace(invars=operands)

    return rewritten(closed, equation, value)
