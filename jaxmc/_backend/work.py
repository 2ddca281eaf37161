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
_OPEN_TURNS = 8  # of a loop whose length is data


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
        return Work(eqn.params.get("length", _OPEN_TURNS) * (_TURN + max(inner).seconds), math.inf)
    if inner:  # a call, or the dearest of some branches
        return max(inner)
    sizes = [math.prod(getattr(var.aval, "shape", ())) for var in (*eqn.invars, *eqn.outvars)]
    touches_little = name.startswith(("dynamic", "gather", "scatter"))
    return Work(_OPERATION + _ELEMENT * (min if touches_little else max)(sizes, default=0), 1)
