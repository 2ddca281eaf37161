"""Testing that a Metropolis move is symmetric, q(y | x) = q(x | y), from its draws alone.

Given a chain's value x and a proposal y, moves from x should land on y as often as moves from y land on x. That is exact
where values recur, as integers do. Reals can only land near, and those counts also differ under a sound move that folds
at a bound. So a difference there has to be confirmed by a second test, which is exact for such a move: if x is uniform
on a box, (x, y) is as likely as (y, x). That one cannot stand alone either, since a box leaves a sphere or a simplex.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.layout import spans, stack_rows
from jaxmc.core.support import some_entries
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_key, only_if
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import Combinator, Faults, innermost, merged
from jaxmc.kernels.coordinatewise import Coordinatewise
from jaxmc.kernels.gibbs import Block
from jaxmc.kernels.metropolis import Metropolis
from jaxmc.random.noise import Noise

_LEVEL = 1e-5  # a bound on each test's chance of a false alarm, so that a sweep of many blocks stays far under 1%
_ROUNDS = 256  # moves from each value, enough to tell a hop of 55% to 45% from an even one
_WORK = 2**16  # rounds times entries: a larger variable gets fewer rounds, so as to take no longer
_ENTRIES = 4  # of a sweep, which uses the same move for all
_RADII = (0.25, 0.5, 1.0, 1.5)  # that count as near, in lengths of the step; two steps are 1.4 apart in many dimensions
_FEWEST = 0.1  # if a smaller share of moves stays in the box, as in many dimensions, entries are tested one by one

Move = Callable[[jax.Array, jax.Array], jax.Array]  # of a round's number, and an (entry, chain) matrix


def has_moves(kernel: Kernel) -> bool:
    return any(isinstance(part, Metropolis) for part in innermost(kernel))


def asymmetries(kernel: Any, noise: Noise, target: Target, value: PyTree, name: str = "") -> Faults:
    """Whether the move of each `metropolis` in `kernel` is asymmetric."""
    if not has_moves(kernel):
        return {}
    if isinstance(kernel, Block):
        part, name = kernel.part(target.space), f" for the block {kernel.name!r}"
        return asymmetries(kernel.kernel, noise, target.block(part, value), part.get(value), name)
    if isinstance(kernel, Coordinatewise):

        def check(entry: jax.Array) -> Faults:
            inner = kernel.entry_target(target, value, entry)
            return asymmetries(kernel.kernel, noise.at(entry), inner, value[kernel.index(entry)], name)

        return jax.tree.map(jnp.any, jax.lax.map(check, some_entries(kernel.size, _ENTRIES)))
    if isinstance(kernel, Combinator):
        return merged(asymmetries(child, noise[i], target, value, name) for i, child in enumerate(kernel.children))
    message = (
        f"The move given to metropolis{name} is not symmetric: it goes from x to y more often than from y to x, so the "
        "draws would follow another distribution. A drift, a factor, a step size that depends on x, and clipping at a "
        "bound all do that. Use metropolis_hastings with the proposal's distribution, or a symmetric move."
    )
    return {message: _is_asymmetric(kernel, noise, target, value)}


def _is_asymmetric(kernel: Metropolis, noise: Noise, target: Target, value: PyTree) -> jax.Array:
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
    y, counts = _count_returns(move, x, rounds)
    # A proposal that is rejected for certain needs no way back. Floats cannot count the steps of a huge integer.
    exact = np.concatenate([np.full(math.prod(leaves[i].shape[:-1]), leaves[i].dtype.kind in "iu") for i in numeric])
    lossless = ~(exact[:, None] & (jnp.abs(x) * jnp.finfo(x.dtype).eps > 0.25)).any()
    usable = allowed(y)
    on, *near = _differ(*jnp.where(usable, counts, 0))
    if not any(jnp.issubdtype(leaves[i].dtype, jnp.floating) for i in numeric):
        return on & lossless
    y = jnp.where(usable, y, x)
    confirmed = only_if(jnp.stack(near).any(), lambda _: _is_irreversible(move, allowed, noise, x, y, rounds), False)
    return (on | confirmed) & lossless


def _count_returns(move: Move, x: jax.Array, rounds: int) -> tuple[jax.Array, jax.Array]:
    """A proposal y, and how often moves from x land on it, and within each radius of it; then the same from y to x."""

    def count(number: jax.Array, carry: Any) -> Any:
        y, counts = carry
        backward = number % 2 == 1
        source, goal = jnp.where(backward, y, x), jnp.where(backward, x, y)
        new, step = move(number, source), jnp.abs(y - x)
        miss, unit = jnp.abs(new - goal), _typical(step)
        rounding = 1e-3 * step.max(0) + 8 * jnp.finfo(x.dtype).eps * (jnp.abs(x) + jnp.abs(y))
        on = (miss <= jnp.where((x % 1 == 0) & (y % 1 == 0), jnp.minimum(rounding, 0.5), rounding)).all(0)
        near = jnp.sum((miss / unit) ** 2, 0) < np.square(_RADII, dtype=x.dtype)[:, None] * jnp.sum(
            (step / unit) ** 2, 0
        )
        landed = jnp.concatenate([on[None], near]) & (number > 0)
        return jnp.where(number == 0, new, y), counts + (landed & (backward == np.array([False, True]))[:, None, None])

    # The first round makes y, so that the user's move is compiled once.
    counts = jnp.zeros((2, 1 + len(_RADII), x.shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, 2 * rounds + 1, count, (x, counts))


def _typical(steps: jax.Array) -> jax.Array:
    """The mean size of each entry's steps, when it takes one."""
    taken = (steps > 0) & (steps < jnp.inf)
    return jnp.where(taken.any(-1), jnp.mean(steps, -1, where=taken), 1)[:, None]


def _differ(there: jax.Array, back: jax.Array) -> jax.Array:
    """For each row of counts, whether any pair differs, or all do by the chi-squared bound of Laurent and Massart."""
    squares, pairs = (there - back) ** 2 / jnp.maximum(there + back, 1), jnp.sum(there + back > 0, -1)
    t = -math.log(_LEVEL)
    return (squares.max(-1) > _limit(there.shape[-1])) | (squares.sum(-1) > pairs + 2 * jnp.sqrt(pairs * t) + 2 * t)


def _limit(tests: int) -> float:
    """What the largest of so many squared z-scores of random signs stays under, by Hoeffding's inequality."""
    return 2 * math.log(2 * tests / _LEVEL)


def _is_irreversible(
    move: Move, allowed: Callable[[jax.Array], jax.Array], noise: Noise, x: jax.Array, y: jax.Array, rounds: int
) -> jax.Array:
    """From uniform draws on the box around x and y: whether steps of some size, in some place, favour a direction."""
    seen = jnp.concatenate([x, y], -1)
    low, high, unit = seen.min(-1, keepdims=True), seen.max(-1, keepdims=True), _typical(jnp.abs(y - x))
    whole = (seen % 1 == 0).all(-1, keepdims=True)
    tied = jnp.mean((y[:, :, None] == y[:, None]).sum(-1) > 2, -1, keepdims=True) > 0.5
    real = ~whole & ~tied
    # Other entries keep the chains' values, but for consecutive integers that move with reals.
    drawn = real | (whole & real.any() & (jnp.ptp(seen % 2, -1, keepdims=True) > 0))
    ordered = (jnp.diff(seen, axis=0) > 0).all(-1, keepdims=True)  # as by a move that sorts

    def add(number: jax.Array, sums: Any) -> Any:
        offset = noise["box"].at(number).uniform(x.shape[:1], x.dtype) * (high - low + whole)
        old = jnp.where(drawn, low + jnp.where(whole, jnp.floor(offset), offset), x)
        new = move(2 * _ROUNDS + 1 + number, old)
        ends, inside = jnp.stack([old, new]), drawn & (new >= low) & (new <= high)
        stays = (inside | (new == old)).all(0) & jax.lax.map(allowed, ends).all(0)
        stays &= ((jnp.diff(ends, axis=1) > 0) | ~ordered).all((0, 1))
        # Each term changes sign if the two ends are exchanged.
        place, size = (ends.mean(0) - low) / (high - low), jnp.minimum(jnp.abs(new - old) / unit, 3)
        places = jnp.cos(np.pi * np.arange(4, dtype=x.dtype)[:, None, None] * place)
        terms = jnp.sign(new - old) * places * jnp.stack([size**0, size, size - 1])[:, None]
        terms = jnp.where(jnp.stack([inside & stays, inside])[:, None, None], terms, 0)
        terms = jnp.concatenate([terms, terms.sum(-2, keepdims=True)], -2)
        return sums[0] + terms.sum(-1), sums[1] + jnp.sum(terms**2, -1), sums[2] + stays.sum(dtype=x.dtype)

    zeros = jnp.zeros((2, 3, 4, len(x) + 1), x.dtype)
    total, squares, stayed = jax.lax.fori_loop(0, rounds, add, (zeros, zeros, jnp.zeros((), x.dtype)))
    jointly, singly = (total**2 > _limit(total.size) * squares).any((1, 2, 3))
    return jointly | (singly & (stayed < _FEWEST * rounds * x.shape[-1]) & (len(x) > 2))
