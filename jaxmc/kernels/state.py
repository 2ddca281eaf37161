"""What a user's own loop carries from one step of a kernel to the next."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import warn
from jaxmc.core.positions import as_position
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, is_float, pytree, static
from jaxmc.core.void import is_void, voided

STALE = np.uint32(0)  # the checksum of no target
NOT_VALID = (
    "An update had no valid draw (its parameters were invalid or NaN, or every value had log-density -inf), the "
    "log-density was not finite where the chain stood, or under jit a check in init failed: call init outside jit to "
    "see which."
)


class _Position:
    """A field that is worked out when it is read, so that a loop which does not read it transposes nothing."""

    def __get__(self, state: "State | None", owner: type) -> PyTree:
        if state is None:
            return None
        if not is_traced(state.sound) and not np.all(state.sound):
            warn(f"The position is void wherever state.valid is false. {NOT_VALID}")
        return _position(state.value, state.sound, state.space.layout, state.single)


@pytree
class State:
    """The `position` of one chain, or of many on a leading axis, and what their kernel has cached about it.

    To move the chains, use `dataclasses.replace(state, position=...)`. A chain that is not `valid` stays so until
    then. Its position reads as NaN, or in an integer leaf as the end of the dtype's range.

    >>> float(jaxmc.hmc().init(key, lambda x: -x**2 / 2, 1.5).position)
    1.5
    """

    value: PyTree  # the position, with the chains last, as in the next two fields
    sound: jax.Array
    cache: Any  # the kernel's state, or None if that is the value
    checksum: Any  # of the target that the cache was computed for
    space: Space
    single: bool = static()  # the user sees no chain axis
    position: dataclasses.InitVar[PyTree] = _Position()

    def __post_init__(self, position: PyTree) -> None:
        if position is not None:
            floats = [i for i, leaf in enumerate(jax.tree.leaves(self.value)) if is_float(leaf)]
            moved = _moved(self, as_position(position, lambda _: floats))
            for name, field in zip(("value", "sound", "checksum"), moved, strict=True):
                object.__setattr__(self, name, field)

    @property
    def valid(self) -> jax.Array:
        """Which chains have had a valid draw at every step."""
        return self.sound[..., 0] if self.single else self.sound


@compiled(quick=True, static=(2, 3))
def _position(value: PyTree, sound: jax.Array, layout: Any, single: bool) -> PyTree:
    """`vmap` or `scan` may have added leading axes."""
    value = voided(sound, value, layout)
    return jax.tree.map(lambda x: x[..., 0] if single else jnp.moveaxis(x, -1, sound.ndim - 1), value)


@compiled(quick=True)
def _moved(state: State, position: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
    old = jax.eval_shape(lambda: _position.fn(state.value, state.sound, state.space.layout, state.single))
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (position, old))
    if found != wanted:
        raise ValueError(f"The new position has shape {found}, but the state's has {wanted}. Call kernel.init with it.")

    def place(new: jax.Array, like: jax.Array) -> jax.Array:
        if is_float(new) and not is_float(like):
            raise TypeError(f"The new position has floats where the state's has {like.dtype}. Convert it.")
        new = new if new.dtype == like.dtype else new.astype(like.dtype)
        return new[..., None] if state.single else jnp.moveaxis(new, state.sound.ndim - 1, -1)

    value = jax.tree.map(place, position, old)
    sound = jnp.ones_like(state.sound) & jnp.logical_not(is_void(value, state.space.layout))
    return value, sound, jnp.full_like(state.checksum, STALE)
