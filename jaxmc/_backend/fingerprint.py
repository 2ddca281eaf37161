"""A hashable description of what a jaxpr computes, equal for two traces of the same code."""

import hashlib
import os
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmc._backend.jaxprs import COMPOSITE, composites, expanded, inner_jaxprs

# Derivative rules are fresh Python objects in every trace. `has_own_rules` tells the caller to look into them.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_known: "weakref.WeakKeyDictionary[Any, Hashable]" = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: core.Jaxpr) -> Hashable:
    """Covers the operations and their literals, but not the values of the jaxpr's own constants."""
    if jaxpr not in _known:
        numbers: dict[Any, int] = {}

        def atom(var: Any) -> Hashable:
            if isinstance(var, core.Literal):
                return describe(np.asarray(var.val))
            return numbers.setdefault(var, len(numbers)), var.aval.str_short()

        inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
        equations = tuple(
            (
                eqn.primitive.name,
                tuple(map(atom, (*eqn.invars, *eqn.outvars))),
                tuple((name, describe(value)) for name, value in eqn.params.items() if name not in _RULES),
            )
            for eqn in jaxpr.eqns
        )
        _known[jaxpr] = inputs, equations, tuple(map(atom, jaxpr.outvars))
    return _known[jaxpr]


def has_own_rules(jaxpr: core.Jaxpr) -> bool:
    """Whether a custom derivative rule from outside JAX is called, whose code the fingerprint cannot see."""
    for eqn in jaxpr.eqns:
        if _RULES & eqn.params.keys():
            if not rule_is_jaxs(eqn):
                return True
        elif composites(eqn) or any(map(has_own_rules, inner_jaxprs(eqn))):
            return True
    return False


def rule_is_jaxs(eqn: core.JaxprEqn) -> bool:
    """Whether a call with a custom derivative is of one of JAX's own functions, with the rule that JAX gave it."""
    function = eqn.params["call_jaxpr"].jaxpr.debug_info
    rule = getattr(eqn.params.get("jvp_jaxpr_fun") or eqn.params.get("bwd"), "debug_info", None)
    files = [getattr(info, "func_filename", None) or "" for info in (function, rule)]
    wrapped = files[1].endswith("custom_derivatives.py")  # by `defjvps`, which hides whose rule it is
    return all(file.startswith(jax.__path__[0] + os.sep) for file in files) and (
        not wrapped or function.func_name in ("relu", "relu6", "logit", "log1mexp")
    )


def describe(value: Any) -> Hashable:
    """A hashable stand-in for a parameter of an operation. Constants inside it count."""
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), tuple(map(describe, value.consts))
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, COMPOSITE):
        return type(value).__name__, describe(expanded(value))
    if isinstance(value, tuple | list):
        return tuple(map(describe, value))
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return describe(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype.str, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, which costs a compilation and is never wrong
    return value
