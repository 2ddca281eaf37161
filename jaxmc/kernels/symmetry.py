"""Testing that a Metropolis move is symmetric, q(y | x) = q(x | y), from its draws alone.

Given a chain's value x and a proposal y, moves from x should land on y as often as moves from y land on x. That test is
exact where values recur, as integers do. Reals can only land near, and those counts also differ under a sound move that
folds at a bound, so they raise only a suspicion. A second test decides: if x is uniform on a box, (x, y) is as likely as
(y, x). That one is made only on suspicion, since a box would leave the sphere or simplex that a sound move may keep to.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.layout import spans, stack_rows
from jaxmc.core.support import some_entries
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float, is_key, matmul, only_if, where
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import Combinator, Faults, innermost, merged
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

Move = Callable[[jax.Array, jax.Array], jax.Array]  # of a round's number, and an (entry, chain) matrix


def has_moves(kernel: Kernel) -> bool:
    return any(isinstance(part, Metropolis) for part in innermost(kernel))


def asymmetries(kernel: Any, noise: Noise, target: Target, value: PyTree, confirm: bool, name: str = "") -> Faults:
    """Whether the move of each `metropolis` in `kernel` is asymmetric. Unless `confirm`, whether it is suspect."""
    if not has_moves(kernel):
        return {}
    if isinstance(kernel, Block):
        part, name = kernel.part(target.space), f" for the block {kernel.name!r}"
        return asymmetries(kernel.kernel, noise, target.block(part, value), part.get(value), confirm, name)
    if isinstance(kernel, Coordinatewise):

        def check(entry: jax.Array) -> Faults:
            inner = kernel.entry_target(target, value, entry)
            return asymmetries(kernel.kernel, noise.at(entry), inner, value[kernel.index(entry)], confirm, name)

        return jax.tree.map(jnp.any, jax.lax.map(check, some_entries(kernel.size, _ENTRIES)))
    if isinstance(kernel, Combinator):
        return merged(
            asymmetries(child, noise[i], target, value, confirm, name) for i, child in enumerate(kernel.children)
        )
    message = (
        f"The move given to metropolis{name} is not symmetric: it goes from x to y more often than from y to x, so the "
        "draws would follow another distribution. A drift, a factor, a step size that depends on x, and clipping at a "
        "bound all do that. Use metropolis_hastings with the proposal's distribution, or a symmetric move."
    )
    return {message: _is_asymmetric(kernel, noise, target, value, confirm)}


def _is_asymmetric(kernel: Metropolis, noise: Noise, target: Target, value: PyTree, confirm: bool) -> jax.Array:
    leaves, structure = jax.tree.flatten(value)
    numeric = [i for i, leaf in enumerate(leaves) if not is_key(leaf) and leaf.size]  # a key is no place to return to
    if not numeric:
        return jnp.array(False)

    def flatten(tree: PyTree) -> jax.Array:
        return stack_rows([jax.tree.leaves(tree)[i].astype(target.space.dtype) for i in numeric])

    def unflatten(rows: jax.Array) -> PyTree:
        parts = list(leaves)
        for i, span in zip(numeric, spans(leaves[i].shape[:-1] for i in numeric), strict=True):
            parts[i] = rows[span].reshape(leaves[i].shape).astype(leaves[i].dtype)
        return structure.unflatten(parts)

    def move(number: jax.Array, rows: jax.Array) -> jax.Array:
        ((new, sound, _),) = kernel.propose(noise.at(number), (target,), (unflatten(rows),))
        return jnp.where(sound, flatten(new), jnp.nan)

    def allowed(rows: jax.Array) -> jax.Array:
        return jnp.isfinite(target.logdensity(unflatten(rows))) & jnp.isfinite(rows).all(0)

    x = flatten(value)
    rounds = min(_ROUNDS, max(_WORK // len(x), 16))
    kept = noise["kept"].uniform(x.shape[:1]) < 0.5
    mixed = jnp.where(kept, x, jnp.roll(x, 1, -1))
    y, twin, counts = _count_returns(move, x, mixed, rounds)
    # A proposal that is rejected for certain needs no way back. Floats cannot count the steps of a huge integer.
    integers = flatten(jax.tree.map(lambda leaf: leaf if is_key(leaf) else jnp.where(is_float(leaf), 0, leaf), value))
    usable = allowed(y) & (jnp.abs(integers) * jnp.finfo(x.dtype).eps < 0.25).all(0)
    there, back = jnp.where(usable, counts, 0)
    on = _differ(there[0], back[0])
    if not any(is_float(leaves[i]) for i in numeric):
        return on

    # With the same key, a move of each entry on its own gives kept entries the same values. Its states fill a box, so it
    # is suspect unless it is a translation, of which the counts tell all.
    entrywise = ~(kept & (jnp.abs(twin - y) > 0)).any()
    translates = ~(jnp.abs(twin - mixed - (y - x)) > _rounding(x, y) + _rounding(mixed, twin)).any()
    y = jnp.where(usable, y, x)
    box = _Box.around(x, y)
    weights = _with_total(box.contrasts(x, y)).reshape(-1, x.shape[-1])
    scores = matmul(weights, (there - back).T), matmul(weights**2, (there + back).T)
    suspect = _differ(there, back) | _any_large(*scores) | (entrywise & ~translates)
    if not confirm:
        return on | suspect
    return on | only_if(suspect, lambda _: _is_irreversible(move, allowed, noise, box, x, rounds), False)


def _count_returns(move: Move, x: jax.Array, mixed: jax.Array, rounds: int) -> tuple[jax.Array, ...]:
    """Proposals y from x and, with the same key, from `mixed`. Then counts shaped (2, 1 + radii, chain), of the moves
    from x that land on y or near it, and of those from y to x. One loop does all, so that the move is compiled once.
    """
    radii = np.square(_RADII, dtype=x.dtype)[:, None]

    def count(number: jax.Array, carry: Any) -> Any:
        y, twin, counts = carry
        source, goal = where(number % 2 == 0, (x, y), (y, x))
        new = move(jnp.maximum(number, 1), jnp.where(number == 1, mixed, source))
        miss, step = jnp.abs(new - goal), jnp.abs(y - x)
        on = (miss <= jnp.where(_whole(x) & _whole(y), 0.5, _rounding(x, y) + _SAME * step.max(0))).all(0)
        unit = _typical(step)
        near = jnp.sum((miss / unit) ** 2, 0) < radii * jnp.sum((step / unit) ** 2, 0)
        counts = counts.at[number % 2].add(jnp.concatenate([on[None], near]) & (number > 1))
        return jnp.where(number == 0, new, y), jnp.where(number == 1, new, twin), counts

    counts = jnp.zeros((2, 1 + len(_RADII), x.shape[-1]), x.dtype)
    return jax.lax.fori_loop(0, 2 * rounds + 2, count, (x, x, counts))


class _Box(NamedTuple):
    """Around the values and proposals that were seen. Each field but `seen` is a column, with a row for each entry."""

    seen: jax.Array
    low: jax.Array
    high: jax.Array
    step: jax.Array

    @staticmethod
    def around(x: jax.Array, y: jax.Array) -> "_Box":
        seen = jnp.concatenate([x, y], -1)
        return _Box(seen, seen.min(-1, keepdims=True), seen.max(-1, keepdims=True), _typical(jnp.abs(y - x)))

    def contrasts(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """The direction of each entry's step, weighted by size and place. They change sign if the ends are swapped."""
        place = ((old + new) / 2 - self.low) / jnp.where(self.high > self.low, self.high - self.low, 1)
        size = jnp.minimum(jnp.abs(new - old) / self.step, 3)
        by_place = jnp.cos(np.pi * np.arange(4, dtype=old.dtype)[:, None, None] * place)
        return jnp.sign(new - old) * by_place * jnp.stack([size**0, size, size - 1])[:, None]


def _is_irreversible(
    move: Move, allowed: Callable[[jax.Array], jax.Array], noise: Noise, box: _Box, x: jax.Array, rounds: int
) -> jax.Array:
    """Whether, from uniform draws on the box, any contrast has a mean other than zero."""
    seen, low, high, _ = box
    whole = _whole(seen).all(-1, keepdims=True)
    y = seen[:, x.shape[-1] :]
    real = ~whole & (jnp.mean((y[:, :, None] == y[:, None]).sum(-1) > 2, -1, keepdims=True) < 0.5)  # and on no grid
    # Other entries keep the chains' values, but for consecutive integers that move with reals.
    drawn = real | (whole & real.any() & (jnp.ptp(seen % 2, -1, keepdims=True) > 0))
    ordered = (jnp.diff(seen, axis=0) > 0).all(-1, keepdims=True)  # as by a move that sorts

    def add(number: jax.Array, sums: Any) -> Any:
        offset = noise["box"].at(number).uniform(x.shape[:1], x.dtype) * (high - low + whole)
        old = jnp.where(drawn, low + jnp.where(whole, jnp.floor(offset), offset), x)
        new = move(2 * rounds + 2 + number, old)
        ends, inside = jnp.stack([old, new]), drawn & (new >= low) & (new <= high)
        stays = (inside | (new == old)).all(0) & jax.lax.map(allowed, ends).all(0)
        stays &= ((jnp.diff(ends, axis=1) > 0) | ~ordered).all((0, 1))
        terms = _with_total(jnp.where(jnp.stack([inside & stays, inside])[:, None, None], box.contrasts(old, new), 0))
        return sums[0] + terms.sum(-1), sums[1] + jnp.sum(terms**2, -1), sums[2] + stays.mean(dtype=x.dtype)

    zeros = jnp.zeros(jax.eval_shape(lambda: _with_total(jnp.stack([box.contrasts(x, x)] * 2))).shape[:-1], x.dtype)
    totals, squares, stayed = jax.lax.fori_loop(0, rounds, add, (zeros, zeros, jnp.zeros((), x.dtype)))
    jointly, singly = jax.vmap(_any_large)(totals, squares)
    return jointly | (singly & (stayed < _FEWEST * rounds) & (len(x) > 2))


def _with_total(contrasts: jax.Array) -> jax.Array:
    return jnp.concatenate([contrasts, contrasts.sum(-2, keepdims=True)], -2)


def _whole(x: jax.Array) -> jax.Array:
    return x == jnp.floor(x)


def _rounding(x: jax.Array, y: jax.Array) -> jax.Array:
    return 8 * jnp.finfo(x.dtype).eps * (jnp.abs(x) + jnp.abs(y))


def _typical(steps: jax.Array) -> jax.Array:
    """The mean size of each entry's steps, when it takes one."""
    taken = (steps > 0) & (steps < jnp.inf)
    return jnp.where(taken.any(-1), jnp.mean(steps, -1, where=taken), 1)[:, None]


def _differ(there: jax.Array, back: jax.Array) -> jax.Array:
    """Whether one pair of counts differs, or a row of them does by the chi-squared bound of Laurent and Massart."""
    total, t = there + back, -math.log(_LEVEL)
    chi_squared, pairs = jnp.sum((there - back) ** 2 / jnp.maximum(total, 1), -1), jnp.sum(total > 0, -1, there.dtype)
    return _any_large(there - back, total) | (chi_squared > pairs + 2 * jnp.sqrt(pairs * t) + 2 * t).any()


def _any_large(sums: jax.Array, squares: jax.Array) -> jax.Array:
    """Whether any sum is too large for its terms to have random signs, by Hoeffding's inequality."""
    return (sums**2 > 2 * math.log(2 * sums.size / _LEVEL) * squares).any()
