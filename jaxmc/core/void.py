"""Marking the positions of chains that have gone wrong, so that nothing computed from them looks right."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout
from jaxmc.core.tree import PyTree, is_float, is_key


def voided(valid: jax.Array, value: PyTree, layout: Layout) -> PyTree:
    """With NaN in the chains that are not `valid`, or in an integer leaf the end of its range that is furthest from 0.

    Chains are on the last axis. `valid` and the leaves may share further leading axes.
    """

    def mark(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if is_key(leaf) or leaf.dtype == bool:
            return leaf
        void: Any = jnp.nan if is_float(leaf) else jnp.iinfo(leaf.dtype).min or jnp.iinfo(leaf.dtype).max
        return jnp.where(jnp.expand_dims(valid, _entry_axes(shape)), leaf, jnp.asarray(void, leaf.dtype))

    return layout.structure.unflatten(map(mark, jax.tree.leaves(value), layout.shapes))


def is_void(value: PyTree, layout: Layout) -> Any:
    """Which chains bear that mark. In an unsigned leaf it could be an ordinary value, such as a white pixel."""
    void: Any = False
    for leaf, shape in zip(jax.tree.leaves(value), layout.shapes, strict=True):
        if leaf.size and is_float(leaf):  # one entry shows it
            void |= jnp.isnan(leaf[..., *[0] * len(shape), :])
        elif leaf.size and jnp.issubdtype(leaf.dtype, jnp.signedinteger):
            void |= leaf.max(_entry_axes(shape)) == jnp.iinfo(leaf.dtype).min
    return void


def _entry_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(-1 - len(shape), -1))
