"""The structure, shapes, dtypes and names of a pytree, and its packing into one matrix for each dtype."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import PyTree, float_type, is_key, namespace


@dataclasses.dataclass(frozen=True)
class Layout:
    """Packs hold only real numbers. A complex leaf or a PRNG key is packed as its `real_parts`."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]
    names: tuple[str, ...]

    @staticmethod
    def of(tree: PyTree) -> "Layout":
        pairs, structure = jax.tree.flatten_with_path(tree)
        shapes, dtypes = tuple(leaf.shape for _, leaf in pairs), tuple(leaf.dtype for _, leaf in pairs)
        return Layout(structure, shapes, dtypes, tuple(leaf_name(path) for path, _ in pairs))

    def example(self) -> PyTree:
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def numbered(self) -> PyTree:
        """The tree, with each leaf's number in its place."""
        return self.structure.unflatten(range(len(self.names)))

    @functools.cached_property
    def real(self) -> "Layout":
        """The layout of the leaves' `real_parts`."""
        if all(getattr(dtype, "kind", "c") != "c" for dtype in self.dtypes):
            return self
        return Layout.of(jax.eval_shape(lambda tree: jax.tree.map(real_parts, tree), self.example()))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.real.shapes))

    @property
    def float_type(self) -> Any:
        floats = [dtype for dtype in self.real.dtypes if jnp.issubdtype(dtype, jnp.floating)]
        return float_type(*floats or self.real.dtypes)

    @property
    def packs(self) -> dict[Any, list[int]]:
        """The leaves that are packed in each dtype."""
        dtypes = self.real.dtypes
        return {dtype: [i for i, d in enumerate(dtypes) if d == dtype] for dtype in dict.fromkeys(dtypes)}

    @property
    def pack_sizes(self) -> dict[Any, int]:
        return {dtype: sum(math.prod(self.real.shapes[i]) for i in members) for dtype, members in self.packs.items()}

    def split(self, entries: Any) -> PyTree:
        """`unpack`, for all packs joined in one array."""
        return self.unpack([entries[..., part] for part in spans((size,) for size in self.pack_sizes.values())])

    def pack(self, tree: PyTree) -> tuple[jax.Array, ...]:
        """One `(entry, chain)` matrix for each dtype, so that what follows compiles once, not once a leaf."""
        leaves = [real_parts(leaf, -2) for leaf in jax.tree.leaves(tree)]
        return tuple(stack_rows([leaves[i] for i in members]) for members in self.packs.values())

    def unpack(self, packed: Sequence[Any]) -> PyTree:
        """The tree, from packs whose entries are on their last axis."""
        leaves, shapes = {}, self.real.shapes
        for pack, members in zip(packed, self.packs.values(), strict=True):
            for i, part in zip(members, spans(shapes[i] for i in members), strict=True):
                leaves[i] = (pack[..., part] if len(members) > 1 else pack).reshape(*pack.shape[:-1], *shapes[i])
        return self.structure.unflatten(from_real_parts(leaves[i], dtype) for i, dtype in enumerate(self.dtypes))

    def labels(self) -> list[str]:
        """The name of every entry, in packed order."""
        members = itertools.chain.from_iterable(self.packs.values())
        return [self.label(i, index) for i in members for index in np.ndindex(self.real.shapes[i])]

    def owners(self) -> np.ndarray:
        """The leaf of every entry, in packed order."""
        members = list(itertools.chain.from_iterable(self.packs.values()))
        return np.repeat(members, [math.prod(self.real.shapes[i]) for i in members])

    def find(self, names: str | Iterable[str]) -> list[np.ndarray]:
        """For each name of an entry, a leaf or a branch of the tree, where its entries are in packed order."""
        owners, found = self.owners(), []
        labels = {label.replace(", ", ","): i for i, label in enumerate(self.labels())}
        for name in [names] if isinstance(names, str) else names:
            if not isinstance(name, str):
                raise TypeError(f"names must be strings, not {name!r}.")
            leaves = [i for i, own in enumerate(self.names) if own == name]
            leaves = leaves or [i for i, own in enumerate(self.names) if own.startswith((f"{name}.", f"{name}/"))]
            if not leaves and name.replace(", ", ",") not in labels:
                raise ValueError(f"No entry is named {name!r}. Some names are {list(self.names[:20])}.")
            found.append(np.flatnonzero(np.isin(owners, leaves)) if leaves else [labels[name.replace(", ", ",")]])
        if not sum(map(len, found)):
            raise ValueError(f"names picks no entry. Some names are {list(self.names[:20])}.")
        return list(map(np.asarray, found))

    def label(self, leaf: int, index: tuple[Any, ...]) -> str:
        """The name of one entry of a leaf's `real_parts`."""
        name = self.names[leaf]
        if jnp.issubdtype(self.dtypes[leaf], jnp.complexfloating):
            return f"{_entry_name(name, index[:-1])}.{('real', 'imag')[index[-1]]}"
        return _entry_name(name, index)


def real_parts(leaf: Any, axis: int = -1) -> Any:
    """A real array as it is. A complex one's two parts, or a key's words, along a new `axis`."""
    if is_key(leaf):
        return jnp.moveaxis(jax.random.key_data(leaf), -1, axis)
    return jnp.stack([leaf.real, leaf.imag], axis) if jnp.iscomplexobj(leaf) else leaf


def from_real_parts(parts: Any, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(parts, dtype=dtype)
    return jax.lax.complex(parts[..., 0], parts[..., 1]) if jnp.issubdtype(dtype, jnp.complexfloating) else parts


def leaf_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name and not name[0].isdigit() else f"x.{name}".rstrip(".")


def _entry_name(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def spans(shapes: Any) -> Iterator[slice]:
    """Where arrays of these shapes lie when flattened and joined."""
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    return map(slice, ends, ends[1:])


def stack_rows(leaves: Sequence[jax.Array]) -> jax.Array:
    return namespace(leaves).concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves])
