"""Saving a run as it goes, and picking it up again. The format is described in docs/long-runs.md."""

import re
from typing import Any

import jax
import numpy as np

from jaxmc.chains.archive import Archive, Arrays, CheckpointError
from jaxmc.chains.devices import agreed, spans_processes, to_host
from jaxmc.chains.identity import difference
from jaxmc.chains.shelf import Shelf
from jaxmc.core.traced import is_function
from jaxmc.core.tree import is_key

_PARTS = {"identity", "pilots", "burn_in", "chains", "clock", "moments"}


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
        stages = {name for name in self._names if not re.fullmatch(r"draws/\d{10}", name)}
        if not stages <= _PARTS or (len(stages) < len(self._names) and "clock" not in stages):
            raise self._archive.damaged(f"it holds {sorted(stages)}")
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
            if is_function(like):
                return like
            array = saved.get(jax.tree_util.keystr(path))
            if array is not None and is_key(like):
                return jax.random.wrap_key_data(leaf(path, jax.random.key_data(like)), dtype=like.dtype)
            if array is None or array.shape != np.shape(like):
                raise self._archive.damaged(f"{name}{jax.tree_util.keystr(path)} is missing")
            return _placed(array, like)

        return jax.tree.map_with_path(leaf, fresh, is_leaf=is_function)

    def restock(self, shelf: Shelf, kept: int) -> None:
        """Put the `kept` draws that were saved on the shelf."""
        for name in self._names:
            if name == _block_name(self._kept):
                block = self._archive.read(name)
                first, self._kept = self._kept, self._kept + block["0"].shape[1]
                for i, pack in enumerate(shelf.packs):
                    pack[:, first : self._kept] = block[str(i)].view(pack.dtype)
        if self._kept != kept:
            raise self._archive.damaged("some draws are missing")

    def hold(self, name: str, tree: Any) -> None:
        """The end of a stage, to go with the next save."""
        self._held[name] = tree

    def save(self, parts: dict[str, Any], shelf: Shelf | None) -> None:
        """Replace `parts`, and add the draws that are not yet in the file."""
        arrays = {name: _arrays(tree) for name, tree in (self._held | parts).items()}
        kept = 0 if shelf is None else parts["clock"].kept
        if shelf is not None and kept > self._kept:
            arrays[_block_name(self._kept)] = {str(i): x[:, self._kept : kept] for i, x in enumerate(shelf.packs)}
        self._write(arrays)
        self._held, self._kept = {}, kept

    def _write(self, arrays: dict[str, Arrays]) -> None:
        if not spans_processes(self._mesh) or jax.process_index() == 0:
            self._archive.write(arrays)
        agreed(0, self._mesh)


def _arrays(tree: Any) -> Arrays:
    """The leaves by path, without the user's data."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_function)
    return {jax.tree_util.keystr(path): to_host(leaf) for path, leaf in pairs if not is_function(leaf)}


def _block_name(first: int) -> str:
    return f"draws/{first:010d}"


def _placed(array: np.ndarray, like: Any) -> Any:
    array = array.view(like.dtype) if array.dtype.kind == "V" else array  # NumPy stores bfloat16 as bytes
    if not isinstance(like, jax.Array):
        return array[()]
    return (
        jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
        if like.committed
        else jax.device_put(array)
    )
