"""Saving the stages of a run as it goes, and picking them up again. The format is described in docs/long-runs.md."""

import re
from typing import Any

import jax
import numpy as np

from jaxmc.checkpoint.archive import Archive, Arrays, CheckpointError
from jaxmc.checkpoint.identity import Call, difference, has_new_copies, identify
from jaxmc.checkpoint.names import ADDED, map_named, named_leaves
from jaxmc.checkpoint.origins import MARK, from_todays_origin
from jaxmc.core.devices import agreed, spans_processes, to_host
from jaxmc.core.tree import is_key

_PARTS = {"identity", "pilots", "latents", "standardized", "modes", "burn_in", "chains", "clock", "moments"}


class Checkpoint:
    def __init__(self, archive: Archive, call: Call, mesh: Any) -> None:
        self._archive, self._mesh, self._names = archive, mesh, archive.names()
        self._call = call
        self._pending: dict[str, Any] = {}
        self._packs: list[np.ndarray] = []
        self._saved_draws = 0
        identity = identify(call)
        saved = archive.read("identity") if self._names else identity
        self._new_copies = has_new_copies(saved, call.kernel)
        if other := difference(saved, identity, self._new_copies):
            raise CheckpointError(
                f"The checkpoint {archive.path} belongs to another run, which differs in its {other}. Repeat the call "
                "that wrote it, or choose another path."
            )
        stages = {name for name in self._names if not re.fullmatch(r"draws/\d{10}", name)}
        if not stages <= _PARTS or (len(stages) < len(self._names) and "clock" not in stages):
            raise archive.damaged(f"it holds {sorted(stages)}")
        agreed(0, mesh)  # nobody writes until everybody has read
        if not self._names:
            self._write({"identity": identity})

    def has(self, part: str) -> bool:
        """Whether the file held it when it was opened."""
        return part in self._names

    def restore[T](self, part: str, fresh: T) -> T:
        """What was saved as `part`, arranged and placed like `fresh`, or else `fresh` itself."""
        if not self.has(part):
            return fresh
        saved = from_todays_origin(self._archive.read(part), self._call)

        def leaf(name: str, like: Any) -> Any:
            if is_key(like):
                return jax.random.wrap_key_data(leaf(name, jax.random.key_data(like)), dtype=like.dtype)
            if self._new_copies and name.startswith(".kernel") and np.shape(saved.get(name, ())) != np.shape(like):
                return like  # as `begin_tuning` made it, since it was never tuned
            if name not in saved and name.endswith(ADDED):
                return like
            if name not in saved or saved[name].shape != np.shape(like):
                raise self._archive.damaged(f"{part}{name} is missing")
            # 0.4.0 counted a chromatic sweep's acceptances in integers.
            return _placed(saved[name].astype(like.dtype) if name.endswith(".accepted") else saved[name], like)

        return map_named(leaf, fresh)

    def track_draws(self, packs: list[np.ndarray], count: int) -> None:
        """Fill `packs` with the `count` draws that were saved. Later saves take their draws from there."""
        self._packs = packs
        for name in self._names:
            if name == _block_name(self._saved_draws):
                block = self._archive.read(name)
                first, self._saved_draws = self._saved_draws, self._saved_draws + block["0"].shape[1]
                for i, pack in enumerate(packs):
                    pack[:, first : self._saved_draws] = block[str(i)].view(pack.dtype)
        if self._saved_draws != count:
            raise self._archive.damaged("some draws are missing")

    def add_to_next_save(self, parts: dict[str, Any]) -> None:
        self._pending |= parts

    def save(self, parts: dict[str, Any], num_draws: int) -> None:
        """Replace those `parts` that are not None, and add the draws up to `num_draws` that are not yet in the file."""
        trees = {part: tree for part, tree in (self._pending | parts).items() if tree is not None}
        arrays = {part: to_host(named_leaves(tree)) | {MARK: np.array(True)} for part, tree in trees.items()}
        if self._packs and num_draws > self._saved_draws:
            new = slice(self._saved_draws, num_draws)
            arrays[_block_name(self._saved_draws)] = {str(i): pack[:, new] for i, pack in enumerate(self._packs)}
        self._write(arrays)
        self._pending, self._saved_draws = {}, num_draws

    def _write(self, arrays: dict[str, Arrays]) -> None:
        if writes(self._mesh):
            self._archive.write(arrays)
        agreed(0, self._mesh)


def writes(mesh: Any) -> bool:
    """Whether this is the process that writes the file."""
    return not spans_processes(mesh) or jax.process_index() == 0


def _block_name(first: int) -> str:
    return f"draws/{first:010d}"


def _placed(array: np.ndarray, like: Any) -> Any:
    array = array.view(like.dtype) if array.dtype.kind == "V" else array  # NumPy stores bfloat16 as bytes
    if not isinstance(like, jax.Array):
        return array[()]
    if like.committed:
        return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
    return jax.device_put(array)
