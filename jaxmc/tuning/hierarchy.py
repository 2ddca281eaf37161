"""Finding the latents of a hierarchy, from differences of the log-density's gradient around the pilots' median.

A *scale* is a coordinate that changes the curvature of others. Moving the scales a little changes the Hessian by a
multiple of the prior's precision, whose pattern shows which coordinates are latents and which are their means. The
latents are peeled off a level at a time, from the lowest up, and integrated out by Laplace's approximation.

It is written against the array API. Outside a trace it runs in NumPy, and stops as soon as it finds nothing.
"""

import dataclasses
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
_FAINT = 2e-3  # a relative change of curvature, or a correlation, that is too small to count
_ROUNDING = 2e-5  # in a second difference of gradients that are about 1
_COVERED = 0.2  # the least share of the affected coordinates in a level. In a chain of latents, few are unlinked.
_KINK = 1.5  # second over first difference. A kink, as in a Laplace prior, gives 2, and would make the density jump.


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
        half_width = _power_of_two(xp.minimum(1 / force, sd))
        extremes = x.max(-1) - median, median - x.min(-1)
        return Spread(xp.round(centre / half_width * 64) / 64 * half_width, sd, half_width, extremes)


class Curvature(NamedTuple):
    """At one point, in units of the half-widths."""

    gradient: Any
    precision: Any  # minus the Hessian
    change: Any  # [i, j] is the derivative of precision[i, i] in coordinate j

    @staticmethod
    def at(gradient: Gradient, data: Any, point: Any, half_width: Any) -> "Curvature":
        xp, size = namespace(point, data), len(point)
        steps = xp.diag(half_width)
        points = point[:, None] + xp.concatenate([steps, -steps, 0 * steps[:, :1]], 1)
        forces = (either(data, lambda data: gradient(points, data)) * half_width[:, None]).T
        forces = xp.where(xp.isfinite(forces), forces, 0)
        above, below, middle = forces[:size], forces[size:-1], forces[-1]
        return Curvature(xp.diagonal(above + below) / 2, (below - above) / 2, 2 * middle - above - below)


class Peeling(NamedTuple):
    """The levels so far, and what is left of the target, in units of the half-widths."""

    levels: Level
    depth: Any
    left: Any  # the coordinates that are in no level
    scales: Any  # of the levels so far
    gradient: Any
    precision: Any  # only its diagonal
    normal: Any  # whether the terms that hold the scales are quadratic in every latent so far
    done: Any


@dataclasses.dataclass(frozen=True)
class Survey:
    """The target around the pilots' centre, from which levels are peeled."""

    gradient: Gradient
    spread: Spread
    whole: Curvature
    part: Curvature  # of the terms that the change of variables is to follow
    data: Any  # whether those include the sums over rows of data
    allowed: Any  # which coordinates may be scales
    linear: Any  # and which may be latents: an angle in standard units would have no fixed period

    def start(self) -> Peeling:
        xp, centre = namespace(self.spread), self.spread.centre
        levels = jax.tree.map(xp.asarray, Latents.none(len(centre), centre.dtype).levels)
        everything, precision = xp.ones(len(centre), bool), xp.diagonal(self.whole.precision)
        return Peeling(
            levels,
            xp.int32(0),
            everything,
            ~everything,
            self.whole.gradient,
            precision,
            xp.asarray(True),
            xp.asarray(False),
        )

    def effects(self, now: Peeling) -> Any:
        """[i, j] is the change in the log-curvature of i for one sd of j, if j is the scale among the two."""
        xp, change = namespace(self.spread), self.part.change
        # The pilots put each curvature near 1, though a scale has next to none with its latents at rest.
        curvature = xp.maximum(now.precision, 0.25 * xp.maximum(xp.diagonal(self.whole.precision), 1))
        change = xp.where(xp.abs(change) > _ROUNDING, change / curvature[:, None], 0)
        # The two change each other's curvature, but the scale also changes its own, and those of its other latents.
        size = xp.abs(change)
        claim = size * (xp.sqrt(xp.diagonal(size) * size.sum(0)) + 5 * _ROUNDING)
        counted = (claim > claim.T) & now.left[:, None] & now.left & ~now.scales
        return xp.where(counted, change * (self.spread.sd / self.spread.half_width), 0)

    def strength(self, effect: Any, rival: float = _RIVAL) -> Any:
        """Of each coordinate as a scale. It counts for more if a pilot is far down the neck, where it may be stuck."""
        xp, size = namespace(self.spread), abs(effect)
        depth = xp.where(effect.sum(0) > 0, *self.spread.extremes) / self.spread.sd
        squares = xp.sum(xp.where(size >= rival * size.max(1, keepdims=True), size**2, 0), 0)
        return xp.sqrt(squares) * xp.clip(xp.nan_to_num(depth) / 3, 1, 4) * self.allowed

    def peel(self, now: Peeling) -> Peeling:
        """Find the lowest level that is left, and integrate it out."""
        xp, effect, sd = namespace(self.spread), self.effects(now), self.spread.sd
        strength = self.strength(effect)
        if xp is np and strength.max() <= _STRONG:
            return now._replace(done=np.True_)

        # Move the scales towards their necks, and see whose curvature grows.
        move = xp.where(strength > _WEAK, xp.sign(effect.sum(0)) / xp.maximum(xp.abs(effect).max(0), 1), 0)  # in sds
        moved = Curvature.at(self.gradient, self.data, self.spread.centre + move * sd, self.spread.half_width)
        added = moved.precision - self.part.precision
        affected = (xp.abs(effect * (move != 0)).max(1) > _FAINT) & (strength <= _STRONG) & (now.precision > 0)
        members, linked = _lowest(added, affected, xp.abs(xp.diagonal(self.part.change)) > _WEAK)
        growth, bend = xp.abs(xp.diagonal(added)), xp.abs(xp.diagonal(moved.change - self.part.change))
        members &= (bend < _KINK * growth) & self.linear

        # Judge the scales again, by these members alone.
        effect = effect * members[:, None] * ((move != 0) & ~members)
        abrupt = xp.sum(growth / xp.where(members, now.precision, xp.inf)) > _ABRUPT * xp.abs(effect * move).sum()
        strength = self.strength(effect, _RIVAL / 2)
        found = strength.max() > xp.where(abrupt, _CERTAIN, _STRONG)
        found &= members.sum() >= _COVERED * affected.sum()
        members &= found
        now = now._replace(normal=now.normal & (xp.sum(bend * members) <= _WEAK * xp.sum(growth * members)))
        return self._without(now, members, (strength > _WEAK) & found, linked)

    def _without(self, now: Peeling, members: Any, scales: Any, linked: Any) -> Peeling:
        xp, found = namespace(self.spread), members.any()
        # Higher levels keep the scales of lower ones at the centre: given their latents they matter, but not without.
        parents = now.left & ~members & ~now.scales & (scales | (linked & members[:, None]).any(0))
        floor = xp.where((now.depth > 0) & ~self.data, *_FLOORS) * now.precision
        level = Level(members, parents, now.precision, now.gradient, xp.where(members, floor, 1))
        here = (xp.arange(MAX_LEVELS) == now.depth)[:, None]
        # Constants cannot stand for what a level takes from the likelihood's curvature, which grows with the scales.
        variance = (1 / xp.where(members & ~self.data, now.precision, xp.inf))[:, None]
        pull = self.whole.precision * now.gradient[:, None] + self.whole.change / 2
        return Peeling(
            jax.tree.map(lambda new, old: xp.where(here, new, old).astype(old.dtype), level, now.levels),
            now.depth + found,
            now.left & ~members,
            now.scales | scales,
            now.gradient - xp.sum(variance * pull, 0),
            now.precision - xp.sum(variance * self.whole.precision**2, 0),
            now.normal,
            ~found | (now.depth + 1 == MAX_LEVELS),
        )


def find_latents(
    gradient: Gradient, spread: Spread, has_data: bool, rough: Any, linear: Any
) -> tuple[Latents, Any, Any]:
    """The latents, which coordinates are their scales, and whether their priors are normal.

    The levels' `precision` and `gradient` are those at the centre, from which the secant is still to be taken off.
    Following the sums over rows of data is costly. It is done only where the other terms show no scale, and then for
    scales that are `rough` enough for it to pay, and that change their own curvature.
    """
    xp, unit = namespace(spread), spread.half_width
    whole = Curvature.at(gradient, True, spread.centre, unit)
    survey = Survey(gradient, spread, whole, whole, np.False_, np.True_, linear)
    end = survey.start()
    if xp is not np or survey.strength(survey.effects(end), 0).max() > _STRONG:
        if has_data:
            narrow = dataclasses.replace(survey, part=Curvature.at(gradient, False, spread.centre, unit))
            data = narrow.strength(narrow.effects(end)).max() <= _STRONG
            bent = xp.abs(xp.diagonal(whole.change)) * spread.sd / unit > 2 * _WEAK * end.precision
            part = jax.tree.map(lambda a, b: xp.where(data, a, b), whole, narrow.part)
            survey = Survey(gradient, spread, whole, part, data, ~data | (rough & bent), linear)
        end = _until_done(survey.peel, end)
    levels = end.levels
    levels = Level(
        levels.members, levels.parents, levels.precision / unit**2, levels.gradient / unit, levels.floor / unit**2
    )
    # A latent that its parents carry far needs a wider bracket, or rounding would spoil the step from the centre.
    bracket = xp.maximum(unit, _power_of_two(spread.sd / 4))
    return (
        Latents(spread.centre, spread.sd, bracket, levels, Usage(end.depth, survey.data, np.False_)),
        end.scales,
        end.normal,
    )


def _power_of_two(size: Any) -> Any:
    xp = namespace(size)
    return 2 ** xp.round(xp.log2(xp.maximum(size, 1e-30)))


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
