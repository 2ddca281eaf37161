"""Inputs at which to evaluate a function of a kernel's, such as a conditional, outside any step."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout
from jaxmc.core.target import Cached
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, is_key


def inputs_at(function: Traced, layout: Layout, positions: PyTree, block: Layout | None) -> tuple[PyTree, ...]:
    """Its inputs at each of the `positions`, on a leading axis.

    An input that is shaped like the position, or like a `block` of it, is taken from there. In a sweep the block is the
    first entry, and the index is zero. Any other floats are fixed numbers between 0 and 1.
    """
    leaves = dict(zip(layout.names, jax.tree.leaves(positions), strict=True))
    count = len(jax.tree.leaves(positions)[0])

    def fill(like: Any, name: str | None = None) -> Any:
        if name in leaves and leaves[name].dtype == like.dtype:
            extra = leaves[name].ndim - 1 - like.ndim
            if extra >= 0 and leaves[name].shape[1 + extra :] == like.shape:
                return leaves[name][(slice(None), *[0] * extra)]
        if is_key(like):
            return jnp.broadcast_to(jax.random.key(0, dtype=like.dtype), (count, *like.shape))
        size = count * math.prod(like.shape)
        return (jnp.arange(1, size + 1) / (size + 1)).reshape(count, *like.shape).astype(like.dtype)

    def argument(example: PyTree) -> PyTree:
        if isinstance(example, Cached):
            return Cached(argument(example.position), jax.tree.map(fill, example.cache))
        found = Layout.of(example)
        for known in layout, block:
            if known is not None and (found.structure, found.shapes) == (known.structure, known.shapes):
                return found.structure.unflatten(map(fill, jax.tree.leaves(example), known.names))
        return jax.tree.map(fill, example)

    return tuple(map(argument, function.program.inputs(len(function.constants) + len(function.args))))
