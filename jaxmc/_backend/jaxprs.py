"""Looking inside jaxprs, and copying them with changes."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jax.experimental import hijax
from jax.extend import core

# From JAX 0.12, operations such as `custom_root` are objects that expand into others, and that hold their own rules.
COMPOSITE: Any = getattr(hijax, "HiPrim", ())
_primitives: "weakref.WeakKeyDictionary[Any, frozenset[str]]" = weakref.WeakKeyDictionary()


def composites(eqn: core.JaxprEqn) -> list[Any]:
    return [value for value in eqn.params.values() if isinstance(value, COMPOSITE)]


def expanded(composite: Any) -> core.ClosedJaxpr:
    return jax.make_jaxpr(composite.expand)(*composite.in_avals)


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """What an operation such as a loop or a call is made of."""
    if not eqn.params:
        return []
    return [*core.jaxprs_in_params(eqn.params), *(expanded(composite).jaxpr for composite in composites(eqn))]


def primitives(jaxpr: core.Jaxpr) -> frozenset[str]:
    """The names of all its operations, at any depth."""
    if jaxpr not in _primitives:
        inner = (primitives(part) for eqn in jaxpr.eqns for part in inner_jaxprs(eqn))
        _primitives[jaxpr] = frozenset(eqn.primitive.name for eqn in jaxpr.eqns).union(*inner)
    return _primitives[jaxpr]


def dependent(jaxpr: core.Jaxpr, fixed: int) -> Iterator[core.JaxprEqn]:
    """The equations that depend on the inputs after the first `fixed`."""
    varying = set(jaxpr.invars[fixed:])
    for eqn in jaxpr.eqns:
        if any(not isinstance(var, core.Literal) and var in varying for var in eqn.invars):
            varying.update(eqn.outvars)
            yield eqn


def width(jaxpr: core.Jaxpr, fixed: int) -> int:
    """The number of elements in the largest array that is `dependent`."""
    return max(map(largest_array, dependent(jaxpr, fixed)), default=1)


def largest_array(eqn: core.JaxprEqn) -> int:
    inner = (largest_array(other) for jaxpr in inner_jaxprs(eqn) for other in jaxpr.eqns)
    return max([1, *inner, *(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)])


def on_its_own(jaxpr: core.Jaxpr, eqn: core.JaxprEqn) -> tuple[list[core.Var], Callable[..., list[Any]]]:
    """The variables that an equation of the jaxpr reads, and a function of their values that evaluates it."""
    variables = list(dict.fromkeys(var for var in eqn.invars if not isinstance(var, core.Literal)))
    info = jaxpr.debug_info._replace(arg_names=("",) * len(variables), result_paths=("",) * len(eqn.outvars))
    alone = core.Jaxpr((), variables, eqn.outvars, [eqn], eqn.effects, info)
    return variables, core.jaxpr_as_fun(core.ClosedJaxpr(alone, ()))


def rewritten(
    value: Any,
    equation: Callable[[core.JaxprEqn], core.JaxprEqn] = lambda eqn: eqn,
    constant: Callable[[Any], Any] = lambda x: x,
    skip: Collection[str] = (),
) -> Any:
    """A jaxpr, or a parameter of an operation, with every equation and constant in it mapped, at any depth.

    The operations named in `skip` are not entered. What does not change is returned itself, so that JAX's caches
    still know it.
    """

    def mapped(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            eqns = [equation(with_params(eqn)) for eqn in value.eqns]
            value = value if _same(eqns, value.eqns) else value.replace(eqns=eqns)
        elif isinstance(value, core.ClosedJaxpr):  # from JAX 0.12 the two are one class
            value = value if (inner := mapped(value.jaxpr)) is value.jaxpr else value.replace(jaxpr=inner)
        elif isinstance(value, tuple) and not _same(parts := list(map(mapped, value)), value):
            value = getattr(value, "_make", tuple)(parts)
        if isinstance(value, core.ClosedJaxpr) and not _same(consts := list(map(constant, value.consts)), value.consts):
            value = value.replace(consts=consts)
        return value

    def with_params(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if not eqn.params or eqn.primitive.name in skip:
            return eqn
        params = {name: mapped(param) for name, param in eqn.params.items()}
        return eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params)

    return mapped(value)


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
