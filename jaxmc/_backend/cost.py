"""A guess at the time that a function takes a CPU, made from its jaxpr and so the same in every run."""

import math
from typing import NamedTuple

from jax.extend import core

from jaxmc._backend.jaxprs import dependent, inner_jaxprs
from jaxmc._backend.work import FACTORISATIONS, OPEN_TURNS, multiplications

# Seconds for each element, of one core with AVX2 that has many chains in its vectors. They are good to a factor of 3.
_SIMPLE, MULTIPLY_ADD, _IN_A_FACTORISATION = 5e-11, 4e-11, 2e-10
_LOGARITHMS = {"log": 8e-10, "log1p": 1.5e-9, "log2": 8e-10, "lgamma": 8e-9}  # whose derivatives do not need them
_OTHERS = dict.fromkeys(("div", "sqrt", "rsqrt", "gather", "scatter", "scatter-add", "cumsum"), 2e-10)
_OTHERS |= dict.fromkeys(("exp", "expm1", "exp2", "logistic", "tanh", "erf"), 5e-10)
_OTHERS |= dict.fromkeys(("pow", "sin", "cos", "tan", "atan", "atan2", "erfc", "erf_inv", "digamma", "fft"), 5e-9)
_OTHERS |= dict.fromkeys(("sort", "igamma", "igammac", "regularized_incomplete_beta"), 5e-8)
_FREE = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient"})
_IN_PLACE = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}  # with the operand that holds the updates


class Cost(NamedTuple):
    """Seconds for one chain."""

    value: float
    logarithms: float  # the part of that which a gradient does without

    @property
    def gradient(self) -> float:
        """With the value."""
        return 2.5 * self.value - 1.5 * self.logarithms

    @staticmethod
    def of(jaxpr: core.Jaxpr, fixed: int) -> "Cost":
        """Of what depends on the inputs after the first `fixed`."""
        return _total([_of_equation(eqn) for eqn in dependent(jaxpr, fixed)])


def _total(parts: list[Cost], times: int = 1) -> Cost:
    return Cost(times * sum(part.value for part in parts), times * sum(part.logarithms for part in parts))


def _of_equation(eqn: core.JaxprEqn) -> Cost:
    name, inner = eqn.primitive.name, [_total(list(map(_of_equation, part.eqns))) for part in inner_jaxprs(eqn)]
    if name in ("scan", "while"):
        return _total(inner, eqn.params.get("length", OPEN_TURNS))
    if inner and name not in _OTHERS:  # a call, or the dearest of some branches
        return max(inner)
    if name in _FREE:
        return Cost(0, 0)
    if products := multiplications(eqn):
        return Cost(products * (_IN_A_FACTORISATION if name in FACTORISATIONS else MULTIPLY_ADD), 0)
    touched = [eqn.invars[_IN_PLACE[name]]] if name in _IN_PLACE else eqn.invars if "reduce" in name else eqn.outvars
    elements = max((math.prod(getattr(var.aval, "shape", ())) for var in touched), default=0)
    logarithms = elements * _LOGARITHMS.get(name, 0)
    return Cost(logarithms or elements * _OTHERS.get(name, _SIMPLE), logarithms)
