"""The parts from which a new kernel is made. See docs/own-kernel.md."""

from jaxmc.core.noise import Noise
from jaxmc.core.target import Target
from jaxmc.core.tree import pytree, static
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import Adaptive, Point
from jaxmc.kernels.base import Kernel, State
from jaxmc.kernels.info import Info

__all__ = ["Adaptive", "Info", "Kernel", "Noise", "Point", "State", "Target", "accept", "pytree", "static"]
