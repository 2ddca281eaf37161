"""A quicker `jnp.logaddexp`, which is most of the work in a logistic regression or a mixture.

The value is the same to the bit. It is made in two short loops, and its derivative needs one exponential.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmc._backend.fingerprint import rule_is_jaxs
from jaxmc._backend.fusion import WORTH_A_LOOP, unfused
from jaxmc._backend.settings import standard_numerics


def is_logaddexp(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` calls JAX's own, as `softplus` and `log_sigmoid` do, on real numbers."""
    return (
        eqn.primitive.name == "custom_jvp_call"
        and eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "logaddexp"
        and rule_is_jaxs(eqn)
        and len(eqn.invars) == 2
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    )


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    return _from_ratio(a, b, _ratio(a, b) if a.size < WORTH_A_LOOP else unfused(_ratio, (), a, b))


@functools.partial(logaddexp.defjvp, symbolic_zeros=True)
@standard_numerics()
def _derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (a, b), ratio = primals, _ratio(*primals)
    for own, other, tangent, unused in ((a, b, *tangents), (b, a, *tangents[::-1])):
        if isinstance(unused, SymbolicZero):  # as in a softplus, whose gradient alone is then one short loop
            return _from_ratio(a, b, ratio), jax.nn.sigmoid(own - other) * tangent
    larger = 1 / (1 + ratio)  # its share of the sum
    first, second = jnp.where(a >= b, larger, ratio * larger), jnp.where(a >= b, ratio * larger, larger)
    return _from_ratio(a, b, ratio), first * tangents[0] + second * tangents[1]


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """The smaller term over the larger."""
    return jnp.exp(jnp.where(a >= b, b - a, a - b))


def _from_ratio(a: jax.Array, b: jax.Array, ratio: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(a - b), a + b, jnp.where(a >= b, a, b) + jnp.log1p(ratio))
