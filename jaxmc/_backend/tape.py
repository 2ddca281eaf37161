"""The memory that reverse mode needs for one point: the values that it keeps for the backward pass, its tape.

An operation that is not linear is taken to keep what it reads and what it gives, and a product only what it reads. That
is rarely too little, and for a function with a rule of its own, such as `logaddexp`, about `EXCESS` times too much.
"""

import math
from typing import NamedTuple

from jax.extend import core

from jaxmc._backend.jaxprs import inner_jaxprs

EXCESS = 4
_PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated"})
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice dynamic_update_slice
    gather neg pad reduce_sum reshape rev scatter scatter-add select_n slice split squeeze stack stop_gradient sub
    transpose unstack""".split()  # noqa: SIM905
)


class _Value(NamedTuple):
    varies: bool  # with the point. What does not is shared by all points, and is not counted.
    copies: int  # one for each turn of the loops in which it changes


_CONSTANT = _Value(False, 1)


def tape_bytes(jaxpr: core.Jaxpr, fixed: int) -> int:
    """For a jaxpr whose inputs, after the first `fixed`, are the point."""
    return sum(_tape(jaxpr, [_Value(i >= fixed, 1) for i in range(len(jaxpr.invars))]))


def _tape(jaxpr: core.Jaxpr, inputs: list[_Value]) -> tuple[int, int]:
    """The bytes that are kept throughout, and the most that any one `jax.checkpoint` adds while it is recomputed."""
    values, kept = dict(zip(jaxpr.invars, inputs, strict=True)), set()
    nested = recomputed = 0
    for eqn in jaxpr.eqns:
        reads = [_CONSTANT if isinstance(var, core.Literal) else values.get(var, _CONSTANT) for var in eqn.invars]
        result = _Value(any(x.varies for x in reads), max((x.copies for x in reads), default=1))
        values |= dict.fromkeys(eqn.outvars, result)
        name, varying = eqn.primitive.name, [var for var, x in zip(eqn.invars, reads, strict=True) if x.varies]
        if not varying or name in _LINEAR:
            continue
        if name == "remat2":
            kept.update(varying)
            recomputed = max(recomputed, sum(_tape(eqn.params["jaxpr"], [_Value(x.varies, 1) for x in reads])))
        elif parts := inner_jaxprs(eqn):
            for part in parts:  # the branches of a `cond` all run under `vmap`
                more, again = _tape(part, _inputs(eqn, part, reads, result))
                nested, recomputed = nested + more, max(recomputed, again)
        else:
            kept.update(varying, () if name in _PRODUCTS else eqn.outvars)
    return nested + sum(_bytes(var) * values[var].copies for var in kept), recomputed


def _inputs(eqn: core.JaxprEqn, part: core.Jaxpr, reads: list[_Value], result: _Value) -> list[_Value]:
    """Those of a `part` of an operation. A scan's are its constants, its carry, and a slice of each array."""
    if eqn.primitive.name != "scan":  # any operands that steer it come first
        return ([result] * len(part.invars) + reads)[len(reads) :]
    copies = result.copies * eqn.params["length"]
    carried = sum(_shape(a) == _shape(b) for a, b in zip(eqn.outvars, part.outvars, strict=False))
    end = sum(_shape(a) == _shape(b) for a, b in zip(eqn.invars, part.invars, strict=True))
    return reads[: end - carried] + [_Value(True, copies)] * carried + [_Value(x.varies, copies) for x in reads[end:]]


def _shape(var: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _bytes(var: core.Var) -> int:
    return math.prod(_shape(var)) * getattr(getattr(var.aval, "dtype", None), "itemsize", 0)
