"""The device in use, and moving arrays between devices and the host, also where a mesh spans several processes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc._backend.tracers import committed, is_traced, platform
from jaxmc.core.tree import is_key


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def accelerator_memory(inputs: Any = None, chosen: Any = None) -> int | None:
    """The bytes that JAX may use on the accelerator where a computation on `inputs` runs. None if it does not say.

    `chosen` is a mesh or a device that has been settled on already.
    """
    if isinstance(chosen, Mesh):
        chosen = chosen.local_devices[0]
    tied = (device for array in committed(inputs) for device in array.sharding.addressable_devices)
    device = chosen or next(tied, None) or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return (device.memory_stats() or {}).get("bytes_limit")


def on_accelerator(tree: Any) -> bool:
    """Whether it holds arrays that would have to cross to the host before NumPy could read them."""
    return any(isinstance(x, jax.Array) for x in jax.tree.leaves(tree)) and platform(tree) != "cpu"


def to_host[T](tree: T) -> T:
    """As NumPy arrays, keys as their words. Where an array spans processes, every one of them must make this call."""

    def leaf(x: Any) -> Any:
        x = jax.random.key_data(x) if is_key(x) else x
        if isinstance(x, jax.Array) and not is_traced(x) and not (x.is_fully_addressable or x.is_fully_replicated):
            from jax.experimental import multihost_utils

            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(leaf, tree)


def to_device[T](tree: T, device: Any = None) -> T:
    """With JAX arrays for the NumPy ones, which it may take over. Given a `device`, all are committed to that."""
    leaves, structure = jax.tree.flatten(tree)
    stays = [isinstance(x, jax.Array) and (device is None or x.committed) for x in leaves]
    moving = [x for x, staying in zip(leaves, stays, strict=True) if not staying]
    moved = iter(jax.device_put(moving, device, may_alias=True))  # one call costs much less than several
    return structure.unflatten(x if staying else next(moved) for x, staying in zip(leaves, stays, strict=True))


def placed_like(array: Any, other: jax.Array) -> jax.Array:
    """A NumPy array, which it may take over, on the devices that `other` is committed to. JAX's own do not move."""
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(array, other.sharding if committed(other) else None, may_alias=True)


def agreed(value: Any, mesh: Mesh | None) -> Any:
    """The first process's `value`, so that all take the same decision."""
    if not spans_processes(mesh):
        return value
    from jax.experimental import multihost_utils

    return multihost_utils.broadcast_one_to_all(np.asarray(value))
