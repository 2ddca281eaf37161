"""Which runs learn a low-rank metric, and what a direct call makes of the fit when tuning ends."""

import dataclasses
from typing import Any

from jaxmc._backend.cost import MULTIPLY_ADD
from jaxmc.core.devices import to_host
from jaxmc.core.target import Model
from jaxmc.kernels.adaptive import DENSE_WITH_GRADIENTS, Point
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hmc import HMC
from jaxmc.mcmc.execution import Execution
from jaxmc.mcmc.job import Job
from jaxmc.tuning.low_rank import RANK, LowRank
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.normality import normal_centre

_MOST_DIMENSIONS = 4096  # beyond which the few hundred draws of a fit show too little
_PRODUCTS = 4 * RANK * MULTIPLY_ADD  # seconds of a CPU, for each dimension in a leapfrog step


def metric_rank(kernel: Kernel, model: Model, execution: Execution) -> int:
    """Under a trace, directions that go unused cannot be dropped. So there they must be cheap beside the model."""
    if not isinstance(kernel, HMC) or "metric" in kernel.fixed or kernel.metric.dense:
        return 0
    affordable = not execution.traced or model.cost > 8 * _PRODUCTS * kernel.dimension
    return RANK if affordable and DENSE_WITH_GRADIENTS < kernel.dimension <= _MOST_DIMENSIONS else 0


def with_rank(kernel: Any, rank: int) -> Kernel:
    """With room in its metric for so many directions."""
    if not rank:
        return kernel
    factor = kernel.metric.factor
    return kernel._with(metric=Metric(factor, LowRank.identity(len(factor), rank, factor.dtype)))


def settled(job: Job, kernel: Any, pilots: Point) -> Kernel:
    """Outside a trace: the tuned kernel without the directions that it has no use for, and with any normal that fits.

    A kernel that jumps has each mode's own fit, and is left alone.
    """
    if not isinstance(kernel, HMC) or "metric" in kernel.fixed:
        return kernel
    if kernel.metric.low_rank is not None:
        low_rank = to_host(kernel.metric.low_rank).trimmed()
        kernel = kernel._with(metric=dataclasses.replace(kernel.metric, low_rank=low_rank))
    as_tuned = type(kernel) is HMC and not kernel.fixed and kernel.num_steps is None
    if as_tuned and job.is_costly and kernel.latents is None and kernel.periods is None and not to_host(kernel.blocked):
        return kernel._with(centre=normal_centre(*to_host((pilots, kernel.metric))))
    return kernel
