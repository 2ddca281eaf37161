"""Telling from a program that it cannot jump at a place which moves with its data."""

from jax import numpy as jnp
from jax.extend import core

from jaxmc._backend.program import Program
from jaxmc._backend.softplus import is_logaddexp

# Defined and continuous everywhere, or but for poles. A selection or a look-up jumps only where its index does.
_CONTINUOUS = """
    abs add add_any asinh atan broadcast_in_dim clamp complex concatenate conj conv_general_dilated copy cos cosh
    cumlogsumexp cummax cummin cumprod cumsum div dot_general dynamic_slice dynamic_update_slice erf erfc exp exp2 expm1
    gather imag integer_pow logistic max min mul neg one_minus_square pad real reduce_max reduce_min reduce_prod
    reduce_sum reduce_window_max reduce_window_sum reshape rev scatter scatter-add select_n sin sinh slice split square
    squeeze stack stage stop_gradient sub tanh tile transpose unstack
"""
_SAFE = frozenset(_CONTINUOUS.split())
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_DATA, _INPUT = 1, 2  # bits, for what a value depends on


def may_jump(program: Program, num_data: int) -> bool:
    """Whether an operation that is not known to be continuous reads both the floats in the data, and the inputs."""
    jaxpr = program.jaxpr.jaxpr
    data = [_DATA * jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in jaxpr.invars[:num_data]]
    return _may_jump(jaxpr, data + [_INPUT] * (len(jaxpr.invars) - num_data))


def _may_jump(jaxpr: core.Jaxpr, sources: list[int]) -> bool:
    known = dict(zip(jaxpr.invars, sources, strict=True))
    for eqn in jaxpr.eqns:
        reads = [0 if isinstance(var, core.Literal) else known.get(var, 0) for var in eqn.invars]
        source = sum(bit for bit in (_DATA, _INPUT) if any(bit & read for read in reads))
        known.update(dict.fromkeys(eqn.outvars, source))
        if source != _DATA | _INPUT or (name := eqn.primitive.name) in _SAFE or is_logaddexp(eqn):
            continue
        if name in _CALLS:
            inner = eqn.params[_CALLS[name]]
            if _may_jump(getattr(inner, "jaxpr", inner), reads):
                return True
        elif name != "convert_element_type" or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
            return True
    return False
