"""The Metropolis-Hastings decision, for every kernel that makes one."""

import jax
import jax.numpy as jnp

from jaxmc._backend.fusion import unfused
from jaxmc.core.tree import where
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise


def accept[T](noise: Noise, current: T, proposed: T, logdensity: jax.Array, log_ratio: jax.Array) -> tuple[T, Info]:
    """Take `proposed` with probability min(1, exp(`log_ratio`)), unless its `logdensity` is NaN or +inf.

    >>> noise = jaxmc.extend.Noise.of(jnp.array([1, 2], jnp.uint32), num_chains=2)
    >>> heights = jnp.array([0.0, jnp.nan])
    >>> jaxmc.extend.accept(noise, jnp.zeros(2), jnp.ones(2), heights, heights)[0].tolist()
    [1.0, 0.0]
    """
    log_ratio = jnp.where((logdensity < jnp.inf) & ~jnp.isnan(log_ratio), log_ratio, -jnp.inf)
    # Unfused, or XLA would decide again for every entry of the state, and in each count.
    accepted = unfused(jnp.less, (), jnp.log(noise["accept"].uniform((), log_ratio.dtype)), log_ratio)
    info = Info(jnp.exp(jnp.minimum(log_ratio, 0)), accepted, irregular(logdensity))
    return where(accepted, proposed, current), info


def irregular(logdensity: jax.Array) -> dict[str, jax.Array]:
    """The events of a proposal whose density is no number. Zero density is ordinary, and is not one."""
    return {"nan": jnp.isnan(logdensity), "infinite": logdensity == jnp.inf}
