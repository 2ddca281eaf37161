"""Looking for mass that a target has beyond the support of a proposal, a conditional or an enumeration.

From draws of the target, one entry at a time is moved down and up to the edges of the support. The target is then summed
along that line, inside and outside. A formula that cannot be normalised outside, such as -rate below zero, cannot have
been meant there, and is passed over.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.indexing import within_bounds
from jaxmc.core.layout import Layout
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, count_chains, is_float, is_key, take_chains

# Whether the second positions are in the support, given the first. They differ in one entry: the last argument is a
# tree with its flat index for its leaf, and -1 for the others.
Covers = Callable[[PyTree, PyTree, PyTree], jax.Array]

NUM_DRAWS = 16  # that the probe starts from
TINY = 64  # the width of a log-density up to which a few draws take less time to probe than to optimise for
_NEGLIGIBLE = 1e-3  # so much mass, 3 sd out, moves a mean by the standard error of 100,000 draws
_ENTRIES = 64  # of a leaf, which keeps the probe's cost under a tenth of a default run's
_STEPS = np.append(0, 2.0 ** np.arange(-8, 21))  # for a real entry, in standard deviations of the draws
_WHOLE_STEPS = np.append(0, np.floor(2 ** (np.arange(29) / 2)))  # fewer orders, since an integer may count a loop
_TAIL = 8  # the last steps, over which a density must fall. A periodic one does so by chance once in 8! times.
_ABRUPT = 30  # a log-density that overflows to -inf has fallen by more than this at the step before


class Uncovered(NamedTuple):
    """The entry with the most mass beyond the support."""

    found: jax.Array  # whether that is more than negligible
    share: jax.Array  # of the mass along its axis
    leaf: jax.Array
    entry: jax.Array
    value: jax.Array  # where most of that lies
    points: PyTree  # positions at which the target has such mass, on the last axis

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


class _Line(NamedTuple):
    """One entry of each draw, first going down and then going up."""

    start: jax.Array
    sign: np.ndarray
    discrete: jax.Array
    covers: Callable[[jax.Array], jax.Array]
    height: Callable[[jax.Array], jax.Array]


def some_entries(size: int, count: int) -> np.ndarray:
    """Flat indices into an array: all if there are no more than `count`, and otherwise a sample and the two ends."""
    return np.unique(np.append(np.random.default_rng(0).permutation(size)[:count], [0, size - 1])).astype(np.int32)


def can_probe(leaf: Any) -> bool:
    return leaf.size > 0 and not is_key(leaf) and (is_float(leaf) or jnp.issubdtype(leaf.dtype, jnp.integer))


def probe(target: Target, draws: PyTree, covers: Covers, discrete: dict[int, bool]) -> Uncovered | None:
    """`discrete` has the numbers of the leaves to move, and says of each whether it takes whole steps."""
    if not discrete or target.joint is None or target.may_raise:
        return None
    count, dtype = count_chains(draws), target.space.dtype
    draws = take_chains(draws, np.tile(np.arange(count), 2))
    leaves, structure = jax.tree.flatten(draws)
    height = functools.partial(within_bounds, target.logdensity) if any(discrete.values()) else target.logdensity

    def put(position: PyTree, leaf: jax.Array, entry: jax.Array, x: jax.Array) -> PyTree:
        parts = jax.tree.leaves(position)
        for i in discrete:
            *shape, _ = parts[i].shape
            chosen = (leaf == i) & (jnp.arange(np.prod(shape, dtype=int)).reshape(*shape, 1) == entry)
            parts[i] = jnp.where(chosen, x.astype(parts[i].dtype), parts[i])  # the cast to an integer saturates
        return structure.unflatten(parts)

    def rows(i: int) -> tuple[Any, ...]:
        values = leaves[i].reshape(-1, 2 * count).astype(dtype)
        entries = some_entries(len(values), _ENTRIES)
        # On a simplex no entry can move alone, though rounding has to be allowed for and so seems to leave it room.
        free = len(values) == 1 or discrete[i] or values.sum(0).var() > 1e-4 * values.var(1).sum()
        return values[entries], entries, *(jnp.full(len(entries), x) for x in (i, discrete[i], free))

    def along(row: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        start, entry, leaf, whole, free = row
        entries = structure.unflatten(jnp.where(leaf == i, entry, -1) for i in range(len(leaves)))
        at = functools.partial(put, draws, leaf, entry)
        sign = np.repeat(np.array([-1, 1], dtype), count)
        share, *rest = _weigh(
            _Line(start, sign, whole, lambda x: covers(draws, at(x), entries), lambda x: height(at(x)))
        )
        return jnp.where(free, share, 0), leaf, entry, *rest

    found = jax.lax.map(along, tuple(map(jnp.concatenate, zip(*map(rows, discrete), strict=True))))
    share, leaf, entry, value, draw, values = (x[jnp.argmax(found[0])] for x in found)
    points = put(take_chains(draws, jnp.full(len(values), draw)), leaf, entry, values)
    return Uncovered(share > _NEGLIGIBLE, share, leaf, entry, value, points)


def _edges(line: _Line, scale: jax.Array, reach: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last value in the support and the first beyond, by growing steps and then bisection. With no edge, inf."""
    resolution = jnp.where(line.discrete, 1, scale * _STEPS[1] / 4)

    def going(carry: Any) -> jax.Array:
        turn, inner, outer = carry
        pending = jnp.where(jnp.isinf(outer), jnp.abs(inner - line.start) < reach, jnp.abs(outer - inner) > resolution)
        return pending.any() & (turn < 2 * len(_STEPS))

    def step(carry: Any) -> Any:
        turn, inner, outer = carry
        half = (outer - inner) / 2
        middle = jnp.where(line.discrete, inner + jnp.trunc(half), inner + half)
        middle = jnp.where(line.discrete | (jnp.sign(inner) * jnp.sign(outer) >= 0), middle, 0)  # so that 0 is exact
        x = jnp.where(jnp.isinf(outer), inner + 3 * (inner - line.start) + line.sign * scale, middle)
        inside = line.covers(x)
        return turn + 1, jnp.where(inside, x, inner), jnp.where(inside, outer, x)

    return jax.lax.while_loop(going, step, (0, line.start, jnp.asarray(line.sign * np.inf)))[1:]


def _weigh(line: _Line) -> tuple[jax.Array, ...]:
    """The share of the mass that is beyond the edges, where most of it is, a draw, and values that have some."""
    start, sign, discrete = line.start, line.sign, line.discrete
    spread = jnp.where(jnp.ptp(start) > 0, start.std(), jnp.where(start[0] == 0, 1, jnp.abs(start[0])))
    scale = jnp.where(discrete, 1, spread)
    steps = jnp.where(discrete, _WHOLE_STEPS, scale * _STEPS).astype(start.dtype)[:, None]
    inner, outer = _edges(line, scale, steps[-1, 0])
    bounded, outer = jnp.isfinite(outer), jnp.where(jnp.isfinite(outer), outer, inner)
    beyond, behind = outer + sign * steps, inner - sign * jnp.where(discrete, 1, scale / 16)
    # Spins and indicators have formulas that go on, and only their list of values says that they end.
    other = _opposite(inner)
    spins = discrete & ((jnp.abs(inner - other) < 2) | (jnp.maximum(jnp.abs(inner), jnp.abs(other)) <= 1))

    # The first four points settle most cases. The target must be finite across an edge that has support behind it.
    def suspect(heights: jax.Array, covered: jax.Array) -> jax.Array:
        crosses = bounded & jnp.isfinite(heights[:2]).all(0) & covered[2]
        return crosses & jnp.where(spins, heights[3] == -jnp.inf, ~(heights[3] >= heights[1]))

    def evaluate(carry: Any) -> Any:
        i, heights, covered = carry
        return (
            i + 1,
            heights.at[i].set(line.height(points[i]).astype(start.dtype)),
            covered.at[i].set(line.covers(points[i])),
        )

    points = jnp.concatenate([jnp.stack([inner, outer, behind, beyond[-1]]), beyond, start + sign * steps])
    _, heights, covered = jax.lax.while_loop(
        lambda carry: jnp.where(carry[0] < 4, bounded.any(), (carry[0] < len(points)) & suspect(*carry[1:]).any()),
        evaluate,
        (0, jnp.full_like(points, -jnp.inf), jnp.zeros(points.shape, bool)),
    )
    (outside, inside), (resumes, reached) = (x[4:].reshape(2, len(steps), -1) for x in (heights, covered))

    # Sum up to where the target first ends, with each value standing for those since the step before.
    log_widths = jnp.log(jnp.diff(steps, axis=0, prepend=-steps[1:2]))
    before_end = jnp.cumsum(~(outside > -jnp.inf), 0) == 0
    counted = before_end & ~resumes & (discrete | (steps > 0))
    masses = jnp.where(counted, outside + log_widths, -jnp.inf)
    lost = jax.nn.logsumexp(masses, 0)
    kept = jax.nn.logsumexp(jnp.where(reached & jnp.isfinite(inside), inside + log_widths, -jnp.inf), 0)

    # Values are their own support if they have gaps, or if the target has no end on their other side either. Then only
    # what lies before a declared end is missing.
    tail = jnp.where(before_end, outside, -jnp.inf)[-_TAIL:]
    proper = (tail[1:] <= tail[:-1]).all(0) & (lost < jnp.inf) & ~(masses[-1] > lost + np.log(_NEGLIGIBLE))
    abrupt = jnp.where(before_end, outside > outside[0] - _ABRUPT, outside == -jnp.inf).all(0) & ~before_end[-1]
    listed = discrete & (spins | resumes.any(0) | _opposite(bounded & before_end[-1]))
    lost = jnp.where(suspect(heights, covered) & proper & (abrupt | ~listed), lost, -jnp.inf)

    total = jnp.logaddexp(lost, kept)
    shares = jnp.where(lost > -jnp.inf, jnp.exp(lost - jnp.logaddexp(total, _opposite(total))), 0)
    draw = jnp.argmax(shares)
    value = beyond[jnp.argmax(masses[:, draw]), draw]
    return 2 * shares.mean(), value, draw, jnp.where(counted[:, draw], beyond[:, draw], value)


def _opposite(x: jax.Array) -> jax.Array:
    """The same for each draw's other direction."""
    return jnp.roll(x, len(x) // 2)
