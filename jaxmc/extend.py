"""The parts from which a new kernel is made. See docs/own-kernel.md."""

from jaxmc.core.target import Target
from jaxmc.core.tree import pytree, static
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import Adaptive, Point
from jaxmc.kernels.base import Kernel, Setting, Traits
from jaxmc.kernels.info import Info
from jaxmc.kernels.state import State
from jaxmc.random.noise import Noise
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.schedule import Phase

__all__ = [
    "Adaptive",
    "Info",
    "Kernel",
    "Metric",
    "Noise",
    "Phase",
    "Point",
    "Setting",
    "State",
    "Target",
    "Traits",
    "accept",
    "pytree",
    "static",
]
