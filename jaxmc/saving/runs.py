"""Writing a finished run to a file or a pickle, and reading it back."""

import dataclasses
import json
import math
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmc._backend.settings import in_own_precision, standard_numerics
from jaxmc._backend.thread_pool import aligned_empty
from jaxmc.checkpoint.archive import SAVED_RUN, Archive, Arrays, CheckpointError
from jaxmc.checkpoint.checkpoint import writes
from jaxmc.core.devices import agreed
from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import Absent, args_in
from jaxmc.mcmc.pointwise import pointwise
from jaxmc.mcmc.run import Precomputed, Run
from jaxmc.saving.models import fingerprint
from jaxmc.saving.outline import decode, encode

_BLOCK = 2**25  # bytes. A larger array is stored in blocks, so that writing and reading hold little besides it.


def load(path: str | os.PathLike[str], *model: Any, **options: Any) -> Run:
    """The run that `run.save(path)` wrote, with its draws, statistics, verdict and tuned kernel.

    To resume or differentiate it, add its model, as `run.with_model` takes it.

    >>> import tempfile
    >>> normal, folder = lambda x: -x**2 / 2, tempfile.TemporaryDirectory()
    >>> jaxmc.sample(key, normal, 0.0).save(path := f"{folder.name}/normal.run")
    >>> jaxmc.load(path).draws.shape, jaxmc.resume(jaxmc.load(path, normal), 20).draws.shape
    ((1024, 100), (1024, 20))
    >>> folder.cleanup()
    """
    pathlib.Path(path).open("rb").close()  # for the system's own error, if it is missing
    archive = Archive(path, SAVED_RUN)
    if "outline" not in archive.names():
        raise archive.damaged("it holds no run")
    try:
        run = _decoded(*_read(archive))
    except CheckpointError:
        raise
    except (LookupError, ValueError, TypeError) as error:
        raise archive.damaged(repr(error)) from error
    return run.with_model(*model, **options) if model or options else run


def save(run: Run, path: str | os.PathLike[str], log_likelihood: Any) -> None:
    path, mesh = Archive(path, SAVED_RUN).path.resolve(), run.job.plan.mesh
    parts = dict(_parts(*_encoded(run, log_likelihood)))
    if writes(mesh):
        with tempfile.TemporaryDirectory(prefix=".jaxmc-", dir=path.parent) as folder:
            Archive(draft := pathlib.Path(folder, path.name), SAVED_RUN).write(parts)
            draft.replace(path)
    agreed(0, mesh)


def pickled(run: Run) -> tuple[Any, ...]:
    return unpickle, (SAVED_RUN.version, *_encoded(run, None))


def unpickle(version: int, text: str, arrays: list[np.ndarray]) -> Run:
    """Pickles name this function, so it must stay where it is."""
    if version > SAVED_RUN.version:
        raise CheckpointError(f"This run has format version {version}, which needs a newer jaxmc.")
    return _decoded(text, arrays)


@in_own_precision
@standard_numerics()
def _encoded(run: Run, log_likelihood: Any) -> tuple[str, list[np.ndarray]]:
    arrays: list[np.ndarray] = []
    outline = encode(_without_functions(run, log_likelihood), arrays)
    return json.dumps({"x64": run._x64, "run": outline}), arrays


def _decoded(text: str, arrays: list[np.ndarray]) -> Run:
    outline = json.loads(text)
    with jax.enable_x64(outline["x64"]):
        return decode(outline["run"], arrays)


def _without_functions(run: Run, log_likelihood: Any) -> Run:
    """Also with no devices, so that it opens anywhere."""
    try:
        terms = pointwise(run, log_likelihood)
    except MemoryError:
        if log_likelihood is not None:
            raise
        terms = None
    if run.precomputed is not None:
        return dataclasses.replace(run, saved_log_likelihood=terms)
    job, args = run.job, jax.tree.map(_as_given, args_in((run.job, run.kernel)))
    view: Any = None
    sites: Any = ()
    if run.sites.view is not None:
        layout, sites = run.shown()
        view = Absent(layout)
    try:
        encode(args, [])
    except TypeError:
        args = None
    lp = run.stats.get("lp") if job.keeps_positions else None
    plan, model = dataclasses.replace(job.plan, mesh=None), dataclasses.replace(job.model, tiling=Tiling())
    record: Any = job.record and Absent(job.layout, job.record.varying)
    probe = fingerprint(job, run.kernel, run.sites.view, run.last_position)
    bare: dict[str, Any] = {
        "job": dataclasses.replace(job, plan=plan, model=model, record=record),
        "sites": dataclasses.replace(run.sites, view=view),
        "causes": np.float32(0),
    }
    precomputed = Precomputed(run.report, sites, lp, args, probe)
    return dataclasses.replace(run, **bare, precomputed=precomputed, saved_log_likelihood=terms)


def _as_given(leaf: Any) -> Any:
    """A Python number in `args` becomes one again."""
    return leaf.item() if isinstance(leaf, jax.Array) and leaf.weak_type and not leaf.ndim else leaf


def _parts(text: str, arrays: list[np.ndarray]) -> Iterator[tuple[str, Arrays]]:
    shapes = json.dumps([array.shape for array in arrays])
    yield "outline", {"run": np.frombuffer(text.encode(), np.uint8), "shapes": np.array(shapes)}
    yield "arrays", {str(i): array.ravel() for i, array in enumerate(arrays) if array.nbytes <= _BLOCK}
    for i, array in enumerate(arrays):
        if array.nbytes > _BLOCK:
            flat, size = array.ravel(), _BLOCK // array.itemsize
            yield from (
                (f"arrays/{i}/{first}", {"0": flat[first : first + size]}) for first in range(0, len(flat), size)
            )


def _read(archive: Archive) -> tuple[str, list[np.ndarray]]:
    outline, small, arrays = archive.read("outline"), archive.read("arrays"), []
    for i, shape in enumerate(json.loads(str(outline["shapes"]))):
        arrays.append((small[str(i)] if str(i) in small else _joined(archive, i, math.prod(shape))).reshape(shape))
    return outline["run"].tobytes().decode(), arrays


def _joined(archive: Archive, number: int, size: int) -> np.ndarray:
    block = archive.read(f"arrays/{number}/0")["0"]
    flat, step = aligned_empty((size,), block.dtype), len(block)
    for first in range(0, size, step):
        flat[first : first + step] = archive.read(f"arrays/{number}/{first}")["0"] if first else block
    return flat
