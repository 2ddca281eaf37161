"""The variables that a Python function can read: its closure, defaults and globals, and whatever those hold."""

import contextlib
import dis
import functools
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

# Their globals and classes hold no data of the user's.
_LIBRARIES = sys.stdlib_module_names - {"__main__"}
_LIBRARIES |= {"jaxmc", "jax", "jaxlib", "numpy", "scipy", "pandas", "numpyro", "equinox", "flax", "diffrax"}
# These end the search through a large graph of objects within some tens of milliseconds.
_MAX_OBJECTS, _MAX_DEPTH = 10_000, 24
SCALARS = int, float, complex, str, bytes, np.generic, types.NoneType

Link = tuple[str, Callable[[], Any]]  # a name, and a function that reads the value


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any
    holds_tracer: bool  # so it must not outlive the trace


class Opaque:
    """An object that the search does not enter."""


def variables(root: Any, name: str = "") -> tuple[list[Variable], bool]:
    """All that can be reached from `root`, and whether any of it is a tracer."""
    found: list[Variable] = []
    seen: dict[int, tuple[Any, bool]] = {}

    def visit(node: Any, name: str, depth: int) -> bool:
        if isinstance(node, jax.core.Tracer):
            return True
        if isinstance(node, SCALARS) or depth > _MAX_DEPTH or len(seen) > _MAX_OBJECTS:
            return False
        if id(node) not in seen:
            seen[id(node)], children = (node, False), []
            for label, read in _links(node, name):
                with contextlib.suppress(ValueError, LookupError, AttributeError):  # not yet assigned
                    children.append(Variable(label, read, value := read(), visit(value, label, depth + 1)))
            traced = any(child.holds_tracer for child in children)
            apart = isinstance(node, types.FunctionType)  # reading one of its variables does not hold the others
            found.extend(child if apart else child._replace(holds_tracer=traced) for child in children)
            seen[id(node)] = node, traced
        return seen[id(node)][1]

    return found, visit(root, name, 0)


def as_numbers(value: Any) -> np.ndarray | None:
    """A number, or an array, list or column of them in host memory, as an array."""
    if isinstance(value, list | tuple):
        if not value or not set(map(type, value)) <= {int, float}:
            return None
    elif not (isinstance(value, int | float | complex | np.ndarray | np.generic) or _is_column(value)):
        return None
    array = np.asarray(value)
    return None if array.dtype.hasobject else array


def checksum(value: Any) -> Any:
    """It differs once `value` has been changed in place."""
    if isinstance(value, SCALARS):
        return None
    if isinstance(value, jax.Ref):
        with jax.core.eval_context():
            value = np.asarray(value[...])
    if (array := as_numbers(value)) is not None:
        return array.shape, zlib.crc32(array.ravel("K").view(np.uint8))
    return len(value) if isinstance(value, list | dict | set) else None


def _is_column(value: Any) -> bool:
    return hasattr(type(value), "to_numpy") and not hasattr(type(value), "columns")


def _links(node: Any, name: str) -> Iterator[Link]:
    if isinstance(node, Opaque | jax.Array | np.ndarray | types.ModuleType) or as_numbers(node) is not None:
        return
    if isinstance(node, types.FunctionType):
        yield from _of_function(node)
    elif isinstance(node, dict | list | tuple) or hasattr(type(node), "to_numpy"):
        for key in itertools.islice(_keys(node), _MAX_OBJECTS):
            yield f"{name}[{key!r}]", functools.partial(operator.getitem, node, key)
    elif isinstance(node, type):
        for kind in (kind for kind in node.__mro__ if _is_users(kind.__module__)):
            for key in (key for key in vars(kind) if key == "__call__" or not key.startswith("_" * 2)):
                yield f"{kind.__name__}.{key}", functools.partial(operator.getitem, vars(kind), key)
    else:
        yield name, functools.partial(type, node)
        for key in _attributes(node):
            yield f"{name}.{key}".lstrip("."), functools.partial(getattr, node, key)


def _keys(node: Any) -> Iterable[Any]:
    if isinstance(node, dict | list | tuple):
        return list(node) if isinstance(node, dict) else range(len(node))
    return [key for key in getattr(node, "columns", ()) if as_numbers(node[key]) is not None]  # a data frame


def _attributes(node: Any) -> list[str]:
    if isinstance(node, functools.partial):
        return ["func", "args", "keywords"]
    if isinstance(node, types.MethodType):
        return ["__self__", "__func__"]
    if isinstance(node, property | staticmethod | classmethod):
        return ["fget" if isinstance(node, property) else "__func__"]
    if type(node).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__", "types", "argparse"}:
        return ["__wrapped__"] if callable(node) else []  # a logger, for one, leads to all the others
    members = (item for kind in type(node).__mro__ for item in vars(kind).items())
    slots = [key for key, member in members if isinstance(member, types.MemberDescriptorType)]
    return [*getattr(node, "__dict__", ()), *slots]


def _of_function(fn: types.FunctionType) -> Iterator[Link]:
    code, users = fn.__code__, _is_users(fn.__globals__.get("__name__"))
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            if users or not isinstance(cell.cell_contents, list):  # in which a library collects what a trace shows
                yield name, functools.partial(getattr, cell, "cell_contents")
    defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False))
    for name, value in (defaults | (fn.__kwdefaults__ or {})).items():
        yield name, functools.partial(_itself, value)
    if not users:
        return
    paths, numbers = _mentioned(code)
    for path in paths:
        space = fn.__globals__
        for depth, key in enumerate(path, 1):  # as in `settings.scale`, where `settings` is a module
            yield ".".join(path[:depth]), functools.partial(operator.getitem, space, key)
            if not isinstance(module := space.get(key), types.ModuleType) or not _is_users(module.__name__):
                break
            space = vars(module)
    for number in numbers:
        yield f"the number {number!r}", functools.partial(_itself, number)


@functools.lru_cache(maxsize=1024)
def _mentioned(code: types.CodeType) -> tuple[tuple[tuple[str, ...], ...], tuple[Any, ...]]:
    """The globals that the code reads, each with the attributes that follow it, and the numbers written in it."""
    paths: list[tuple[str, ...]] = []
    following = False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            paths.append((step.argval,))
        elif following and step.opname == "LOAD_ATTR":
            paths[-1] += (step.argval,)
        following = step.opname == "LOAD_GLOBAL" or (following and step.opname in ("LOAD_ATTR", "EXTENDED_ARG"))
    numbers = [x for x in code.co_consts if type(x) in (int, float)]
    for inner_paths, inner_numbers in (_mentioned(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        paths += inner_paths
        numbers += inner_numbers
    return tuple(dict.fromkeys(paths)), tuple(numbers)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _itself(value: Any) -> Any:
    return value
