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
from jaxmc.core.errors import happened, warn, whole_number
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import PyTree, nan_where
from jaxmc.distributions.law import Law, is_distribution
from jaxmc.estimate import Estimate
from jaxmc.independent.cubature import ROUNDS, adapt, stream
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import MAX_SOBOL
from jaxmc.random.noise import Noise, seed

_LEAST_ADAPTIVE = 2**13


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
    law, edges = None, None
    if is_distribution(method):
        law = stopped(Law.of(lambda _: method, (None,), None, "method", Layout.of(integrand.lower)))
        limits = refuse_gradient((integrand.lower, integrand.upper), (integrand.lower, integrand.upper), _NO_LIMITS)
        integrand = dataclasses.replace(integrand, lower=limits[0], upper=limits[1])
    elif method not in ("auto", "plain", "sobol", "vegas"):
        raise ValueError(f"method must be 'auto', 'plain', 'sobol', 'vegas' or a distribution, not {method!r}.")
    sobol = law is None and method != "plain" and (integrand.dimension <= MAX_SOBOL or method == "sobol")
    if sobol and (method == "vegas" or (method == "auto" and budget >= _LEAST_ADAPTIVE)):
        size = power_of_two(min(whole_number("num_points for VEGAS", budget, 1024) // 60, max(64 * room, 256), 2**17))
        edges = adapt(stopped(integrand), key_bits, size, method == "auto")
        budget -= size * (ROUNDS + 2 * (method == "auto"))

    replicates = min(64, budget)
    length = budget // replicates
    if sobol:
        length = min(power_of_two(budget // 16), 2**28)
        replicates = budget // length
    alarm = jump_alarm(_at_one, integrand, lambda: _probes(key_bits, integrand.dimension, integrand.lower.dtype))
    size = min(power_of_two(max(room // replicates, 8)), power_of_two(length))
    estimate = alarmed(stream(integrand, edges, law, key_bits, replicates, length, size, sobol), alarm)
    if law is not None:
        missed = _uncovered(stopped(integrand), law, key_bits)
        if happened(missed):
            raise ValueError(
                "The distribution given as method has no density where the integrand is not zero. Use one that covers "
                "the limits."
            )
        estimate = dataclasses.replace(nan_where(missed, estimate), reliable=estimate.reliable & ~missed)
    if happened(~estimate.reliable):
        warn(
            "This integral is unreliable: the integrand was not finite, or zero at every point, or a few points "
            "dominate it. Narrow the limits around its mass, transform a singularity away, or raise num_points."
        )
    return estimate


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
    return None, integrand.on_cube(u[:, None])


@compiled(quick=True, static=(1, 2))
def _probes(key_bits: jax.Array, dimension: int, dtype: Any) -> jax.Array:
    return Noise.of(key_bits, dimension)["probe"].uniform((MAX_POINTS,), dtype)


@compiled(quick=True)
def _uncovered(integrand: Integrand, law: Law, key_bits: jax.Array) -> jax.Array:
    x = integrand.place(_probes(key_bits, integrand.dimension, integrand.lower.dtype).T)[0].reshape(
        *integrand.lower.shape, -1
    )
    values = integrand.at(x, law.log_prob(x) == -jnp.inf)
    return jnp.array([jnp.any(jnp.abs(y) > 0) for y in jax.tree.leaves(values)]).any()
