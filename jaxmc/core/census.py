"""What a jaxpr asks of the machine, from which follows how it is compiled, tiled and shared among threads."""

import dataclasses
import math

from jax.extend import core

from jaxmc.core.jaxprs import inner_jaxprs


@dataclasses.dataclass(frozen=True)
class Census:
    width: int = 1  # elements in the largest array
    operations: float = 0  # elements in all arrays, once for each turn of a loop: infinite if values decide that
    primitives: frozenset[str] = frozenset()

    @staticmethod
    def of(jaxpr: core.Jaxpr, fixed: int = 0) -> "Census":
        """Only what depends on the inputs after the first `fixed` has a width."""
        varying, parts = set(jaxpr.invars[fixed:]), []
        for eqn in jaxpr.eqns:
            part = _of_equation(eqn)
            if any(not isinstance(var, core.Literal) and var in varying for var in eqn.invars):
                varying.update(eqn.outvars)
            else:
                part = dataclasses.replace(part, width=1)
            parts.append(part)
        return _total(parts)


def _of_equation(eqn: core.JaxprEqn) -> Census:
    name, sizes = eqn.primitive.name, [math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars]
    inner = _total([_of_equation(other) for jaxpr in inner_jaxprs(eqn) for other in jaxpr.eqns])
    unknown = name == "while" or (name == "cond" and not eqn.params.get("branches_platforms"))
    turns = math.inf if unknown else eqn.params["length"] if name == "scan" else 1
    operations = turns * inner.operations if inner.operations else sum(sizes)
    return Census(max([inner.width, *sizes]), operations, inner.primitives | {name})


def _total(parts: list[Census]) -> Census:
    width, operations = max((part.width for part in parts), default=1), sum(part.operations for part in parts)
    return Census(width, operations, frozenset().union(*(part.primitives for part in parts)))
