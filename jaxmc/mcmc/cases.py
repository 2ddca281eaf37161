"""Under a trace on an accelerator, the kernels that the tuned one may turn out to be.

What the warm-up found is data there: how many levels of latents, and how many modes. A step that tested those would
keep the host waiting, so they are tested once, outside the loop of draws, which is compiled for each case.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax.numpy as jnp

from jaxmc._backend.tracers import is_traced
from jaxmc.core.latents import MAX_LEVELS, Usage
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.jumping import Jumping
from jaxmc.mcmc.job import Job

Case = tuple[Any, Kernel]  # whether it holds, and the kernel with that known


def cases(job: Job, kernel: Any) -> list[Case]:
    """Exactly one holds. A hierarchy with several modes is too rare to compile for, and keeps its tests."""
    if not isinstance(kernel, Jumping) or not is_traced(kernel.modes.count):
        return _by_latents(job, kernel)

    def wrapped(case: Case, several: bool) -> Case:
        modes = dataclasses.replace(kernel.modes, several=several)
        return case[0] & ((modes.count > 1) == several), kernel._with(kernel=case[1], modes=modes)

    inner = _by_latents(job, kernel.kernel)
    found = [*(wrapped(case, False) for case in inner), wrapped(inner[0], True)]
    if len(inner) == 1:
        return found
    return [*found, (~functools.reduce(operator.or_, (holds for holds, _ in found)), kernel)]


def _by_latents(job: Job, kernel: Any) -> list[Case]:
    """The first has no latents. Two levels count as three, since a level with no members changes nothing."""
    latents = getattr(kernel, "latents", None)
    if latents is None or latents.known is not None:
        return [(True, kernel)]
    depth = jnp.where(latents.found.depth > 1, MAX_LEVELS, latents.found.depth)
    levels = dataclasses.replace(latents.levels, members=latents.members_by_level)

    def knowing(count: int, data: bool) -> Kernel:
        return kernel._with(latents=dataclasses.replace(latents, levels=levels, known=Usage(count, data, False)))

    ways = [(latents.found.data == data, data) for data in (False, True)] if job.model.has_data else [(True, True)]
    with_latents = [(way & (depth == count), knowing(count, data)) for count in (1, MAX_LEVELS) for way, data in ways]
    return [(depth == 0, knowing(0, False)), *with_latents]
