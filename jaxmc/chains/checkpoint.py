"""Saving a run as it goes, and picking it up again. The format is described in docs/long-runs.md."""

import functools
from typing import Any

import jax
import numpy as np

from jaxmc.chains.archive import Archive, Arrays, CheckpointError
from jaxmc.chains.devices import agreed, spans_processes, to_host
from jaxmc.chains.identity import difference
from jaxmc.chains.stores import Stored
from jaxmc.core.traced import Traced


class Checkpoint:
    def __init__(self, path: Any, identity: Arrays, mesh: Any) -> None:
        self._archive, self._mesh = Archive(path), mesh
        self._names = self._archive.names()
        self._held: dict[str, Any] = {}
        self._kept = 0
        if self._names and (other := difference(self._archive.read("identity"), identity)):
            raise CheckpointError(
                f"The checkpoint {path} belongs to another run, which differs in its {other}. Repeat the call that "
                "wrote it, or choose another path."
            )
        agreed(0, mesh)  # nobody writes until everybody has read
        if not self._names:
            self._write({"identity": identity})

    def has(self, name: str) -> bool:
        return name in self._names

    def recall(self, name: str, fresh: Any) -> Any:
        """What was saved under `name`, arranged and placed like `fresh`, or else `fresh` itself."""
        if not self.has(name):
            return fresh
        saved = self._archive.read(name)

        def leaf(path: Any, like: Any) -> Any:
            if isinstance(like, Traced):
                return like
            array = saved.get(jax.tree_util.keystr(path))
            if array is None or array.shape != np.shape(like):
                raise self._archive.damaged(f"{name}{jax.tree_util.keystr(path)} is missing")
            return _placed(array, like)

        return jax.tree.map_with_path(leaf, fresh, is_leaf=_is_function)

    def recall_store(self, store: Any) -> Any:
        if not isinstance(store, Stored):
            return self.recall("moments", store)
        clock = self._archive.read("clock")
        packs = [np.zeros(pack.shape, pack.dtype) for pack in store.packs]
        for name in self._names:
            if name == f"draws/{self._kept:010d}":
                block = self._archive.read(name)
                count = block["0"].shape[1]
                for i, pack in enumerate(packs):
                    pack[:, self._kept : self._kept + count] = block[str(i)].view(pack.dtype)
                self._kept += count
        if self._kept != clock[".step"] // clock[".thin"]:
            raise self._archive.damaged("some draws are missing")
        return Stored(tuple(map(_placed, packs, store.packs)))

    def hold(self, name: str, tree: Any) -> None:
        """The end of a stage, to go with the next save."""
        self._held[name] = tree

    def save(self, parts: dict[str, Any], store: Any, kept: int) -> None:
        """Replace `parts`, and add the draws up to `kept` that are not yet in the file."""
        trees = self._held | parts | ({} if store is None or isinstance(store, Stored) else {"moments": store})
        arrays = {name: _arrays(tree) for name, tree in trees.items()}
        if isinstance(store, Stored) and kept > self._kept:
            arrays[f"draws/{self._kept:010d}"] = {
                str(i): _between(pack, self._kept, kept) for i, pack in enumerate(store.packs)
            }
        self._write(arrays)
        self._held, self._kept = {}, max(kept, self._kept)

    def _write(self, arrays: dict[str, Arrays]) -> None:
        if not spans_processes(self._mesh) or jax.process_index() == 0:
            self._archive.write(arrays)
        agreed(0, self._mesh)


def _is_function(node: Any) -> bool:
    return isinstance(node, Traced)


def _arrays(tree: Any) -> Arrays:
    """The leaves by path, without the user's data."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=_is_function)
    return {jax.tree_util.keystr(path): to_host(leaf) for path, leaf in pairs if not _is_function(leaf)}


def _between(pack: jax.Array, start: int, stop: int) -> np.ndarray:
    """Some draws, fetched in blocks of a power of two so that few shapes are compiled."""
    size = 1 << (stop - start).bit_length() - 1
    first = to_host(_block(pack, start, size))
    if start + size == stop:
        return first
    return np.concatenate([first[:, : stop - size - start], to_host(_block(pack, stop - size, size))], 1)


@functools.partial(jax.jit, static_argnums=2)
def _block(pack: jax.Array, start: int, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(pack, start, size, 1)


def _placed(array: np.ndarray, like: Any) -> Any:
    array = array.view(like.dtype) if array.dtype.kind == "V" else array  # NumPy stores bfloat16 as bytes
    if not isinstance(like, jax.Array):
        return array[()]
    return (
        jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
        if like.committed
        else jax.device_put(array)
    )
