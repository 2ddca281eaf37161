"""What each operation does with an axis of data rows: it keeps the rows apart, sums over them, or mixes them.

The axis is known by its length. That may be chance, so each rule checks that the operation really pairs row i of its
operands with row i of its results. An array with two axes of that length has no rows.
"""

import math
from typing import Any

from jax.extend import core

from jaxmc._backend.primitives import ELEMENTWISE

_ANY_AXIS = ELEMENTWISE | {"broadcast_in_dim", "convert_element_type", "copy", "squeeze", "stop_gradient", "transpose"}
_REDUCTIONS = {"argmax", "argmin", *(f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum"))}
_ALONG = {"concatenate": "dimension", "iota": "dimension", "split": "axis", "stack": "axis", "unstack": "axis"}
_ALONG |= dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis")
_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


def row_axis(var: Any, rows: int) -> int | None:
    shape = getattr(var.aval, "shape", ())
    return shape.index(rows) if shape.count(rows) == 1 else None


def keeps_rows(eqn: core.JaxprEqn, rows: int) -> bool:
    """Whether each row of its results is made from the same row of those operands that have rows."""
    name, params = eqn.primitive.name, eqn.params
    given, made = ([row_axis(var, rows) for var in part] for part in (eqn.invars, eqn.outvars))
    if not made or None in made or _is_ambiguous(eqn, rows):
        return False
    if name in _ANY_AXIS:
        return True
    if name in _REDUCTIONS:
        return given[0] not in params["axes"]
    if name in _ALONG:
        return None not in given and params[_ALONG[name]] != (given[0] if name in ("split", "unstack") else made[0])
    if name == "slice":
        return given == made
    if name == "pad":
        return given[0] == made[0] and params["padding_config"][made[0]] == (0, 0, 0)
    if name == "reshape":
        before = [
            math.prod(var.aval.shape[:axis]) for var, axis in zip(eqn.invars + eqn.outvars, given + made, strict=True)
        ]
        return given[0] is not None and params["dimensions"] is None and before[0] == before[1]
    if name == "dot_general":
        return all(axis not in summed for axis, summed in zip(given, params["dimension_numbers"][0], strict=True))
    if name == "gather":
        numbers = params["dimension_numbers"]
        if given[1] is None:
            return made[0] in numbers.offset_dims and _is_window(given[0], numbers.start_index_map, params, rows)
        return made[0] not in numbers.offset_dims and given[0] in (None, *numbers.operand_batching_dims)
    if name == "scatter-add":
        numbers = params["dimension_numbers"]
        if given[1] is None:
            indexed = *numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims
            return given[0] not in indexed and given[2] in numbers.update_window_dims
        return given[0] in numbers.operand_batching_dims
    return False


def sums_rows(eqn: core.JaxprEqn, rows: int) -> bool:
    """Whether its result is a sum of a term from each row, added for a scatter to its first operand."""
    name, params, given = eqn.primitive.name, eqn.params, [row_axis(var, rows) for var in eqn.invars]
    if _is_ambiguous(eqn, rows) or any(row_axis(var, rows) is not None for var in eqn.outvars):
        return False
    if name == "reduce_sum":
        return given[0] is not None
    if name == "dot_general":
        return tuple(given) in zip(*params["dimension_numbers"][0], strict=True)
    if name == "scatter-add":
        return (
            given[0] is None
            and None not in given[1:]
            and given[2] not in params["dimension_numbers"].update_window_dims
        )
    return False


def params_for(eqn: core.JaxprEqn, rows: int, tile: int) -> dict[str, Any]:
    """The parameters of an operation that keeps or sums the rows, for a `tile` of them."""
    name, params = eqn.primitive.name, dict(eqn.params)
    if name in _SHAPES:
        axis, sizes = row_axis(eqn.outvars[0], rows), params[_SHAPES[name]]
        params[_SHAPES[name]] = tuple(tile if i == axis else size for i, size in enumerate(sizes))
    elif name == "gather":
        params["slice_sizes"] = tuple(tile if size == rows else size for size in params["slice_sizes"])
    return params


def _is_ambiguous(eqn: core.JaxprEqn, rows: int) -> bool:
    """Whether that length is also another axis's, or that of the vectors of an index."""
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    indexes = eqn.primitive.name in ("gather", "scatter-add")
    return any(shape.count(rows) > 1 for shape in shapes) or (indexes and shapes[1][-1] == rows)


def _is_window(axis: int | None, indexed: tuple[int, ...], params: dict[str, Any], rows: int) -> bool:
    return axis is not None and axis not in indexed and params["slice_sizes"][axis] == rows
