"""Detecting a function that jumps at a place which moves with a differentiated parameter.

Differentiating under the integral sign then loses a boundary term, whatever the estimator. The test moves the
parameters by a few percent, finds the points whose values change least smoothly, and bisects: a smooth change
shrinks with the interval, and a jump does not.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxmc.core.compiled import compiled
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened, is_traced
from jaxmc.core.tree import PyTree, T, float_type, is_float

MAX_POINTS = 2048
_SUSPECTS, _BISECTIONS, _REACH = 8, 16, 0.05

MESSAGE = (
    "The derivative would be wrong: the density, or the function being averaged, jumps at a boundary that moves with "
    "a differentiated parameter. Declare a moving support with constraints=, as in constraints.interval(0, theta), or "
    "as the limits of integrate. Smooth any other jump, or change variables so that it stays put."
)


def jump_alarm(fn: Callable[[T, T, PyTree], PyTree], parameters: T, find_points: Callable[[], PyTree]) -> Any:
    """A zero to add to a result, or None. Its derivative raises, or under `jit` is NaN, if `fn` has such jumps.

    `fn(moved, parameters, point)` is a module-level function of one point. `find_points` gives them on a leading axis.
    """
    leaves = jax.tree.leaves(parameters)
    traced = [i for i, leaf in enumerate(leaves) if is_traced(leaf) and is_float(leaf)]
    points = find_points() if traced else None
    if not any(map(is_float, jax.tree.leaves(points))):
        return None

    @jax.custom_jvp
    def alarm(values: list[jax.Array], constants: Any) -> jax.Array:
        return jnp.zeros((), jnp.float32)

    def rule(primals: Any, tangents: Any) -> Any:
        moving = {i: t for i, t in zip(traced, tangents[0], strict=True) if not isinstance(t, SymbolicZero)}
        found = _jumps(fn, tuple(moving), *stopped(primals[1]))
        if happened(found):
            raise ValueError(MESSAGE)
        # Higher derivatives must be NaN too, so the factor depends on the parameters.
        factor = jnp.where(found, jnp.nan, 0) * (1 + influence(primals[0]))
        return alarm(*primals), (factor * sum(t.sum() for t in moving.values())).astype(jnp.float32)

    alarm.defjvp(rule, symbolic_zeros=True)
    return alarm([leaves[i] for i in traced], stopped((parameters, points)))


def alarmed(result: T, alarm: Any) -> T:
    return result if alarm is None else jax.tree.map(lambda x: x + alarm.astype(x.dtype) if is_float(x) else x, result)


@compiled(brief=True, static=(0, 1))
def _jumps(fn: Any, moving: tuple[int, ...], parameters: PyTree, points: PyTree) -> jax.Array:
    leaves, structure = jax.tree.flatten(parameters)
    rng = np.random.default_rng(0)  # uneven, fixed weights, so that neither parameters nor outputs cancel
    spread = jnp.min(jnp.stack([jnp.std(x, 0).mean() for x in jax.tree.leaves(points) if is_float(x)]))
    reach = {i: _REACH * rng.uniform(0.5, 1, leaves[i].shape) * jnp.maximum(jnp.abs(leaves[i]), spread) for i in moving}
    reach = {i: jnp.where(jnp.isfinite(step), step, 0) for i, step in reach.items()}

    def value(shift: jax.Array, point: PyTree) -> jax.Array:
        moved = [(x + shift * reach[i]).astype(x.dtype) if i in reach else x for i, x in enumerate(leaves)]
        outputs = jax.tree.leaves(fn(structure.unflatten(moved), parameters, point))
        total = sum(
            jnp.sum(y * np.linspace(1, 1.7, y.size).reshape(y.shape)) * (1 + k / np.pi) for k, y in enumerate(outputs)
        )
        return jnp.where(jnp.isfinite(total), total, -1e30).astype(float_type(total))

    grid = jnp.linspace(-1.0, 1.0, 5)
    values = jax.lax.map(lambda shift: jax.lax.map(lambda x: value(shift, x), points, batch_size=128), grid)
    roughness = jnp.abs(jnp.diff(values, 4, axis=0)[0])  # zero for a cubic
    suspects = jax.lax.top_k(roughness, min(_SUSPECTS, roughness.size))[1]

    def bisect(point: PyTree, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
        changes = jnp.diff(ends)
        quarter = jnp.argmax(jnp.abs(changes - changes.mean()))
        slope = jnp.median(changes)  # the smooth part, which could otherwise lead the search astray

        def halve(step: jax.Array, bracket: Any) -> Any:
            start, left, right = bracket
            width = 0.25 * 0.5**step
            middle, smooth = value(start + width, point), 2 * width * slope
            first = jnp.abs(middle - left - smooth) >= jnp.abs(right - middle - smooth)
            return (
                jnp.where(first, start, start + width),
                jnp.where(first, left, middle),
                jnp.where(first, middle, right),
            )

        place, left, right = jax.lax.fori_loop(0, _BISECTIONS, halve, (grid[quarter], ends[quarter], ends[quarter + 1]))
        rounding = 100 * jnp.finfo(ends.dtype).eps * jnp.minimum(jnp.abs(left), jnp.abs(right))
        return jnp.abs(right - left) > 0.1 * jnp.abs(changes).max() + rounding, place

    jumped, place = jax.vmap(bisect)(jax.tree.map(lambda x: x[suspects], points), values[:, suspects].T)
    # Where every point jumps at one place, it is the parameter that has left its range: no boundary is moving.
    return jnp.max(place, where=jumped, initial=-2) - jnp.min(place, where=jumped, initial=2) > 1e-4
