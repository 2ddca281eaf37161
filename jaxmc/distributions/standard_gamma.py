"""Gamma draws of unit rate, in bulk, and differentiable to any order in their shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma

from jaxmc._backend.launches import terms_per_turn
from jaxmc._backend.settings import standard_numerics
from jaxmc.distributions.attempts import REJECTED, until_accepted
from jaxmc.random.noise import Noise

_REJECTION_RATE = 0.05  # at most. It is 0.048 at a shape of 1, and falls from there.
_ASYMPTOTIC = -0.4  # from this power of epsilon, a shape's expansion errs less than rounding does in the quadrature


def standard_gamma(noise: Noise, shape: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A draw as x exp(boost), since a small shape would underflow. Below 1, Gamma(a) = Gamma(a + 1) U^(1/a)."""
    small = shape < 1
    raised = jnp.where(small, shape + 1, shape)
    x = marsaglia_tsang(noise["gamma"], jax.lax.stop_gradient(raised))
    boost = jnp.log(noise["boost"].uniform(shape.shape[:-1], shape.dtype)) / shape
    return _implicit(jnp.broadcast_to(raised, x.shape), x), jnp.where(small, boost, 0)


def marsaglia_tsang(noise: Noise, shape: jax.Array, wanted: Any = True) -> jax.Array:
    """Marsaglia and Tsang (2000): d (1 + t)^3 with t normal, kept with probability exp(3 d R(t)).

    R is what is left of log(1 + t) after its cubic Taylor polynomial, so a series replaces it for small t.
    """
    d = shape - 1 / 3
    spread = jax.lax.rsqrt(9 * d)

    def attempt(noise: Noise) -> jax.Array:
        z, u = noise.normal_and_uniform(shape.shape[:-1], shape.dtype)
        t = spread * z
        series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t / 7)))
        direct = jnp.log(1 + t) - t * (1 - t * (1 / 2 - t / 3))
        remainder = jnp.where(jnp.abs(t) < jnp.finfo(t.dtype).eps ** (1 / 8), series, direct)
        rejected = (t <= -1) | (u > jnp.exp(3 * d * remainder))
        return jnp.where(rejected, REJECTED, d * (1 + t) ** 3)

    return until_accepted(noise, attempt, _REJECTION_RATE, d.dtype, d, wanted)


@jax.custom_jvp
def _implicit(shape: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, moving with `shape` so as to keep its place in the distribution (Figurnov et al. 2018)."""
    return x


@_implicit.defjvp
@standard_numerics()
def _implicit_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    shape, x = primals[0], _implicit(*primals)
    # Reverse mode through a loop drops the rules in it. `dropped` is zero, and has a derivative only if that happens,
    # which keeps second derivatives right.
    dropped = shape - _implicit_identity(shape, x)
    x += dropped * jax.lax.stop_gradient(_velocity(shape, x))
    return x, _velocity(shape, x) * tangents[0]


@jax.custom_jvp
def _implicit_identity(shape: jax.Array, x: jax.Array) -> jax.Array:
    """`shape`, whose derivative comes only from its rule. It reads `x` so as to share the fate of `_implicit`."""
    return jax.lax.stop_gradient(shape)


_implicit_identity.defjvp(lambda primals, tangents: (_implicit_identity(*primals), tangents[0]))


def _velocity(a: jax.Array, x: jax.Array) -> jax.Array:
    """-(dF/da) / p at x, for a >= 1: itself differentiable. For large a, from the Cornish-Fisher expansion of x."""
    large = a > jnp.finfo(a.dtype).eps ** _ASYMPTOTIC
    excess = (x - a) / a
    expansion = 1 + excess * (1 / 2 - excess * (1 / 6 - excess / 12)) + (1 - excess / 2) / (6 * a)
    return jnp.where(large, expansion, _quadrature(jnp.where(large, 1, a), jnp.where(large, 1, x)))


def _quadrature(a: jax.Array, x: jax.Array) -> jax.Array:
    """`_velocity`, as an integral in log x over the nearer tail."""
    side = jnp.where(x > a, 1, -1).astype(x.dtype)
    curved = 20 / x + jnp.sqrt(40 / x)
    reach = jax.lax.stop_gradient(jnp.minimum(jnp.where(x > a, jnp.log1p(curved), curved), 20 / jnp.abs(x - a)))
    offset = jnp.log(x) - digamma(a)

    def add(total: jax.Array, node: jax.Array) -> tuple[jax.Array, None]:
        s = side * reach * node[0]
        return total + node[1] * (offset + s) * jnp.exp(a * s - x * jnp.expm1(s)), None

    nodes = jnp.asarray(_nodes(), x.dtype)
    return side * reach * x * jax.lax.scan(add, jnp.zeros_like(x), nodes, unroll=terms_per_turn())[0]


@functools.cache
def _nodes() -> np.ndarray:
    nodes, weights = np.polynomial.legendre.leggauss(32)
    return np.stack([(nodes + 1) / 2, weights / 2], -1)
