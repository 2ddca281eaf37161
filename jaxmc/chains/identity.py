"""Telling whether a checkpoint was written by the same call.

The key, settings, data and start are compared exactly. A function cannot be, across versions of JAX or
jaxmc, so the model is compared by what it gives at the starts. Otherwise the traces of all functions are compared too.
"""

import dataclasses
import hashlib
import pathlib
from typing import Any

import jax
import numpy as np

from jaxmc.chains.archive import Arrays
from jaxmc.chains.devices import to_host
from jaxmc.chains.job import Job
from jaxmc.chains.starts import Starts
from jaxmc.core.compiled import compiled
from jaxmc.core.layout import stack_rows
from jaxmc.core.traced import is_function
from jaxmc.core.tree import PyTree, take_chains
from jaxmc.kernels.base import Kernel


def identify(
    job: Job, kernel: Kernel, starts: Starts, value: PyTree, words: jax.Array, args: Any, settings: dict[str, Any]
) -> Arrays:
    def numbers(tree: Any) -> list[Any]:
        return [
            x for x in jax.tree.leaves(tree, is_leaf=is_function) if isinstance(x, jax.Array | np.ndarray | bool | str)
        ]

    layout = job.layout
    exact = {name: repr(setting) for name, setting in settings.items()} | {
        "key": _digest([words]),
        "args": _digest(numbers(jax.tree.map(_as_stored, args))),
        "init": _digest(numbers(starts)),
        "constraints": _digest(numbers(job.model.space))
        + repr([type(c).__name__ for c in job.model.space.constraints]),
        "record": repr((layout.names, layout.shapes, [dtype.name for dtype in layout.dtypes], job.streaming)),
        "devices": repr(job.plan.lanes),
        "kernel": _outline(kernel) + _digest(numbers(kernel)),
    }
    functions = [x for x in jax.tree.leaves((job, kernel, starts), is_leaf=is_function) if is_function(x)]
    code = _digest([x for f in functions for x in (*f.constants, repr(_plain(f.program.code)))])
    texts = {f"exact/{name}": text for name, text in exact.items()} | {"software": _software(), "trace": code}
    return {name: np.array(text) for name, text in texts.items()} | {"probe": to_host(_probe(job, kernel, value))}


def _as_stored(leaf: Any) -> Any:
    """A Python int as JAX would hold it, or as text if it does not fit."""
    if type(leaf) is not int:
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(int)
    return np.array(leaf, dtype) if abs(leaf) <= np.iinfo(dtype).max else str(leaf)


def difference(saved: Arrays, now: Arrays) -> str | None:
    """What differs, if anything."""
    for name in saved:
        if name.startswith("exact/") and saved[name] != now.get(name):
            return name.removeprefix("exact/")
    old, new = saved["probe"], now["probe"]
    alike = old.shape == new.shape and np.allclose(old, new, 1e-4, 1e-5, equal_nan=True)
    retraced = saved["software"] == now["software"] and saved["trace"] != now["trace"]
    return "model or data" if retraced or not alike else None


@compiled(brief=True)
def _probe(job: Job, kernel: Kernel, value: PyTree) -> jax.Array:
    """What is recorded, and the log-density, at a few starts."""
    target, value = job.model.target(), take_chains(value, slice(8))
    return stack_rows([*job.layout.pack(job.output(value)), kernel.height(target, kernel.start(target, value))])


def _digest(items: list[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        array = to_host(item)
        digest.update(repr((array.dtype.name, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def _software() -> str:
    """A digest of everything that shapes a trace, besides the user's code."""
    sources = sorted(pathlib.Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join([jax.__version__.encode(), *map(pathlib.Path.read_bytes, sources)])).hexdigest()


def _outline(kernel: Any) -> str:
    """The kernel's classes and whole-number settings."""
    fields = {f.name: getattr(kernel, f.name) for f in dataclasses.fields(kernel)}
    plain = {name: sorted(x) if isinstance(x, frozenset) else x for name, x in fields.items()}
    settings = [plain[name] for name in ("name", "fixed", "num_steps", "max_depth", "packed_classes") if name in plain]
    numbers = [x for x in fields.values() if type(x) is float]
    return (
        f"{type(kernel).__name__}({_digest([repr(settings + numbers)])[:16]}{''.join(map(_outline, kernel.children))})"
    )


def _plain(code: Any) -> Any:
    """The parts of a fingerprint that are the same in every process."""
    return (
        tuple(map(_plain, code)) if isinstance(code, tuple) else code if isinstance(code, str | int | bytes) else None
    )
