"""Monte Carlo integration over a box, with the points streamed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.averages import any_heavy
from jaxmc.core.compiled import compiled, platform
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import happened, warn, whole_number
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.noise import Noise, seed
from jaxmc.core.sums import Sum
from jaxmc.core.tree import PyTree, all_per_chain, poison
from jaxmc.distributions.law import Law, is_distribution
from jaxmc.estimate import Estimate, standard_errors
from jaxmc.independent import vegas
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import MAX_SOBOL, random_block, sobol_block

_ROUNDS, _LEAST_ADAPTIVE = 12, 2**13


def integrate(
    key: jax.Array,
    f: Callable[..., PyTree],
    lower: Any,
    upper: Any,
    num_points: int,
    *,
    method: Any = "auto",
    args: tuple[Any, ...] = (),
) -> Estimate:
    """The integral of `f(x, *args)` from `lower` to `upper`, by at most `num_points` evaluations.

    x has the shape of the limits, which may be infinite, and `f` may return any pytree. `method` is "plain", "sobol"
    (scrambled), "vegas" (adapt a map, freeze it, and estimate afresh on Sobol points), a distribution to draw x from,
    or "auto", which tries Sobol points with and without the map. It is differentiable in `f` and the limits.

    >>> gauss = jaxmc.integrate(key, lambda x: jnp.exp(-x @ x), jnp.full(2, -jnp.inf), jnp.inf, 100_000)
    >>> round(float(gauss.value), 2)
    3.14
    """
    integrand, words, budget = (
        Integrand.of(f, lower, upper, args),
        seed(key),
        whole_number("num_points", num_points, 16),
    )
    room = (2**16 if platform(integrand) == "cpu" else 2**24) // max(integrand.f.width, integrand.dimension)
    law, edges = None, None
    if is_distribution(method):
        law = stopped(Law.of(lambda _: method, (None,), None, "method", Layout.of(integrand.lower)))
        limits = refuse_gradient((integrand.lower, integrand.upper), (integrand.lower, integrand.upper), _NO_LIMITS)
        integrand = dataclasses.replace(integrand, lower=limits[0], upper=limits[1])
    elif method not in ("auto", "plain", "sobol", "vegas"):
        raise ValueError(f"method must be 'auto', 'plain', 'sobol', 'vegas' or a distribution, not {method!r}.")
    sobol = law is None and method != "plain" and (integrand.dimension <= MAX_SOBOL or method == "sobol")
    if sobol and (method == "vegas" or (method == "auto" and budget >= _LEAST_ADAPTIVE)):
        size = _power_of_two(min(whole_number("num_points for VEGAS", budget, 1024) // 60, max(64 * room, 256), 2**17))
        edges = _adapt(stopped(integrand), words, size, method == "auto")
        budget -= size * (_ROUNDS + 2 * (method == "auto"))

    replicates = min(64, budget)
    length = budget // replicates
    if sobol:
        length = min(_power_of_two(budget // 16), 2**28)
        replicates = budget // length
    alarm = jump_alarm(_at_one, integrand, lambda: _probes(words, integrand.dimension, integrand.lower.dtype))
    size = min(_power_of_two(max(room // replicates, 8)), _power_of_two(length))
    estimate = alarmed(_estimate(integrand, edges, law, words, replicates, length, size, sobol), alarm)
    if law is not None:
        missed = _uncovered(stopped(integrand), law, words)
        if happened(missed):
            raise ValueError(
                "The distribution given as method has no density where the integrand is not zero. Use one that covers "
                "the limits."
            )
        estimate = dataclasses.replace(poison(missed, estimate), reliable=estimate.reliable & ~missed)
    if happened(~estimate.reliable):
        warn(
            "This integral is unreliable: the integrand was not finite, or zero at every point, or a few points "
            "dominate it. Narrow the limits around its mass, transform a singularity away, or raise num_points."
        )
    return estimate


def volume(
    key: jax.Array, inside: Callable[..., Any], lower: Any, upper: Any, num_points: int, *, args: tuple[Any, ...] = ()
) -> Estimate:
    """The volume of the part of a finite box where `inside(x, *args)` is true: the box's, times the share of hits.

    >>> round(float(jaxmc.volume(key, lambda x: x @ x < 1, -jnp.ones(2), 1.0, 1_000_000).value), 1)
    3.1
    """

    def hit(x: jax.Array, *args: Any) -> jax.Array:
        answer = jnp.asarray(inside(x, *args))
        if answer.shape or answer.dtype != bool:
            raise TypeError(
                f"inside must return one boolean, not {answer.dtype} of shape {answer.shape}. Is a jnp.all missing?"
            )
        return answer

    integrand = Integrand.of(hit, lower, upper, args)
    if happened(jnp.isinf(integrand.upper - integrand.lower)):
        raise ValueError("volume needs a finite box.")
    still = stopped(integrand)
    return refuse_gradient(
        integrate(key, still.f, still.lower, still.upper, num_points, method="plain"), influence(integrand), _NO_VOLUME
    )


_NO_LIMITS = "With a distribution as its method, integrate has no derivative in the limits. Use method='auto'."
_NO_VOLUME = (
    "A count of hits has no derivative: it all lies on the boundary. Use jaxmc.integrate, with the boundary as its "
    "limits or with a smooth integrand such as a sigmoid of the distance."
)


def _power_of_two(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _at_one(integrand: Integrand, still: Integrand, u: jax.Array) -> PyTree:
    return None, integrand.on_cube(u[:, None])


@compiled(brief=True, static=(1, 2))
def _probes(words: jax.Array, dimension: int, dtype: Any) -> jax.Array:
    return Noise.of(words, dimension)["probe"].uniform((MAX_POINTS,), dtype)


@compiled(brief=True)
def _uncovered(integrand: Integrand, law: Law, words: jax.Array) -> jax.Array:
    x = integrand.place(_probes(words, integrand.dimension, integrand.lower.dtype).T)[0].reshape(
        *integrand.lower.shape, -1
    )
    values = integrand.at(x, law.log_prob(x) == -jnp.inf)
    return jnp.array([jnp.any(jnp.abs(y) > 0) for y in jax.tree.leaves(values)]).any()


def _mapped(integrand: Integrand, edges: jax.Array | None, u: jax.Array) -> PyTree:
    u = u.reshape(len(u), -1)
    if edges is None:
        return integrand.on_cube(u)
    return integrand.on_cube(
        *jax.lax.cond(edges[0, 1] > 0, vegas.warp, lambda _, u: (u, jnp.ones_like(u[0])), edges, u)
    )


@compiled(static=(2, 3))
def _adapt(integrand: Integrand, words: jax.Array, size: int, compare: bool) -> jax.Array:
    """The edges of a VEGAS map, or if asked to `compare`, zeros, for no map, where that does as well."""
    noise, dimension, dtype = Noise.of(words, 1)["adapt"], integrand.dimension, integrand.lower.dtype
    even = vegas.even_edges(dimension, min(max(size // 32, 8), 256), dtype)

    def points(turn: jax.Array, replicates: int) -> jax.Array:
        return sobol_block(
            noise.at(turn), dimension, replicates, size // replicates, jnp.int32(0), dtype, size // replicates
        )

    def improve(turn: jax.Array, edges: jax.Array) -> jax.Array:
        u = points(turn, 1)[:, 0]
        return vegas.refine(edges, vegas.importance(edges, u, _mapped(integrand, edges, u)), 0.03 * 0.7**turn)

    def trial(edges: jax.Array) -> jax.Array:
        terms = jax.tree.leaves(_mapped(integrand, edges, points(jnp.int32(_ROUNDS), 8)))
        means = jnp.concatenate([x.reshape(-1, 8, size // 8) for x in terms])
        return jnp.nan_to_num(standard_errors(means.mean(-1).T) / jnp.abs(means).mean((1, 2)), nan=1).sum()

    edges = jax.lax.fori_loop(0, _ROUNDS, improve, even)
    if not compare:
        return edges
    # Without the map's kinks, the error falls faster than on this small trial.
    plain, adapted = jax.lax.map(trial, jnp.stack([even, edges]))
    return jnp.where(plain < 1.5 * adapted, 0, edges)


@compiled(static=(4, 5, 6, 7))
def _estimate(
    integrand: Integrand, edges: Any, law: Any, words: jax.Array, replicates: int, length: int, size: int, sobol: bool
) -> Estimate:
    noise = Noise.of(words, replicates * size)["estimate"]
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
    value, stderr, parts = (structure.unflatten(poison(broken, x)) for x in (value, stderr, parts))
    return Estimate(value, stderr, parts, reliable & ~broken)
