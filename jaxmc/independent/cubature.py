"""The estimate of an integral: streaming points through the integrand, a block at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.core.derivatives import stopped
from jaxmc.core.sums import Sum
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import PyTree, all_per_chain, nan_where
from jaxmc.estimate import Terms
from jaxmc.independent.adaptation import Adapted
from jaxmc.independent.channels import CHUNKS, DEFENSIVE
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.omitted import beyond_points, cut_off, may_be_pole, missed
from jaxmc.independent.points import random_block, sobol_block
from jaxmc.random.noise import Noise

_MOST_OMITTED = 0.003  # of the integral of the absolute value. More than that is too much to extrapolate.
_MOST_AXES = 64  # whose ends are probed, at a cost that grows as their square
_UNDERFLOW = 1024  # times the least float: what may be lost, since each block of points can lose that float
_REMOTE = 100.0  # times the extent of the mass


class Stream(NamedTuple):
    """`replicates` of `length` points each, taken `size` at a time."""

    replicates: int
    length: int
    size: int
    sobol: bool


class _Totals(NamedTuple):
    means: jax.Array  # (entry..., replicate)
    parts: jax.Array  # (entry..., replicate, chunk)
    size: jax.Array  # the integral of the absolute value


@compiled(static=(4,))
def estimate(integrand: Integrand, adapted: Adapted | None, law: Any, key_bits: jax.Array, stream: Stream) -> Any:
    """Its `Terms`, and for each leaf the flags of the problems that they do not show."""
    noise = Noise.of(key_bits, stream.replicates * stream.size)["estimate"]
    structure, count = jax.tree.structure(integrand.f.output), stream.replicates * stream.length
    if adapted is None:
        totals = _total(noise, integrand, stream, functools.partial(_unadapted, noise, integrand, law))
        omitted = {}
        if law is None and integrand.dimension <= _MOST_AXES:
            omitted["heavy_tail"] = jax.tree.leaves(beyond_points(integrand, count))
    else:
        fewer = stream._replace(length=stream.length // DEFENSIVE, size=min(stream.size, stream.length // DEFENSIVE))
        totals = _total(noise, integrand, stream, functools.partial(_through_maps, integrand, adapted))
        others = _total(noise["defensive"], integrand, fewer, functools.partial(_beside_maps, integrand, adapted), 1)
        totals = [
            _Totals(a.means + b.means, jnp.concatenate([a.parts, b.parts], -1), a.size + b.size)
            for a, b in zip(totals, others, strict=True)
        ]
        omitted = {
            "cut_off": jax.tree.leaves(cut_off(integrand, adapted)),
            "missed": jax.tree.leaves(missed(integrand, adapted, count)),
        }
    omitted["out_of_range"] = [total.size * _rounded_off(integrand, total.size) for total in totals]

    def terms(total: _Totals, *omitted: jax.Array) -> list[jax.Array]:
        means = jnp.moveaxis(total.means, -1, 0)
        rounding = jnp.finfo(means.dtype).eps * (1 if adapted is None else jnp.where(adapted.used, 4, 1)) * total.size
        parts = jnp.moveaxis(total.parts, (-1, -2), (0, 1)) / stream.replicates
        # Twice what is omitted, since that is itself a rough figure, and for a derivative too low.
        results = [means[0] + jnp.mean(means - means[0], 0), means, parts, rounding + 2 * sum(omitted)]
        return nan_where(~jnp.all(integrand.lower <= integrand.upper), results)

    results = list(map(terms, totals, *omitted.values()))
    flags = {
        name: [jnp.any(x / _MOST_OMITTED > total.size) for x, total in zip(masses, totals, strict=True)]
        for name, masses in omitted.items()
    }
    flags["no_mass"] = [varies & ~total.size.any() for total, varies in zip(totals, integrand.f.varying, strict=True)]
    fields = (structure.unflatten(x[i] for x in results) for i in range(4))
    return Terms(*fields), {name: jnp.stack(flag) for name, flag in flags.items()}


def _rounded_off(integrand: Integrand, size: jax.Array) -> jax.Array:
    """The share of an integral that may be lost to underflow, to rounded limits, or to an axis of too few floats."""
    (lower, upper), size = stopped((integrand.limits, size))
    steps = jnp.finfo(lower.dtype).eps * jnp.maximum(jnp.abs(lower), jnp.abs(upper)) / (upper - lower)
    underflow = jnp.where(size > 0, _UNDERFLOW * jnp.finfo(size.dtype).tiny / size, 0)
    return (underflow + integrand.rounded + jnp.sum(jnp.where(jnp.isfinite(steps), steps, 0) ** 2)).astype(size.dtype)


def _total(
    noise: Noise, integrand: Integrand, stream: Stream, terms: Callable[..., PyTree], chunks: int = CHUNKS
) -> list[_Totals]:
    """Of each leaf of `terms(block, z, chunk, weight)`, for points shaped `(dimension, replicate, chunk, point)`."""
    (replicates, length, size, sobol), dimension, dtype = stream, integrand.dimension, integrand.lower.dtype
    draw = functools.partial(sobol_block, length=length) if sobol else random_block
    chunks = min(chunks, power_of_two(length))
    run = power_of_two(length) // chunks
    shape = replicates, max(size // run, 1), min(size, run)
    # Each replicate is bent a little differently. Otherwise all would cross a step in the same cell, and could agree
    # by luck on which side of it their points fall.
    most = min(16 / length, 0.25 / dimension) if sobol else 0
    bend = most * (2 * noise["bend"].resized(replicates).uniform((dimension,), dtype) - 1)

    @jax.checkpoint
    def sums(block: jax.Array, chunk: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        z = draw(noise, dimension, replicates, size, block, dtype)
        weight = jnp.prod(1 + bend[..., None] * jnp.sign(z) * (1 - 2 * jnp.abs(z)), 0)
        weight *= jnp.arange(size) < jnp.where(block == length // size, length % size, size)
        z += bend[..., None] * jnp.abs(z) * (1 - jnp.abs(z))
        values = terms(block, z.reshape(dimension, *shape), chunk, weight.reshape(shape))
        return [(y.sum(-1) / float(length), jnp.abs(y).sum(-1) / float(length)) for y in jax.tree.leaves(values)]

    def add(carry: Any, _: None) -> Any:
        block, totals = carry
        chunk = (block * shape[1] + jnp.arange(shape[1], dtype=jnp.int32)) // max(run // size, 1) % chunks
        totals = [
            (
                total.add(y.sum(-1)),
                parts.at[..., chunk].add(y, unique_indices=True),
                absolute + sizes.sum((-2, -1)) / replicates,
            )
            for (total, parts, absolute), (y, sizes) in zip(totals, sums(block, chunk), strict=True)
        ]
        return (block + 1, totals), None

    zeros = [jnp.zeros((*y.shape, replicates, chunks), y.dtype) for y in jax.tree.leaves(integrand.f.output)]
    carry = jnp.int32(0), [(Sum.zeros_like(x[..., 0]), x, x[..., 0, 0]) for x in zeros]
    return [_Totals(x[0].total, *x[1:]) for x in jax.lax.scan(add, carry, length=-(-length // size))[0][1]]


def _unadapted(
    noise: Noise, integrand: Integrand, law: Any, block: Any, z: jax.Array, _: Any, weight: jax.Array
) -> PyTree:
    if law is None:
        x, jacobian = _evenly(integrand, z)
    else:
        (lower, upper), (x, sound) = integrand.limits, law.draw(noise.at(block))
        density, x = law.log_prob(x), x.reshape(len(z), -1)
        inside = all_per_chain((x >= lower) & (x <= upper))
        jacobian = jnp.where(sound, jnp.where(inside, jnp.exp(-density), 0), jnp.nan)
        x = jnp.where(inside, x, integrand.place(jnp.full_like(lower, 0.4))[0])
    return integrand.at(x.reshape(z.shape), weight * jacobian.reshape(weight.shape))


def _through_maps(
    integrand: Integrand, adapted: Adapted, _: Any, z: jax.Array, chunk: jax.Array, weight: jax.Array
) -> PyTree:
    still, channels = stopped(integrand), adapted.channels

    def mapped() -> tuple[jax.Array, jax.Array]:
        points, jacobian = channels.adapted(still, z, channels.dealt[chunk])
        return points.x, jacobian

    x, jacobian = jax.lax.cond(adapted.used, mapped, lambda: _evenly(still, z))
    return _terms(integrand, adapted, x, weight * jacobian)


def _beside_maps(integrand: Integrand, adapted: Adapted, _: Any, z: jax.Array, __: Any, weight: jax.Array) -> PyTree:
    still = stopped(integrand)
    x, jacobian = _evenly(still, z)
    return _terms(
        integrand,
        adapted,
        x,
        jnp.nan_to_num(adapted.used * weight * jacobian * adapted.channels.unadapted_claim(still, x)),
    )


def _evenly(integrand: Integrand, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, jacobian = integrand.place(z.reshape(len(z), -1))
    x += stopped(jnp.clip(x, *stopped(integrand).reach) - x)
    return x.reshape(z.shape), jacobian.reshape(z.shape[1:])


def _terms(integrand: Integrand, adapted: Adapted, x: jax.Array, weight: jax.Array) -> PyTree:
    """`weight` times the integrand, but 0 for an overflow beyond all mass, as of x^4 exp(-x), or right on a pole."""
    still, maps, (low, high) = stopped(integrand), adapted.channels.maps, adapted.core[..., None, None]
    beyond, values = (jnp.maximum(low - x, x - high) / (high - low)).max(0), still.values(x)
    # A pole is infinite on one float, and an overflow on its neighbours too. Each axis moves by a different number.
    nudges = 1 - jnp.finfo(x.dtype).eps * (2 + jnp.arange(len(x), dtype=x.dtype) % 7)[:, None, None, None]
    has_inf = jnp.array([jnp.any(jnp.isinf(y) & ~(beyond > 0)) for y in jax.tree.leaves(values)]).any()
    beside = jax.lax.cond(
        has_inf & may_be_pole(still, maps.centres, maps.widths).any(), lambda: still.values(x * nudges), lambda: values
    )

    def is_kept(y: jax.Array, neighbour: jax.Array) -> jax.Array:
        return (weight != 0) & (jnp.isfinite(y * weight) | ~((beyond > 0) | (jnp.isinf(y) & jnp.isfinite(neighbour))))

    kept = jax.tree.map(is_kept, values, beside)
    terms = jax.tree.map(lambda y, keep: jnp.where(keep, y * weight, 0).astype(y.dtype), values, kept)
    # Derivatives come from a second evaluation, which keeps away from the places where they would be NaN.
    all_kept, any_term = (
        jnp.concatenate([y.reshape(-1, *weight.shape) for y in jax.tree.leaves(tree)]) for tree in (kept, terms)
    )
    sound = all_kept.all(0) & (any_term.any(0) | ~(beyond > _REMOTE))
    moving = integrand.moving(jnp.where(sound, x, adapted.typical[..., None, None]), jnp.where(sound, weight, 0))
    return jax.tree.map(jnp.add, terms, moving)
