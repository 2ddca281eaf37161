"""Functions that the gamma and Poisson families need at full precision for large parameters."""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxmc.distributions.elementary import LOG_ROOT_TWO_PI


def log_poisson(count: jax.Array, rate: jax.Array) -> jax.Array:
    """count log(rate) - rate - log(count!), for real count >= 0, without the cancellation of its large terms.

    This is the saddle-point form of Loader (2000).
    """
    large = count >= 10
    k, small = jnp.where(large, count, 10), jnp.where(large, 1, count)
    near = jnp.abs(rate - k) < k / 2
    log_rate = jnp.log(jnp.where((count == 0) & (rate == 0), 1, rate))
    log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, rate - k, 0) / k), log_rate - jnp.log(k))
    r = 1 / k**2
    stirling = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / k
    saddle = k * log_ratio - (rate - k) - 0.5 * jnp.log(k) - LOG_ROOT_TWO_PI - stirling
    return jnp.where(large, saddle, small * log_rate - rate - gammaln(small + 1))
