"""Refusing inputs whose rounding to float32 changes the answer.

A quick look at the values in a traced function picks out suspects. Each is then moved to the float on the other side
of its true value, and the function is evaluated again where the answer comes from. Nothing runs in float64, which not
every function or device allows, and for which JAX would reuse its float32 copy of a NumPy array.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import stopped
from jaxmc.core.errors import happened
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, is_float
from jaxmc.core.variables import as_numbers, variables

NUM_POINTS = 32  # enough to measure a spread to within a sixth
SHIFT = 0.02  # of a distribution, in its standard deviations: a few times the error bar of a default run
RELATIVE = 1e-4  # of an integral: a thousand times what ordinary rounding does
_SLIGHT = 1e-3  # of a statistic, or of the spread of a log-density, which is huge until the chains converge
_LARGE = 2**10  # from here on, floats are over `RELATIVE` apart
_OFFSET = 2**6  # a size over a range, at which two of float32's seven digits are lost
_FLOAT32 = np.finfo(np.float32)
_LEAST = 2**8 * _FLOAT32.tiny  # stands for what underflowed, with room to be scaled down without doing so again
_UNIFORM = 12**-0.5  # the standard deviation of an unknown rounding error, in gaps between floats

Role = Literal["logdensity", "statistic", "integrand"]


class _Suspect(NamedTuple):
    description: str
    move: Callable[[Traced], Traced]
    share: float = _UNIFORM  # of that move, which the rounding error comes to
    out_of_range: bool = False


def check_precision(
    function: Traced,
    fn: Any,
    args: tuple[Any, ...],
    inputs: Callable[[], tuple[PyTree, ...]],
    role: Role,
    confirm: Callable[[Traced], Any] | None = None,
) -> Any:
    """Raise if rounding what `function` reads has changed it. If that is traced, return it as a flag.

    Args:
        fn, args: as the user gave them, with their float64 values. If `fn` is None, only `args` are looked at.
        inputs: gives the function's inputs at typical points, on a leading axis. It is called only if need be.
        role: what matters: differences of a log-density, a statistic against its spread, or an integrand's size.
        confirm: says whether a moved function changes the result. A slight change counts only if it does.
    """
    found, inputs = np.False_, functools.cache(inputs)
    for suspect in _suspects(function, fn, args):
        points, still = stopped((inputs(), function))
        before = _evaluate(still, points)
        moved, share, out_of_range = suspect.move(still), np.float32(suspect.share), np.bool_(suspect.out_of_range)
        confirmed = functools.cache(functools.partial(confirm or bool, moved))
        for after in _after_move(still, moved, points):
            changed = _changed(before, after, share, out_of_range, role)
            if confirm is not None and (is_traced(changed) or changed):
                changed = (changed & confirmed()) | _changed(before, after, share * _SLIGHT, out_of_range, role)
            if happened(changed):
                raise _refusal(suspect.description, suspect.out_of_range)
            found |= changed if is_traced(changed) else False
    return found


def check_range(function: Traced, fn: Any, args: tuple[Any, ...]) -> None:
    """For a function that is finite nowhere: raise if it reads a value that overflows or underflows."""
    for suspect in _suspects(function, fn, args):
        if suspect.out_of_range:
            raise _refusal(suspect.description, True)


def may_be_rounded(value: Any) -> bool:
    """Whether `value` has yet to be converted, and to float32."""
    return not (jax.config.jax_enable_x64 or isinstance(value, jax.Array) or is_traced(value))


def check_location(name: str, value: Any, scale: Any, tolerance: float = SHIFT, may_overflow: bool = False) -> None:
    """Raise if rounding moves `value` by over that share of a positive `scale`."""
    value, scale = np.asarray(value, float), np.asarray(scale)
    with np.errstate(all="ignore"):
        error = np.abs(_narrowed(value) - value)
        harmful = (error / scale > tolerance) & (scale > 0) & ~(may_overflow & np.isinf(error))
    if harmful.any():
        raise _refusal(_describe(name, value), bool(np.isinf(error).any()))


def check_limits(lower: Any, upper: Any, tolerance: float = RELATIVE, may_overflow: bool = False) -> None:
    """Raise if rounding moves either limit, as the user gave it, by over that share of the width."""
    for name, limit in ("the lower limit", lower), ("the upper limit", upper):
        if may_be_rounded(limit) and not is_traced((lower, upper)):
            with np.errstate(invalid="ignore"):
                width = np.asarray(upper, float) - np.asarray(lower, float)
            check_location(name, limit, width, tolerance, may_overflow)


def _refusal(description: str, out_of_range: bool) -> ValueError:
    fault, remedy = ("the range", "Rescale it or take logs") if out_of_range else ("the digits", "Subtract an offset")
    return ValueError(
        f"float32 lacks {fault} for {description}, and rounding it changes the answer. {remedy} in NumPy first, or "
        'turn on jax_enable_x64: jax.config.update("jax_enable_x64", True) at the start of the program.'
    )


def _describe(name: str, value: np.ndarray) -> str:
    if value.size == 1:
        return name if name.endswith(repr(value.item())) else f"{name} ({value.item()!r})"
    return f"{name} (shape {value.shape}, from {np.nanmin(value).item()!r} to {np.nanmax(value).item()!r})"


def _narrowed(value: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return value.astype(np.float32, copy=False)


def _suspects(function: Traced, fn: Any, args: tuple[Any, ...]) -> Iterator[_Suspect]:
    if jax.config.jax_enable_x64:
        return
    reachable = [*variables(dict(enumerate(args)), "args")[0], *variables(fn)[0]]
    on_device = {id(v.value): v.name for v in reachable if isinstance(v.value, jax.Array)}
    numbers = [(v.name, as_numbers(v.value)) for v in reachable]
    originals = [(name, x) for name, x in numbers if x is not None and x.size and x.dtype.kind in "fiu"]
    values = function.args if fn is None else (*function.constants, *function.args, *function.program.values())
    integers, done = [], set()
    for value in values:
        if not _is_known(value):
            continue
        if value.dtype in (np.int32, np.uint32):
            integers += _wide_integers(np.asarray(value), originals, on_device.get(id(value)))
        elif value.dtype == np.float32 and id(value) not in on_device:
            suspect = _rounded(np.asarray(value), originals)
            if suspect is not None and suspect.description not in done:
                done.add(suspect.description)
                yield suspect
    if integers:
        yield _Suspect(" or ".join(dict.fromkeys(integers)), _with_moved_conversions)


def _is_known(value: Any) -> bool:
    """Whether it is an array whose entries this process can read."""
    if isinstance(value, jax.Array):
        return not is_traced(value) and value.is_fully_addressable and value.size > 0
    return isinstance(value, np.ndarray) and value.size > 0


def _wide_integers(value: np.ndarray, originals: list[tuple[str, np.ndarray]], name: str | None) -> list[str]:
    """Its description, if a conversion to float32 would round it."""
    if value.size == 1 and abs(value.item()) <= 2**24:
        return []
    for label, original in originals:
        if original.dtype.kind != "f" and original.shape == value.shape:
            if np.array_equal(original, value):
                name = name or label
            elif np.array_equal(original.astype(value.dtype), value):
                raise _refusal(_describe(label, original), False) from OverflowError(f"JAX wraps it to {value.dtype}.")
    return [] if np.array_equal(_narrowed(value), value) else [_describe(name or "an integer", value)]


def _rounded(value: np.ndarray, originals: list[tuple[str, np.ndarray]]) -> _Suspect | None:
    """The suspect that a float32 `value` stands for, if it is one."""
    if value.size == 1 and _FLOAT32.tiny <= abs(value.item()) < _LARGE:
        return None
    alike = [(name, x.reshape(value.shape)) for name, x in originals if x.size == value.size]
    sources = [(name, x) for name, x in alike if np.array_equal(_narrowed(x), value, equal_nan=True)]
    for name, original in sources:
        size = np.abs(value)
        lost = ((size < _FLOAT32.tiny) & (original != 0)) | (np.isinf(size) & np.isfinite(original))
        if lost.any():
            nearest = np.copysign(np.clip(size, _LEAST, _FLOAT32.max), value)
            return _Suspect(_describe(name, original), _replacing(value, np.where(lost, nearest, value)), 1, True)
        if _is_coarse(original) and (error := np.where(np.isfinite(value), original, 0) - _finite(value)).any():
            moved = _next(value, error)
            share = np.linalg.norm(error) / np.linalg.norm(_finite(moved).astype(float) - _finite(value))
            return _Suspect(_describe(name, original), _replacing(value, moved), float(share))
    # What is left was worked out in NumPy, or is a part of an array. A round number ends in zero bits.
    if sources or not _is_coarse(value) or not (_finite(value).view(np.uint32) & 0b111).any():
        return None
    wholes = [(name, x) for name, x in originals if x.size >= value.size and np.isin(value, _narrowed(x)).all()]
    if any(np.isin(value, x).all() for _, x in wholes):
        return None
    signs = np.random.default_rng(0).choice([-1, 1], value.shape)
    name = f"a part of {wholes[0][0]}" if wholes else "a value that the function reads"
    return _Suspect(_describe(name, value), _replacing(value, _next(value, signs)))


def _finite(value: Any) -> np.ndarray:
    return np.where(np.isfinite(value), value, 0)


def _is_coarse(value: np.ndarray) -> bool:
    """Whether it is large, or some column of it is far from zero for its range."""
    columns = np.atleast_1d(value)
    if not np.isfinite(columns).all():
        columns = np.where(np.isfinite(columns), columns, np.nan)
    high, low = (extreme.reduce(columns, int(np.argmax(columns.shape))) for extreme in (np.fmax, np.fmin))
    size, span = np.maximum(np.abs(high), np.abs(low)).astype(float), high.astype(float) - low
    return bool(np.any((size >= _LARGE) | ((span > 0) & (size > _OFFSET * span))))


def _next(value: Any, direction: Any) -> Any:
    """The neighbouring finite float in each `direction` that is not zero."""
    xp: Any = jnp if isinstance(value, jax.Array) else np
    beyond = xp.nextafter(value, xp.where(direction > 0, _FLOAT32.max, _FLOAT32.min))
    return xp.where((direction != 0) & xp.isfinite(value), beyond, value)


def _replacing(old: np.ndarray, new: np.ndarray) -> Callable[[Traced], Traced]:
    def replace(value: Any) -> Any:
        alike = _is_known(value) and (value.shape, value.dtype) == (old.shape, old.dtype)
        if not (alike and np.array_equal(value, old, equal_nan=True)):
            return value
        return new.item() if getattr(value, "weak_type", False) and not new.ndim else new

    def move(function: Traced) -> Traced:
        constants, args = jax.tree.map(replace, (function.constants, function.args))
        return dataclasses.replace(function, constants=constants, args=args, program=function.program.edited(replace))

    return move


def _with_moved_conversions(function: Traced) -> Traced:
    """Integers are exact until they are converted, so a difference of two timestamps is harmless."""

    def convert(exact: jax.Array) -> jax.Array:
        rounded = exact.astype(jnp.float32)
        return _next(rounded, (exact - rounded.astype(exact.dtype)).astype(jnp.int32))

    return dataclasses.replace(function, program=function.program.edited(conversion=convert))


def _after_move(function: Traced, moved: Traced, inputs: tuple[PyTree, ...]) -> Iterator[list[jax.Array]]:
    """The results, and then those to first order, since a move by a whole period of a sine shows nothing."""
    yield _evaluate(moved, inputs)
    pairs = enumerate(zip(jax.tree.leaves(function), jax.tree.leaves(moved), strict=True))
    if steps := {i: _finite(np.float32(new)) - _finite(np.float32(old)) for i, (old, new) in pairs if new is not old}:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # it has no forward derivative
            yield _extrapolate(function, steps, inputs)


@compiled(quick=True)
def _extrapolate(function: Traced, steps: dict[int, jax.Array], inputs: tuple[PyTree, ...]) -> list[jax.Array]:
    leaves, structure = jax.tree.flatten(function)

    def along(distance: jax.Array) -> list[jax.Array]:
        moved = [x + distance * steps[i] if i in steps else x for i, x in enumerate(leaves)]
        return _evaluate(structure.unflatten(moved), inputs)

    return jax.tree.map(jnp.add, *jax.jvp(along, (np.float32(0),), (np.float32(1),)))


@compiled(quick=True)
def _evaluate(function: Traced, inputs: tuple[PyTree, ...]) -> list[jax.Array]:
    """At points spread through the leading axis, one at a time, since each may take much memory."""
    few = jax.tree.map(lambda x: x[:: -(-len(x) // NUM_POINTS)], inputs)
    return list(filter(is_float, jax.tree.leaves(jax.lax.map(lambda point: function(*point), few))))


@compiled(static=(4,), tiny=lambda *_: True)
def _changed(before: list[jax.Array], after: list[jax.Array], share: Any, out_of_range: Any, role: Role) -> jax.Array:
    def spread(x: jax.Array) -> jax.Array:
        return jnp.nanmean(jnp.abs(x - jnp.nanmean(x, 0)))

    changed = jnp.array(False)
    for old, new in zip(before, after, strict=True):
        changed |= out_of_range & (jnp.any(jnp.isfinite(new) & ~jnp.isfinite(old)) | jnp.isnan(old).all())
        old = jnp.where(jnp.isfinite(old) & jnp.isfinite(new), old, jnp.nan)
        size = jnp.nanmean(jnp.abs(old))
        if role == "logdensity":  # a shift of one standard deviation gives the change a spread of about one
            changed |= share * (spread(new - old) - 2 * _FLOAT32.eps * size) > SHIFT + _SLIGHT * spread(old)
        else:
            allowed = RELATIVE * size if role == "integrand" else SHIFT * spread(old) + _SLIGHT * size
            changed |= share * jnp.nanmean(jnp.abs(new - old)) > allowed
    return changed
