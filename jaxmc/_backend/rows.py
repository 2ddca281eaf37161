"""Evaluating sums over rows of data a tile of rows at a time, so that nothing made from them leaves a core's cache.

A likelihood makes arrays of rows by chains, and reduces them to a value or a gradient. The operations from the data to
those reductions are put in a loop over tiles. It is done to the jaxpr of a gradient, so that one visit to a row serves
both passes of reverse mode, and no tape is kept.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmc._backend import jaxprs
from jaxmc._backend.flat import Flat, Values, apply, needed, read, variables
from jaxmc._backend.fusion import all_fused
from jaxmc._backend.row_rules import keeps_rows, params_for, row_axis, sums_rows
from jaxmc._backend.switch import is_plain
from jaxmc._backend.tracers import platform

_TILE = 2**15  # elements of a tile's largest array. A few of them fit in a core's second cache.
_LEAST_TILES = 32  # with fewer, the arrays fit in the last cache, and tiles lose as often as they gain
_LONG = 2**17  # rows, from which fewer chains would have to be taken at a time without tiles
_LEAST_ROWS = 8  # in a tile
_MOST_LENGTHS = 4  # of different data sets
_MOST_PASSES = 3  # over the rows, each of which repeats the work of those before it


def in_row_tiles(fn: Callable[..., Any], width: int, num_chains: int, *args: Any) -> Any:
    """`fn(*args)`, for a function of that many chains which makes arrays of `width` elements for each."""
    if is_plain() or platform() != "cpu" or width * num_chains < _LEAST_TILES * _TILE:
        return fn(*args)
    with all_fused():
        closed, output = jax.make_jaxpr(fn, return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    whole, fixed, inputs = closed.jaxpr, len(closed.consts), (*closed.consts, *leaves)

    def derivative(primals: Any, tangents: Any) -> Any:
        """Of the function as it was, since inlining drops any custom rules. Data that is fixed gets no tangent."""
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

        def untiled(moved: Values) -> list[jax.Array]:
            inputs = [moved.get(i, x) for i, x in enumerate(primals)]
            return jax.core.eval_jaxpr(whole, inputs[:fixed], *inputs[fixed:])

        return jax.jvp(untiled, ({i: primals[i] for i in moving},), (moving,))

    least, tiled = max(x.size for x in leaves), None
    flat = Flat.of(closed)
    for rows in [] if closed.effects else _lengths(flat, least, num_chains):
        flat = flat if tiled is None else Flat.of(jax.make_jaxpr(tiled)(*inputs))
        if (plan := _Plan.of(flat, fixed, rows, least)) is not None:
            tiled = plan.evaluate
    if tiled is None:
        return fn(*args)
    result = jax.custom_jvp(tiled)
    result.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.structure(output).unflatten(result(*inputs))


def holds_no_rows(fn: Callable[..., Any], width: int, *args: Any) -> bool:
    """Whether `fn` is so wholly `in_row_tiles` that no array of all its chains is wider than one chain's used to be."""
    return width >= _LONG and jaxprs.width(jax.make_jaxpr(fn)(*args).jaxpr, 0) <= width


def _lengths(flat: Flat, least: int, num_chains: int) -> list[int]:
    """The longest axis, but for the chains', of each array that is worth tiling. The largest arrays come first."""
    shapes = {getattr(var.aval, "shape", ()) for eqn in flat.eqns for var in eqn.outvars}
    large = [
        shape for shape in shapes if num_chains in shape and math.prod(shape) >= max(_LEAST_TILES * _TILE, least + 1)
    ]
    longest = (
        max((n for n in shape if n != num_chains), default=0)
        for shape in sorted(large, key=lambda s: (-math.prod(s), s))
    )
    return [n for n in dict.fromkeys(longest) if n >= 2 * _LEAST_ROWS][:_MOST_LENGTHS]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A jaxpr in stages. Each evaluates some operations whole, and then makes one pass over the rows."""

    flat: Flat
    rows: int
    tile: int
    stages: list[tuple[list[core.JaxprEqn], list[core.JaxprEqn], list[core.JaxprEqn]]]  # whole, in tiles, reductions

    @staticmethod
    def of(flat: Flat, fixed: int, rows: int, least: int) -> "_Plan | None":
        """Arrays of over `least` elements are made in tiles. None, if one that depends on the chains cannot be."""

        def is_wide(var: Any) -> bool:
            return row_axis(var, rows) is not None and var.aval.size > least

        in_tiles: set[core.Var] = set()
        stage: dict[core.Var, int] = {}  # the passes that come before each variable
        inner, reductions, others = (list[core.JaxprEqn]() for _ in range(3))
        varying = set(flat.invars[fixed:])
        for eqn in flat.eqns:
            given, wide = variables(eqn), any(map(is_wide, eqn.outvars))
            reduces = not wide and not in_tiles.isdisjoint(given) and (keeps_rows(eqn, rows) or sums_rows(eqn, rows))
            stage.update(dict.fromkeys(eqn.outvars, max((stage.get(var, 0) for var in given), default=0) + reduces))
            varying.update([] if varying.isdisjoint(given) else eqn.outvars)
            (reductions if reduces else others).append(eqn)
            if wide and keeps_rows(eqn, rows):
                inner.append(eqn)
                in_tiles.update(eqn.outvars)
        sources = [var for eqn in inner + reductions for var in variables(eqn) if var not in in_tiles]
        whole, passes = needed(others, [*flat.outvars, *sources]), max(stage.values(), default=0)
        if not 0 < passes <= _MOST_PASSES or any(
            is_wide(var) and var in varying for eqn in whole for var in eqn.outvars
        ):
            return None
        stages = []
        for turn in range(passes + 1):
            now, ends = (
                [eqn for eqn in eqns if stage[eqn.outvars[0]] == turn + i] for i, eqns in enumerate([whole, reductions])
            )
            stages.append((now, needed(inner, [var for eqn in ends for var in eqn.invars]), ends))
        per_row = max(var.aval.size for var in in_tiles) // rows
        tiles = math.ceil(rows / max(_TILE // per_row, _LEAST_ROWS))
        even = (count for count in range(tiles, 2 * tiles) if rows % count == 0)  # which need no mask
        return _Plan(flat, rows, math.ceil(rows / next(even, tiles)), stages)

    def evaluate(self, *inputs: jax.Array) -> list[jax.Array]:
        known = self.flat.constants | dict(zip(self.flat.invars, inputs, strict=True))
        for whole, inner, reductions in self.stages:
            for eqn in whole:
                known.update(apply(eqn, [read(known, var) for var in eqn.invars]))
            if reductions:
                known.update(self._one_pass(known, inner, reductions))
        return [jnp.asarray(read(known, var)) for var in self.flat.outvars]

    def _one_pass(self, known: Values, inner: list[core.JaxprEqn], reductions: list[core.JaxprEqn]) -> Values:
        """The results of the `reductions`. The last tile overlaps the one before, and its repeated rows are masked."""
        rows, tile = self.rows, self.tile
        results, made = ([var for eqn in eqns for var in eqn.outvars] for eqns in (reductions, inner))

        def visit(turn: jax.Array, carry: list[_Sum]) -> list[_Sum]:
            start, part, sums = jnp.minimum(turn * tile, rows - tile), {}, dict(zip(results, carry, strict=True))

            def take(var: Any) -> Any:
                if (axis := row_axis(var, rows)) is None:
                    return read(known, var)
                if var not in part:
                    part[var] = lax.dynamic_slice_in_dim(known[var], start, tile, axis, allow_negative_indices=False)
                return part[var]

            @functools.cache
            def fresh(var: core.Var) -> jax.Array:
                """With zeros in the rows that an earlier tile has counted."""
                x, axis = take(var), row_axis(var, rows)
                if rows % tile == 0:
                    return x
                numbers = lax.broadcasted_iota(start.dtype, x.shape, axis)
                return lax.select(numbers >= turn * tile - start, x, jnp.zeros_like(x))

            for eqn in inner:
                part.update(apply(eqn, list(map(take, eqn.invars)), params_for(eqn, rows, tile)))
            for eqn in reductions:
                if keeps_rows(eqn, rows):
                    for var, x in apply(eqn, list(map(take, eqn.invars)), params_for(eqn, rows, tile)).items():
                        sums[var] = _Sum(
                            lax.dynamic_update_slice_in_dim(sums[var].total, x, start, row_axis(var, rows))
                        )
                elif eqn.primitive.name == "scatter-add":
                    (var,), (_, indices, updates) = eqn.outvars, eqn.invars
                    sums[var] = _Sum(apply(eqn, [sums[var].total, take(indices), fresh(updates)])[var])
                else:
                    operands = [fresh(var) if var in made else take(var) for var in eqn.invars]  # one is enough
                    ((var, term),) = apply(eqn, operands).items()
                    sums[var] = sums[var].add(term)
            return list(sums.values())

        first = [_Sum.start(eqn, var, known, rows) for eqn in reductions for var in eqn.outvars]
        last = lax.fori_loop(0, math.ceil(rows / tile), visit, first)
        return {var: result.total for var, result in zip(results, last, strict=True)}


class _Sum(NamedTuple):
    """Thousands of tiles would round a log-density too much for an accept test, so its sum is compensated (Kahan)."""

    total: jax.Array
    lost: jax.Array | None = None

    @staticmethod
    def start(eqn: core.JaxprEqn, var: core.Var, known: Values, rows: int) -> "_Sum":
        name, zeros = eqn.primitive.name, jnp.zeros(var.aval.shape, var.aval.dtype)
        if keeps_rows(eqn, rows):
            return _Sum(zeros)
        if name == "scatter-add":
            return _Sum(read(known, eqn.invars[0]))
        return _Sum(zeros, zeros if zeros.ndim < 2 and jnp.issubdtype(zeros.dtype, jnp.floating) else None)

    def add(self, term: jax.Array) -> "_Sum":
        if self.lost is None:
            return _Sum(self.total + term)
        total = self.total + (term := term + self.lost)
        return _Sum(total, jnp.where(jnp.isfinite(total), term - (total - self.total), 0))
