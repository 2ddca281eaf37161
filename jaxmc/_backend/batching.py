"""Evaluating a jaxpr for all chains at once, with the chains kept on the last axis throughout.

`vmap` moves its axis to the front whenever an elementwise operation mixes in data, and XLA then spends more time
transposing than computing. Here such operands are broadcast instead. Every other operation is left to `vmap`,
one at a time. It is for jaxprs whose primitives are all `INTERPRETABLE`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmc._backend import keys, tables
from jaxmc._backend.flat import apply
from jaxmc._backend.fusion import is_lattice_sum, lattice_sum
from jaxmc._backend.jaxprs import on_its_own
from jaxmc._backend.primitives import ELEMENTWISE
from jaxmc._backend.softplus import is_logaddexp, logaddexp
from jaxmc._backend.tables import Value, with_chains

_BROADCAST = {"add", "add_any", "sub", "mul", "div", "rem", "pow", "max", "min", "select_n", "atan2"}
_BROADCAST |= {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"}
# With one operand, these take the chains as one more axis.
_AS_IT_IS = ELEMENTWISE | {"convert_element_type", "reduce_sum", "reduce_max", "squeeze"}
_RULES = {"dynamic_slice": tables.dynamic_slice, "gather": tables.gather}
_RULES |= dict.fromkeys(
    ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), tables.scatter
)
_RULES |= dict.fromkeys(("random_bits", "random_split", "random_fold_in"), keys.random)


def evaluate_for_chains(closed: core.ClosedJaxpr, inputs: Sequence[Value], num_chains: int) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), [(x, False) for x in closed.consts] + list(inputs), strict=True)
    )

    def read(var: Any) -> Value:
        return (var.val, False) if isinstance(var, core.Literal) else known[var]

    discrete = not any(batched and jnp.issubdtype(x.dtype, jnp.inexact) for x, batched in inputs)
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if discrete and is_lattice_sum(eqn) and operands[0][1]:
            results = [(lattice_sum(operands[0][0]), True)]
        else:
            results = _apply(jaxpr, eqn, operands, num_chains)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: core.Jaxpr, eqn: core.JaxprEqn, operands: list[Value], num_chains: int) -> list[Value]:
    name, batched = eqn.primitive.name, any(flag for _, flag in operands)
    if not batched or (len(operands) == 1 and name in _AS_IT_IS):
        return [(result, batched) for result in apply(eqn, [x for x, _ in operands]).values()]
    if name == "jit":
        return evaluate_for_chains(eqn.params["jaxpr"], operands, num_chains)
    if name in _BROADCAST or is_logaddexp(eqn):
        arrays = [with_chains(x, eqn.outvars[0].aval.shape, num_chains) for x in operands]
        return [(eqn.primitive.bind(*arrays, **eqn.params) if name in _BROADCAST else logaddexp(*arrays), True)]
    if name == "concatenate":
        arrays = [with_chains(x, var.aval.shape, num_chains) for x, var in zip(operands, eqn.invars, strict=True)]
        return [(jnp.concatenate(arrays, eqn.params["dimension"]), True)]
    if name in _RULES and (result := _RULES[name](eqn, operands, num_chains)) is not None:
        return [(result, True)]
    known = {var: x for var, x in zip(eqn.invars, operands, strict=True) if not isinstance(var, core.Literal)}
    variables, fn = on_its_own(jaxpr, eqn)
    fn = jax.vmap(fn, [-1 if known[var][1] else None for var in variables], -1)
    return [(result, True) for result in fn(*(known[var][0] for var in variables))]
