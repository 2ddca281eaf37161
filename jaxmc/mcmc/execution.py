"""Where a run executes. It is decided once, here, and passed down."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmc._backend.fusion import VECTOR
from jaxmc._backend.machine import count_cores
from jaxmc._backend.thread_pool import may_use_threads
from jaxmc._backend.tracers import committed, is_traced, platform, staging
from jaxmc.core.target import Model
from jaxmc.core.tiles import power_of_two
from jaxmc.kernels.base import Kernel

_WORTH_A_THREAD = 1e-4  # seconds for a gradient of each of its chains


@dataclasses.dataclass(frozen=True)
class Execution:
    traced: bool  # inside `jit`, `vmap` or the like, so that the host cannot step in
    platform: str
    device: Any  # the one to which inputs are committed, if there is one. The results follow them.
    mesh: Mesh | None  # over which the chains are sharded
    threads: bool  # whether blocks of chains may run on threads, if the operations of a step turn out to allow it

    @staticmethod
    def of(kernel: Kernel, inputs: Any, mesh: Mesh | None) -> "Execution":
        """`inputs` holds every other array that the chains depend on, with gradients stopped."""
        leaves = jax.tree.leaves((kernel, inputs))
        traced = is_traced(leaves) or staging()
        where = platform(leaves) if mesh is None else mesh.devices.flat[0].platform
        threads = not traced and where == "cpu" and mesh is None and bool(kernel.separable) and may_use_threads(leaves)
        devices = {device for array in committed(leaves) for device in array.devices()}
        device = devices.pop() if len(devices) == 1 and mesh is None and not traced else None
        return Execution(traced, where, device, mesh, threads)

    @property
    def one_cpu(self) -> bool:
        return self.platform == "cpu" and self.mesh is None


def count_threads(model: Model, chains: int) -> int:
    """That are worth starting for one gradient of so many chains. Each gets a whole vector of them."""
    return power_of_two(int(min(count_cores(), chains / VECTOR, chains * model.cost / _WORTH_A_THREAD)))
