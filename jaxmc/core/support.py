"""Looking for mass that a target has beyond the support of a proposal, a conditional or an enumeration.

From draws of the target, `probe` moves one entry at a time down and up to the edges of the support, and evaluates the
target along that line. `weigh` sums it inside and outside. A formula that cannot be normalised outside, such as -rate
below zero, cannot have been meant there, and is passed over.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.indexing import within_bounds
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, all_per_chain, count_chains, is_float, is_key, namespace, take_chains, where

# Whether the second positions are in the support, given the first. They differ in one entry: the last argument is a
# tree with its flat index for its leaf, and -1 for the others.
Covers = Callable[[PyTree], Callable[[PyTree, PyTree], jax.Array]]

NUM_DRAWS = 16  # that the probe starts from
TINY = 64  # the width of a log-density up to which a few draws take less time to probe than to optimise for
_NEGLIGIBLE = 1e-3  # so much mass, 3 sd out, moves a mean by the standard error of 100,000 draws
_ENTRIES = 64  # of a leaf, which keeps the probe's cost under a tenth of a default run's
_STEPS = np.append(0, 2.0 ** np.arange(-8, 21))  # for a real entry, in units of the draws' spread
_WHOLE_STEPS = np.append(0, np.floor(2 ** (np.arange(29) / 2)))  # fewer orders, since an integer may count a loop
_WIDTH = 1 / 16  # in the same units: a support that is thinner along an axis is a surface, with no edge to speak of
_CONSTANT = 1e-4  # entries whose sum has under this share of their variances are tied; rounding gives far less
_TAIL = 8  # the last steps, over which a density must fall. A periodic one does so by chance once in 8! times.
_ABRUPT = 30  # a log-density that overflows to -inf has fallen by more than this at the step before


class Lines(NamedTuple):
    """The first axis is the entry that is moved. The last is the draws: all going down, and then all going up."""

    leaf: jax.Array
    entry: jax.Array
    discrete: jax.Array
    inner: jax.Array  # the last value in the support
    outer: jax.Array  # the first beyond it, or an infinity
    steps: jax.Array
    suspect: jax.Array  # whether the target goes on past the edge, and may come to an end
    heights: jax.Array  # at each step beyond the edge, and then at each step from the start
    covered: jax.Array  # whether those points are in the support


class Uncovered(NamedTuple):
    """The entry with the most mass beyond the support."""

    found: Any  # whether that is more than negligible
    share: Any  # of the mass along its axis
    leaf: Any
    entry: Any
    draw: Any
    value: Any  # where most of that mass lies
    values: Any  # at which there is some

    def points(self, draws: PyTree) -> PyTree:
        """The positions that have those `values`."""
        return _put(take_chains(draws, jnp.full(len(self.values), self.draw)), self.leaf, self.entry, self.values)

    def message(self, layout: Layout, who: str) -> str:
        """Outside a trace."""
        leaf = int(self.leaf)
        name = layout.label(leaf, np.unravel_index(int(self.entry), layout.shapes[leaf]))
        declare = "with constraints=, or " if jnp.issubdtype(layout.dtypes[leaf], jnp.floating) else ""
        return (
            f"The {who} never gives '{name}' the value {float(self.value):.4g}, but the log-density is finite there: "
            f"roughly {100 * float(self.share):.2g}% of the target's mass is left out. Widen the {who}. If the bound "
            f"is meant, declare it {declare}by a log-density of -inf beyond it."
        )


def some_entries(size: int, count: int) -> np.ndarray:
    """Flat indices into an array: all if there are no more than `count`, and otherwise a sample and the two ends."""
    return np.unique(np.append(np.random.default_rng(0).permutation(size)[:count], [0, size - 1])).astype(np.int32)


def sum_varies(values: jax.Array) -> jax.Array:
    """Whether the columns of an (entry, draw) matrix have different sums, as those from a simplex do not."""
    return values.sum(0).var() > _CONSTANT * values.var(1).sum()


def can_probe(leaf: Any) -> bool:
    return leaf.size > 0 and not is_key(leaf) and (is_float(leaf) or jnp.issubdtype(leaf.dtype, jnp.integer))


def probe(target: Target, draws: PyTree, covers: Covers, discrete: dict[int, bool]) -> Lines | None:
    """`discrete` has the numbers of the leaves to move, and says of each whether it takes whole steps."""
    if not discrete or target.joint is None or target.may_raise:
        return None
    count, dtype = count_chains(draws), target.space.dtype
    draws = jax.tree.map(lambda x: jnp.concatenate([x, x], -1), draws)
    (leaves, structure), sign = jax.tree.flatten(draws), _signs(2 * count).astype(dtype)
    once_round = functools.partial(_once_round, target, draws) if target.space.is_periodic else target.logdensity
    logdensity = functools.partial(within_bounds, once_round) if any(discrete.values()) else once_round
    reaches = covers(draws)

    def rows(i: int) -> tuple[Any, ...]:
        values = leaves[i].reshape(-1, 2 * count).astype(dtype)
        entries = some_entries(len(values), _ENTRIES)
        # On a simplex no entry can move alone, though rounding has to be allowed for and so seems to leave it room.
        free = len(values) == 1 or discrete[i] or sum_varies(values)
        return values[entries], entries, *(jnp.full(len(entries), x) for x in (i, discrete[i], free))

    def along(row: tuple[jax.Array, ...]) -> Lines:
        start, entry, leaf, whole, free = row
        entries = structure.unflatten(jnp.where(leaf == i, entry, -1) for i in range(len(leaves)))
        at = functools.partial(_put, draws, leaf, entry)

        def inside(x: jax.Array) -> jax.Array:
            return reaches(target.space.wrap(at(x)), entries)

        if all(discrete.values()):
            scale = jnp.ones((), dtype)
        else:
            scale = jnp.where(whole, 1, jnp.abs(start - start[0]).mean())
            scale = jnp.where(scale > 0, scale, jnp.where(start[0] == 0, 1, jnp.abs(start[0])))
        steps = jnp.where(whole, _WHOLE_STEPS.astype(dtype), scale * _STEPS.astype(dtype))[:, None]
        inner, outer = _edges(inside, start, sign * scale, whole, steps[-1])
        bounded = jnp.isfinite(outer) & free
        beyond = jnp.where(bounded, outer, inner) + sign * steps
        behind = inner - sign * jnp.where(whole, 1, scale * _WIDTH)
        points = jnp.concatenate([jnp.stack([inner, behind, beyond[0], beyond[-1]]), beyond, start + sign * steps])

        # The first four points settle most cases: the target must be finite across the edge, and lower far out.
        def evaluate(carry: Any) -> Any:
            i, suspect, heights, covered = carry
            height, reached = logdensity(at(points[i])).astype(dtype), inside(points[i])
            falls = jnp.where(spins, height == -jnp.inf, ~(height >= heights[2]))
            suspect &= jnp.where(i == 1, reached, jnp.where(i == 3, falls, jnp.isfinite(height))) | (i > 3)
            return i + 1, suspect, heights.at[i].set(height), covered.at[i].set(reached)

        spins = whole & _are_spins(inner)
        _, suspect, heights, covered = jax.lax.while_loop(
            lambda carry: (carry[0] < len(points)) & carry[1].any(),
            evaluate,
            (0, bounded, jnp.zeros_like(points), jnp.zeros(points.shape, bool)),
        )
        return Lines(leaf, entry, whole[None], inner, outer, steps, suspect, heights[4:], covered[4:])

    return jax.lax.map(along, tuple(map(jnp.concatenate, zip(*map(rows, discrete), strict=True))))


def _once_round(target: Target, draws: PyTree, position: PyTree) -> jax.Array:
    """The log-density, with each circle cut open opposite the `draws`, so that it goes on across the seam."""
    pairs = zip(*map(jax.tree.leaves, (position, target.space.unwrap(position, draws))), strict=True)
    near = jnp.stack([all_per_chain(x == image) for x, image in pairs if is_float(x)]).all(0)
    return jnp.where(near, target.logdensity(target.space.wrap(position)), -jnp.inf)


def _edges(
    inside: Callable[[jax.Array], jax.Array], start: jax.Array, step: jax.Array, whole: jax.Array, reach: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The last value in the support and the first beyond it, by steps that grow and then by bisection."""
    resolution = jnp.where(whole, 1, jnp.abs(step) * float(_STEPS[1] / 4))

    def going(carry: Any) -> jax.Array:
        turn, inner, outer = carry
        pending = jnp.where(jnp.isinf(outer), jnp.abs(inner - start) < reach, jnp.abs(outer - inner) > resolution)
        return pending.any() & (turn < 2 * len(_STEPS))

    def narrow(carry: Any) -> Any:
        turn, inner, outer = carry
        half = (outer - inner) / 2
        across_zero = jnp.sign(inner) * jnp.sign(outer) < 0  # which is tried exactly, since many formulas end there
        middle = jnp.where(whole, inner + jnp.trunc(half), jnp.where(across_zero, 0, inner + half))
        x = jnp.where(jnp.isinf(outer), inner + 3 * (inner - start) + step, middle)
        return turn + 1, *where(inside(x), (x, outer), (inner, x))

    return jax.lax.while_loop(going, narrow, (0, start, step * jnp.inf))[1:]


@np.errstate(all="ignore")
def weigh(lines: Lines | None) -> Uncovered | None:
    """In NumPy outside a trace, which is done before XLA would have compiled it."""
    if lines is None:
        return None
    lines = lines if is_traced(lines) else to_host(lines)
    xp, discrete, steps = namespace(lines), lines.discrete, lines.steps.swapaxes(0, 1)
    (outside, inside), (resumes, reached) = (xp.split(x.swapaxes(0, 1), 2) for x in (lines.heights, lines.covered))

    # Sum up to where the target first ends, with each value standing for those since the step before.
    before_end = xp.logical_and.accumulate(outside > -xp.inf, 0)
    counted = before_end & ~resumes & (discrete | (steps > 0))
    log_widths = xp.log(xp.diff(steps, axis=0, prepend=-steps[1:2]))
    masses = xp.where(counted, outside + log_widths, -xp.inf)
    lost = xp.logaddexp.reduce(masses, 0)
    kept = xp.logaddexp.reduce(xp.where(reached & xp.isfinite(inside), inside + log_widths, -xp.inf), 0)

    tail = xp.where(before_end, outside, -xp.inf)[-_TAIL:]
    proper = (tail[1:] <= tail[:-1]).all(0) & (lost < xp.inf) & ~(masses[-1] > lost + math.log(_NEGLIGIBLE))
    # Whole values are their own support if they are spins, or have gaps, or if the target has no end on their other
    # side either. Then only what lies before a declared end is missing.
    endless = _opposite(xp.isfinite(lines.outer) & before_end[-1])
    listed = discrete & (_are_spins(lines.inner) | resumes.any(0) | endless)
    declared = xp.where(before_end, outside > outside[0] - _ABRUPT, outside == -xp.inf).all(0) & ~before_end[-1]
    lost = xp.where(lines.suspect & proper & (declared | ~listed), lost, -xp.inf)

    total = xp.logaddexp(lost, kept)
    shares = xp.where(lost > -xp.inf, xp.exp(lost - xp.logaddexp(total, _opposite(total))), 0)
    row = xp.argmax(shares.sum(-1))
    side, share = xp.argmax(shares[row]), 2 * shares[row].mean()
    beyond = (lines.outer + _signs(shares.shape[-1]).astype(steps.dtype) * steps)[:, row, side]
    value = beyond[xp.argmax(masses[:, row, side])]
    values, draw = xp.where(counted[:, row, side], beyond, value), side % (shares.shape[-1] // 2)
    return Uncovered(share > _NEGLIGIBLE, share, lines.leaf[row], lines.entry[row], draw, value, values)


def _put(position: PyTree, leaf: Any, entry: Any, x: jax.Array) -> PyTree:
    """With `x` for one entry of one leaf."""

    def put(number: int, old: jax.Array) -> jax.Array:
        chosen = (leaf == number) & (jnp.arange(old.size // len(x)).reshape(*old.shape[:-1], 1) == entry)
        return jnp.where(chosen, jnp.asarray(x).astype(old.dtype), old)  # a cast to an integer saturates

    leaves, structure = jax.tree.flatten(position)
    return structure.unflatten(put(i, old) if can_probe(old) else old for i, old in enumerate(leaves))


def _are_spins(ends: Any) -> Any:
    """Two values, or -1, 0 and 1. Their formulas go on, and only the list of values says that they end."""
    other = _opposite(ends)
    return (abs(ends - other) < 2) | ((abs(ends) <= 1) & (abs(other) <= 1))


def _signs(count: int) -> np.ndarray:
    return np.repeat([-1, 1], count // 2)


def _opposite(x: Any) -> Any:
    """The same for each draw's other direction."""
    return namespace(x).roll(x, x.shape[-1] // 2, -1)
