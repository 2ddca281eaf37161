"""The compiled passes of an integral: adapting a map to the integrand, and streaming points through it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.averages import any_heavy
from jaxmc.core.derivatives import stopped
from jaxmc.core.sums import Sum
from jaxmc.core.tree import PyTree, all_per_chain, nan_where
from jaxmc.estimate import Estimate, standard_errors
from jaxmc.independent import vegas
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import random_block, sobol_block
from jaxmc.random.noise import Noise

ROUNDS = 12  # of adaptation


def _mapped(integrand: Integrand, edges: jax.Array | None, u: jax.Array) -> PyTree:
    u = u.reshape(len(u), -1)
    if edges is None:
        return integrand.on_cube(u)
    return integrand.on_cube(
        *jax.lax.cond(edges[0, 1] > 0, vegas.warp, lambda _, u: (u, jnp.ones_like(u[0])), edges, u)
    )


@compiled(static=(2, 3))
def adapt(integrand: Integrand, key_bits: jax.Array, size: int, compare: bool) -> jax.Array:
    """The edges of a VEGAS map, or if asked to `compare`, zeros, for no map, where that does as well."""
    noise, dimension, dtype = Noise.of(key_bits, 1)["adapt"], integrand.dimension, integrand.lower.dtype
    even = vegas.even_edges(dimension, min(max(size // 32, 8), 256), dtype)

    def points(turn: jax.Array, replicates: int) -> jax.Array:
        return sobol_block(
            noise.at(turn), dimension, replicates, size // replicates, jnp.int32(0), dtype, size // replicates
        )

    def improve(turn: jax.Array, edges: jax.Array) -> jax.Array:
        u = points(turn, 1)[:, 0]
        return vegas.refine(edges, vegas.importance(edges, u, _mapped(integrand, edges, u)), 0.03 * 0.7**turn)

    def trial(edges: jax.Array) -> jax.Array:
        terms = jax.tree.leaves(_mapped(integrand, edges, points(jnp.int32(ROUNDS), 8)))
        means = jnp.concatenate([x.reshape(-1, 8, size // 8) for x in terms])
        return jnp.nan_to_num(standard_errors(means.mean(-1).T) / jnp.abs(means).mean((1, 2)), nan=1).sum()

    edges = jax.lax.fori_loop(0, ROUNDS, improve, even)
    if not compare:
        return edges
    # Without the map's kinks, the error falls faster than on this small trial.
    plain, adapted = jax.lax.map(trial, jnp.stack([even, edges]))
    return jnp.where(plain < 1.5 * adapted, 0, edges)


@compiled(static=(4, 5, 6, 7))
def stream(
    integrand: Integrand,
    edges: Any,
    law: Any,
    key_bits: jax.Array,
    replicates: int,
    length: int,
    size: int,
    sobol: bool,
) -> Estimate:
    """From `replicates` of `length` points each, `size` at a time."""
    noise = Noise.of(key_bits, replicates * size)["estimate"]
    draw = functools.partial(sobol_block, length=length) if sobol else random_block

    @jax.checkpoint
    def terms(block: jax.Array) -> PyTree:
        if law is None:
            values = _mapped(
                integrand, edges, draw(noise, integrand.dimension, replicates, size, block, integrand.lower.dtype)
            )
        else:
            x, sound = law.draw(noise.at(block))
            inside = all_per_chain((x >= integrand.lower[..., None]) & (x <= integrand.upper[..., None]))
            weight = jnp.where(sound, jnp.where(inside, jnp.exp(-law.log_prob(x)), 0), jnp.nan)
            values = integrand.at(jnp.where(inside, x, integrand.centre[..., None]), weight)
        counted = jnp.arange(size) < jnp.where(block == length // size, length % size, size)
        return jax.tree.map(lambda y: jnp.where(counted, y.reshape(*y.shape[:-1], replicates, size), 0), values)

    def add(carry: Any, _: None) -> Any:
        block, sums, largest = carry
        values = jax.tree.leaves(terms(block))
        sums = [total.add(jnp.sum(y / float(length), -1)) for total, y in zip(sums, values, strict=True)]
        return (
            block + 1,
            sums,
            [jnp.maximum(a, jnp.abs(stopped(y))) for a, y in zip(largest, values, strict=True)],
        ), None

    leaves, structure = jax.tree.flatten(integrand.f.output)
    zeros = [jnp.zeros((*leaf.shape, replicates, size), leaf.dtype) for leaf in leaves]
    carry = jnp.int32(0), [Sum.zeros_like(x[..., 0]) for x in zeros], zeros
    _, sums, largest = jax.lax.scan(add, carry, length=-(-length // size))[0]
    parts = [jnp.moveaxis(total.total, -1, 0) for total in sums]
    value = [x[0] + jnp.mean(x - x[0], 0) for x in parts]
    finite = jnp.array([jnp.isfinite(x).all() for x in value]).all()
    reliable = finite & jnp.array([x.any() for x in largest]).any() & ~any_heavy(largest, largest, 0.5, 2)

    def error(parts: jax.Array, value: jax.Array, largest: jax.Array) -> jax.Array:
        """Sobol replicates can agree beyond their float type, or across a step by luck, to within one point's term."""
        spread, rounding = standard_errors(parts), jnp.finfo(value.dtype).eps * jnp.abs(value)
        top = largest.max((-2, -1))
        one_point = jnp.where(top > 1.00001 * jnp.abs(value), top, 0) / float(replicates * length)
        return jnp.hypot(jnp.where(spread == 0, one_point, spread), rounding)

    stderr = list(map(error, *stopped((parts, value, largest))))
    broken = ~jnp.all(integrand.lower <= integrand.upper)
    value, stderr, parts = (structure.unflatten(nan_where(broken, x)) for x in (value, stderr, parts))
    return Estimate(value, stderr, parts, reliable & ~broken)
