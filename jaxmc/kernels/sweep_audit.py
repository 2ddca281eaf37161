"""Checking what a user told a sweep: local terms or a conditional, a cache's update, and a colouring.

Over one sweep, the changes in the entries' terms must add up to the change in the joint, and the cache must end as
`build` would make it. That tests every entry, for the price of a few evaluations of the joint.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.support import some_entries
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, all_per_chain, is_float, take_chains
from jaxmc.kernels.base import Kernel, continuous_leaves
from jaxmc.kernels.combinator import Faults, audit, move
from jaxmc.kernels.conditional import Conditional
from jaxmc.kernels.images import wrapped_log_prob
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.random.noise import Noise
from jaxmc.tuning.metric import Metric

_SINGLY, _SINGLY_IF_SUMMED = 96, 2  # entries whose kernel is also audited on its own
_HOT = 0.05  # multiplies the local terms in every other chain, which then goes where wrong terms would keep it from
_NEAR_SPREAD, _ANY_SIZE = (0.3, 10), (1e-4, 1e3)  # the steps of the two halves: times the chains' sd, and absolute
_RELATIVE = 1e-3  # of a change, which rounding may explain: a power such as r^-12 magnifies that of its input
_CANCELLED = 0.02  # for a discrete array, whose joint shows no rounding when it is nudged
_LONG_SUM = 1024  # terms, which XLA may add one by one however few entries they come from
_NUDGES = (0, 3, -4)  # in floats
_OVERFLOW = 1e30  # terms so large that the joint may be infinite

_LOCAL = (
    "The function given as local in {} does not match the joint log-density: their changes disagree when an entry "
    "moves. It must return every term that involves the entry, in full and with the joint's sign, with the entry set "
    "to value. Look for a missing neighbour or prior, pair terms that are halved, or a pairing with the old value. "
    "If the joint has huge terms that cancel, centre the data or use float64. A joint of None skips this check."
)
_CONDITIONAL = (
    "The conditional of {} does not match the joint log-density: their changes over a sweep disagree. Check its "
    "derivation, at the array's edges too, and that it leaves the entry's own old value out of any counts. If it "
    "deliberately integrates other blocks out, pass collapsed=True. If the joint has huge terms that cancel, use "
    "float64 or check=False."
)
_UPDATE = (
    "The cache's update in {} does not match its build: after a sweep they disagree. update(cache, position, index, "
    "value) must take out the old value, which position still has, and put in the new."
)
_COLORS = (
    "The colouring of {} draws entries together that depend on each other. Give neighbours different colours: "
    "jaxmc.color_graph does. A periodic lattice with an odd side needs three."
)


class Trial(NamedTuple):
    """One sweep of a few chains, with the terms of each `(entry, chain)` before and after its move."""

    end: jax.Array
    cache: PyTree
    before: jax.Array
    after: jax.Array


def audit_sweep(sweep: Any, noise: Noise, target: Target, value: jax.Array) -> Faults:
    """Of a bound `Coordinatewise`."""
    has_terms = sweep.local is not None or isinstance(sweep.kernel, Conditional)
    # A conditional of a small array is compared with the joint at each entry on its own, which is the finer test.
    checked = has_terms and (sweep.local is not None or (sweep.kernel.check and sweep.size > _SINGLY))
    summed, coloured = checked and target.joint is not None, has_terms and sweep.moves_classes(target)
    cache = sweep.build_cache(target, value)

    def singly(entry: jax.Array) -> Faults:
        own = dataclasses.replace(sweep.entry_target(target, value, entry, cache), local=None)
        return audit(sweep.kernel, noise.at(entry), own, value[sweep.index(entry)])

    entries = some_entries(sweep.size, _SINGLY_IF_SUMMED if summed and sweep.local is None else _SINGLY)
    faults = jax.tree.map(jnp.any, jax.lax.map(singly, entries))
    if not (summed or coloured or cache is not None):
        return faults

    chains = np.arange(2 * noise.num_chains) % noise.num_chains if _walks(sweep) else np.arange(noise.num_chains)
    target, hot = target.of_chains(lambda x: take_chains(x, chains)), chains % 2 == 1

    def check(start: jax.Array, number: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        trial = _try(sweep, noise["sweep"].resized(len(chains)).at(number), target, start, hot)
        stale = _differs(trial.cache, sweep.build_cache(target, trial.end), take_chains(cache, chains))
        missed = _misses_joint(sweep, trial, target, start) & ~stale if summed else jnp.zeros(len(chains), bool)
        # A cache of floats, such as an inverse, may lose its accuracy where a hot chain goes.
        return jnp.where(jnp.isfinite(trial.after).all(0), trial.end, start), (missed, stale & ~hot)

    # From a start at zero, a first sweep hides the terms that an entry shares with those that move after it.
    end, flags = jax.lax.scan(check, value[..., chains], np.arange(1 if sweep.local is None else 2))
    wrong, bad_update = (flag.sum() >= 2 for flag in flags)
    to_itself, tied = _ties(sweep, target, value[..., chains], end) if coloured else jnp.zeros(2, bool)
    found = {_LOCAL if sweep.local else _CONDITIONAL: to_itself | (wrong & ~tied & ~bad_update)}
    found |= {_COLORS: tied & ~to_itself, _UPDATE: bad_update}
    return faults | {message.format(sweep.where): flag for message, flag in found.items()}


def _terms(sweep: Any, entry: Target, value: jax.Array) -> jax.Array:
    """The log-density as a function of one entry, up to a constant, as the user gave it.

    For a conditional with no density it is a draw from fixed noise, which shows as well what that depends on.
    """
    if sweep.local is not None:
        return entry.logdensity(value)
    if not isinstance(sweep.kernel, Conditional):
        return jnp.zeros(value.shape[-1])
    if sweep.kernel.law.density is not None:
        return wrapped_log_prob(sweep.kernel.law, entry.space, value, entry.given(value))
    drawn, _ = sweep.kernel.law.draw(Noise.of(jnp.zeros(2, jnp.uint32), value.shape[-1]), *entry.given(value))
    return drawn.reshape(-1, value.shape[-1]).sum(0, entry.space.dtype)


def _walks(sweep: Any) -> bool:
    """Whether the trial moves by random walks of many sizes, since the user's kernel may be far from tuned."""
    return sweep.local is not None and bool(continuous_leaves(sweep.kernel, 0))


def _walk(entry: Target, value: jax.Array) -> Kernel:
    count, spread = value.shape[-1] // 2, entry.space.unconstrain(value).std(-1).mean()
    steps = jnp.append(spread * np.geomspace(*_NEAR_SPREAD, count), np.geomspace(*_ANY_SIZE, count))
    return RandomWalk(steps.astype(entry.space.dtype), Metric.of(1.0, entry.space))


def _try(sweep: Any, noise: Noise, target: Target, value: jax.Array, hot: np.ndarray) -> Trial:
    """A hot chain may move to where its terms are not finite. It stops there, so that the joint can be asked."""

    def visit(entry: jax.Array, kernel: Kernel, swept: Any) -> Any:
        ((array,), (cache,), stopped), index = swept, sweep.index(entry)
        own = moving = sweep.entry_target(target, array, entry, cache)
        before = _terms(sweep, own, array[index])

        def heated(value: jax.Array, context: Any) -> jax.Array:
            rest, (hot, before) = context
            change = own.local(value, rest) - before
            return jnp.where(hot, jnp.where(jnp.isfinite(change), _HOT * change, 0), change)

        if sweep.local is not None:
            moving = dataclasses.replace(own.within(own.space, (hot, before), lambda _, x: x), local=heated)
        kernel = _walk(own, array[index]) if _walks(sweep) else kernel
        (new,), _ = move(kernel, noise.at(entry), (moving,), (array[index],))
        new = new if stopped is None else jnp.where(all_per_chain(~stopped), new, array[index])
        after = _terms(sweep, own, new)
        return (new,), ~jnp.isfinite(after - before), (before, after)

    ((end,), (cache,), _), terms = sweep.sweep(visit, (target,), (value,))
    return Trial(end, cache, *terms)


def _differs(updated: PyTree, built: PyTree, first: PyTree) -> Any:
    """In which chains the caches differ. Rounding goes by the size that a leaf had at `first`, too."""
    close: Any = np.True_
    for x, y, z in zip(*map(jax.tree.leaves, (updated, built, first)), strict=True):
        if is_float(x) or jnp.iscomplexobj(x):
            sizes = jnp.maximum(jnp.abs(y), jnp.abs(z)).reshape(-1, x.shape[-1])
            slack = _RELATIVE * jnp.max(sizes, 0, where=jnp.isfinite(sizes), initial=0)
            close &= all_per_chain((jnp.abs(x - y) <= slack) | (x == y) | ~jnp.isfinite(y))
        else:
            close &= all_per_chain(x == y)
    return ~close


def _misses_joint(sweep: Any, trial: Trial, target: Target, start: jax.Array) -> jax.Array:
    """In which chains the changes are not the joint's.

    A long sum of like terms rounds with a bias, so only a large discrepancy in the sweep's total counts. Bisection also
    follows it down to one move, in which that bias cancels. Points a few floats away show how the joint rounds.
    """
    turns = np.unique(sweep.groups(target, start.shape[-1]), return_index=True)[1]
    order, chains = np.argsort(turns), np.arange(start.shape[-1])
    rank = np.argsort(order).reshape(*sweep.shape, *[1] * (sweep.entry_ndim + 1))
    before, after = trial.before[order], trial.after[order]
    totals = jnp.cumulative_sum(after - before, axis=0, include_initial=True)

    def joint(moves: jax.Array, floats: Any = 0) -> jax.Array:
        """After that many moves of each chain."""

        def nudge(x: jax.Array) -> jax.Array:
            if not is_float(x):
                return x
            signs = jnp.sign(jnp.cos(2.0 * jnp.arange(x[..., 0].size))).reshape(*x.shape[:-1], 1)
            return (x * (1 + floats * jnp.finfo(x.dtype).eps * signs)).astype(x.dtype)

        value = nudge(jnp.where(rank < moves, trial.end, start))
        return dataclasses.replace(target, context=jax.tree.map(nudge, target.context)).logdensity(value)

    def halve(carry: tuple[jax.Array, jax.Array], step: jax.Array) -> Any:
        """The first two steps only evaluate the ends, so that the joint is compiled once."""
        ends, gaps = carry
        moves = jnp.where(step < 2, ends[step % 2], ends.sum(0) // 2).astype(ends.dtype)
        height = joint(moves)
        gap = (height - totals[moves, chains]).astype(gaps.dtype)
        farther = jnp.abs(gap - gaps[0]) >= jnp.abs(gaps[1] - gap)
        replaced = np.arange(2)[:, None] == jnp.where(step < 2, step, farther & (moves > ends[0]))
        return (jnp.where(replaced, moves, ends), jnp.where(replaced, gap, gaps)), height

    whole = np.repeat(np.array([[0], [sweep.size]], np.int32), len(chains), 1)
    steps = np.arange(2 + (sweep.size - 1).bit_length())
    ((worst, _), _), (first, last, *_) = jax.lax.scan(halve, (whole, jnp.zeros(whole.shape, totals.dtype)), steps)
    points = np.repeat([0, 1], len(_NUDGES)), np.tile(_NUDGES, 2)
    joints = jax.lax.map(lambda point: joint(worst + point[0], point[1]), points).reshape(2, len(_NUDGES), -1)
    (old, new), shifts = joints[:, 0], jnp.abs(joints - joints[:, :1])
    before, after = before[worst, chains], after[worst, chains]
    eps = max(jnp.finfo(x.dtype).eps for x in (joints, totals, start) if is_float(x))
    rounding = 6 * jnp.max(shifts, (0, 1), where=jnp.isfinite(shifts), initial=0)
    rounding += _RELATIVE + (0 if is_float(start) else _CANCELLED)
    in_move = rounding + 8 * eps * sum(map(jnp.abs, (before, after, old, new))) + _RELATIVE * jnp.abs(after - before)
    size = jnp.abs(first) + jnp.abs(last) + jnp.sum(jnp.abs(trial.before) + jnp.abs(trial.after), 0)
    in_total = rounding + max(sweep.size, _LONG_SUM) * eps * size + _RELATIVE * jnp.abs(totals).max(0)
    huge = jnp.any(jnp.isfinite(trial.after) & (jnp.abs(trial.after) > _OVERFLOW), 0)
    wrong = (jnp.isfinite(totals[-1]) != jnp.isfinite(last)) | (jnp.abs(after - before - (new - old)) > in_move)
    wrong |= jnp.abs(totals[-1] - (last - first)) > in_total
    return wrong & jnp.isfinite(first) & ~huge


def _ties(sweep: Any, target: Target, start: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether giving a class its values from `end` changes how any of its members' terms depend on that member.

    The first answer is for a class of one entry, which shows terms that depend on the entry's own old value.
    """
    tiles = sweep.tiles(start.shape[-1])
    tiles = [np.full_like(tiles[0], sweep.size // 2), *tiles]
    most = max(map(len, tiles))

    def of_class(entries: jax.Array) -> jax.Array:
        index = sweep.index(entries.ravel())
        arrays = jnp.stack([start, start.at[index].set(end[index])])

        def terms(entry: jax.Array, array: jax.Array) -> jax.Array:
            own, values = sweep.entry_target(target, array, entry), (x[sweep.index(entry)] for x in (start, end))
            return jnp.stack([_terms(sweep, own, x) for x in values])

        found = jax.lax.map(lambda x: jax.lax.map(jax.vmap(lambda entry: terms(entry, x)), entries), arrays)
        # A conditional is normalised, so it shows a tie even where the entry has not moved.
        before, after = found[..., 1, :] - (0 if sweep.local is None else found[..., 0, :])
        sizes = jnp.max(jnp.abs(found), (0, -2), where=jnp.isfinite(found), initial=0)
        rounding = 3e-4 * (1 + jnp.minimum(jnp.abs(before), jnp.abs(after))) + 8 * jnp.finfo(found.dtype).eps * sizes
        return jnp.any(jnp.abs(after - before) > rounding)

    tied = jax.lax.map(of_class, np.stack([np.pad(x, ((0, most - len(x)), (0, 0)), "edge") for x in tiles]))
    return tied[0], tied[1:].any()
