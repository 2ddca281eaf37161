"""Replacing pilots that are lost far below the rest, without deleting a mode that matters."""

import math
from typing import Any

import jax
import numpy as np

from jaxmc.core.tree import mean_where, namespace, pytree


@pytree
class Discards:
    """How many pilots were replaced, and the most log-mass that the region of any was estimated to hold."""

    count: jax.Array
    log_mass: jax.Array


def cull(
    picks: jax.Array,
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
    chance. The `picks` are random places in the better half.
    """
    xp = namespace(height)
    margin = 10 + 3 * math.sqrt(len(offsets))
    order = xp.argsort(-height)
    better = order[: len(order) // 2]
    bar = height[order[len(order) // 4]] - margin
    mass = height + log_volume
    mass_bar = mean_where(mass[better], xp.isfinite(mass[better])) - margin
    mass = xp.maximum(mass, height + xp.log(offsets).sum(0))
    low = (height < bar) & (mass < mass_bar)
    hope = 3 * xp.maximum(gain, 0)
    lost = (low & (height + hope < bar) & (mass + hope < mass_bar)) | ~xp.isfinite(height)
    parents = xp.where(lost, better[picks], xp.arange(len(height))).astype(np.int32)
    best = xp.max(mass, where=lost & xp.isfinite(mass), initial=-np.inf).astype(discards.log_mass.dtype)
    return (
        parents,
        xp.any(low & (patient | (gain > margin / 2) | (height < bar - 3 * margin))),
        Discards(discards.count + lost.sum(dtype=np.int32), xp.maximum(discards.log_mass, best)),
    )
