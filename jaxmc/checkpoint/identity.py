"""Telling whether a checkpoint was written by the same call.

The key, settings, data and start are compared exactly. A function cannot be, across versions of JAX or
jaxmc, so the model, conditionals and proposals are compared by what they give at and near the starts. Otherwise the
traces of all functions are compared too.
"""

import dataclasses
import hashlib
import inspect
import pathlib
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc.checkpoint.archive import Arrays
from jaxmc.checkpoint.names import class_name, is_ours, named_leaves
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout
from jaxmc.core.probes import inputs_at
from jaxmc.core.target import Model
from jaxmc.core.traced import Traced, functions, is_function, is_plain_int, nodes
from jaxmc.core.tree import is_float, is_key
from jaxmc.distributions.law import Law
from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import Combinator, innermost
from jaxmc.kernels.stacked import Stacked, is_tunable

# The fields of a kernel that its outline shows, besides Python floats.
_OUTLINED = "name", "fixed", "num_steps", "max_depth", "packed_classes"
_SETTINGS = "kernel's settings"  # the text that files from 0.4.0 lack
_NEARBY = "probe nearby"  # an array that they lack
# Others, with what they were then. These are not compared: the call that picks a run up takes them from the file.
CHOICES = {"pilots": 0, "default chains": 1024, "rank": 0, "stats": 0, "sites": 0}
_STEPS = 0.0, 0.03, -0.1, 0.3  # from the first start, relative to it: small enough to stay inside most supports


@dataclasses.dataclass(frozen=True)
class Call:
    """All that tells one call of `sample` from another."""

    sizes: dict[str, Any]  # num_chains, thin and the like, by name
    padded_chains: int
    choices: dict[str, int]
    key_bits: jax.Array
    args: Any
    init: Any
    model: Model
    record: Traced | None
    layout: Layout  # of what is recorded
    streaming: bool
    kernel: Kernel  # bound
    probe: jax.Array  # what is recorded, and the log-density, at the first few starts


def identify(call: Call) -> Arrays:
    """The part of a checkpoint that says whose it is. Each text is part of the format, and must not change."""
    layout, constraints = call.layout, call.model.space.constraints
    exact = {name: repr(size) for name, size in call.sizes.items()} | {
        "key": _digest([call.key_bits]),
        "args": _digest(_arrays(jax.tree.leaves(jax.tree.map(_as_stored, call.args)))),
        "init": _digest(_arrays(named_leaves(call.init).values())),
        "constraints": _digest(_arrays(named_leaves(constraints).values())) + repr(list(map(class_name, constraints))),
        "record": repr((layout.names, layout.shapes, [dtype.name for dtype in layout.dtypes], call.streaming)),
        "devices": repr(call.padded_chains),
        "kernel": _outline(call.kernel) + _digest(_arrays(named_leaves(call.kernel).values())),
        _SETTINGS: _digest([repr(_settings(call.kernel))]),
        "complex args": repr([x for x in jax.tree.leaves(call.args) if type(x) is complex]),
    }
    traced = functions((call.model, call.record, call.kernel, call.init))
    traces = [x for f in traced for x in (*f.constants, repr(_plain(f.program.code)))]
    code = _digest(traces + [_bytecode(f.__code__) for f in _static_fields(call.kernel) if inspect.isfunction(f)])
    texts = {f"exact/{name}": text for name, text in exact.items()} | {"software": _software(), "trace": code}
    probes = {"probe": call.probe, _NEARBY: values_nearby(call.model, call.kernel, call.init)}
    return {name: np.array(value) for name, value in (texts | call.choices).items()} | to_host(probes)


@compiled(quick=True)
def values_nearby(model: Model, kernel: Kernel, init: Any) -> jax.Array:
    """Of the log-density and the kernel's functions. The starts may all be one point that shows little."""
    layout = model.space.layout
    start = init(jnp.zeros(2, jnp.uint32)) if is_function(init) else init
    start = jax.tree.map(lambda x, like: x[0] if x.ndim > like.ndim else x, start, layout.example())

    def around(x: jax.Array) -> jax.Array:
        steps = np.reshape(_STEPS, (-1,) + (1,) * x.ndim) * np.cos(np.arange(x.size)).reshape(x.shape)
        if is_float(x):
            return (x + steps * jnp.where(x == 0, 1, x)).astype(x.dtype)
        return jnp.broadcast_to(x, steps.shape) if is_key(x) else (x + (steps > 0.1)).astype(x.dtype)

    positions, laws = jax.tree.map(around, start), nodes(kernel, Law)
    others = [f for f in functions((model, kernel)) if not any(f is g for g in functions(laws))]
    pairs = [(law.density, law.layout) for law in laws if law.density] + [(f, None) for f in others]
    values = [jax.lax.map(lambda x, f=f: f(*x), inputs_at(f, layout, positions, block)) for f, block in pairs]
    return jnp.concatenate([x.ravel().astype(float) for x in jax.tree.leaves(values) if not is_key(x)] or [np.zeros(0)])


def _arrays(leaves: Any) -> list[Any]:
    return [x for x in leaves if isinstance(x, jax.Array | np.ndarray | bool | str)]


def _as_stored(leaf: Any) -> Any:
    """A Python int as JAX would hold it, or as text if it does not fit."""
    if not is_plain_int(leaf):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(int)
    return np.array(leaf, dtype) if abs(leaf) <= np.iinfo(dtype).max else str(leaf)


def difference(saved: Arrays, now: Arrays, new_copies: bool) -> str | None:
    """What differs, if anything. Copies change a kernel's digests, so with `new_copies` only its classes count."""
    if new_copies:
        saved, now = (
            x | {"exact/kernel": np.array(re.sub("[0-9a-f]{16}", "", str(x["exact/kernel"])))} for x in (saved, now)
        )
    for name in saved:
        if name.startswith("exact/") and saved[name] != now.get(name):
            return name.removeprefix("exact/")
    same_software = saved["software"] == now["software"]

    def is_alike(old: np.ndarray, new: np.ndarray) -> bool:
        # A GPU's sums vary from run to run, by a share of their terms, and so also in a value that is nearly zero.
        # That is allowed for only where the traces, which are compared exactly, would show another function.
        scale = np.abs(old[np.isfinite(old)]).max(initial=1) if same_software else 1
        return old.shape == new.shape and np.allclose(old, new, 1e-4, 1e-5 * scale, equal_nan=True)

    alike = all(is_alike(saved[name], now[name]) for name in ("probe", _NEARBY) if name in saved)
    return "model or data" if (same_software and saved["trace"] != now["trace"]) or not alike else None


def _digest(items: list[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        array = to_host(item)
        digest.update(repr((array.dtype.name, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def _software() -> str:
    """A digest of everything that shapes a trace, besides the user's code."""
    sources = sorted(pathlib.Path(__file__).parent.parent.rglob("*.py"))
    versions = f"{jax.__version__} {sys.version_info[:2]}".encode()
    return hashlib.sha256(b"".join([versions, *map(pathlib.Path.read_bytes, sources)])).hexdigest()


def _outline(kernel: Any) -> str:
    """The kernel's classes and whole-number settings."""
    fields = {f.name: getattr(kernel, f.name) for f in dataclasses.fields(kernel)}
    plain = {name: sorted(x) if isinstance(x, frozenset) else x for name, x in fields.items()}
    settings = [plain[name] for name in _OUTLINED if name in plain] + [x for x in fields.values() if type(x) is float]
    settings += ["keep_rungs"] * fields.get("keep_rungs", False)
    children = kernel.children if isinstance(kernel, Combinator) else ()
    return f"{class_name(kernel)}({_digest([repr(settings)])[:16]}{''.join(map(_outline, children))})"


def _settings(kernel: Any) -> list[Any]:
    """What the outline and the arrays leave out: Python ints as leaves, and the static fields of users' kernels."""
    numbers = [x for x in named_leaves(kernel).values() if isinstance(x, int | float | np.number)]
    return [float(x) for x in numbers] + list(map(_stable, _static_fields(kernel)))


def _static_fields(kernel: Any) -> list[Any]:
    users: list[Any] = [part for part in innermost(kernel) if not is_ours(type(part))]
    return [getattr(part, f.name) for part in users for f in dataclasses.fields(part) if f.metadata.get("static")]


def _bytecode(code: Any) -> str:
    return repr(
        [code.co_code, code.co_names, [(_bytecode if inspect.iscode(x) else _stable)(x) for x in code.co_consts]]
    )


def _stable(value: Any, depth: int = 3) -> str:
    """A text that is the same in every process. It shows what a function closes over, and what an object holds."""
    if isinstance(value, jax.Array | np.ndarray):
        return _digest([value])
    text, parts = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)), []
    if isinstance(value, frozenset):
        return repr(sorted(map(_stable, value)))
    if inspect.isfunction(value):
        parts = [*(value.__defaults__ or ()), *(cell.cell_contents for cell in value.__closure__ or ())]
    elif isinstance(value, tuple):
        text, parts = "", list(value)
    elif type(value).__repr__ is object.__repr__:
        parts = list(getattr(value, "__dict__", {}).values())
    return text + repr([_stable(part, depth - 1) for part in parts if depth])


def has_new_copies(saved: Arrays, kernel: Kernel) -> bool:
    """Whether 0.4.0 wrote the file, with one untuned copy of a user's kernel where each entry or rung now has one."""

    def inside(node: Kernel) -> bool:
        if isinstance(node, Stacked):
            return any(is_tunable(part) and not isinstance(part, Adaptive) for part in innermost(node))
        return isinstance(node, Combinator) and any(map(inside, node.children))

    return f"exact/{_SETTINGS}" not in saved and inside(kernel)


def _plain(code: Any) -> Any:
    """The parts of a fingerprint that are the same in every process."""
    return (
        tuple(map(_plain, code)) if isinstance(code, tuple) else code if isinstance(code, str | int | bytes) else None
    )
