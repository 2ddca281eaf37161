"""What the shape of a log-density's jaxpr says about hierarchies, before any value is known."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmc._backend import jaxprs

# These are linear in all their operands together, and the second set never multiplies one by another.
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice dynamic_update_slice
    gather neg pad reduce_sum reshape rev scatter scatter-add slice split squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)
_CHOICES = frozenset({"and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge", "max", "min", "select_n"})


def without_data(closed: core.ClosedJaxpr, fixed: int, limit: int) -> core.ClosedJaxpr:
    """The jaxpr with a constant for whatever is worked out from a varying array of over `limit` elements.

    What varies is the inputs after the first `fixed`. In a posterior, this leaves out the sums over rows of data.
    """

    def evaluate(closed: core.ClosedJaxpr, inputs: Sequence[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.constvars, [(x, False) for x in closed.consts], strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> tuple[Any, bool]:
            return (var.val, False) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            operands, outputs = list(map(read, eqn.invars)), [var.aval for var in eqn.outvars]
            varies = any(flag for _, flag in operands)
            if eqn.primitive.name == "jit":
                results = evaluate(eqn.params["jaxpr"], operands)
            elif varies and jaxprs.largest_array(eqn) > limit and not eqn.effects and all(map(_is_number, outputs)):
                results = [(jnp.ones(like.shape, like.dtype), False) for like in outputs]
            else:
                variables, fn = jaxprs.on_its_own(jaxpr, eqn)
                results = [(x, varies) for x in fn(*(known[var][0] for var in variables))]
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def cut(*inputs: jax.Array) -> list[jax.Array]:
        return [x for x, _ in evaluate(closed, [(x, i >= fixed) for i, x in enumerate(inputs)])]

    return jax.make_jaxpr(cut)(*closed.in_avals)


def _is_number(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)


def may_have_scale(jaxpr: core.Jaxpr, fixed: int, limit: int) -> bool:
    """Whether one input after the first `fixed` may set the scale of another.

    That takes a product of two values that vary, in a function that is not just quadratic. A product of over `limit`
    elements is a regression's residuals over their scale, unless something is gathered by group.
    """
    products, gathers = [], []

    def degrees(jaxpr: core.Jaxpr, inputs: Sequence[float]) -> list[float]:
        """Of the outputs, as polynomials."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> float:
            return 0 if isinstance(var, core.Literal) else known.get(var, 0)

        for eqn in jaxpr.eqns:
            name, given, inner = eqn.primitive.name, list(map(read, eqn.invars)), jaxprs.inner_jaxprs(eqn)
            if not any(given):
                continue
            results = [_degree(eqn, given)] * len(eqn.outvars)
            if name == "jit":
                results = degrees(inner[0], given)
            elif inner and name not in _LINEAR:
                for part in inner:
                    degrees(part, given if name.startswith("custom_jvp") else [math.inf] * len(part.invars))
            elif name == "gather":
                gathers.append(eqn)
            elif name not in _LINEAR | _CHOICES and len({var for var in eqn.invars if read(var)}) > 1:
                products.append(jaxprs.largest_array(eqn))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    (degree,) = degrees(jaxpr, [int(i >= fixed) for i in range(len(jaxpr.invars))])
    return degree > 2 and any(size <= limit or bool(gathers) for size in products)


def _degree(eqn: core.JaxprEqn, given: list[float]) -> float:
    name = eqn.primitive.name
    if name in _LINEAR or (name == "div" and not given[1]) or (name == "triangular_solve" and not given[0]):
        return max(given)
    if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
        return 2 * given[0]
    return sum(given) if name in ("mul", "dot_general") else math.inf
