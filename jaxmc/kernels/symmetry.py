"""Testing that a Metropolis move is symmetric, q(y | x) = q(x | y), from its draws alone.

Given a chain's value x and a proposal y, moves from x should land on y as often as moves from y land on x. That test is
exact where values recur, as integers do. Reals can only land near, and those counts also differ under a sound move that
folds at a bound, so they raise only a suspicion. A second test decides: if x is uniform on a box, (x, y) is as likely
as (y, x). It is made only on suspicion, since a box would leave any surface that a sound move keeps to.

A move that returns its own ratio is first made symmetric, if that ratio is right, by accepting as a flat target would.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.layout import spans, stack_rows
from jaxmc.core.support import some_entries, sum_varies
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float, is_key, namespace
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import Combinator, innermost
from jaxmc.kernels.coordinatewise import Coordinatewise
from jaxmc.kernels.gibbs import Block
from jaxmc.kernels.metropolis import Metropolis
from jaxmc.random.noise import Noise

_LEVEL = 1e-5  # a bound on each test's chance of a false alarm, so that a sweep of many blocks stays far under 1%
_ROUNDS = 512  # moves from each value, enough to tell a hop of 55% to 45% from an even one
_WORK = 2**16  # rounds times entries: a larger variable gets fewer rounds, so as to take no longer
_ENTRIES = 4  # of a sweep, which uses the same move for all
_RADII = (0.25, 0.5, 1.0, 1.5)  # that count as near, in lengths of the step; two steps are 1.4 apart in many dimensions
_SAME = 1e-3  # a miss by so small a part of the step is put down to rounding inside the move
_FEWEST = 0.1  # if a smaller share of moves stays in the box, as in many dimensions, entries are tested one by one
_INDICES = 0.25  # the share of chains in which an entry is a whole number, from which it is not taken for a real one

Place = tuple[
    str, tuple[int, ...]
]  # of a move: its block's name or the message about it, and the path to it among the kernels


def has_moves(kernel: Kernel) -> bool:
    return any(isinstance(part, Metropolis) for part in innermost(kernel))


_ASYMMETRIC = (
    "The move given to metropolis{} is not symmetric: it goes from x to y more often than from y to x, so the draws "
    "would follow another distribution. A drift, a factor, a step size that depends on x, and clipping at a bound all "
    "do that. Return its ratio and pass symmetric=False, or use metropolis_hastings with the proposal's distribution."
)
_WRONG_RATIO = (
    "The ratio that the move given to metropolis{} returns is wrong: it does not balance moves from x to y with those "
    "from y to x. It must be log q(x | y) - log q(y | x) + log |Jacobian|, where y is the proposal. Check its sign. "
    "If the ratio leaves out an auxiliary variable that the move draws afresh, give that a leaf of its own."
)


@dataclasses.dataclass(frozen=True)
class Move:
    """A user's move of an (entry, chain) matrix of floats. PRNG keys are left out: they are no place to return to."""

    kernel: Metropolis
    noise: Noise
    target: Target
    value: PyTree

    @property
    def numeric(self) -> dict[int, jax.Array]:
        return {i: leaf for i, leaf in enumerate(jax.tree.leaves(self.value)) if not is_key(leaf) and leaf.size}

    @property
    def rounds(self) -> int:
        return int(np.clip(_WORK // self.target.space.layout.size, 4, _ROUNDS))

    def flatten(self, value: PyTree) -> jax.Array:
        return stack_rows([jax.tree.leaves(value)[i].astype(self.target.space.dtype) for i in self.numeric])

    def unflatten(self, rows: jax.Array) -> PyTree:
        (leaves, structure), shapes = jax.tree.flatten(self.value), (x.shape[:-1] for x in self.numeric.values())
        for i, span in zip(self.numeric, spans(shapes), strict=True):
            leaves[i] = rows[span].reshape(leaves[i].shape).astype(leaves[i].dtype)
        return structure.unflatten(leaves)

    def __call__(self, number: Any, rows: jax.Array) -> jax.Array:
        noise = self.noise.at(number)
        ((new, sound, log_ratio),) = self.kernel.propose(noise, (self.target,), (self.unflatten(rows),))
        new = jnp.where(sound, self.flatten(new), jnp.nan)
        if self.kernel.symmetric:
            return new
        # A whole number may index a model or fill an unused slot, and a ratio of 0 may stand for auxiliary variables.
        testable = jnp.any(log_ratio != 0) & (_whole(self.flatten(self.value)).mean(-1) < _INDICES).all()
        return jnp.where(testable & (jnp.log(noise["thin"].uniform()) < log_ratio), new, rows)

    def allowed(self, rows: jax.Array) -> jax.Array:
        return jnp.isfinite(self.target.logdensity(self.unflatten(rows))) & jnp.isfinite(rows).all(0)


def each_move(
    test: Callable[[Move], Any], kernel: Any, noise: Noise, target: Target, value: PyTree, place: Place = ("", ())
) -> dict[Place, Any]:
    """`test` of each `metropolis` in `kernel`. A sweep joins the results for a few entries on their last axis."""
    if not has_moves(kernel):
        return {}
    if isinstance(kernel, Block):
        part, place = kernel.part(target.space), (f" for the block {kernel.name!r}", place[1])
        return each_move(test, kernel.kernel, noise, target.block(part, value), part.get(value), place)
    if isinstance(kernel, Coordinatewise):

        def visit(entry: jax.Array) -> dict[Place, Any]:
            inner = kernel.entry_target(target, value, entry)
            return each_move(test, kernel.kernel, noise.at(entry), inner, value[kernel.index(entry)], place)

        results = jax.lax.map(visit, some_entries(kernel.size, _ENTRIES))
        return jax.tree.map(lambda x: jnp.concatenate(list(x), -1), results)
    if isinstance(kernel, Combinator):
        parts = (
            each_move(test, child, noise[i], target, value, (place[0], (*place[1], i)))
            for i, child in enumerate(kernel.children)
        )
        return {place: result for part in parts for place, result in part.items()}
    move = Move(kernel, noise, target, value)
    if kernel.symmetric:
        return {(_ASYMMETRIC.format(place[0]), place[1]): test(move)} if move.numeric else {}
    one_real = len(leaves := jax.tree.leaves(value)) == 1 and is_float(leaves[0])
    return {(_WRONG_RATIO.format(place[0]), place[1]): test(move)} if one_real else {}


class Returns(NamedTuple):
    """Moves from each chain's value `x`, and from a proposal `y`."""

    x: jax.Array
    mixed: jax.Array  # x, with about half of its entries from another chain
    landings: jax.Array  # y; the move from `mixed` with the same key; and then by turns moves from x and from y
    usable: jax.Array  # a y that is rejected for certain needs no way back
    real: jax.Array  # which entries are floats

    @staticmethod
    def of(move: Move) -> "Returns":
        x = move.flatten(move.value)
        mixed = jnp.where(np.random.default_rng(0).random(x.shape) < 0.5, x, jnp.roll(x, 1, -1))

        def land(y: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
            new = move(jnp.maximum(number, 1), jnp.where(number == 1, mixed, jnp.where(number % 2 == 0, x, y)))
            return jnp.where(number == 0, new, y), new

        y, landings = jax.lax.scan(land, x, jnp.arange(2 * move.rounds + 2))  # one loop, to compile the move once
        real = stack_rows([jnp.full(leaf.shape, is_float(leaf)) for leaf in move.numeric.values()])
        return Returns(x, mixed, landings, move.allowed(y), real)


@np.errstate(all="ignore")
def compare(returns: Returns) -> tuple[Any, Any]:
    """Whether the move is asymmetric for certain, and whether it is suspect. In NumPy outside a trace."""
    x, mixed, landings, usable, real = returns = returns if is_traced(returns) else to_host(returns)
    xp, y, twin = namespace(returns), landings[0], landings[1]
    usable = usable & (real | (abs(x) * xp.finfo(x.dtype).eps < 0.25)).all(0)  # floats cannot count huge integers
    misses = abs(landings[2:].reshape(-1, 2, *x.shape) - xp.stack([y, x]))

    def counts(landed: Any) -> Any:
        return xp.where(usable, landed.sum(0), 0).astype(x.dtype)

    same = xp.where(_whole(x) & _whole(y), 0.5, _rounding(x, y) + _SAME * abs(y - x).max(0))
    certain = _differ(*counts((misses <= same).all(-2)))

    # A move of each entry on its own takes entries that are equal to equal values. Its states fill a box, so it is
    # suspect unless it is a translation, of which the counts tell all.
    entrywise = ~((mixed == x) & (abs(twin - y) > 0)).any()
    translates = ~(abs(twin - mixed - (y - x)) > _rounding(x, y) + _rounding(mixed, twin)).any()
    y = xp.where(usable, y, x)
    box = _Box.around(x, y)
    unit = xp.where(entrywise, box.step, box.step.mean())  # distance on a sphere must be alike in all directions
    radii = np.square(_RADII, dtype=x.dtype)[:, None] * xp.sum(((y - x) / unit) ** 2, 0)[None]
    there, back = counts(xp.sum((misses / unit) ** 2, -2)[:, :, None] < radii[None, None])
    weights = _with_total(box.contrasts(x, y)).reshape(-1, x.shape[-1])
    near = _differ(there, back) | _any_large(weights @ (there - back).T, weights**2 @ (there + back).T)
    return certain, real.any() & (near | (entrywise & ~translates))


class _Box(NamedTuple):
    """Around the values and proposals that were seen. Each field but `seen` is a column, with a row for each entry."""

    seen: jax.Array
    low: jax.Array
    high: jax.Array
    step: jax.Array

    @staticmethod
    def around(x: jax.Array, y: jax.Array) -> "_Box":
        seen = namespace(x).concatenate([x, y], -1)
        return _Box(seen, seen.min(-1, keepdims=True), seen.max(-1, keepdims=True), _typical(abs(y - x)))

    def contrasts(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """The direction of each entry's step, weighted by size and place. They change sign if the ends are swapped."""
        xp = namespace(old)
        place = ((old + new) / 2 - self.low) / xp.where(self.high > self.low, self.high - self.low, 1)
        size = xp.minimum(abs(new - old) / self.step, 3)
        by_place = xp.cos(np.pi * np.arange(4, dtype=old.dtype)[:, None, None] * place[None])
        return (xp.sign(new - old) * xp.stack([size**0, size, size - 1]))[:, None] * by_place[None]


def is_irreversible(move: Move) -> jax.Array:
    """Whether, from uniform draws on the box, any contrast has a mean other than zero."""
    x, rounds = move.flatten(move.value), move.rounds
    y = move(0, x)
    y = jnp.where(move.allowed(y), y, x)
    seen, low, high, _ = box = _Box.around(x, y)
    whole = _whole(seen).all(-1, keepdims=True)
    real = ~whole & (jnp.mean((y[:, :, None] == y[:, None]).sum(-1) > 2, -1, keepdims=True) < 0.5)  # and on no grid
    # Other entries keep the chains' values, but for consecutive integers that move with reals.
    drawn = real | (whole & real.any() & (jnp.ptp(seen % 2, -1, keepdims=True) > 0))
    leaves = (seen[span] for span in spans(leaf.shape[:-1] for leaf in move.numeric.values()))
    # So does a leaf that keeps to a simplex or a sphere, which the box would leave.
    drawn &= jnp.concatenate([jnp.full((len(v), 1), sum_varies(v) & sum_varies(v**2)) for v in leaves])
    ordered = (jnp.diff(seen, axis=0) > 0).all(-1, keepdims=True)  # as by a move that sorts

    def add(number: jax.Array, sums: Any) -> Any:
        offset = move.noise["box"].at(number).uniform(x.shape[:1], x.dtype) * (high - low + whole)
        old = jnp.where(drawn, low + jnp.where(whole, jnp.floor(offset), offset), x)
        new = move(2 * rounds + 2 + number, old)
        ends, inside = jnp.stack([old, new]), drawn & (new >= low) & (new <= high)
        stays = (inside | (new == old)).all(0) & jax.lax.map(move.allowed, ends).all(0)
        stays &= ((jnp.diff(ends, axis=1) > 0) | ~ordered).all((0, 1))
        terms = _with_total(jnp.where(jnp.stack([inside & stays, inside])[:, None, None], box.contrasts(old, new), 0))
        return sums[0] + terms.sum(-1), sums[1] + jnp.sum(terms**2, -1), sums[2] + stays.mean(dtype=x.dtype)

    zeros = jnp.zeros(jax.eval_shape(lambda: _with_total(jnp.stack([box.contrasts(x, x)] * 2))).shape[:-1], x.dtype)
    totals, squares, stayed = jax.lax.fori_loop(0, rounds, add, (zeros, zeros, jnp.zeros((), x.dtype)))
    jointly, singly = jax.vmap(_any_large)(totals, squares)
    return (jointly | (singly & (stayed < _FEWEST * rounds) & (len(x) > 2)))[None]


def _with_total(contrasts: Any) -> Any:
    return namespace(contrasts).concatenate([contrasts, contrasts.sum(-2, keepdims=True)], -2)


def _whole(x: Any) -> Any:
    return x % 1 == 0


def _rounding(x: Any, y: Any) -> Any:
    return 8 * np.finfo(x.dtype).eps * (abs(x) + abs(y))


def _typical(steps: Any) -> Any:
    """The mean size of each entry's steps, when it takes one."""
    xp, taken = namespace(steps), (steps > 0).sum(-1).astype(steps.dtype)
    return xp.where(taken > 0, steps.sum(-1) / xp.maximum(taken, 1), 1)[:, None]


def _differ(there: Any, back: Any) -> Any:
    """Whether one pair of counts differs, or a row of them does by the chi-squared bound of Laurent and Massart."""
    total, t = there + back, -math.log(_LEVEL)
    chi_squared, pairs = ((there - back) ** 2 / total.clip(1)).sum(-1), total.clip(0, 1).sum(-1)
    return _any_large(there - back, total) | (chi_squared > pairs + 2 * (pairs * t) ** 0.5 + 2 * t).any()


def _any_large(sums: jax.Array, squares: jax.Array) -> jax.Array:
    """Whether any sum is too large for its terms to have random signs, by Hoeffding's inequality."""
    return (sums**2 > 2 * math.log(2 * sums.size / _LEVEL) * squares).any()
