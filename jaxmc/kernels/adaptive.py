"""What the self-tuning continuous kernels share: flat unconstrained coordinates, a step size and a metric."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc.core.errors import check_positive
from jaxmc.core.noise import Noise
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static, where
from jaxmc.kernels.base import Kernel, Needs, Setting, Targets, Values
from jaxmc.kernels.info import Info
from jaxmc.tuning.metric import Metric, Scatter, contrasts, subdued
from jaxmc.tuning.schedule import Phase
from jaxmc.tuning.step_size import pooled, steer


@pytree
class Point:
    """The state of an `Adaptive` kernel: unconstrained `(coordinate, chain)` values, and what is cached about them.

    >>> point = jaxmc.extend.Point(jnp.zeros((3, 100)), logdensity=jnp.zeros(100))
    """

    coordinates: jax.Array
    logdensity: jax.Array
    gradient: Any = None


@pytree
class Tuner:
    searching: jax.Array
    scatter: Scatter
    since: jax.Array  # steps since the last fit
    room: jax.Array  # for each pilot, a running mean of squared gradients, or without gradients of the log step


@pytree
class Adaptive(Kernel):
    """A kernel whose steps are `step_size` long in the frame that `metric` whitens. What is `fixed` is not tuned.

    A subclass supplies `default_step`, `goal` and `advance`: docs/own-kernel.md has one in full.

    >>> isinstance(jaxmc.random_walk(), jaxmc.extend.Adaptive)
    True
    """

    step_size: Any = None
    metric: Any = 1.0
    tuner: Tuner | None = None
    fixed: frozenset[str] = static(default=frozenset())
    uses_gradient: ClassVar[bool] = False
    moves_continuously = True

    def default_step(self, dimension: int) -> float:
        """The step size from which tuning starts."""
        raise NotImplementedError(f"{type(self).__name__} needs a method default_step(dimension).")

    def goal(self) -> Any:
        """The acceptance rate to tune for."""
        raise NotImplementedError(f"{type(self).__name__} needs a method goal().")

    @property
    def dimension(self) -> int:
        return self.metric.factor.shape[-1]

    def bind(self, setting: Setting) -> Self:
        setting.need_density(type(self).__name__)
        step = self.default_step(setting.space.dimension) if self.step_size is None else self.step_size
        return self._with(
            step_size=jnp.asarray(step, setting.space.dtype), metric=Metric.of(self.metric, setting.space)
        )

    def evaluate(self, target: Target, coordinates: jax.Array) -> Point:
        if not self.uses_gradient:
            return Point(coordinates, target.free_logdensity(coordinates))
        try:
            return Point(coordinates, *target.free_gradient(coordinates))
        except (ValueError, NotImplementedError) as error:
            raise TypeError(
                f"{type(self).__name__} needs a gradient, and JAX cannot differentiate this log-density. Use "
                f"jaxmc.random_walk() or jaxmc.slice_sampler(). JAX said: {error}"
            ) from error

    def start(self, target: Target, value: PyTree) -> Point:
        return self.evaluate(target, target.space.unconstrain(value))

    def read(self, target: Target, state: Point) -> PyTree:
        return target.space.constrain(state.coordinates)[0]

    def height(self, target: Target, state: Point) -> jax.Array:
        return state.logdensity

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        if len(values) == 2:
            return self.couple(noise, targets, values)
        (value,), info = super().move(noise, targets, values)
        return (where(info.accepted, value, values[0]),), info  # the way to coordinates and back may round

    def reporting(self, point: Point, info: Info) -> tuple[Point, Info]:
        """How `advance` ends, so that tuning sees the new point."""
        return point, info if self.tuner is None else dataclasses.replace(info, evidence=point)

    def needs(self) -> Needs:
        if self.uses_gradient:
            return Needs(tunes=True)
        return Needs(pace=25 + 8 * min(self.dimension, 100), pilots=min(max(8 * self.dimension, 64), 512), tunes=True)

    def begin_tuning(self, num_chains: int) -> Self:
        metric = self.metric
        if (
            not metric.dense
            and "metric" not in self.fixed
            and 1 < self.dimension <= (256 if self.uses_gradient else 64)
        ):
            metric = Metric(jnp.diag(metric.factor))
        step_size = jnp.broadcast_to(self.step_size, num_chains)
        room = jnp.ones((self.dimension, num_chains), step_size.dtype) if self.uses_gradient else jnp.log(step_size)
        tuner = Tuner(jnp.array(True), Scatter.empty(metric, self.uses_gradient), jnp.int32(0), room)
        return self._with(step_size=step_size, metric=metric, tuner=tuner)

    def update(self, info: Info, phase: Phase) -> Self:
        assert self.tuner is not None
        point, chains = info.evidence, len(self.step_size)
        lag = 2 + 7 * phase.step % (chains // 2 - 1) * 2  # even, so that odd and even chains stay independent
        differences = [self.metric.whiten(contrasts(point.coordinates, lag))]
        if self.uses_gradient:
            force = self.metric.force(point.gradient)
            differences.append(contrasts(force, lag))
            room = jnp.where(jnp.isfinite(force**2), 0.7 * self.tuner.room + 0.3 * force**2, self.tuner.room)
        else:
            room = 0.95 * self.tuner.room + 0.05 * jnp.log(self.step_size)
        differences, count = subdued(*differences)
        scatter, since = self.tuner.scatter.add(differences, count), self.tuner.since + 1
        counted = ~info.events.get("wall", jnp.zeros(chains, bool))  # a wall says nothing of the step size
        step_size = self.step_size
        if "step_size" not in self.fixed:
            step_size = steer(step_size, info.acceptance_probability, counted, self.goal(), phase)

        metric = self.metric
        if "metric" not in self.fixed:
            memory = 2 + self.dimension // (32 if self.uses_gradient else 2)
            due = phase.refit & (since >= memory)
            independent = scatter.count if self.uses_gradient else chains * (0.5 + since / (3 * self.dimension))
            metric = jax.lax.cond(due, lambda: scatter.refit(self.metric, independent), lambda: self.metric)
            scatter, since = jax.tree.map(lambda x: jnp.where(due, 0, x), (scatter, since))
            if not self.uses_gradient:  # keep the steps as long as they were
                growth = (metric.log_volume - self.metric.log_volume) / self.dimension
                step_size, room = step_size * jnp.exp(-growth), room - growth
        tuner = Tuner(phase.searching, scatter, since, room[..., phase.parents])
        return self._with(step_size=step_size, metric=metric, tuner=tuner).learn(differences, count, info)

    def learn(self, differences: list[jax.Array], count: jax.Array, info: Info) -> Self:
        """Whatever else the kernel tunes."""
        return self

    def freeze(self) -> Self:
        return self._with(
            step_size=self.step_size[0] if "step_size" in self.fixed else pooled(self.step_size), tuner=None
        )

    def log_volume(self) -> jax.Array | None:
        assert self.tuner is not None
        room = self.tuner.room
        return self.metric.log_volume + (
            -0.5 * jnp.log(room + 1e-20).sum(0) if self.uses_gradient else self.dimension * room
        )


def as_scale(scale: PyTree) -> PyTree:
    """A user's standard deviations, checked, with lists of numbers as arrays."""

    def is_vector(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(item, int | float) for item in node)

    scale = jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_vector(leaf) else leaf, scale, is_leaf=is_vector)
    check_positive("scale", scale)
    return scale
