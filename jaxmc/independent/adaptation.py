"""Adapting to an integrand: finding its peaks, fitting a map to each, and trying that against no map at all."""

from typing import Any, NamedTuple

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
from jaxmc.independent.vegas import CELLS, RUNGS, Maps
from jaxmc.random.noise import Noise

_MOST_CHANNELS, _ROUNDS = 16, 6
_REPLICATES = 8  # in a round, whose spread shows how well its maps did
_NEGLIGIBLE = 1e-9  # of the mass, in one point's term
_MARGIN = 0.3  # of the extent of the mass, which is added to each side of it


class Budget(NamedTuple):
    """The sizes of an adaptation."""

    search: Search
    channels: int
    bins: int
    points: int  # in a round
    cost: int  # in evaluations

    @staticmethod
    def within(budget: int, dimension: int, most_points: int) -> "Budget":
        search = Search.within(budget, dimension)
        channels = min(max(search.starts, 1), _MOST_CHANNELS)
        points = max(power_of_two(min(budget // 36, most_points)), _REPLICATES * CHUNKS)
        probes = channels * dimension * RUNGS + (6 * dimension + 1) * max(search.starts, 4)
        bins = 512 if dimension <= 64 else 2 * CELLS
        return Budget(search, channels, bins, points, search.cost + probes + (_ROUNDS + 1) * points)


@pytree
class Adapted:
    peaks: Peaks
    channels: Channels
    core: jax.Array  # on each axis, the least and the greatest x that is near any mass
    typical: jax.Array  # a point at which the integrand's derivatives should be finite
    used: jax.Array  # or else even points do as well


@compiled(quick=True, static=(2, 3))
def adapt(integrand: Integrand, key_bits: jax.Array, budget: Budget, compare: bool) -> Adapted:
    noise, dimension, dtype = Noise.of(key_bits, 1)["adapt"], integrand.dimension, integrand.lower.dtype
    peaks = find_peaks(noise["search"], integrand, budget.search)
    chosen, count = distinct(peaks, budget.channels)
    maps = Maps(peaks.centres[:, chosen], peaks.widths[:, chosen], count, jnp.stack(integrand.reach))
    maps = maps.profiled(lambda x: height(integrand, peaks.log_units, x), budget.bins)

    def points(turn: jax.Array) -> jax.Array:
        length = budget.points // _REPLICATES
        z = sobol_block(noise.at(turn), dimension, _REPLICATES, length, jnp.int32(0), dtype, length)
        return z.reshape(dimension, _REPLICATES, CHUNKS, -1)

    def improve(turn: jax.Array, carry: Any) -> Any:
        maps, masses, core, *_ = carry
        channels, z = Channels.of(maps, masses**0.5), points(turn)
        mapped, weight = channels.adapted(integrand, z, channels.dealt)
        rows = _finite(integrand.rows(mapped.x) * weight).astype(dtype)
        terms = _finite(jnp.abs(rows) / jnp.abs(rows).sum((1, 2, 3), keepdims=True)).sum(0)  # all entries count alike
        x, matters = mapped.x.reshape(dimension, -1), terms.ravel() > _NEGLIGIBLE
        core = jnp.minimum(core, jnp.min(jnp.stack([x, -x]), -1, where=matters, initial=jnp.inf))
        member = (channels.dealt == jnp.arange(budget.channels)[:, None]).astype(dtype)
        found = matmul(member, terms.sum((0, 2)))
        squares = _finite(terms / found[channels.dealt, None]) ** 2
        cells = jnp.zeros(dimension * budget.channels * CELLS, dtype)
        cells = cells.at[maps.cells(z, channels.dealt)].add(jnp.broadcast_to(squares, z.shape))
        maps = maps.refined(cells.reshape(dimension, -1, CELLS), _finite(1 / matmul(member, squares.sum((0, 2)))))
        return maps, masses / 2 + found, core, x[:, terms.argmax(), None], rows.mean((2, 3))

    like = jnp.zeros((len(peaks.log_units), _REPLICATES), dtype)
    carry = maps, jnp.zeros(budget.channels, dtype), jnp.full((2, dimension), jnp.inf, dtype), maps.centres[:, :1], like
    maps, masses, core, typical, means = jax.lax.fori_loop(0, _ROUNDS, improve, carry)
    low, high = core[0, :, None], -core[1, :, None]
    core = jnp.stack([low, high]) + _MARGIN * jnp.stack([low - high, high - low])
    used = _is_better(integrand, peaks, means, points(jnp.int32(_ROUNDS))) if compare else jnp.array(True)
    return Adapted(peaks, Channels.of(maps, masses**0.7), core, typical, used)


def _is_better(integrand: Integrand, peaks: Peaks, adapted: jax.Array, z: jax.Array) -> jax.Array:
    """Whether the `adapted` estimates beat those of even points, or these disagree or are too few to see some peak."""
    x, volume = integrand.place(z.reshape(len(z), -1))
    rows = _finite(integrand.rows(x)).reshape(*adapted.shape, -1)
    sizes = jnp.abs(rows).mean((1, 2))
    means = _finite(jnp.stack([rows.mean(-1), adapted / volume[0]]) / sizes[:, None])
    errors = standard_error(jnp.moveaxis(means, -1, 0))
    disagree = jnp.abs(means[0] - means[1]).mean(-1) > 10 * errors.sum(0) + 0.02
    tall = peaks.heights > 1 + jax.nn.logsumexp(jnp.log(sizes) - peaks.log_units)
    rare = jnp.minimum(jnp.log(2 * peaks.widths / integrand.scale), 0).sum(0) < jnp.log(4 / z[0].size)
    # Without a map the error falls faster than on this small trial.
    worse = errors[0].sum() > 1.5 * errors[1].sum()
    return worse | disagree.any() | jnp.any(rare & tall) | jnp.isinf(jnp.stack(integrand.limits)).any()


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)
