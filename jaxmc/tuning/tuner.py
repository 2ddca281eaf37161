"""Learning a step size and a metric from a population of pilot chains."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import platform
from jaxmc.core.tree import each_result, either, mean_where, namespace, only_if, pytree, where
from jaxmc.tuning.metric import Metric, Scatter, contrasts, winsorized
from jaxmc.tuning.schedule import Phase

_OWN_GAIN, _SHARED_GAIN = 1.2, 0.5  # change in the log step size for each unit by which acceptance misses its goal
_SEARCH_GOAL = 0.65  # the most acceptance to aim for while searching, where long steps matter more
# An accelerator's factorisations are dear beside its steps. A fit from many pilots is shrunk less, so fewer will do.
_MANY_PILOTS, _ACCELERATOR_INTERVAL = 256, 4

Differences = tuple[list[jax.Array], jax.Array]


@pytree
class Tuner:
    """The state of the tuning. It is passed the kernel's settings, and gives new ones back."""

    searching: jax.Array  # as `Phase.searching` was after the last step
    scatter: Scatter
    steps_since_fit: jax.Array
    local_scale: jax.Array  # for each pilot, a running mean of squared forces, or without gradients of the log step
    inverse: Metric | None = (
        None  # of a dense metric, to spare an accelerator or NumPy a solve at each step. It is never saved.
    )

    @staticmethod
    def start(step_size: jax.Array, metric: Metric, gradients: bool) -> "Tuner":
        """`step_size` has an entry for each pilot."""
        shape = metric.dimension, len(step_size)
        local_scale = jnp.ones(shape, step_size.dtype) if gradients else jnp.log(step_size)
        return Tuner(jnp.array(True), Scatter.empty(metric, gradients), jnp.int32(0), local_scale)

    def with_inverse(self, metric: Metric | None) -> "Tuner":
        """Keeping the inverse of `metric`, if it is given and dense. Both may be stacked copies."""
        if metric is None or metric.factor.ndim < self.searching.ndim + 2:
            return dataclasses.replace(self, inverse=None)
        return dataclasses.replace(self, inverse=each_result(Metric.inverse, metric, self.searching))

    @property
    def _gradients(self) -> bool:
        return self.local_scale.ndim == 2

    def differences(
        self, metric: Metric, coordinates: jax.Array, gradient: jax.Array | None, phase: Phase, periods: Any
    ) -> Differences:
        """Between pairs of pilots, of their whitened positions and then of any forces; and how many are usable."""
        lag = 2 + 7 * phase.step % (coordinates.shape[-1] // 2 - 1) * 2  # even, so odd and even chains stay independent
        forces = [] if gradient is None else [contrasts(metric.force(gradient), lag)]
        whiten = metric.whiten if self.inverse is None else self.inverse.displace
        return winsorized(whiten(contrasts(coordinates, lag, periods)), *forces)

    def observe(
        self, step_size: jax.Array, metric: Metric, gradient: jax.Array | None, differences: Differences, phase: Phase
    ) -> "Tuner":
        """Take in the pilots' new points."""
        xp = namespace(step_size)
        if gradient is None:
            local_scale = 0.95 * self.local_scale + 0.05 * xp.log(step_size)
        else:
            squares = metric.force(gradient) ** 2
            local_scale = xp.where(xp.isfinite(squares), 0.7 * self.local_scale + 0.3 * squares, self.local_scale)
        scatter = self.scatter.add(*differences)
        return Tuner(phase.searching, scatter, self.steps_since_fit + 1, local_scale[..., phase.parents], self.inverse)

    def interval(self, metric: Metric, num_pilots: int) -> int:
        """The steps between fits. A step along the gradient gives a nearly independent point, and a walk takes 3 d."""
        interval = 2 + metric.dimension // (32 if self._gradients else 2)
        dear = self.inverse is not None and num_pilots >= _MANY_PILOTS and platform() != "cpu"
        return max(interval, _ACCELERATOR_INTERVAL) if dear else interval

    def refit(self, step_size: jax.Array, metric: Metric, phase: Phase) -> tuple["Tuner", jax.Array, Metric]:
        """A new metric, if the phase allows one and enough has been seen, and the step size that goes with it."""
        size, steps, local_scale = metric.dimension, self.steps_since_fit, self.local_scale
        due = phase.refit & (steps >= self.interval(metric, len(step_size)))
        independent = self.scatter.count if self._gradients else len(step_size) * (0.5 + steps / (3 * size))

        def fit(old: tuple[Metric, Metric | None]) -> tuple[Metric, Metric | None]:
            new = self.scatter.refit(old[0], independent)
            return new, self.inverse and new.inverse()

        old = metric, self.inverse
        if (xp := namespace(due)) is np and not due:
            return self, step_size, metric
        if platform() == "cpu":
            new, inverse = either(due, lambda due: fit(old) if due else old)
        else:  # a diagonal fit costs less than a wait, and any other must be skipped under `vmap` too
            new, inverse = only_if(due, fit, old) if metric.dense or metric.low_rank else where(due, fit(old), old)
        scatter, steps = jax.tree.map(lambda x: xp.where(due, 0, x), (self.scatter, steps))
        if not self._gradients:  # keep the steps as long as they were
            growth = (new.log_volume - metric.log_volume) / size
            step_size, local_scale = step_size * xp.exp(-growth), local_scale - growth
        return Tuner(self.searching, scatter, steps, local_scale, inverse), step_size, new

    def log_volume(self, metric: Metric) -> jax.Array:
        """Of the region that each pilot is in, going by its forces or its step size."""
        if self._gradients:
            return metric.log_volume - 0.5 * namespace(self.local_scale).log(self.local_scale + 1e-20).sum(0)
        return metric.log_volume + metric.dimension * self.local_scale


def adapt_step_size(step_size: jax.Array, acceptance: jax.Array, counted: Any, goal: Any, phase: Phase) -> jax.Array:
    """The pilots' next step sizes, by stochastic approximation (Robbins and Monro 1951).

    While they search, each has its own, since they see very different curvatures. Then they share one, which follows
    the mean acceptance of the `counted` chains.
    """
    xp = namespace(step_size)
    log_step = xp.log(step_size)
    own = log_step + _OWN_GAIN * (acceptance - xp.minimum(goal, _SEARCH_GOAL))
    shared = log_step.mean() + _SHARED_GAIN * xp.where(counted.any(), mean_where(acceptance - goal, counted), 0)
    return xp.exp(xp.clip(xp.where(phase.searching, own[phase.parents], shared), -40, 20)).astype(step_size.dtype)
