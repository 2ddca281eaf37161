"""The structure, shapes, dtypes and names of a pytree, and its packing into one matrix for each dtype."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import PyTree, float_type


@dataclasses.dataclass(frozen=True)
class Layout:
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]
    names: tuple[str, ...]

    @staticmethod
    def of(tree: PyTree) -> "Layout":
        pairs, structure = jax.tree.flatten_with_path(tree)
        shapes, dtypes = tuple(leaf.shape for _, leaf in pairs), tuple(np.dtype(leaf.dtype) for _, leaf in pairs)
        return Layout(structure, shapes, dtypes, tuple(leaf_name(path) for path, _ in pairs))

    def example(self) -> PyTree:
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def float_type(self) -> Any:
        floats = [dtype for dtype in self.dtypes if jnp.issubdtype(dtype, jnp.floating)]
        return float_type(*floats or self.dtypes)

    @property
    def packs(self) -> dict[Any, list[int]]:
        """The leaves of each dtype."""
        return {dtype: [i for i, d in enumerate(self.dtypes) if d == dtype] for dtype in dict.fromkeys(self.dtypes)}

    @property
    def pack_sizes(self) -> dict[Any, int]:
        return {dtype: sum(math.prod(self.shapes[i]) for i in members) for dtype, members in self.packs.items()}

    def split(self, entries: Any) -> PyTree:
        """`unpack`, for all packs joined in one array."""
        return self.unpack([entries[..., part] for part in spans((size,) for size in self.pack_sizes.values())])

    def pack(self, tree: PyTree) -> tuple[jax.Array, ...]:
        """One `(entry, chain)` matrix for each dtype, so that what follows compiles once, not once a leaf."""
        leaves = jax.tree.leaves(tree)
        return tuple(stack_rows([leaves[i] for i in members]) for members in self.packs.values())

    def unpack(self, packed: Sequence[Any]) -> PyTree:
        """The tree, from packs whose entries are on their last axis."""
        leaves = {}
        for pack, members in zip(packed, self.packs.values(), strict=True):
            for i, part in zip(members, spans(self.shapes[i] for i in members), strict=True):
                leaves[i] = (pack[..., part] if len(members) > 1 else pack).reshape(*pack.shape[:-1], *self.shapes[i])
        return self.structure.unflatten(leaves[i] for i in range(len(leaves)))

    def labels(self) -> list[str]:
        """The name of every entry, in packed order."""
        members = itertools.chain.from_iterable(self.packs.values())
        return [entry_name(self.names[i], index) for i in members for index in np.ndindex(self.shapes[i])]


def leaf_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name and not name[0].isdigit() else f"x.{name}".rstrip(".")


def entry_name(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def spans(shapes: Any) -> Iterator[slice]:
    """Where arrays of these shapes lie when flattened and joined."""
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    return map(slice, ends, ends[1:])


def stack_rows(leaves: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves])
