"""Ranks as normal scores, in NumPy for concrete arrays and in JAX for traced ones.

NumPy sorts many times faster than XLA does on a CPU, and needs no compiling.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import namespace
from jaxmc.random.normal import beyond_which

Array = Any


def normal_scores(x: Array) -> Array:
    """The normal quantile of each entry's rank among all entries (Blom's offsets), ties sharing their mean rank."""
    xp, flat = namespace(x), x.ravel()
    order = xp.argsort(flat)
    ordered, place = flat[order], xp.arange(flat.size)
    changes = ordered[1:] != ordered[:-1]
    running_max = np.maximum.accumulate if xp is np else jax.lax.cummax
    before = running_max(xp.where(xp.concatenate([xp.ones(1, bool), changes]), place, 0))
    after = running_max(xp.where(xp.concatenate([xp.ones(1, bool), changes[::-1]]), place, 0))[::-1]
    # Count from the nearer end, which keeps the upper tail in float32.
    tails = (flat.size - xp.abs(before - after)).astype(np.float32) + 1 / 4
    scores = xp.copysign(beyond_which(tails / (flat.size + 1 / 4)), (before - after).astype(np.float32)).astype(x.dtype)
    if xp is jnp:
        return jnp.zeros_like(scores).at[order].set(scores).reshape(x.shape)
    result = np.empty_like(scores)
    result[order] = scores
    return result.reshape(x.shape)
