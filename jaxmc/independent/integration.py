"""`integrate` and `volume`: checking a call, choosing its method, and dividing its budget."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.jumps import MAX_POINTS, alarmed, jump_alarm
from jaxmc.core.layout import Layout
from jaxmc.core.precision import check_precision
from jaxmc.core.tiles import SECOND_ORDER, Room, power_of_two
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, chains_first, chains_last, nan_where
from jaxmc.distributions.law import Law, is_distribution
from jaxmc.estimate import Advice, Estimate, Terms, reported, standard_error
from jaxmc.independent import cubature
from jaxmc.independent.adaptation import Adapted, Budget, adapt
from jaxmc.independent.channels import CHUNKS, DEFENSIVE
from jaxmc.independent.cubature import Stream
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.points import MAX_SOBOL, random_block
from jaxmc.independent.problem import PILED, is_piled
from jaxmc.random.noise import Noise, seed

_LEAST_ADAPTIVE, _LEAST_FOR_EACH_AXIS = 2**13, 200  # points, with fewer of which adapting would take most of them
_ADVICE = Advice(
    heavy_tail="If it exists, raise num_points with method='auto', or change variables to remove the pole or tail.",
    few_hits="Raise num_points with method='auto', or narrow the limits around the mass.",
    source="Outside jit the call would have raised an error that says why.",
    not_finite="The integrand must be finite inside the limits, and each lower limit no greater than the upper.",
    others=(
        (
            "no_mass",
            "The integrand was zero, or too small for its float type, at every point. Narrow the limits around its "
            "mass, or scale it up.",
        ),
        (
            "cut_off",
            "Much of the integrand's mass lies nearer to a limit, or further out, than the points can reach, so the "
            "integral may not exist. If it does, change variables to remove the pole or tail.",
        ),
        (
            "out_of_range",
            "The integral is nearly too small for its float type, or an axis spans too few floats. Scale it up, "
            "shift the axis towards 0, or turn on jax_enable_x64.",
        ),
        ("piled", PILED),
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
    (scrambled), "vegas" (search for peaks, adapt a map to each, and estimate afresh on Sobol points), a distribution
    to draw x from, or "auto", which tries Sobol points with and without the maps. It is differentiable in `f` and the
    limits. A search that has found `f` zero everywhere goes on, for up to 1.4 `num_points` evaluations more.

    >>> gauss = jaxmc.integrate(key, lambda x: jnp.exp(-x @ x), jnp.full(2, -jnp.inf), jnp.inf, 100_000)
    >>> round(float(gauss.value), 2)
    3.14
    """
    return _integrate(key, Integrand.of(f, lower, upper, args), num_points, method, (f, args))


def _integrate(key: jax.Array, integrand: Integrand, num_points: int, method: Any, given: tuple[Any, Any]) -> Estimate:
    """`given` is the function and its `args` as the user gave them."""
    key_bits, budget = seed(key), whole_number("num_points", num_points, 16)
    device, width = Room.of(integrand), max(integrand.f.width, integrand.dimension)
    room = (2**16 if device.is_cpu else min(device.enough, 2**24)) // width
    law, adapted = None, None
    if is_distribution(method):
        law = stopped(Law.of(lambda _: method, (None,), None, "method", Layout.of(integrand.lower)))
        limits = refuse_gradient((integrand.lower, integrand.upper), (integrand.lower, integrand.upper), _NO_LIMITS)
        integrand = dataclasses.replace(integrand, lower=limits[0], upper=limits[1])
    elif method not in ("auto", "plain", "sobol", "vegas"):
        raise ValueError(f"method must be 'auto', 'plain', 'sobol', 'vegas' or a distribution, not {method!r}.")
    sobol = law is None and method != "plain" and (integrand.dimension <= MAX_SOBOL or method == "sobol")
    least = _LEAST_FOR_EACH_AXIS * integrand.dimension
    if sobol and (method == "vegas" or (method == "auto" and budget >= max(_LEAST_ADAPTIVE, least))):
        whole_number("num_points for VEGAS", budget, max(1024, least))
        sizes = Budget.within(budget, integrand.dimension, min(max(64 * room, 256), 2**16), method == "auto")
        adapted = adapt(stopped(integrand), key_bits, sizes, method == "auto")
        budget = (budget - sizes.cost) * DEFENSIVE // (DEFENSIVE + 1)

    replicates = min(64, budget)
    length = budget // replicates
    if sobol:
        length = min(max(power_of_two(budget // 16), CHUNKS * (adapted is not None)), 2**28)
        replicates = budget // length
    if adapted is not None and not is_traced(adapted.used) and not adapted.used:
        adapted = None  # which spares compiling the maps
    # Whether or not a derivative is taken, so that it is that of the same estimate
    fitting = min(device.most // width, device.tape // (SECOND_ORDER * integrand.f.full_tape or 1)) // replicates
    size = power_of_two(min(max(room // replicates, 8), fitting, length))
    rest = adapted, law, key_bits, Stream(replicates, length, size, sobol)
    terms, flags = cubature.estimate(integrand, *rest)

    def changes_integral(moved: Traced) -> jax.Array:
        other = cubature.estimate(dataclasses.replace(stopped(integrand), f=moved), *rest)[0]
        return _differ(stopped(terms), other)

    points = functools.cache(lambda: _some_points(stopped(integrand), adapted, law, key_bits))
    wrong, piled = check_precision(integrand.f, *given, lambda: (points(),), "integrand", changes_integral), False
    if law is not None:
        uncovered, piled = _faults(stopped(integrand), law, points(), key_bits)
        if happened(uncovered):
            raise ValueError(
                "The distribution given as method has no density where the integrand is not zero. Use one that covers "
                "the limits."
            )
        wrong |= uncovered
    terms = alarmed(nan_where(wrong, terms) if is_traced(wrong) else terms, jump_alarm(_carried, integrand, points))
    return reported(Estimate.of(terms, ~wrong, _ADVICE, **flags, piled=piled))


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
    estimate = _integrate(key, stopped(integrand), num_points, "plain", (inside, args))
    return refuse_gradient(estimate, influence(integrand), _NO_VOLUME)


_NO_LIMITS = "With a distribution as its method, integrate has no derivative in the limits. Use method='auto'."
_NO_VOLUME = (
    "A count of hits has no derivative: it all lies on the boundary. Use jaxmc.integrate, with the boundary as its "
    "limits or with a smooth integrand such as a sigmoid of the distance."
)


@compiled(quick=True)
def _differ(old: Terms, new: Terms) -> jax.Array:
    def differ(a: jax.Array, b: jax.Array, replicates: jax.Array, bias: jax.Array) -> jax.Array:
        return jnp.any(jnp.abs(a - b) > 4 * (standard_error(replicates) + bias))

    return jnp.stack(jax.tree.leaves(jax.tree.map(differ, old.value, new.value, old.replicates, old.bias))).any()


def _carried(integrand: Integrand, still: Integrand, x: jax.Array) -> PyTree:
    return None, integrand.values(integrand.follow(x.reshape(-1, 1), still)[0])


@compiled(quick=True)
def _some_points(integrand: Integrand, adapted: Adapted | None, law: Law | None, key_bits: jax.Array) -> jax.Array:
    """On a leading axis, and spread as those of the estimate are."""
    noise = Noise.of(key_bits, MAX_POINTS)["probe"]
    if law is not None:
        return chains_first(law.draw(noise)[0])
    z = random_block(noise, integrand.dimension, 1, MAX_POINTS, jnp.int32(0), integrand.lower.dtype)[:, 0]
    x = integrand.place(z)[0]
    if adapted is not None:
        mapped = adapted.channels.maps.warp(z.reshape(len(z), 1, CHUNKS, -1), adapted.channels.dealt)
        x = jnp.where(adapted.used, mapped.x.reshape(z.shape), x)
    return x.T.reshape(-1, *integrand.lower.shape)


@compiled(quick=True)
def _faults(integrand: Integrand, law: Law, draws: jax.Array, key_bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether the `law` has no density somewhere that the integrand has, and whether its `draws` are piled."""
    even, draws = chains_last((_some_points(integrand, None, None, key_bits), draws))
    sizes = jnp.nan_to_num(
        jnp.abs(integrand.rows(jnp.stack([even, draws], -2).reshape(integrand.dimension, 2, -1)))
    ).sum(0)
    log_weights = jnp.log(sizes[1]) - law.log_prob(draws)
    return jnp.any((sizes[0] > 0) & (law.log_prob(even) == -jnp.inf)), is_piled(draws, jax.nn.softmax(log_weights))
