"""Reading and writing a few entries of a large array whose last axis is the chains, without copying it.

`vmap` would move the chains to the front and back again, and so copy a whole table to change one count. Here the array
is indexed as it lies in memory. Each function returns None for a case that it leaves to `vmap`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

Value = tuple[Any, bool]  # an array, and whether it has a chain axis


def with_chains(value: Value, shape: tuple[int, ...], num_chains: int) -> jax.Array:
    array, batched = value
    own, whole = jnp.shape(array), (*shape, num_chains)
    if batched and own == whole:
        return array
    first = len(shape) + batched - len(own)
    return lax.broadcast_in_dim(array, whole, tuple(range(first, first + len(own))))


def dynamic_slice(eqn: core.JaxprEqn, operands: Sequence[Value], num_chains: int) -> jax.Array | None:
    """`x[i, j]`, as a whole row of the flattened array, or if the indices differ between chains entry by entry."""
    ((array, batched), *starts), sizes = operands, eqn.params["slice_sizes"]
    if not batched or not 0 < array.size < 2**31:
        return None
    shape = array.shape[:-1]
    first = sum(
        jnp.clip(start.astype("int32"), 0, length - size) * stride
        for (start, _), length, size, stride in zip(starts, shape, sizes, _strides(shape), strict=True)
        if size < length
    )
    if any(own for _, own in starts):
        rows = first + _offsets(sizes, dict(enumerate(_strides(shape))))
        return array.ravel().at[_entries(rows, num_chains)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    leading = next((axis for axis, size in enumerate(sizes) if size > 1), len(sizes))
    if sizes[leading + 1 :] != shape[leading + 1 :]:
        return None
    rows = array.reshape(-1, num_chains)
    return lax.dynamic_slice_in_dim(rows, first, math.prod(sizes), allow_negative_indices=False).reshape(*sizes, -1)


def gather(eqn: core.JaxprEqn, operands: Sequence[Value], num_chains: int) -> jax.Array | None:
    """`effects[group]`, where the groups are data. A look-up copies a row of chains, and its derivative adds one."""
    (array, _), (indices, own) = operands
    if own:
        return None
    numbers, sizes = eqn.params["dimension_numbers"], (*eqn.params["slice_sizes"], num_chains)
    numbers = numbers._replace(offset_dims=(*numbers.offset_dims, eqn.outvars[0].aval.ndim))
    return eqn.primitive.bind(array, indices, **eqn.params | {"dimension_numbers": numbers, "slice_sizes": sizes})


def scatter(eqn: core.JaxprEqn, operands: Sequence[Value], num_chains: int) -> jax.Array | None:
    """`x.at[i, j].add(y)` and its kin."""
    numbers, (indices, own) = eqn.params["dimension_numbers"], operands[1]
    array, updates = (with_chains(operands[i], eqn.invars[i].aval.shape, num_chains) for i in (0, 2))
    shape, windows = array.shape[:-1], numbers.update_window_dims
    if numbers.operand_batching_dims or not 0 < array.size < 2**31:
        return None
    if not own:
        numbers = numbers._replace(update_window_dims=(*windows, updates.ndim - 1))
        return eqn.primitive.bind(array, indices, updates, **eqn.params | {"dimension_numbers": numbers})
    spanned = dict(zip((a for a in range(len(shape)) if a not in numbers.inserted_window_dims), windows, strict=True))
    strides, inside = _strides(shape), True
    rows = _offsets(updates.shape[:-1], {window: strides[axis] for axis, window in spanned.items()})
    for axis, start in zip(numbers.scatter_dims_to_operand_dims, jnp.unstack(indices, axis=-2), strict=True):
        start = jnp.expand_dims(start.astype(jnp.promote_types(start.dtype, "int32")), windows)
        clipped = jnp.clip(start, 0, shape[axis] - (updates.shape[spanned[axis]] if axis in spanned else 1))
        rows, inside = rows + clipped.astype("int32") * strides[axis], inside & (clipped == start)
    entries = jnp.where(inside | (eqn.params["mode"] == lax.GatherScatterMode.CLIP), _entries(rows, num_chains), -1)
    flat = {
        "dimension_numbers": lax.ScatterDimensionNumbers((), (0,), (0,)),
        "indices_are_sorted": False,
        "mode": lax.GatherScatterMode.FILL_OR_DROP,
    }
    return eqn.primitive.bind(array.ravel(), entries[..., None], updates, **eqn.params | flat).reshape(array.shape)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _offsets(window: Sequence[int], strides: dict[int, int]) -> jax.Array:
    """How many rows each entry of a window lies from its first, with an axis of 1 for the chains."""
    shape = *window, 1
    steps = (lax.broadcasted_iota("int32", shape, axis) * stride for axis, stride in strides.items())
    return sum(steps, jnp.zeros(shape, "int32"))


def _entries(rows: jax.Array, num_chains: int) -> jax.Array:
    return rows * num_chains + lax.broadcasted_iota("int32", (*rows.shape[:-1], num_chains), rows.ndim - 1)
