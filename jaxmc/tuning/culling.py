"""Replacing pilots that are lost far below the rest, without deleting a mode that matters."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree
from jaxmc.random.noise import Noise


@pytree
class Discards:
    """How many pilots were replaced, and the most log-mass that the region of any was estimated to hold."""

    count: jax.Array
    log_mass: jax.Array


def cull(
    noise: Noise,
    height: jax.Array,
    gain: jax.Array,
    log_volume: jax.Array,
    offsets: jax.Array,
    discards: Discards,
    patient: Any,
) -> tuple[jax.Array, jax.Array, Discards]:
    """Each pilot's parent, whether to wait for any that is low, and the new `discards`.

    A pilot goes only if it is far below the upper quartile in both log-density and log-mass, since a wide mode is low
    but heavy, and if three more windows with the last one's `gain` would not close the gap. The kernel's
    `log_volume` understates a mode of another shape than the metric, so a pilot is also credited with a box as wide
    as its `offsets` from the rest. Unless `patient`, it is waited for only while it is very low, or gains more than
    chance.
    """
    margin = 10 + 3 * math.sqrt(len(offsets))
    order = jnp.argsort(-height)
    better = order[: len(order) // 2]
    bar = height[order[len(order) // 4]] - margin
    mass = height + log_volume
    mass_bar = jnp.mean(mass[better], where=jnp.isfinite(mass[better])) - margin
    mass = jnp.maximum(mass, height + jnp.log(offsets).sum(0))
    low = (height < bar) & (mass < mass_bar)
    hope = 3 * jnp.maximum(gain, 0)
    lost = (low & (height + hope < bar) & (mass + hope < mass_bar)) | ~jnp.isfinite(height)
    parents = jnp.where(lost, better[noise.integers(len(better))], jnp.arange(len(height))).astype(jnp.int32)
    best = jnp.max(mass, where=lost & jnp.isfinite(mass), initial=-jnp.inf).astype(discards.log_mass.dtype)
    return (
        parents,
        jnp.any(low & (patient | (gain > margin / 2) | (height < bar - 3 * margin))),
        Discards(discards.count + lost.sum(dtype=jnp.int32), jnp.maximum(discards.log_mass, best)),
    )
