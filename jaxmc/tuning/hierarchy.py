"""Finding the latents of a hierarchy, from differences of the log-density's gradient around the pilots' median.

A *scale* is a coordinate that changes the curvature of others. Moving the scales a little changes the Hessian by a
multiple of the prior's precision, whose pattern shows which coordinates are latents and which are their means. The
latents are peeled off a level at a time, from the lowest up, and integrated out by Laplace's approximation.

It is written against the array API. Outside a trace it runs in NumPy, and stops as soon as it finds nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.latents import MAX_LEVELS, Latents, Level, Usage
from jaxmc.core.tree import either, namespace

# The gradient at `(coordinate, chain)` points, of the whole log-density or without its sums over rows of data.
Gradient = Callable[[Any, bool], Any]

MAX_SIZE = 4096  # coordinates, since a few matrices of that many squared are held

# A scale's strength is the root of the summed squares of what one sd of it changes in its latents' log-curvatures.
# Left alone, it slows the mixing by a factor of about (1 + strength / 1.4)^2.
_STRONG, _WEAK = 0.4, 0.02  # enough to standardise; and enough to be followed, once another scale is strong
# A scale that is under _CERTAIN is left alone if the curvature grows _ABRUPT times faster than in proportion to it. Its
# strength then comes from a steep tail, as in a non-centred model with weak data, and there is no neck.
_CERTAIN, _ABRUPT = 0.75, 2.2
_RIVAL = 0.25  # the least share of the largest such change in a latent for which another scale counts
_FLOORS = 0.2, 1e-7  # of D, as a share of it at the centre: after lower levels have been taken off it, and otherwise
_OFF_RIDGE = 3  # times the pilots' usual force, at which their median is no place that the chains visit
_FAINT = 2e-3  # a relative change of curvature, or a correlation, that may be rounding


class Spread(NamedTuple):
    """Of the pilots, for each coordinate."""

    centre: Any
    sd: Any
    half_width: Any  # about the sd given all the other coordinates, as their gradients show it
    extremes: Any  # how far the highest is above the centre, and the lowest below it

    @staticmethod
    def of(x: Any, forces: Any, gradient: Gradient) -> "Spread":
        """The centre is their median. If that is off a curved ridge, it is the pilot that is nearest to it."""
        xp = namespace(x, forces)
        low, median, high = (xp.sort(x, -1)[:, k * x.shape[1] // 4] for k in (1, 2, 3))
        sd, force = (high - low) / 1.35, xp.sort(xp.abs(forces), -1)[:, x.shape[1] // 2] / 0.67
        nearest = x[:, xp.argmin(xp.sum(((x - median[:, None]) / sd[:, None]) ** 2, 0))]
        strain = xp.sort(xp.abs(gradient(median[:, None], True)[:, 0]) / force)[len(x) // 2]
        centre = xp.where(strain > _OFF_RIDGE, nearest, median)
        # With a power of two, and a centre that is a round multiple of it, the ends of the bracket are exact.
        half_width = 2 ** xp.round(xp.log2(xp.maximum(xp.minimum(1 / force, sd), 1e-30)))
        extremes = x.max(-1) - median, median - x.min(-1)
        return Spread(xp.round(centre / half_width * 64) / 64 * half_width, sd, half_width, extremes)


class Curvature(NamedTuple):
    """At one point, in units of the half-widths."""

    gradient: Any
    precision: Any  # minus the Hessian
    change: Any  # [i, j] is the derivative of precision[i, i] in coordinate j

    @staticmethod
    def at(gradient: Gradient, rows: Any, point: Any, half_width: Any) -> "Curvature":
        xp, size = namespace(point, rows), len(point)
        steps = xp.diag(half_width)
        points = point[:, None] + xp.concatenate([steps, -steps, 0 * steps[:, :1]], 1)
        forces = (either(rows, lambda rows: gradient(points, rows)) * half_width[:, None]).T
        forces = xp.where(xp.isfinite(forces), forces, 0)
        above, below, middle = forces[:size], forces[size:-1], forces[-1]
        return Curvature(xp.diagonal(above + below) / 2, (below - above) / 2, 2 * middle - above - below)


class Peeling(NamedTuple):
    """The levels so far, and what is left of the target, in units of the half-widths."""

    levels: Level
    count: Any
    left: Any  # the coordinates that are in no level
    scales: Any  # of the levels so far
    gradient: Any
    precision: Any  # only its diagonal
    done: Any


def find_latents(gradient: Gradient, spread: Spread, has_rows: bool, rough: Any) -> tuple[Latents, Any]:
    """The latents, and which coordinates are their scales.

    The levels' `precision` and `gradient` are those at the centre, from which the secant is still to be taken off.
    Following the sums over rows is costly, so it is done only for scales that are `rough` enough for it to pay, and that
    change their own curvature.
    """
    xp, size = namespace(spread), len(spread.centre)
    nothing = jax.tree.map(xp.asarray, Latents.none(size, spread.centre.dtype))
    whole = Curvature.at(gradient, True, spread.centre, spread.half_width)
    # The pilots' gradients put the curvature near 1, even for a scale, which has next to none with its latents at rest.
    diagonal, reach = xp.diagonal(whole.precision), spread.sd / spread.half_width
    everything = xp.ones(size, bool)

    def effects(of: Curvature, precision: Any, left: Any, free: Any) -> Any:
        """[i, j] is the change in the log-curvature of i for one sd of j."""
        effect = of.change / xp.maximum(precision, 0.25 * xp.maximum(diagonal, 1))[:, None] * reach
        # The two change each other's curvature, but only the scale changes its own by much.
        claim = xp.abs(effect) * (xp.abs(xp.diagonal(effect)) + _FAINT)
        return xp.where((claim > claim.T) & left[:, None] & free, effect, 0)

    def strength_of(effect: Any, rival: float = _RIVAL) -> Any:
        """It counts for more if some pilot is far down the neck, where it may have been stuck since its start."""
        size, depth = xp.abs(effect), xp.where(effect.sum(0) > 0, *spread.extremes) / spread.sd
        squares = xp.sum(xp.where(size >= rival * size.max(1, keepdims=True), size**2, 0), 0)
        return xp.sqrt(squares) * xp.clip(xp.nan_to_num(depth) / 3, 1, 4)

    start = Peeling(
        nothing.levels, nothing.found.depth, everything, ~everything, whole.gradient, diagonal, xp.asarray(False)
    )
    if xp is np and strength_of(effects(whole, diagonal, everything, everything), 0).max() <= _STRONG:
        return nothing, start.scales
    prior, rows, allowed = whole, np.False_, everything
    if has_rows:
        prior = Curvature.at(gradient, False, spread.centre, spread.half_width)
        rows = strength_of(effects(prior, diagonal, everything, everything)).max() <= _STRONG
        prior = jax.tree.map(lambda a, b: xp.where(rows, a, b), whole, prior)
        allowed = ~rows | (rough & (xp.abs(xp.diagonal(whole.change)) * reach > 2 * _WEAK * diagonal))

    def peel(now: Peeling) -> Peeling:
        effect = effects(prior, now.precision, now.left, now.left & ~now.scales)
        strong = strength_of(effect) * allowed > _STRONG
        if xp is np and not strong.any():
            return now._replace(done=np.True_)
        scales = strength_of(effect) * allowed > _WEAK
        move = xp.where(scales, xp.sign(effect.sum(0)) * spread.sd / xp.maximum(xp.abs(effect).max(0), 1), 0)
        moved = Curvature.at(gradient, rows, spread.centre + move, spread.half_width)
        added = moved.precision - prior.precision
        affected = now.left & ~strong & (now.precision > 0) & (xp.abs(effect * scales).max(1) > _FAINT)
        members, linked = _lowest(added, affected, xp.abs(xp.diagonal(prior.change)) > _WEAK)
        # A kink in the bracket, as of a Laplace prior, would put jumps into the new density. It gives a ratio of 2.
        members &= xp.abs(xp.diagonal(moved.change - prior.change)) < 1.5 * xp.abs(xp.diagonal(added))
        strength = strength_of(effect * members[:, None], _RIVAL / 2) * (scales & ~members)
        growth = xp.sum(xp.abs(xp.diagonal(added)) / xp.where(members, now.precision, xp.inf))
        abrupt = growth > _ABRUPT * xp.sum(xp.abs(effect * move / spread.sd) * members[:, None])
        scales, found = strength > _WEAK, (strength > xp.where(abrupt, _CERTAIN, _STRONG)).any()
        # Higher levels keep the scales of lower ones at the centre: given their latents they matter, but not without.
        parents = now.left & ~members & ~now.scales & (scales | (linked & members[:, None]).any(0))
        floor = xp.where((now.count > 0) & ~rows, *_FLOORS) * now.precision
        level = Level(members & found, parents & found, now.precision, now.gradient, xp.where(members, floor, 1))
        here = (xp.arange(MAX_LEVELS) == now.count)[:, None]
        # Constants cannot stand for what a level takes from the likelihood's curvature, which grows with the scales.
        variance = (1 / xp.where(members & ~rows, now.precision, xp.inf))[:, None]
        pull = whole.precision * now.gradient[:, None] + whole.change / 2
        return Peeling(
            jax.tree.map(lambda new, old: xp.where(here, new, old).astype(old.dtype), level, now.levels),
            now.count + found,
            now.left & ~members,
            now.scales | (scales & found),
            now.gradient - xp.sum(variance * pull, 0),
            now.precision - xp.sum(variance * whole.precision**2, 0),
            ~found | (now.count + 1 == MAX_LEVELS),
        )

    end = _until_done(peel, start)
    levels, unit = end.levels, spread.half_width
    levels = Level(
        levels.members, levels.parents, levels.precision / unit**2, levels.gradient / unit, levels.floor / unit**2
    )
    return Latents(spread.centre, unit, levels, Usage(end.count, rows, nothing.found.independent)), end.scales


def _lowest(precision: Any, candidates: Any, bent: Any) -> tuple[Any, Any]:
    """The candidates that have fewer links than any candidate that they are linked to, and all the links.

    A group's mean is linked to all its latents, so it is never among them. Of two with as many links, one that is not
    `bent` away from a Gaussian wins, and else the later.
    """
    xp, order = namespace(precision), np.arange(len(precision))
    root = xp.sqrt(xp.abs(xp.diagonal(precision)))
    linked = (xp.abs(precision) > _FAINT * (root[:, None] * root + 0.1)) & (order[:, None] != order)
    linked &= linked.T
    rank = (2 * (linked & candidates).sum(1) + bent) * len(order) - order
    return candidates & ~(linked & candidates & (rank < rank[:, None])).any(1), linked


def _until_done(step: Callable[[Peeling], Peeling], state: Peeling) -> Peeling:
    if namespace(state) is not np:
        return jax.lax.while_loop(lambda state: ~state.done, step, state)
    while not state.done:
        state = step(state)
    return state
