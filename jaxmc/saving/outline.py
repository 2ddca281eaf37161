"""A tree as JSON and a list of arrays, and back.

Reading imports nothing and calls none of the user's code. jaxmc's own classes are stored by their names and those of
their fields, which are therefore part of the format.
"""

import collections
import dataclasses
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.checkpoint.names import is_ours
from jaxmc.convergence.evidence import Past
from jaxmc.convergence.findings import Finding
from jaxmc.core.bijection import Bijection
from jaxmc.core.devices import to_host
from jaxmc.core.latents import Latents, Level, Usage
from jaxmc.core.layout import Layout
from jaxmc.core.space import Constraint, Space
from jaxmc.core.sums import Sum
from jaxmc.core.target import Model
from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import Absent, Traced
from jaxmc.core.tree import is_key
from jaxmc.distributions.law import Law
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.local import Cache
from jaxmc.kernels.reference import Reference
from jaxmc.kernels.tempering import Rungs
from jaxmc.mcmc.job import Job, Plan
from jaxmc.mcmc.ladder import Bridges
from jaxmc.mcmc.report import Report
from jaxmc.mcmc.run import History, Precomputed, Run
from jaxmc.mcmc.sites import Sites
from jaxmc.mcmc.storage import RunningMoments
from jaxmc.mcmc.summary import Mode
from jaxmc.tuning.metric import LowRank, Metric
from jaxmc.tuning.modes import Modes

_OF_A_RUN = Run, Precomputed, Report, Mode, History, Past, Finding, Sites, Absent, RunningMoments, Sum, Bridges
_OF_A_JOB = Job, Plan, Model, Space, Layout, Tiling, Bijection
_OF_A_KERNEL = Point, Rungs, Metric, LowRank, Latents, Level, Usage, Modes, Reference, Cache
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}


@functools.cache
def classes() -> dict[str, Any]:
    """Those of ours that a file may name."""

    def family(kind: Any) -> list[type]:
        return [kind, *(member for child in kind.__subclasses__() for member in family(child))]

    kinds = (*_OF_A_RUN, *_OF_A_JOB, *_OF_A_KERNEL, *family(Kernel), *family(Constraint))
    return {kind.__name__: kind for kind in kinds if is_ours(kind) and fields(kind) is not None}


def fields(kind: Any) -> list[str] | None:
    """Of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


@jax.tree_util.register_pytree_with_keys_class
class StandIn:
    """For a node of a class that this process cannot rebuild. It has the children as attributes and as items."""

    def __init__(self, origin: str, children: dict[str, Any]) -> None:
        self._origin, self._children = origin, children

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_children", ()):
            raise AttributeError(f"A loaded run keeps only the arrays of your classes, and none is named {name!r}.")
        return self._children[name]

    def __getitem__(self, key: Any) -> Any:
        by_place = isinstance(key, int) and str(key) not in self._children
        return list(self)[key] if by_place else self._children[str(key)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children.values())

    def __repr__(self) -> str:
        return f"StandIn({self._children})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        pairs = [(jax.tree_util.GetAttrKey(name), child) for name, child in self._children.items()]
        return pairs, (self._origin, tuple(self._children))

    @staticmethod
    def tree_unflatten(settings: Any, children: Any) -> "StandIn":
        return StandIn(settings[0], dict(zip(settings[1], children, strict=True)))


def children_of(node: Any) -> tuple[dict[str, Any], Any]:
    """By name, and the structure that holds them."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, structure


def encode(node: Any, arrays: list[np.ndarray] | None) -> Any:
    """JSON's own values stand for themselves, and anything else is `[tag, *contents]`. Arrays are added to `arrays`.

    Raises `TypeError` for a leaf that is no data.
    """
    kind, inner = type(node), functools.partial(encode, arrays=arrays)
    if node is None or kind in (bool, int, float, str):
        return node
    if isinstance(node, jax.Array | np.ndarray | np.generic) and arrays is not None:
        return _encode_array(node, arrays)
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(inner, sorted(node) if kind is frozenset else node)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *([inner(key), inner(value)] for key, value in node.items())]
    if kind in (bytes, complex):
        return [kind.__name__, node.hex() if kind is bytes else repr(node)]
    if isinstance(node, np.dtype):
        return ["dtype", node.name]
    if getattr(kind, "type", None) is jax.dtypes.prng_key:
        return ["key dtype", str(jax.random.key_impl(jax.random.key(0, dtype=node)))]
    if isinstance(node, jax.tree_util.PyTreeDef):
        return ["structure", inner(node.unflatten(range(node.num_leaves)))]
    if isinstance(node, Traced | Law):
        return inner(Absent())
    if classes().get(kind.__name__) is kind:
        return ["jaxmc", kind.__name__, {name: inner(getattr(node, name)) for name in fields(kind) or ()}]
    if jax.tree_util.all_leaves([node]):
        raise TypeError(f"A {kind.__name__} cannot be saved.")
    children = children_of(node)[0]
    origin = json.loads(node._origin) if kind is StandIn else _origin(node, children)
    return ["other", origin, {name: inner(child) for name, child in children.items()}]


def _encode_array(array: Any, arrays: list[np.ndarray]) -> Any:
    if is_key(array):
        return ["key", _encode_array(jax.random.key_data(array), arrays), str(jax.random.key_impl(array))]
    if array.dtype.hasobject:
        raise TypeError("An array of objects cannot be saved.")
    arrays.append(to_host(array))
    name = array.dtype.name if array.dtype.kind == "V" else array.dtype.str  # NumPy has no code for bfloat16
    return ["jax" if isinstance(array, jax.Array) else "numpy", len(arrays) - 1, name]


def _origin(node: Any, children: dict[str, Any]) -> Any:
    """Where a dataclass or a named tuple is defined, and its fields that are no children, if those are plain values."""
    kind = type(node)
    if (names := fields(kind)) is None or not children.keys() <= set(names):
        return None
    try:
        settings = {name: encode(getattr(node, name), None) for name in names if name not in children}
    except (TypeError, AttributeError):
        return None
    return [kind.__module__, kind.__qualname__, settings]


def decode(outline: Any, arrays: list[np.ndarray]) -> Any:
    inner = functools.partial(decode, arrays=arrays)
    match outline:
        case [str(tag), *items] if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(inner, items))
        case [str(tag), *pairs] if tag in _MAPPINGS:
            return _MAPPINGS[tag]((inner(key), inner(value)) for key, value in pairs)
        case ["numpy", number, dtype]:
            return arrays[number].view(jnp.dtype(dtype))[()]
        case ["jax", number, dtype]:
            return jax.device_put(arrays[number].view(jnp.dtype(dtype)), may_alias=True)
        case ["key", words, name]:
            return jax.random.wrap_key_data(inner(words), impl=name)
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["complex", text]:
            return complex(text)
        case ["dtype", name]:
            return jnp.dtype(name)
        case ["key dtype", name]:
            return jax.random.key(0, impl=name).dtype
        case ["structure", numbered]:
            return jax.tree.structure(inner(numbered))
        case ["jaxmc", name, values]:
            return classes()[name](**{field: inner(value) for field, value in values.items()})
        case ["other", origin, values]:
            children = {name: inner(value) for name, value in values.items()}
            rebuilt = origin and _rebuilt(children, *origin)
            return StandIn(json.dumps(origin), children) if rebuilt is None else rebuilt
        case list() | dict():
            raise ValueError(f"unknown entry {str(outline)[:40]}")
    return outline


def _rebuilt(children: dict[str, Any], module: str, name: str, settings: dict[str, Any]) -> Any:
    """An instance, if the process already has that class, with the same fields."""
    kind = functools.reduce(
        lambda x, part: getattr(x, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    values = children | {field: decode(value, []) for field, value in settings.items()}
    if not isinstance(kind, type) or set(names := fields(kind) or ()) != values.keys():
        return None
    if issubclass(kind, tuple):
        return tuple.__new__(kind, map(values.get, names))
    if not dataclasses.is_dataclass(kind):
        return None
    node: Any = object.__new__(kind)
    for field, value in values.items():
        object.__setattr__(node, field, value)
    return None if jax.tree_util.all_leaves([node]) else node
