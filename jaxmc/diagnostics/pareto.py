"""The shape k of a sample's upper tail, and Pareto smoothing (Vehtari et al. 2024).

A mean has a finite variance, and so a meaningful error bar, only for k under 1/2.
"""

import math

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.top_k import top_k


def pareto_k(log_weights: jax.Array) -> jax.Array:
    """The Pareto k of a vector of log-weights: -inf if the largest are all equal, and inf if too few are positive.

    >>> bool(jaxmc.diagnostics.pareto_k(-0.8 * jnp.log(jax.random.uniform(key, (4096,)))) > 0.5)
    True
    """
    return _smooth(jnp.asarray(log_weights))[1]


def pareto_smooth(log_weights: jax.Array) -> jax.Array:
    """Normalised log-weights, the largest replaced by quantiles of the fitted tail: less variance, for a little bias.

    >>> round(float(jnp.exp(jaxmc.diagnostics.pareto_smooth(jax.random.normal(key, (4096,)))).sum()), 3)
    1.0
    """
    return _smooth(jnp.asarray(log_weights))[0]


def tail_length(size: int) -> int:
    return math.ceil(min(size / 5, 3 * math.sqrt(size)))


@compiled(quick=True)
def _smooth(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    if log_weights.ndim != 1:
        raise ValueError(f"log_weights must be a vector, not of shape {log_weights.shape}.")
    log_weights = log_weights - log_weights.max()
    top, places = top_k(log_weights, min(tail_length(log_weights.size) + 1, log_weights.size))
    k, sigma, count = _fit(jnp.exp(top))
    level = (jnp.arange(len(top), dtype=k.dtype) + 0.5) / count
    fitted = jnp.minimum(jnp.log(sigma * jnp.expm1(-k * jnp.log(level)) / k + jnp.exp(top[-1])), 0)
    smoothed = log_weights.at[places].set(jnp.where((level < 1) & jnp.isfinite(k), fitted, top))
    return jax.nn.log_softmax(smoothed), k


def _fit(top: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Zhang and Stephens's (2009) fit to the excesses of descending values, the first being 1, over the last."""
    excess = jnp.where(top - top[-1] > 1e-4 * top[-1], top - top[-1], 0)  # anything less is rounding
    count = jnp.sum(excess > 0).astype(top.dtype)
    quartile = excess[(count - jnp.floor(count / 4 + 0.5)).astype(int)]
    size = 30 + math.isqrt(len(top) - 1)
    grid = 1 / excess[0] + (1 - jnp.sqrt(size / (jnp.arange(size, dtype=top.dtype) + 0.5))) / (3 * quartile)

    def shape(b: jax.Array) -> jax.Array:
        return jnp.log1p(-b[..., None] * excess).sum(-1) / count

    profile = count * (jnp.log(-grid / shape(grid)) - shape(grid) - 1)
    b = jnp.sum(grid * jax.nn.softmax(jnp.where(jnp.isfinite(profile), profile, -jnp.inf)))
    k = (count * shape(b) + 5) / (count + 10)  # a weak prior at 1/2
    flat = (top[-1] > 0.5) & (len(top) > 5)
    k = jnp.where((count > 4) & ~jnp.isnan(k), k, jnp.where(flat, -jnp.inf, jnp.inf))
    return k, -shape(b) / b, count
