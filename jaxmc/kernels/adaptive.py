"""What the self-tuning continuous kernels share: flat unconstrained coordinates, a step size and a metric."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import check_positive
from jaxmc.core.latents import Latents
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, namespace, pytree, static
from jaxmc.kernels.base import Kernel, Setting, Traits
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.schedule import Phase
from jaxmc.tuning.tuner import Differences, Tuner, adapt_step_size

# The most dimensions in which a full covariance is learnt. Gradients tell far more about it than positions do.
DENSE_WITH_GRADIENTS, _DENSE_WITHOUT = 256, 64
_DENSE_ANYWAY = 16  # in which it costs too little to do without, even where no correlation has been seen
_MOST_SHORTENED, _SHORTEST = 1 / 3, 1 / 256  # the share of steps, and the least factor, which is uniform in its log
UNSET = 0.0  # a length that `bind` is to fill in. None would be no leaf, so `retune` would change the structure.


@pytree
class Point:
    """The state of an `Adaptive` kernel: unconstrained `(coordinate, chain)` values, and what is cached about them.

    >>> point = jaxmc.extend.Point(jnp.zeros((3, 100)), logdensity=jnp.zeros(100))
    """

    coordinates: jax.Array
    logdensity: jax.Array
    gradient: Any = None
    own: Any = None  # the target's own unconstrained coordinates, if the kernel's have latents standardised

    @property
    def free(self) -> jax.Array:
        """The target's own unconstrained coordinates."""
        return self.coordinates if self.own is None else self.own


@pytree
class Adaptive(Kernel):
    """A kernel whose steps are `step_size` long in the frame that `metric` whitens. What is `fixed` is not tuned.

    A subclass supplies `default_step`, `goal` and `advance`: docs/own-kernel.md has one in full.

    >>> isinstance(jaxmc.random_walk(), jaxmc.extend.Adaptive)
    True
    """

    step_size: Any = UNSET
    metric: Any = 1.0
    tuner: Tuner | None = None
    fixed: frozenset[str] = static(default=frozenset())
    latents: Latents | None = dataclasses.field(default=None, kw_only=True)  # that the warm-up chose to standardise
    blocked: Any = dataclasses.field(default=None, kw_only=True)  # the share of the pilots' moves that had no chance
    periods: Any = dataclasses.field(default=None, kw_only=True)  # of the coordinates, as in core/circle.py
    uses_gradient: ClassVar[bool] = False
    shortens: ClassVar[bool] = False  # it multiplies its steps by `shortening`
    standardizes: ClassVar[bool] = False  # it reaches the target only by `evaluate`, `start` and `read`
    may_lengthen: ClassVar[bool] = True  # `retune` may lengthen its steps, as well as shorten them
    moves_continuously = True

    def default_step(self, dimension: int) -> float:
        """The step size from which tuning starts."""
        raise NotImplementedError(f"{type(self).__name__} needs a method default_step(dimension).")

    def goal(self) -> Any:
        """The acceptance rate to tune for."""
        raise NotImplementedError(f"{type(self).__name__} needs a method goal().")

    @property
    def dimension(self) -> int:
        return self.metric.dimension

    def bind(self, setting: Setting) -> Self:
        setting.need_density(type(self).__name__)
        step = or_default(self.step_size, self.default_step(setting.space.dimension), setting.space.dtype)
        return self._with(step_size=step, metric=Metric.of(self.metric, setting.space), periods=setting.space.periods)

    def lengths(self) -> dict[str, Any]:
        """The fields that `retune` scales."""
        return {"step_size": UNSET if self.step_size is None else self.step_size}

    def longest_step(self) -> jax.Array | None:
        """For each copy, the step size that goes once round some circle, where acceptance alone may set no limit."""
        if self.periods is None:
            return None
        factor = self.metric.factor
        xp = namespace(factor, self.periods)
        return xp.min(
            self.periods / (xp.linalg.norm(factor, axis=-1) if factor.ndim > self.periods.ndim else factor), -1
        )

    def evaluate(self, target: Target, coordinates: jax.Array) -> Point:
        wrapped = target.space.wrap_coordinates(coordinates)
        if self.latents is not None:
            return Point(wrapped, *self.latents.evaluate(target, coordinates, self.uses_gradient))
        if not self.uses_gradient:
            return Point(wrapped, target.free_logdensity(coordinates))
        try:
            return Point(wrapped, *target.free_gradient(coordinates))
        except (ValueError, NotImplementedError) as error:
            raise TypeError(
                f"{type(self).__name__} needs a gradient, and JAX cannot differentiate this log-density. Use "
                f"jaxmc.random_walk() or jaxmc.slice_sampler(). JAX said: {error}"
            ) from error

    def start(self, target: Target, value: PyTree) -> Point:
        own = target.space.unconstrain(value)
        return self.evaluate(target, own if self.latents is None else self.latents.standardize(target, own))

    def read(self, target: Target, state: Point) -> PyTree:
        return target.space.constrain(state.free)[0]

    def height(self, target: Target, state: Point) -> jax.Array:
        return state.logdensity

    def reporting(self, point: Point, info: Info) -> tuple[Point, Info]:
        """How `advance` ends, so that tuning sees the new point."""
        return point, info if self.tuner is None else dataclasses.replace(info, evidence=point)

    def shortening(self, noise: Noise) -> Any:
        """A factor on every chain's step. Where moves are blocked it is at times far under 1, to leave corners."""
        if self.blocked is None or self.tuner is not None:
            return 1
        u, rate = noise["shorten"].resized(1).uniform()[0], jnp.minimum(3 * self.blocked, _MOST_SHORTENED)
        return jnp.where(u < rate, _SHORTEST ** (1 - u / rate), 1).astype(self.step_size.dtype)

    def with_shortening(self, info: Info, factor: Any) -> Info:
        return info if self.blocked is None else info.with_events(_shortened=factor < 1)

    def had_no_chance(self, info: Info) -> jax.Array:
        """Which moves hit a wall, or a rise that is as steep."""
        return info.acceptance_probability == 0

    def traits(self) -> Traits:
        if self.uses_gradient:
            return Traits(tunes=True)
        size = self.dimension  # a random walk mixes in a time, and fits a covariance from a number, that grow with it
        return Traits(mixing_steps=25 + 8 * min(size, 100), num_pilots=min(max(8 * size, 64), 512), tunes=True)

    def begin_tuning(self, num_chains: int) -> Kernel:
        metric, limit = self.metric, DENSE_WITH_GRADIENTS if self.uses_gradient else _DENSE_WITHOUT
        if self.latents is not None and self.latents.known is not None and self.latents.known.diagonal:
            limit = _DENSE_ANYWAY
        if limit == _DENSE_ANYWAY and metric.low_rank is not None:
            metric = Metric(metric.factor)
        if not metric.dense and "metric" not in self.fixed and 1 < self.dimension <= limit:
            metric = Metric(jnp.diag(metric.factor))
        step_size = jnp.broadcast_to(self.step_size, num_chains)
        tuner = Tuner.start(step_size, metric, self.uses_gradient)
        blocked = jnp.zeros((), jnp.float32) if self.shortens and "step_size" not in self.fixed else None
        return self._with(step_size=step_size, metric=metric, tuner=tuner, blocked=blocked)

    def update(self, info: Info, phase: Phase) -> Self:
        return self.update_from(info, self.differences(info.evidence, phase), phase)

    def differences(self, point: Point, phase: Phase) -> Differences:
        assert self.tuner is not None
        return self.tuner.differences(self.metric, point.coordinates, point.gradient, phase, self.periods)

    def update_from(self, info: Info, differences: Differences, phase: Phase) -> Self:
        """`update`, for a warm-up that has its own use for the `differences`, which are costly."""
        assert self.tuner is not None
        step_size, metric = self.step_size, self.metric
        xp = namespace(step_size)
        tuner = self.tuner.observe(step_size, metric, info.evidence.gradient, differences, phase)
        if "step_size" not in self.fixed:
            counted = ~info.events.get("_wall", xp.zeros(len(step_size), bool))  # a wall says nothing of the step size
            step_size = adapt_step_size(step_size, info.acceptance_probability, counted, self.goal(), phase)
        if "metric" not in self.fixed:
            tuner, step_size, metric = tuner.refit(step_size, metric, phase)
        if "step_size" not in self.fixed and (longest := self._with(metric=metric).longest_step()) is not None:
            step_size = xp.minimum(step_size, longest)
        if (blocked := self.blocked) is not None:
            blocked = xp.where(phase.searching, 0, 0.9 * blocked + 0.1 * self.had_no_chance(info).mean(dtype="float32"))
        return self._with(step_size=step_size, metric=metric, tuner=tuner, blocked=blocked)

    def freeze(self) -> Self:
        step_size = self.step_size[0] if "step_size" in self.fixed else jnp.exp(jnp.log(self.step_size).mean())
        return self._with(step_size=step_size, tuner=None)

    def log_volume(self) -> jax.Array:
        assert self.tuner is not None
        return self.tuner.log_volume(self.metric)


@pytree
class Warmup(Kernel):
    """A warm-up that tunes an `Adaptive` kernel, but moves the pilots in another way. A subclass supplies `advance`."""

    kernel: Any
    stands_in: bool = static()  # whether its moves are another algorithm's than the kernel's

    def start(self, target: Target, value: PyTree) -> Point:
        return self.kernel.start(target, value)

    def read(self, target: Target, state: Point) -> PyTree:
        return self.kernel.read(target, state)

    def height(self, target: Target, state: Point) -> jax.Array:
        return self.kernel.height(target, state)

    def update(self, info: Info, phase: Phase) -> Self:
        return self._with(kernel=self.kernel.update(info, phase))

    def freeze(self) -> Kernel:
        return self.kernel.freeze()

    def log_volume(self) -> jax.Array:
        return self.kernel.log_volume()


def with_inverses[T](tree: T, keep: bool) -> T:
    """`tree`, with each kernel that is being tuned keeping the inverse of its metric, or not."""

    def one(node: Any) -> Any:
        if not isinstance(node, Adaptive) or node.tuner is None:
            return node
        return node._with(tuner=node.tuner.with_inverse(node.metric if keep else None))

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Adaptive))


def or_default(length: Any, default: float, dtype: Any) -> jax.Array:
    """`length` as an array, or `default` if it is `UNSET`."""
    if is_traced(length):
        return jnp.where(length == UNSET, default, length).astype(dtype)
    length = default if length is None or not np.asarray(length).any() else length
    return namespace(length).asarray(length, dtype)


def as_scale(scale: PyTree) -> PyTree:
    """A user's standard deviations, checked, with lists of numbers as arrays."""

    def is_vector(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(item, int | float) for item in node)

    scale = jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_vector(leaf) else leaf, scale, is_leaf=is_vector)
    check_positive("scale", scale.factor if isinstance(scale, Metric) else scale)
    return scale
