"""Detecting a function that jumps at a place which moves with a differentiated parameter.

Differentiating under the integral sign then loses a boundary term, whatever the estimator. The test moves the
parameters by a few percent, finds the points whose values change least smoothly, and bisects: a smooth change
shrinks with the interval, and a jump does not.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.top_k import top_k
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened
from jaxmc.core.tree import PyTree, is_float, is_inexact, where

MAX_POINTS = 2048
_SUSPECTS, _BISECTIONS = 8, 16
_REACHES = (0.05, 0.005)  # the shorter finds a small jump beside a large smooth change

JUMP = (
    "The derivative would be wrong: the density, or the function being averaged, jumps at a boundary that moves with "
    "a differentiated parameter. Declare a moving support with constraints=, as in constraints.interval(0, theta), or "
    "as the limits of integrate. Smooth any other jump, or change variables so that it stays put."
)
KINK = (
    "This higher derivative would be wrong: the density, or the function being averaged, has a kink, as of abs or "
    "maximum, that moves with a differentiated parameter. Smooth it, or change variables so that it stays put."
)

Probe = Callable[[Any, Any, PyTree], tuple[PyTree, PyTree]]


def jump_alarm(fn: Probe, parameters: PyTree, find_points: Callable[[], PyTree], continuous: bool = False) -> Any:
    """A zero to add to a result, or None. Its derivative raises, or under `jit` is NaN, if `fn` has such jumps.

    `fn(moved, parameters, point)` is a module-level function that gives the log-density and the integrand at one
    point, either of which may be None. `find_points` gives the points on a leading axis. If `fn` is known
    to be `continuous`, only higher derivatives are tested.
    """
    fn = _Continuous(fn) if continuous else fn
    leaves = jax.tree.leaves(parameters)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf) and is_inexact(leaf)}
    points = find_points() if traced else None
    return _alarm(fn, traced, stopped((parameters, points))) if any(map(is_float, jax.tree.leaves(points))) else None


def alarmed[T](result: T, alarm: Any) -> T:
    return (
        result if alarm is None else jax.tree.map(lambda x: x + alarm.astype(x.dtype) if is_inexact(x) else x, result)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _alarm(fn: Probe, traced: dict[int, jax.Array], constants: Any) -> jax.Array:
    return influence((traced, constants))  # so that under `vmap` it has the axes that its derivative has


@standard_numerics()
def _alarm_rule(fn: Probe, primals: Any, tangents: Any) -> Any:
    (traced, constants), moving = primals, {i: t for i, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
    found = False if isinstance(fn, _Continuous) else _jumps(fn, tuple(moving), *stopped(constants))
    if happened(found):
        raise ValueError(KINK if isinstance(fn, _Slope) else JUMP)
    # One derivative further, it is the slope that must not jump.
    factor = jnp.where(found, jnp.nan, 0) * (1 + influence(traced)) + _alarm(_Slope(fn, tuple(moving)), *primals)
    return _alarm(fn, *primals), (factor * sum(jnp.sum(t.real + t.imag) for t in moving.values())).astype(jnp.float32)


_alarm.defjvp(_alarm_rule, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Continuous:
    fn: Probe

    def __call__(self, moved: Any, parameters: Any, point: PyTree) -> tuple[PyTree, PyTree]:
        return self.fn(moved, parameters, point)


@dataclasses.dataclass(frozen=True)
class _Slope:
    """The derivative of `fn` along one direction in the `moving` leaves."""

    fn: Probe
    moving: tuple[int, ...]

    def __call__(self, moved: Any, parameters: Any, point: PyTree) -> tuple[PyTree, PyTree]:
        steps = {i: _uneven(leaf) for i, leaf in enumerate(jax.tree.leaves(moved)) if i in self.moving}
        return jax.jvp(lambda t: self.fn(_shifted(moved, steps, t), parameters, point), (0.0,), (1.0,))[1]


def _uneven(like: jax.Array) -> np.ndarray:
    """Fixed weights, under which entries do not cancel."""
    real, imaginary = np.random.default_rng(like.size).uniform(0.5, 1, (2, *like.shape))
    return np.asarray(real + 1j * imaginary if jnp.iscomplexobj(like) else real, like.dtype)


def _shifted[T](parameters: T, steps: dict[int, Any], shift: Any) -> T:
    leaves, structure = jax.tree.flatten(parameters)
    return structure.unflatten(
        (x + shift * steps[i] / (1 + i % 7 / 7)).astype(x.dtype) if i in steps else x for i, x in enumerate(leaves)
    )


@compiled(quick=True, static=(0, 1))
def _jumps(fn: Probe, moving: tuple[int, ...], parameters: PyTree, points: PyTree) -> jax.Array:
    """The parameters move by a share of their own size, and again by that share of the points' spread."""
    spread = jnp.min(jnp.stack([jnp.median(jnp.abs(x - x[::-1])) for x in jax.tree.leaves(points) if is_float(x)]))
    chosen = {i: leaf for i, leaf in enumerate(jax.tree.leaves(parameters)) if i in moving}

    def search(setting: tuple[jax.Array, jax.Array]) -> jax.Array:
        relative, reach = setting
        sizes = {i: jnp.nan_to_num(jnp.where(relative, jnp.abs(x), spread), posinf=0) for i, x in chosen.items()}
        steps = {i: reach * _uneven(x) * sizes[i] for i, x in chosen.items()}

        def values(shift: jax.Array, point: PyTree) -> jax.Array:
            """Leaving the support is a jump. An integrand that is not finite, or an overflow, tells nothing."""
            parts = fn(_shifted(parameters, steps, shift), parameters, point)
            density, f = (
                sum((jnp.sum(y * _uneven(y)).real / (1 + k / 7) for k, y in enumerate(jax.tree.leaves(part))), 0.0)
                for part in parts
            )
            outside = jnp.nan if isinstance(fn, _Slope) else -1e30
            both = jnp.stack([jnp.where(density > -jnp.inf, density, outside), f])
            return jnp.where(jnp.isfinite(both), both, jnp.nan)

        return _any_jump(values, points)

    return jax.lax.map(search, (np.repeat([True, False], 2), np.tile(np.array(_REACHES, np.float32), 2))).any()


def _any_jump(values: Callable[[jax.Array, PyTree], jax.Array], points: PyTree) -> jax.Array:
    """Whether either of `values(shift, point)` jumps, for a shift between -1 and 1 that depends on the point."""
    grid = jnp.linspace(-1.0, 1.0, 5)
    table = jax.lax.map(lambda shift: jax.lax.map(lambda x: values(shift, x), points, batch_size=128), grid).T
    roughness = jnp.nan_to_num(jnp.abs(jnp.diff(table, 4)[..., 0]), nan=-1)  # zero for a cubic
    suspects = top_k(roughness, min(_SUSPECTS, roughness.shape[1]))[1]

    def bisect(which: jax.Array, suspect: jax.Array) -> tuple[jax.Array, jax.Array]:
        point, ends = jax.tree.map(lambda x: x[suspect], points), table[which, suspect]
        changes = jnp.diff(ends)
        quarter = jnp.argmax(jnp.abs(changes - changes.mean()))
        slope = jnp.median(changes)  # the smooth part, which could otherwise lead the search astray

        def halve(step: jax.Array, bracket: Any) -> Any:
            start, left, right = bracket
            width = 0.25 * 0.5**step
            middle, smooth = values(start + width, point)[which], 2 * width * slope
            first = jnp.abs(middle - left - smooth) >= jnp.abs(right - middle - smooth)
            return where(first, (start, left, middle), (start + width, middle, right))

        place, left, right = jax.lax.fori_loop(0, _BISECTIONS, halve, (grid[quarter], ends[quarter], ends[quarter + 1]))
        rounding = 100 * jnp.finfo(ends.dtype).eps * jnp.minimum(jnp.abs(left), jnp.abs(right))
        return jnp.abs(right - left) > 0.1 * jnp.abs(changes).max() + rounding, place

    jumped, place = jax.vmap(jax.vmap(bisect, (None, 0)))(jnp.arange(2), suspects)
    # Where every point jumps at one place, it is the parameter that has left its range: no boundary is moving.
    return jnp.any(jumped.any(1) & ~(jumped.all(1) & (jnp.ptp(place, 1) <= 1e-4)))
