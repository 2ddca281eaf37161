"""The Polya-Gamma distribution of Polson, Scott and Windle (2013).

This file works with J = 4 PG(b, 2 z). At z = 0 its Laplace transform is cosh(sqrt(2 s))^-b, and z tilts its density by
exp(-z^2 x / 2). It is the sum over k = 1, 2, ... of Gamma(b) draws with rates (pi^2 (k - 1/2)^2 + z^2) / 2.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import platform
from jaxmc.core.derivatives import refuse_gradient
from jaxmc.core.tree import only_if, pytree
from jaxmc.distributions.base import Distribution, supported
from jaxmc.distributions.special import LOG_ROOT_TWO_PI
from jaxmc.distributions.standard_gamma import marsaglia_tsang
from jaxmc.random.noise import Noise

_FIRST_RATE = math.pi**2 / 8
_EXACT = 8  # the count at which the exact method, whose time grows with it, takes about twice that of a sum of gammas
_GAMMAS = 8  # in that sum
_STEEP = 11  # the z beyond which an inverse Gaussian is closer than that sum. Here both have the mean right to 1e-9.
_MOST_JUMPS = 64  # a Poisson number with mean `_EXACT` is larger once in 1e35 times
_USUAL_JUMPS = 12  # at a count of 1 there are more once in 1e10 times
_HAT = 1.29  # the maximum of `_jump_ratio` is 1.2792
_NO_GRADIENT = (
    "A PolyaGamma draw has no pathwise derivative. Average over it with the `expectation` of jaxmc.importance_sample "
    "or jaxmc.sample, which is differentiable, or put jax.lax.stop_gradient on its parameters."
)


@pytree
class PolyaGamma(Distribution):
    """PG(`count`, `tilt`), with mean count tanh(tilt / 2) / (2 tilt). Given it, a logistic likelihood is Gaussian.

    For any real `count` up to 8, draws are exact. Beyond that they take constant time, and the CDF is right to 1e-6
    for counts up to 1e6. A count of 0 gives 0. `log_prob` is right to a few times `count` rounding errors. It can be
    differentiated, and draws cannot.

    >>> round(float(dist.PolyaGamma(1.0, 0.0).sample(key, 50_000).mean()), 2)
    0.25
    """

    count: Any
    tilt: Any = 0.0
    requirement = "a finite count that is not negative, and a finite tilt"

    @staticmethod
    def valid(count: jax.Array, tilt: jax.Array) -> jax.Array:
        return (count >= 0) & jnp.isfinite(count) & jnp.isfinite(tilt)

    @staticmethod
    def draw(noise: Noise, count: jax.Array, tilt: jax.Array) -> jax.Array:
        b, z = jax.lax.stop_gradient((count, jnp.abs(tilt) / 2))
        exact, summed = b <= _EXACT, (b > _EXACT) & (z < _STEEP) & PolyaGamma.valid(b, z)
        root = jnp.where(exact, jnp.hypot(z, math.pi / 2), z)
        x = _inverse_gaussian(noise["base"], b, root) + _jumps(noise["jumps"], jnp.where(exact, b, 0), root)
        x = only_if(summed.any(), lambda x: jnp.where(summed, _sum_of_gammas(noise["sum"], b, z, summed), x), x)
        x = jnp.where(b == 0, 0, jnp.maximum(x / 4, 16 * jnp.finfo(x.dtype).tiny))
        return refuse_gradient(x, (count, tilt), _NO_GRADIENT)

    @staticmethod
    def density(x: jax.Array, count: jax.Array, tilt: jax.Array) -> jax.Array:
        b, z = jnp.where(count == 0, 1, count), jnp.abs(tilt) / 2

        def inside(x: jax.Array) -> jax.Array:
            inverse_gaussian = jnp.log(b) - 1.5 * jnp.log(x) - LOG_ROOT_TWO_PI - (b / x - z) * (b - z * x) / 2
            return inverse_gaussian + b * jnp.log1p(jnp.exp(-2 * z)) + _log_series(x, b) + math.log(4)

        density = supported((x > 0) & (4 * x < jnp.inf) & (count != 0), 4 * x, 1, inside)
        return jnp.where((count == 0) & (x == 0), 0, density)


def _inverse_gaussian(noise: Noise, b: jax.Array, root: jax.Array) -> jax.Array:
    """With mean b / root and shape b^2 (Michael, Schucany and Haas 1976)."""
    normal, u = noise.normal_and_uniform(b.shape[:-1], b.dtype)
    y = normal**2 / (2 * b * root)
    ratio = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
    return b / root * jnp.where(u * (1 + ratio) < 1, ratio, 1 / ratio)


def _jumps(noise: Noise, b: jax.Array, root: jax.Array) -> jax.Array:
    """What J has beyond that inverse Gaussian, for root^2 = z^2 + pi^2 / 4.

    Their Levy densities differ by b pi^2 / 8 (2 pi x)^(-1/2) exp(-root^2 x / 2) `_jump_ratio`(x), which is positive and
    has a finite integral. So this is the sum of a Poisson process, drawn by thinning one of scaled chi-squares.
    """
    level = jnp.exp(-_HAT * _FIRST_RATE * b / root)

    def arrival(turn: Any) -> jax.Array:
        return noise["arrival"].at(turn).uniform(b.shape[:-1], b.dtype)

    def add(state: Any) -> Any:
        turn, running, total = state  # there is another point while the running product of uniforms is above `level`
        normal, u = noise.at(turn).normal_and_uniform(b.shape[:-1], b.dtype)
        x = (normal / root) ** 2
        kept = (running > level) & (_HAT * u < _jump_ratio(x))
        return turn + 1, running * arrival(turn + 1), total + jnp.where(kept, x, 0)

    first = arrival(0)
    start = jnp.int32(0), first, jnp.zeros_like(first)
    if platform() != "cpu":  # the host need not wait for a loop of known length
        start = jax.lax.fori_loop(0, _USUAL_JUMPS, lambda _, state: add(state), start)
    return jax.lax.while_loop(lambda state: (state[0] < _MOST_JUMPS) & jnp.any(state[1] > level), add, start)[2]


def _jump_ratio(x: jax.Array) -> jax.Array:
    """(theta(x) e^t - 1) / t, where t = pi^2 x / 8 and theta(x) is the sum over all integers of (-1)^n exp(-2 n^2 / x).

    Above 0.8 it takes Jacobi's transformation of theta. On either side, the first term left out is under 1e-17.
    """
    small, t = x < 0.8, _FIRST_RATE * x
    q, growth = jnp.exp(jnp.where(small, -2 / x, -8 * t)), jnp.expm1(t)
    near = growth - 2 * (q - q**4 + q**9) * (1 + growth)
    return jnp.where(small, near, jnp.sqrt(2 * math.pi * x) * (1 + q + q**3) - 1) / t


def _sum_of_gammas(noise: Noise, b: jax.Array, z: jax.Array, wanted: jax.Array) -> jax.Array:
    terms = jnp.asarray(_quadrature(), b.dtype)

    def add(k: jax.Array, total: jax.Array) -> jax.Array:
        weight, rate = terms[k]
        return total + marsaglia_tsang(noise.at(k), weight * b, wanted) / (rate + z**2 / 2)

    return jax.lax.fori_loop(0, _GAMMAS, add, jnp.zeros((*b.shape[:-1], noise.num_chains), b.dtype))


@functools.cache
def _quadrature() -> np.ndarray:
    """Rows (weight, rate) of gammas with shapes weight * b, whose sum has the first 16 cumulants of J at z = 0.

    The mean of J is b tanh(z) / z. These are the partial fractions weight / (rate + z^2 / 2) of a convergent of
    Lambert's continued fraction for it, from the eigenvectors of its Jacobi matrix (Golub and Welsch 1969).
    """
    nodes, vectors = np.linalg.eigh(np.diag((4.0 * np.arange(1, 2 * _GAMMAS) ** 2 - 1) ** -0.5, -1))
    return np.stack([(vectors[0] / nodes) ** 2, 0.5 / nodes**2], -1)[_GAMMAS:]


@jax.custom_jvp
def _log_series(x: jax.Array, b: jax.Array) -> jax.Array:
    """The log of J's density at z = 0 over the first term of its series, 2^b b (2 pi x^3)^(-1/2) exp(-b^2 / 2x)."""
    return jax.lax.cond(jnp.all(b == 1), _for_one_trial, _by_inversion, x, b)


_log_series.defjvp(standard_numerics()(lambda primals, tangents: jax.jvp(_by_inversion, primals, tangents)))


def _for_one_trial(x: jax.Array, b: jax.Array) -> jax.Array:
    """`_log_series` at b = 1, by the two series of Devroye (2009). The first term left out is under 1e-15."""
    small = x < 2 / math.pi
    q = jnp.exp(jnp.where(small, -4 / x, -(math.pi**2) * x))
    first = jnp.where(small, 0, 1.5 * jnp.log(math.pi / 2 * x) - _FIRST_RATE * x + 0.5 / x)
    return jnp.broadcast_arrays(first + jnp.log1p(5 * q**3 - 3 * q), b)[0]


def _by_inversion(x: jax.Array, b: jax.Array) -> jax.Array:
    """`_log_series` for any b.

    The series alternates, and cancels hopelessly unless x is small. So this inverts the Laplace transform of x f(x),
    b tanh(w) / (w cosh(w)^b) at s = w^2 / 2, by the midpoint rule on a parabola through its saddle point (Weideman and
    Trefethen 2007). The parabola is w^2 = u^2 - pi^2 / 4 with Re u fixed, and every pole has Re u = 0.
    """
    alone = (b + 1) / x > 30  # the second term is (b + 2) exp(-2 (b + 1) / x) of the first
    x = jnp.where(alone, b + 1, x)
    unit = jax.lax.stop_gradient(jax.lax.rsqrt(x))  # the integrand falls like a normal density with about this sd
    centre = jnp.maximum(_saddle(jax.lax.stop_gradient(b / x)), 2.5 * unit)
    step, count = (0.3, 30) if x.dtype == jnp.float64 else (0.6, 10)  # for an error below rounding

    def add(state: Any, t: jax.Array) -> Any:
        u = jax.lax.complex(centre, t * unit)
        w = jnp.sqrt(u**2 - math.pi**2 / 4)
        q = -jnp.expm1(-2 * u**2 / (w + 0.5j * math.pi))  # 1 + exp(-2 w), without cancellation at the first pole
        exponent = x * (w - b / x) ** 2 / 2 - b * jnp.log(q)
        largest = jax.lax.stop_gradient(jnp.maximum(state[0], exponent.real))
        term = jnp.exp(exponent - largest) * ((2 - q) / q * u / w)
        return (largest, state[1] * jnp.exp(state[0] - largest) + term.real), None

    start = jnp.full_like(x, -jnp.inf), jnp.zeros_like(x)
    largest, total = jax.lax.scan(add, start, step * (jnp.arange(count, dtype=x.dtype) + 0.5))[0]
    return jnp.where(alone, 0, largest + jnp.log(jnp.abs(total) * step * math.sqrt(2 / math.pi)))


def _saddle(ratio: jax.Array) -> jax.Array:
    """The u at which w / tanh(w) = `ratio`, by Newton's method on the partial fractions."""
    weights, rates = _quadrature().T.tolist()

    def improve(_: Any, s: jax.Array) -> jax.Array:  # s = u^2 / 2
        shares = [(weight, s / (s + (rate - min(rates)))) for weight, rate in zip(weights, rates, strict=True)]
        mean, variance = (sum(weight * share**power for weight, share in shares) for power in (1, 2))
        return s + (ratio * mean - s) * mean / variance

    s = jax.lax.fori_loop(0, 4, improve, ratio + ratio**2 / 2)
    return jnp.where(ratio < _STEEP, jnp.sqrt(jnp.fmax(2 * s, 0)), jnp.hypot(ratio, math.pi / 2))  # s may underflow
