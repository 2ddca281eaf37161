"""A guess at the work that a function gives an accelerator, made from its jaxpr and so the same in every run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxmc._backend.jaxprs import inner_jaxprs

# Seconds, as orders of magnitude: a launch takes some microseconds and fuses dozens of operations, and an H100 does
# about 10^13 of them a second.
_TURN, _OPERATION, _ELEMENT = 1e-5, 5e-8, 1e-13
OPEN_TURNS = 8  # of a loop whose length is data
FACTORISATIONS = frozenset({"cholesky", "triangular_solve", "lu", "qr", "eigh", "svd"})


class Work(NamedTuple):
    seconds: float
    operations: float  # infinite if there is a loop

    @staticmethod
    def of(fn: Callable[..., Any], *args: Any) -> "Work":
        seconds, operations = _work(jax.make_jaxpr(fn)(*args).jaxpr)
        return Work(_TURN + seconds, operations)


def _work(jaxpr: core.Jaxpr) -> Work:
    parts = list(map(_of_equation, jaxpr.eqns))
    return Work(sum(part.seconds for part in parts), sum(part.operations for part in parts))


def _of_equation(eqn: core.JaxprEqn) -> Work:
    name, inner = eqn.primitive.name, list(map(_work, inner_jaxprs(eqn)))
    if name in ("scan", "while"):
        return Work(eqn.params.get("length", OPEN_TURNS) * (_TURN + max(inner).seconds), math.inf)
    if inner:  # a call, or the dearest of some branches
        return max(inner)
    sizes = [math.prod(getattr(var.aval, "shape", ())) for var in (*eqn.invars, *eqn.outvars)]
    touches_little = name.startswith(("dynamic", "gather", "scatter"))
    elements = (min if touches_little else max)(sizes, default=0)
    return Work(_OPERATION + _ELEMENT * max(elements, multiplications(eqn)), 1)


def multiplications(eqn: core.JaxprEqn) -> int:
    """Of the operations that make many for each element of their result."""
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    name = eqn.primitive.name
    if name == "dot_general":
        each = math.prod(shapes[0][axis] for axis in eqn.params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        each = math.prod(shapes[1]) // shapes[1][eqn.params["dimension_numbers"].rhs_spec[0]]
    elif name in FACTORISATIONS:
        return math.prod(shapes[-1]) * shapes[0][-1]
    else:
        return 0
    return each * math.prod(eqn.outvars[0].aval.shape)
