"""Functions that the families need at full precision for extreme parameters."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_STIRLING = 10  # from here, five terms of Stirling's series are right to 2e-14
_SERIES = 0.1  # up to this relative distance from the mode, each term of the deviance's series adds a digit
_MODERATE = 1e18  # about the largest number whose square float32 holds


@jax.custom_jvp
def divide(x: Any, scale: jax.Array) -> jax.Array:
    """x / scale. The derivative of a plain division squares `scale`, and so overflows or underflows much sooner."""
    return x / scale


divide.defjvps(
    lambda tangent, _, x, scale: tangent / scale,
    lambda tangent, ratio, x, scale: -(ratio * tangent) / scale,
)


def log_unit_gamma(shape: jax.Array, x: jax.Array, factor: Any = 1.0, reciprocal: bool = False) -> jax.Array:
    """(shape - 1) log y - y - log Gamma(shape), at y = factor * x, or with `reciprocal` at y = factor / x.

    It holds where y itself underflows. For a large shape the terms would cancel, so it takes the saddle-point form of
    Loader (2000).
    """
    large = shape - 1 >= _STIRLING
    k, small = jnp.where(large, shape - 1, 1), jnp.where(large, 1, shape)
    y = divide(factor, x) if reciprocal else factor * x
    moderate = (y > 1 / _MODERATE) & (y < _MODERATE)
    log_part = jnp.log(jnp.where(moderate, y / k, jnp.where((shape == 1) & (x == 0), 1, x)))
    log_ratio = jnp.where(moderate, log_part, (-log_part if reciprocal else log_part) + jnp.log(factor) - jnp.log(k))

    saddle = _saddle_point(k, y - k, log_ratio)
    return jnp.where(large, saddle, (small - 1) * log_ratio - y - gammaln(small))


def log_poisson(count: jax.Array, mean: jax.Array, excess: Any) -> jax.Array:
    """The log-mass of an integer `count`. `excess` is `mean` - `count`, to more digits than their floats would give."""
    large, k = count >= _STIRLING, jnp.maximum(count, 1).astype(mean.dtype)
    log_ratio = jnp.log(jnp.where(count == 0, 1, mean) / jnp.where(large, k, 1))
    log_factorial = sum(jnp.where(count >= j, math.log(j), jnp.zeros_like(k)) for j in range(2, _STIRLING))
    return jnp.where(large, _saddle_point(k, excess, log_ratio), k * log_ratio - mean - log_factorial)


def _saddle_point(k: jax.Array, excess: jax.Array, log_ratio: jax.Array) -> jax.Array:
    """k log y - y - log k! for a large k, from y - k and log(y / k)."""
    near = jnp.abs(excess) < _SERIES * k
    t = jnp.where(near, excess, 0) / k
    series = sum(t**j * ((-1) ** j / j) for j in range(2, jnp.finfo(t.dtype).precision + 3))
    deviance = jnp.where(near, k * series, excess - k * log_ratio)
    r = (1 / k) ** 2
    stirling = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / k
    return -deviance - (0.5 * jnp.log(k) + LOG_ROOT_TWO_PI + stirling)
