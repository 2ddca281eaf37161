"""A jaxpr as one list of operations, with its calls inlined and what no result needs left out."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})

Values = dict[Any, Any]  # of a jaxpr's variables


class Flat(NamedTuple):
    """It has lost any custom derivative rules, so it must not be differentiated. Effects are not kept."""

    invars: list[core.Var]  # the constants of the outermost jaxpr, and then its inputs
    constants: Values  # of the inner ones
    eqns: list[core.JaxprEqn]
    outvars: list[Any]

    @staticmethod
    def of(closed: core.ClosedJaxpr) -> "Flat":
        eqns, constants = [], {}

        def inline(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
            """With new variables, since several calls may share a jaxpr."""
            names = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

            def rename(old: Iterable[Any]) -> list[Any]:
                return [var if isinstance(var, core.Literal) else names[var] for var in old]

            for eqn in jaxpr.eqns:
                if eqn.primitive.name in _CALLS:
                    inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
                    own = {
                        core.Var(var.aval): x
                        for var, x in zip(inner.constvars, getattr(inner, "consts", ()), strict=True)
                    }
                    constants.update(own)
                    results = inline(getattr(inner, "jaxpr", inner), [*own, *rename(eqn.invars)])
                else:
                    results = [core.Var(var.aval) for var in eqn.outvars]
                    eqns.append(eqn.replace(invars=rename(eqn.invars), outvars=results))
                names.update(zip(eqn.outvars, results, strict=True))
            return rename(jaxpr.outvars)

        invars = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        outvars = inline(closed.jaxpr, invars)
        return Flat(invars, constants, needed(eqns, outvars), outvars)


def variables(eqn: core.JaxprEqn) -> list[core.Var]:
    """Its operands, but for literals."""
    return [var for var in eqn.invars if not isinstance(var, core.Literal)]


def needed(eqns: Sequence[core.JaxprEqn], results: Iterable[Any]) -> list[core.JaxprEqn]:
    """Those of the `eqns` that the `results` are computed by."""
    live, kept = {var for var in results if not isinstance(var, core.Literal)}, []
    for eqn in reversed(eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(variables(eqn))
            kept.append(eqn)
    return kept[::-1]


def read(known: Values, var: Any) -> Any:
    return var.val if isinstance(var, core.Literal) else known[var]


def apply(eqn: core.JaxprEqn, operands: Sequence[Any], params: dict[str, Any] | None = None) -> Values:
    """The results of an equation, if need be with other `params`."""
    primitive = eqn.primitive
    with eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params if params is None else params))
    return dict(zip(eqn.outvars, results if primitive.multiple_results else [results], strict=True))
