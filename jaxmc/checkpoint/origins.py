"""Moving unconstrained coordinates that 0.4.0 saved to today's origin, which `AroundZero` has shifted."""

import jax.numpy as jnp
import numpy as np

from jaxmc.checkpoint.archive import Arrays
from jaxmc.checkpoint.identity import Call
from jaxmc.constraints import AroundZero
from jaxmc.core.space import Space
from jaxmc.core.tree import is_float
from jaxmc.kernels.base import continuous_leaves

MARK = "around zero"  # an array in every part whose coordinates need no moving


def from_todays_origin(saved: Arrays, call: Call) -> Arrays:
    """One part of a checkpoint."""
    space = call.model.space
    if MARK in saved or not any(isinstance(constraint, AroundZero) for constraint in space.constraints):
        return saved
    moving = _origins(space, list(continuous_leaves(call.kernel, space.layout.numbered())))
    floats = _origins(space, [i for i, dtype in enumerate(space.layout.dtypes) if is_float(np.zeros((), dtype))])
    shifts = {".state.coordinates": moving[:, None], ".schedule.quartiles": moving, ".kernel.reference.loc": floats}
    shifts |= {".monitor.centre": moving} if call.record is None else {}
    moved = {name: saved[name].copy() for name in shifts if name in saved}
    for name, array in moved.items():
        array[..., : shifts[name].shape[-1] if shifts[name].ndim == 1 else None] -= shifts[name]
    return saved | moved


def _origins(space: Space, leaves: list[int]) -> np.ndarray:
    """Of each coordinate of those leaves."""
    parts = [np.zeros(0, space.dtype)]
    for i in leaves:
        zeros, constraint = jnp.zeros((*space.free_shapes[i], 1), space.dtype), space.constraints[i]
        parts.append(np.ravel(zeros + constraint.origin(zeros) if isinstance(constraint, AroundZero) else zeros))
    return np.concatenate(parts)
