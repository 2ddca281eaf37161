"""`integrate` and `volume`: checking a call, choosing its method, and dividing its budget."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import platform
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import PyTree, nan_where
from jaxmc.distributions.law import Law, is_distribution
from jaxmc.estimate import Advice, Estimate, reported
from jaxmc.independent import cubature
from jaxmc.independent.adaptation import Budget, adapt
from jaxmc.independent.channels import CHUNKS, DEFENSIVE
from jaxmc.independent.cubature import Stream
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import MAX_SOBOL, random_block
from jaxmc.random.noise import Noise, seed

_LEAST_ADAPTIVE = 2**13
_ADVICE = Advice(
    heavy_tail="If it exists, raise num_points with method='auto', or change variables to remove the pole or tail.",
    few_hits="Raise num_points with method='auto', or narrow the limits around the mass.",
    source="The distribution given as method does not cover the integrand.",
    not_finite="The integrand must be finite inside the limits, and each lower limit no greater than the upper.",
    others=(
        ("no_mass", "The integrand was zero at every point. Narrow the limits around its mass, or raise num_points."),
        (
            "cut_off",
            "Much of the integrand's mass lies nearer to a limit, or further out, than floats reach, so the integral "
            "may not exist. If it does, change variables to remove the pole or tail.",
        ),
        ("missed", "The integrand has peaks that the points fail. Split the range among them, or raise num_points."),
    ),
)


@standard_numerics()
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
    integrand, key_bits, budget = (
        Integrand.of(f, lower, upper, args),
        seed(key),
        whole_number("num_points", num_points, 16),
    )
    room = (2**16 if platform(integrand) == "cpu" else 2**24) // max(integrand.f.width, integrand.dimension)
    law, adapted = None, None
    if is_distribution(method):
        law = stopped(Law.of(lambda _: method, (None,), None, "method", Layout.of(integrand.lower)))
        limits = refuse_gradient((integrand.lower, integrand.upper), (integrand.lower, integrand.upper), _NO_LIMITS)
        integrand = dataclasses.replace(integrand, lower=limits[0], upper=limits[1])
    elif method not in ("auto", "plain", "sobol", "vegas"):
        raise ValueError(f"method must be 'auto', 'plain', 'sobol', 'vegas' or a distribution, not {method!r}.")
    sobol = law is None and method != "plain" and (integrand.dimension <= MAX_SOBOL or method == "sobol")
    if sobol and (
        method == "vegas" or (method == "auto" and budget >= max(_LEAST_ADAPTIVE, 400 * integrand.dimension))
    ):
        whole_number("num_points for VEGAS", budget, max(1024, 100 * integrand.dimension))
        sizes = Budget.within(budget, integrand.dimension, min(max(64 * room, 256), 2**16))
        adapted = adapt(stopped(integrand), key_bits, sizes, method == "auto")
        budget = (budget - sizes.cost) * DEFENSIVE // (DEFENSIVE + 1)

    replicates = min(64, budget)
    length = budget // replicates
    if sobol:
        length = min(max(power_of_two(budget // 16), CHUNKS * (adapted is not None)), 2**28)
        replicates = budget // length
    alarm = jump_alarm(_at_one, integrand, lambda: _probes(key_bits, integrand.dimension, integrand.lower.dtype))
    size = min(power_of_two(max(room // replicates, 8)), power_of_two(length))
    terms, flags = cubature.estimate(integrand, adapted, law, key_bits, Stream(replicates, length, size, sobol))
    missed = False
    if law is not None:
        missed = _uncovered(stopped(integrand), law, key_bits)
        if happened(missed):
            raise ValueError(
                "The distribution given as method has no density where the integrand is not zero. Use one that covers "
                "the limits."
            )
        terms = nan_where(missed, terms)
    return reported(Estimate.of(alarmed(terms, alarm), missed ^ True, _ADVICE, **flags))


@standard_numerics()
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


def _at_one(integrand: Integrand, still: Integrand, u: jax.Array) -> PyTree:
    return None, integrand.at(*integrand.place(u[:, None]))


@compiled(quick=True, static=(1, 2))
def _probes(key_bits: jax.Array, dimension: int, dtype: Any) -> jax.Array:
    return random_block(Noise.of(key_bits, 1)["probe"], dimension, 1, MAX_POINTS, jnp.int32(0), dtype)[:, 0].T


@compiled(quick=True)
def _uncovered(integrand: Integrand, law: Law, key_bits: jax.Array) -> jax.Array:
    x = integrand.place(_probes(key_bits, integrand.dimension, integrand.lower.dtype).T)[0]
    values = integrand.at(x, law.log_prob(x.reshape(*integrand.lower.shape, -1)) == -jnp.inf)
    return jnp.array([jnp.any(jnp.abs(y) > 0) for y in jax.tree.leaves(values)]).any()
