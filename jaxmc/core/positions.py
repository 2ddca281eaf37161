"""Turning what a user wrote as a position, and as its constraints, into arrays and a `Space`."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.layout import Layout, leaf_name
from jaxmc.core.space import Constraint, Space
from jaxmc.core.tree import PyTree, is_float, is_key, pytree


@pytree
class PerChain:
    positions: PyTree


def count_positions(positions: PyTree, who: str = "per_chain") -> int:
    """The length of the leading axis, which every leaf must have."""
    counts = {leaf_name(path): leaf.shape[:1] for path, leaf in jax.tree.leaves_with_path(positions)}
    if len(set(counts.values())) != 1 or not all(count and count[0] for count in counts.values()):
        raise ValueError(f"{who} needs one leading axis of chains on every leaf, but they have {counts}.")
    return len(jax.tree.leaves(positions)[0])


def one_position(positions: PyTree) -> PyTree:
    """The shapes and dtypes of one of them."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), positions)


def as_position(position: PyTree, continuous: Callable[[PyTree], Collection[int]]) -> PyTree:
    """`position` with arrays for leaves. `continuous`, given its tree of leaf numbers, says which must be floats."""
    pairs, structure = jax.tree.flatten_with_path(position, is_leaf=_is_plain)
    if not pairs:
        raise ValueError("The position holds no values.")
    moved = continuous(structure.unflatten(range(len(pairs))))
    return structure.unflatten(_as_leaf(leaf_name(path), leaf, i in moved) for i, (path, leaf) in enumerate(pairs))


def _as_leaf(name: str, leaf: Any, continuous: bool) -> Any:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | complex) and jnp.iscomplexobj(leaf):
        raise TypeError(f"The leaf '{name}' is complex. Sample its real and imaginary parts as two real leaves.")
    if _is_plain(leaf):
        leaf = np.array(leaf, float if continuous else None)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic) or getattr(leaf.dtype, "kind", "f") in "OUS":
        advice = " For an Equinox module, sample the arrays that eqx.partition gives." if callable(leaf) else ""
        raise TypeError(f"The leaf '{name}' is a {type(leaf).__name__}, not a real number or array.{advice}")
    if continuous and not is_float(leaf):
        raise TypeError(
            f"The leaf '{name}' has dtype {leaf.dtype}, but its kernel moves continuously. Make it a float, or "
            "update it with enumeration, conditional or metropolis in a gibbs kernel."
        )
    if is_key(leaf):
        return leaf
    if is_traced(leaf) or (isinstance(leaf, jax.Array) and leaf.weak_type):
        return jnp.asarray(leaf, leaf.dtype)
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _is_plain(node: Any) -> bool:
    """Whether `node` is a Python number, or a rectangular list of them."""
    if type(node) is list and node and all(map(_is_plain, node)):
        return len({np.shape(item) for item in node}) == 1
    return type(node) in (bool, int, float)


def make_space(position: PyTree, constraints: PyTree = None) -> Space:
    """`constraints` is a prefix of the position's tree, in which a dict may leave keys out."""
    layout = Layout.of(position)
    if layout.size == 0:
        raise ValueError("The position holds no values.")
    found: list[Any] = [None] * len(layout.names)

    def assign(constraint: Any, numbered: PyTree) -> None:
        if isinstance(constraint, Constraint):
            for i in jax.tree.leaves(numbered):
                found[i] = constraint
        elif isinstance(constraint, dict):
            for name, inner in constraint.items():
                assign(inner, lookup(numbered, name, "constraints"))
        elif (
            isinstance(constraint, list | tuple)
            and isinstance(numbered, list | tuple)
            and len(constraint) == len(numbered)
        ):
            for pair in zip(constraint, numbered, strict=True):
                assign(*pair)
        elif constraint is not None:
            raise TypeError(
                f"constraints must follow the position's structure down to members of jaxmc.constraints, but holds "
                f"{constraint!r}. Write, for example, constraints={{'sigma': jaxmc.constraints.positive}}."
            )

    assign(constraints, layout.numbered())
    for constraint, name, shape, dtype in zip(found, layout.names, layout.shapes, layout.dtypes, strict=True):
        if constraint is not None:
            if not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"The leaf '{name}' has a constraint, so it must be a float, not {dtype}.")
            try:
                constraint.free_shape(shape)
            except ValueError as error:
                raise ValueError(f"The constraint does not fit the leaf '{name}' of shape {shape}: {error}") from None
    return Space(tuple(found), layout)


def lookup(node: PyTree, name: Any, who: str) -> PyTree:
    """A dict's value, a field, or a sequence's item."""
    if isinstance(node, dict):
        if name in node:
            return node[name]
    elif isinstance(name, str) and not isinstance(node, int) and hasattr(node, name):
        return getattr(node, name)
    elif isinstance(name, int) and isinstance(node, list | tuple) and 0 <= name < len(node):
        return node[name]
    has = f"has {list(node)}" if isinstance(node, dict) else "is one array" if isinstance(node, int) else "does not"
    raise ValueError(f"{who} names {name!r}, but the position {has}.")
