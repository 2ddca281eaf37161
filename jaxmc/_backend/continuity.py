"""Telling from a program that it cannot jump at a place which moves with its data."""

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmc._backend.program import Program
from jaxmc._backend.softplus import is_logaddexp

# Continuous wherever their operands are finite. A selection or a look-up jumps only where its index does.
_CONTINUOUS = """
    abs add add_any asinh atan broadcast_in_dim clamp complex concatenate conj conv_general_dilated copy cos cosh
    cumlogsumexp cummax cummin cumprod cumsum dot_general dynamic_slice dynamic_update_slice erf erfc exp exp2 expm1
    gather imag is_finite logistic max min mul neg one_minus_square pad real reduce_max reduce_min reduce_prod
    reduce_sum reduce_window_max reduce_window_sum reshape rev scatter scatter-add select_n sin sinh slice split square
    squeeze stack stage stop_gradient sub tanh tile transpose unstack
"""
_SAFE = frozenset(_CONTINUOUS.split())
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_MAKE_SIGN, _KEEP_SIGN = {"abs", "cosh", "exp", "square"}, {"add", "broadcast_in_dim", "mul", "reduce_sum", "sqrt"}

# Bits, for what is known of a value: what it depends on, and that it is real and not negative.
_DATA, _INPUT, _NONNEGATIVE = 1, 2, 4
_BOTH = _DATA | _INPUT


def may_jump(program: Program, num_data: int) -> bool:
    """Whether an operation that is not known to be continuous reads both the floats in the data, and the inputs."""
    jaxpr = program.jaxpr.jaxpr
    data = [_DATA * jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in jaxpr.invars[:num_data]]
    return _may_jump(jaxpr, data + [_INPUT] * (len(jaxpr.invars) - num_data))


def _may_jump(jaxpr: core.Jaxpr, inputs: list[int]) -> bool:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: core.Var | core.Literal) -> int:
        if isinstance(var, core.Literal):
            return _NONNEGATIVE * bool(np.isrealobj(var.val) and np.all(np.asarray(var.val) >= 0))
        return known.get(var, 0)

    for eqn in _needed(jaxpr):
        operands = list(map(read, eqn.invars))
        sources = sum(bit for bit in (_DATA, _INPUT) if any(bit & operand for operand in operands))
        if sources == _BOTH and not _is_continuous(eqn, operands):
            return True
        known.update(dict.fromkeys(eqn.outvars, sources | _NONNEGATIVE * _is_nonnegative(eqn, operands)))
    return False


def _needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations that the outputs depend on. `logsumexp` works out a sign that it does not return."""
    wanted, found = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            found.append(eqn)
    return found[::-1]


def _is_continuous(eqn: core.JaxprEqn, operands: list[int]) -> bool:
    match eqn.primitive.name:
        case name if name in _CALLS:
            inner = eqn.params[_CALLS[name]]
            return is_logaddexp(eqn) or not _may_jump(getattr(inner, "jaxpr", inner), operands)
        case "convert_element_type":
            return jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        case "div":  # abs(x - a) / (x - a) jumps
            return operands[1] & _BOTH != _BOTH and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
        case "integer_pow":
            return eqn.params["y"] >= 0
        case "log" | "log1p" | "sqrt":
            return bool(operands[0] & _NONNEGATIVE)
        case name:
            return name in _SAFE


def _is_nonnegative(eqn: core.JaxprEqn, operands: list[int]) -> bool:
    name = eqn.primitive.name
    if name in _KEEP_SIGN and all(operand & _NONNEGATIVE for operand in operands):
        return True
    squares = (name == "mul" and eqn.invars[0] is eqn.invars[1]) or (name == "integer_pow" and eqn.params["y"] == 2)
    return (squares or name in _MAKE_SIGN) and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
