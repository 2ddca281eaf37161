"""The warm-up of `hmc` and `nuts`, which learns a trajectory length besides the step size and the metric."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.target import Target
from jaxmc.core.tree import namespace, pytree
from jaxmc.kernels.adaptive import Point, Warmup
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise
from jaxmc.tuning.metric import misfit
from jaxmc.tuning.schedule import Phase
from jaxmc.tuning.trajectory import TrajectoryTuner

_SEARCH_STEPS = 3  # to twice as many: short trajectories shed the energy of a far start quickly
# The log of a scale near zero has an exponential tail, which few pilots see. Trajectories that are longer by this share
# get back from it. They are used in full once the misfit is that of a mildly skewed marginal.
_FOR_SCALES, _SKEWED = 0.75, 0.05
_TRUST = 0.1  # how far beyond all the pilots a step may go, as a share of their range or of their distance from zero


@pytree
class HMCWarmup(Warmup):
    """The pilots take jittered HMC trajectories, also for `nuts`, and short ones while they search."""

    lengths: TrajectoryTuner
    misfit: Any  # with standardised latents, how far their hyperparameters are from Gaussian

    @staticmethod
    def of(kernel: Any) -> "HMCWarmup":
        lengths = TrajectoryTuner.start(kernel.dimension, kernel.step_size.dtype)
        zero = None if kernel.latents is None else jnp.zeros((), kernel.step_size.dtype)
        return HMCWarmup(kernel._with(substep_rate=jnp.zeros_like(kernel.substep_rate)), False, lengths, zero)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        kernel, searching = self.kernel, self.kernel.tuner.searching
        jitter, rounding, substeps = kernel.shared_draws(noise)
        step, wanted = kernel.jittered_steps(jitter, rounding)
        step = jnp.where(searching, kernel.step_size, step)
        wanted = jnp.where(searching, _SEARCH_STEPS + _SEARCH_STEPS * jitter, wanted)
        if target.may_raise:  # untuned steps are kept near where some pilot already is
            low, high = state.coordinates.min(-1, keepdims=True), state.coordinates.max(-1, keepdims=True)
            margin = jnp.where(searching, _TRUST * jnp.maximum(high - low, 1 + jnp.maximum(-low, high)), jnp.inf)
            target = dataclasses.replace(target, box=(low - margin, high + margin))
        return kernel.integrate(noise, target, state, step, wanted, substeps)

    def for_moving(self, pilots: slice) -> Self:
        """With only what `advance` needs for those `pilots`."""
        kernel, tuner = self.kernel, self.kernel.tuner
        bare = dataclasses.replace(tuner, scatter=None, steps_since_fit=None, local_scale=None, inverse=None)
        return self._with(kernel=kernel._with(step_size=kernel.step_size[pilots], tuner=bare), lengths=None)

    def update(self, info: Info, phase: Phase) -> Self:
        point, events = info.evidence, info.events
        xp = namespace(point)
        differences, count = self.kernel.differences(point, phase)
        kernel = self.kernel.update_from(info, (differences, count), phase)
        lengths = self.lengths.update(
            differences, count, events["_wall"], events["_rough"], phase.searching, kernel.nested
        )
        if "trajectory_length" not in kernel.fixed:
            kernel = kernel._with(trajectory_length=lengths.length)
        if self._chooses_steps:  # a step longer than the longest trajectory would never be tried
            longest = xp.where(phase.searching, np.inf, 1.5 * kernel.trajectory_length)
            kernel = kernel._with(step_size=xp.minimum(kernel.step_size, longest))
        if kernel.latents is None:
            return self._with(kernel=kernel, lengths=lengths)
        parents = kernel.latents.levels.parents.any(0)
        worst = xp.max(misfit(point.coordinates, point.gradient), where=parents, initial=0)
        return self._with(kernel=kernel, lengths=lengths, misfit=worst)

    def freeze(self) -> Kernel:
        kernel = self.kernel.freeze()
        if not self._chooses_steps:
            return kernel
        if "trajectory_length" not in kernel.fixed:
            longer = 1 if self.misfit is None else 1 + _FOR_SCALES * jnp.minimum(self.misfit / _SKEWED, 1)
            kernel = kernel._with(trajectory_length=self.lengths.length * jnp.maximum(self.lengths.bend_factor, longer))
        return kernel._with(substep_rate=self.lengths.substep_rate)

    @property
    def _chooses_steps(self) -> bool:
        return "step_size" not in self.kernel.fixed and self.kernel.num_steps is None
