"""Adapting to an integrand: finding its peaks, fitting a map to each, and trying that against no map at all."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import pytree
from jaxmc.estimate import standard_error
from jaxmc.independent.boxes import partition
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.peaks import Peaks, Search, find_peaks, height
from jaxmc.independent.points import sobol_block
from jaxmc.independent.vegas import RUNGS, Map
from jaxmc.random.noise import Noise

CHUNKS = 32  # equal runs of a Sobol sequence, which are dealt among the boxes
_MOST_BOXES, _ROUNDS = 16, 6
_NEGLIGIBLE = 1e-9  # of a box's mass, in a bin


class Budget(NamedTuple):
    """The sizes of an adaptation."""

    search: Search
    boxes: int
    bins: int
    points: int  # in a round
    cost: int  # in evaluations

    @staticmethod
    def within(budget: int, dimension: int, most_points: int) -> "Budget":
        search = Search.within(budget, dimension)
        boxes = min(max(search.starts, 1), _MOST_BOXES)
        points = max(power_of_two(min(budget // 36, most_points)), CHUNKS)
        probes = boxes * dimension * RUNGS + (4 * dimension + 1) * max(search.starts, 4)
        bins = 128 if points < 4096 else 256
        return Budget(search, boxes, bins, points, search.cost + probes + (_ROUNDS + 2) * points)


@pytree
class Adapted:
    peaks: Peaks
    map: Map
    box: jax.Array  # of each chunk
    core: jax.Array  # on each axis of each box, the least and the greatest t that is near any mass
    used: jax.Array  # or else no map does as well

    @property
    def safe(self) -> jax.Array:
        """A typical point, at which the integrand's derivatives should be finite."""
        return self.map.warp(jnp.full((len(self.map.edges), 1, 1), 0.4, self.core.dtype), self.box[:1]).x[:, 0]

    @property
    def shares(self) -> jax.Array:
        """Of the points that go to each box."""
        return jnp.mean(self.box == jnp.arange(self.map.edges.shape[1])[:, None], 1, dtype=self.core.dtype)


@compiled(quick=True, static=(2, 3))
def adapt(integrand: Integrand, key_bits: jax.Array, budget: Budget, compare: bool) -> Adapted:
    noise, dimension, dtype = Noise.of(key_bits, 1)["adapt"], integrand.dimension, integrand.lower.dtype
    peaks = find_peaks(noise["search"], integrand, budget.search)
    boxes = partition(integrand, peaks, budget.boxes)
    slots, size = jnp.arange(budget.boxes), budget.points

    def points(turn: jax.Array, replicates: int) -> jax.Array:
        length = size // replicates
        return sobol_block(noise.at(turn), dimension, replicates, length, jnp.int32(0), dtype, length)

    def deal(weights: jax.Array) -> jax.Array:
        """One chunk to each box, and the others by weight."""
        weights = jnp.where(slots < boxes.count, jnp.nan_to_num(weights / weights.max()) + 1e-6, 0)
        ends = jnp.minimum(slots + 1, boxes.count) + (CHUNKS - boxes.count) * jnp.cumsum(weights) / weights.sum()
        return jnp.sum(jnp.round(ends) <= jnp.arange(CHUNKS)[:, None], 1, dtype=jnp.int32)

    def improve(turn: jax.Array, carry: Any) -> Any:
        old, masses, core = carry
        box = deal(masses**0.5)
        z, member = points(turn, 1).reshape(dimension, CHUNKS, -1), (box == slots[:, None]).astype(dtype)
        mapped = old.warp(z, box)
        rows = jnp.abs(integrand.rows(mapped.x) * mapped.jacobians.prod(0)).astype(dtype) / member.sum(1)[box, None]
        rows = jnp.where(jnp.isfinite(rows), rows, 0)
        terms = jnp.nan_to_num(rows / rows.sum((1, 2), keepdims=True)).sum(0)  # every entry counts alike
        found = member @ terms.sum(1)
        terms = jnp.nan_to_num(terms / found[box, None])
        sums = jnp.zeros((2, old.edges[..., 1:].size), dtype)
        both = jnp.broadcast_to(jnp.stack([terms**2, jnp.ones_like(terms)])[:, None], (2, *z.shape))
        squares, counts = sums.at[:, old.cells(z, box)].add(both).reshape(2, dimension, budget.boxes, -1)
        matters = squares > _NEGLIGIBLE**2
        low = jnp.min(old.edges[..., :-1], -1, where=matters, initial=jnp.inf)
        high = jnp.max(old.edges[..., 1:], -1, where=matters, initial=-jnp.inf)
        effective = jnp.nan_to_num(1 / (member @ jnp.sum(terms**2, 1)), posinf=0)
        core = jnp.stack([jnp.minimum(core[0], low), jnp.maximum(core[1], high)])
        return old.refined(squares, effective), masses / 2 + found, core

    first = Map.of(boxes, lambda x: height(integrand, peaks.log_units, x), budget.bins)
    carry = first, jnp.zeros(budget.boxes, dtype), jnp.zeros((2, dimension, budget.boxes), dtype)
    fitted, masses, core = jax.lax.fori_loop(0, _ROUNDS, improve, carry)
    adapted = Adapted(
        peaks, fitted, deal(masses**0.7), core + jnp.array([-0.3, 0.3], dtype)[:, None, None], jnp.array(True)
    )
    if not compare or size < 8 * CHUNKS:
        return adapted
    return Adapted(**vars(adapted) | {"used": _is_better(integrand, adapted, points(jnp.int32(_ROUNDS), 8))})


def _is_better(integrand: Integrand, adapted: Adapted, z: jax.Array) -> jax.Array:
    """Whether the map beats even points on a trial, or they disagree with it or are too few to see some peak."""
    mapped = adapted.map.warp(z.reshape(*z.shape[:2], CHUNKS, -1), adapted.box)
    even, volume = integrand.place(z.reshape(len(z), -1))
    x = jnp.stack([even, mapped.x.reshape(even.shape)], 1).reshape(len(z), 2, *z.shape[1:])
    weights = jnp.stack([volume, (mapped.jacobians.prod(0) / adapted.shares[adapted.box, None]).ravel()])
    terms = integrand.rows(x) * weights.reshape(x.shape[1:])
    terms = jnp.where(jnp.isfinite(terms), terms, 0)
    sizes = jnp.abs(terms).mean((2, 3)).max(1)
    means = jnp.nan_to_num(terms.mean(-1) / sizes[:, None, None])
    errors = standard_error(means.T)
    disagree = jnp.abs(jnp.diff(means.mean(-1))[:, 0]) > 5 * errors.sum(0) + 1e-5
    peaks = adapted.peaks
    tall = peaks.heights - jax.nn.logsumexp(jnp.log(sizes / volume[0]) - peaks.log_units)
    rare = jnp.minimum(jnp.log(2 * peaks.widths / integrand.scale), 0).sum(0) < -jnp.log(z[0].size / 4)
    # Without a map the error falls faster than on this small trial.
    return (
        (errors[0].sum() > 1.5 * errors[1].sum())
        | disagree.any()
        | jnp.any(rare & (tall > 1))
        | jnp.isinf(jnp.stack(integrand.limits)).any()
    )
