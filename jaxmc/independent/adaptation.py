"""Adapting to an integrand: finding its peaks, fitting a map to each, and trying that against no map at all."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import matmul, pytree
from jaxmc.estimate import standard_error
from jaxmc.independent.channels import CHUNKS, Channels
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.peaks import Peaks, Search, distinct, find_peaks, height
from jaxmc.independent.points import sobol_block
from jaxmc.independent.second_map import MOST_SHEARED, find_second_map, second_map_cost
from jaxmc.independent.vegas import CELLS, Maps
from jaxmc.random.noise import Noise

_MOST_CHANNELS, _MOST_ROUNDS = 16, 7
_REPLICATES = 8  # in a round, whose spread shows how well its maps did
_LEAST_TERM = 1e-9  # of the mass, in one point's term
_TINY = 2**18  # evaluations times their width, which take about 20 ms unoptimised, and 2 s to optimise
_TEMPER = 0.7  # the power of the first profile, which sees only a line through a peak that may be tilted
_WIDE_TEMPER = 0.15  # the same, for a second map that is only wider
_CORNERS = 4  # dimensions, from which that one is worth trying
_IDLE, _IDLE_IF_FITTED = 0.03, 0.003  # the share of the mass under which a second map is not worth its time
_MARGIN = 0.3  # of the extent of the mass, which is added to each side of it


class Budget(NamedTuple):
    """The sizes of an adaptation."""

    search: Search
    channels: int
    has_second: bool
    rungs: int  # at which each axis is first profiled
    bins: int
    rounds: int
    points: int  # in a round
    cost: int  # in evaluations

    @staticmethod
    def within(budget: int, dimension: int, most_points: int, compare: bool) -> "Budget":
        search = Search.within(budget, dimension)
        has_second = 1 < dimension <= MOST_SHEARED and budget >= 2**12
        channels = min(max(search.starts, 1), _MOST_CHANNELS) + has_second
        points = max(power_of_two(min(budget // 40, max(budget // 512, 2**13), most_points)), _REPLICATES * CHUNKS)
        rungs = 48 if budget >= max(2**15, 4 * 48 * channels * dimension) else 24
        probes = (
            has_second * second_map_cost(dimension)
            + channels * dimension * rungs
            + (6 * dimension + 1) * max(search.starts, 4)
        )
        bins = 512 if dimension <= 64 else 2 * CELLS
        rounds = min(max(budget // (5 * points), 1), _MOST_ROUNDS)
        return Budget(
            search,
            channels,
            has_second,
            rungs,
            bins,
            rounds,
            points,
            search.cost + probes + (rounds + compare) * points,
        )


@pytree
class Adapted:
    peaks: Peaks
    channels: Channels
    core: jax.Array  # on each axis, the least and the greatest x that is near any mass
    typical: jax.Array  # a point at which the integrand's derivatives should be finite
    crowded: jax.Array  # whether there may be more peaks than were found
    used: jax.Array  # or else even points do as well


class _Round(NamedTuple):
    """The maps of a round of adaptation, and what its points showed."""

    maps: Maps
    dealt: jax.Array
    shares: jax.Array
    squares: jax.Array  # of the terms, in each cell
    effective: jax.Array  # number of terms in each channel
    masses: jax.Array  # of each channel, with those of earlier rounds fading
    extent: jax.Array  # the least x, and the least -x, that has ever had a term that mattered
    typical: jax.Array
    means: jax.Array  # of each entry and replicate


@compiled(quick=True, static=(2, 3), tiny=lambda integrand, _, budget, __: budget.cost * integrand.f.width < _TINY)
def adapt(integrand: Integrand, key_bits: jax.Array, budget: Budget, compare: bool) -> Adapted:
    noise, dimension, dtype = Noise.of(key_bits, 1)["adapt"], integrand.dimension, integrand.lower.dtype
    peaks = find_peaks(noise["search"], integrand, budget.search)
    chosen, count = distinct(peaks, budget.channels - budget.has_second)
    centres, widths = peaks.centres[:, chosen], peaks.widths[:, chosen]
    powers = jnp.full(budget.channels, _TEMPER, dtype)
    shear, sheared, extra, least = None, None, False, 0
    if budget.has_second:  # which follows the peaks' channels
        second = find_second_map(integrand, peaks)
        centres, widths = (
            jnp.pad(x, [(0, 0), (0, 1)], "edge").at[:, count].set(y)
            for x, y in ((centres, second.centre), (widths, second.widths))
        )
        powers = powers.at[count].set(jnp.where(second.fitted, _TEMPER, _WIDE_TEMPER))
        shear, sheared = second.shear, jnp.where(second.sheared, count, -1)
        extra = second.fitted | (dimension >= _CORNERS)
        least = jnp.where(second.fitted, _IDLE_IF_FITTED, _IDLE)
    maps = Maps.around(centres, widths, count + extra, jnp.stack(integrand.reach), budget.bins)
    maps = dataclasses.replace(maps, shear=shear, sheared=sheared)
    profile = powers[:, None] * maps.profile(lambda x: height(integrand, peaks.log_units, x), budget.rungs)

    def points(turn: jax.Array) -> jax.Array:
        length = budget.points // _REPLICATES
        z = sobol_block(noise.at(turn), dimension, _REPLICATES, length, jnp.int32(0), dtype, length)
        return z.reshape(dimension, _REPLICATES, CHUNKS, -1)

    def improve(turn: jax.Array, last: _Round) -> _Round:
        idle = (turn == budget.rounds - 2) & (last.masses[count] < least * last.masses.sum()) & extra
        maps = dataclasses.replace(last.maps, count=last.maps.count - idle)
        maps = maps.refined(turn == 0, profile, last.squares, last.effective)
        weights = jnp.where(turn == 0, powers, last.masses**0.6)  # a light channel's error is not as much smaller
        channels, z = Channels.of(maps, weights), points(turn)
        mapped, weight = channels.adapted(integrand, z, channels.dealt)
        rows = _finite(integrand.rows(mapped.x) * weight).astype(dtype)
        terms = _finite(jnp.abs(rows) / jnp.abs(rows).sum((1, 2, 3), keepdims=True)).sum(0)  # all entries count alike
        x, matters = mapped.x.reshape(dimension, -1), terms.ravel() > _LEAST_TERM
        member = (channels.dealt == jnp.arange(budget.channels)[:, None]).astype(dtype)
        masses = matmul(member, terms.sum((0, 2)))
        squares = _finite(terms / masses[channels.dealt, None]) ** 2
        return _Round(
            maps=maps,
            dealt=channels.dealt,
            shares=channels.shares,
            squares=maps.histogram(z, channels.dealt, squares),
            effective=_finite(1 / matmul(member, squares.sum((0, 2)))),
            masses=last.masses / 2 + masses,
            extent=jnp.minimum(last.extent, jnp.min(jnp.stack([x, -x]), -1, where=matters, initial=jnp.inf)),
            typical=x[:, terms.argmax(), None],
            means=rows.mean((2, 3)),
        )

    each = jnp.zeros(budget.channels, dtype)
    first = _Round(
        maps=maps,
        dealt=jnp.zeros(CHUNKS, jnp.int32),
        shares=each,
        squares=jnp.zeros((dimension, budget.channels, CELLS), dtype),
        effective=each,
        masses=each,
        extent=jnp.stack([maps.centres[:, 0], -maps.centres[:, 0]]),
        typical=maps.centres[:, :1],
        means=jnp.zeros((len(peaks.log_units), _REPLICATES), dtype),
    )
    last = jax.lax.fori_loop(0, budget.rounds, improve, first)
    low, high = last.extent[0, :, None], -last.extent[1, :, None]
    core = jnp.stack([low, high]) + _MARGIN * jnp.stack([low - high, high - low])
    crowded = (
        (count == len(chosen)) & (len(chosen) > 1) & (last.masses[:-1].sum() >= budget.has_second * last.masses[-1])
    )
    used = _is_better(integrand, peaks, last.means, points(jnp.int32(budget.rounds))) if compare else jnp.array(True)
    return Adapted(peaks, Channels(last.maps, last.dealt, last.shares), core, last.typical, crowded, used)


def _is_better(integrand: Integrand, peaks: Peaks, adapted: jax.Array, z: jax.Array) -> jax.Array:
    """Whether the `adapted` estimates beat those of even points, or these disagree or are too few to see some peak."""
    x, volume = integrand.place(z.reshape(len(z), -1))
    rows = _finite(integrand.rows(x)).reshape(*adapted.shape, -1)
    sizes = jnp.abs(rows).mean((1, 2))
    means = _finite(jnp.stack([rows.mean(-1), adapted / volume[0]]) / sizes[:, None])
    errors = standard_error(jnp.moveaxis(means, -1, 0))
    # Wide margins, since eight replicates give rough error bars
    disagree = jnp.abs(means[0] - means[1]).mean(-1) > 10 * errors.sum(0) + 0.02
    tall = peaks.heights > 1 + jax.nn.logsumexp(jnp.log(sizes) - peaks.log_units)
    # A peak is rare if under 4 of these points should fall on it.
    rare = jnp.minimum(jnp.log(2 * peaks.widths / integrand.scale), 0).sum(0) < jnp.log(4 / z[0].size)
    # Without a map the error falls faster than on this small trial, and a point costs less.
    worse = errors[0].sum() > 3 * errors[1].sum()
    return worse | disagree.any() | jnp.any(rare & tall) | jnp.isinf(jnp.stack(integrand.limits)).any()


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)
