"""Spreading the chain axis over a mesh of devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmc.core.tree import has_chain_axis


def as_mesh(devices: Any) -> Mesh | None:
    """A mesh of one automatic axis: under an explicit one, sorts and gathers across chains fail."""
    if devices is None:
        return None
    flat = np.ravel(devices.devices if isinstance(devices, Mesh) else devices)
    if not flat.size or not all(isinstance(device, jax.Device) for device in flat) or len(set(flat)) < flat.size:
        raise TypeError(
            f"devices must be a mesh, or a list of distinct devices such as jax.devices(), not {devices!r}."
        )
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            "devices= cannot be used under jax.set_mesh with explicit axes. Call sample outside it, or make the mesh "
            "with axis_types of jax.sharding.AxisType.Auto."
        )
    return Mesh(flat, ("chains",), axis_types=(AxisType.Auto,))


def shard[T](tree: T, mesh: Mesh | None, axis: int | None = -1) -> T:
    """Inside a compiled function, split `axis` of every leaf over the mesh. With no axis, copy each to all."""
    if mesh is None:
        return tree

    def leaf(x: jax.Array) -> jax.Array:
        spec = PartitionSpec() if axis is None or not x.ndim else PartitionSpec(*[None] * (axis % x.ndim), "chains")
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return jax.tree.map(leaf, tree)


def shard_chains[T](tree: T, mesh: Mesh | None) -> T:
    """`shard` the leaves that have a chain axis, and copy the rest."""
    return jax.tree.map(lambda x, own: shard(x, mesh, -1 if own else None), tree, has_chain_axis(tree))
