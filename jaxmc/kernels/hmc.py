"""Hamiltonian Monte Carlo, with one jittered trajectory length for all chains."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.errors import check_positive, whole_number
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, namespace, pytree, static, where
from jaxmc.kernels.adaptive import UNSET, Point, or_default
from jaxmc.kernels.base import Kernel, Setting, Traits
from jaxmc.kernels.hmc_warmup import HMCWarmup
from jaxmc.kernels.info import Info
from jaxmc.kernels.leapfrog import Hamiltonian, PhasePoint, settings
from jaxmc.random.noise import Noise

MAX_STEPS = 256  # at the full step size
_FROM_NORMAL = 0.8  # the share of steps that propose from a normal that fits
_FIRST_LENGTH = 1.6  # about a quarter period on a standard normal


def hmc(
    step_size: Any = None,
    num_steps: int | None = None,
    *,
    trajectory_length: Any = None,
    scale: PyTree = None,
    target_acceptance: float = 0.8,
) -> Kernel:
    """Draw a momentum, follow Hamilton's equations by leapfrog steps, and accept by the energy error (Neal 2011).

    The warm-up learns whatever is not given. `scale` is each unconstrained coordinate's standard deviation, and so
    fixes the metric. `step_size` is in units of `scale`, which is then 1 unless given. `num_steps` is exact, and
    `trajectory_length` is jittered by a half either way.

    >>> run = jaxmc.sample(key, lambda x: -jnp.sum(x**2) / 2, jnp.zeros(3), jaxmc.hmc(step_size=0.5, num_steps=3))
    >>> float(run.kernel.step_size)
    0.5
    """
    if num_steps is not None and trajectory_length is not None:
        raise ValueError("Give num_steps or trajectory_length, not both.")
    check_positive("trajectory_length", trajectory_length)
    fields = settings(step_size, scale, target_acceptance)
    if trajectory_length is not None:
        fields |= {"fixed": fields["fixed"] | {"trajectory_length"}, "trajectory_length": trajectory_length}
    count = None if num_steps is None else whole_number("num_steps", num_steps)
    return HMC(**fields, num_steps=count)


@pytree
class HMC(Hamiltonian):
    trajectory_length: Any = UNSET
    substep_rate: Any = 0.0  # the share of trajectories that take half or quarter steps, to enter narrow regions
    num_steps: int | None = static(default=None)
    nested: bool = static(default=False)  # as in `Setting`
    centre: Any = None  # of the normal whose covariance is the metric, if the target of this run is all but that

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        jitter, rounding, substeps = self.shared_draws(noise)
        if self.centre is not None:
            return self._mostly_from_normal(noise, target, state, *self.jittered_steps(jitter, rounding), substeps)
        return self.integrate(noise, target, state, *self.jittered_steps(jitter, rounding), substeps)

    def _mostly_from_normal(
        self, noise: Noise, target: Target, state: Point, step: jax.Array, wanted: Any, substeps: Any
    ) -> tuple[Point, Info]:
        """A quarter period of the normal's exact flow, or at times an ordinary trajectory, to get through any tails.

        That flow swaps the whitened position with the momentum, so it proposes an independent draw for one evaluation.
        It is taken as one free step from the centre, so that the log-density is compiled only once.
        """
        exact, start = noise["normal"].resized(1).uniform()[0] < _FROM_NORMAL, self.draw_momentum(noise, target, state)
        centre = jnp.broadcast_to(self.centre[:, None], state.coordinates.shape)
        substeps = jnp.where(exact, 1, substeps)
        free = PhasePoint(dataclasses.replace(state, coordinates=centre), start.momentum, jnp.zeros_like(centre))
        count = jnp.where(exact, 1, jnp.clip(wanted, 1, MAX_STEPS).astype(jnp.int32) * substeps)
        end = self.follow(target, where(exact, free, start), jnp.where(exact, 1, step / substeps), count)
        swapped = jnp.where(exact, self.metric.whiten(state.coordinates - centre), end.momentum)
        point, info = self.decide(noise, start, dataclasses.replace(end, momentum=swapped))
        failures = {name: info.events[name] & ~exact for name in ("divergent", "_rough")}  # of the integrator
        return point, self.with_substep_events(info.with_events(**failures), substeps, wanted > 2 * MAX_STEPS)

    def shared_draws(self, noise: Noise) -> tuple[jax.Array, jax.Array, Any]:
        """For all chains alike: two uniforms, and the 1, 2 or 4 substeps that each step is cut into."""
        first, second, u = noise["length"].resized(1).uniform((3,))[:, 0].astype(self.step_size.dtype)
        if self.num_steps is not None:  # which is exact, and so gives a loop of known length
            return first, second, 1
        substeps = jnp.where(u < self.substep_rate / 2, 4, jnp.where(u < self.substep_rate, 2, 1))
        return first, second, substeps.astype(jnp.int32)

    def jittered_steps(self, jitter: jax.Array, rounding: jax.Array) -> tuple[jax.Array, Any]:
        """The size of the steps, and how many of them are wanted, before that is rounded down."""
        if self.num_steps is not None:
            return self.step_size, self.num_steps
        length = (0.5 + jitter) * self.trajectory_length
        step = self.step_size if "step_size" in self.fixed else jnp.minimum(self.step_size, length)
        return step, length / self.step_size.ravel()[0] + rounding

    def integrate(
        self, noise: Noise, target: Target, state: Point, step: jax.Array, wanted: Any, substeps: Any
    ) -> tuple[Point, Info]:
        count = self.num_steps or jnp.clip(wanted, 1, MAX_STEPS).astype(jnp.int32)
        factor = self.shortening(noise)
        point, info = self.trajectory(noise, target, state, factor * step / substeps, count * substeps)
        return point, self.with_substep_events(self.with_shortening(info, factor), substeps, wanted > 2 * count)

    def had_no_chance(self, info: Info) -> jax.Array:
        return info.events["_wall"]  # substeps see to the rest

    def _force(self, target: Target, point: Point) -> jax.Array:
        """An unstable trajectory would run off to absurd values, where a solver gives up with an error.

        A bounded force prevents that (Roberts and Tweedie 1996). In a tuned metric the force is about the root of the
        dimension, so the bound is seldom met.
        """
        force = super()._force(target, point)
        if not target.may_raise or "metric" in self.fixed:
            return force
        force = jnp.nan_to_num(force).clip(-1e15, 1e15)
        return force * jnp.minimum(1, (self.dimension**0.5 + 3) / jnp.linalg.norm(force, axis=0))

    def with_substep_events(self, info: Info, substeps: Any, truncated: jax.Array) -> Info:
        quartered = jnp.equal(substeps, 4)
        return info.with_events(
            _quartered=quartered, _rough_when_quartered=quartered & info.events["_rough"], _truncated=truncated
        )

    def bind(self, setting: Setting) -> Self:
        length = or_default(self.trajectory_length, _FIRST_LENGTH, setting.space.dtype)
        rate = namespace(self.substep_rate).asarray(self.substep_rate, setting.space.dtype)
        return (
            super().bind(setting)._with(trajectory_length=length, substep_rate=rate, nested=setting.nested, centre=None)
        )

    def lengths(self) -> dict[str, Any]:
        """If the user gave neither, the trajectory's length follows the step size, and so keeps its number of steps."""
        given = self.fixed & {"step_size", "trajectory_length"}
        return super().lengths() | ({} if given else {"trajectory_length": self.trajectory_length})

    def traits(self) -> Traits:
        def cost() -> jax.Array:
            count = self.num_steps or jnp.clip(self.trajectory_length / self.step_size, 1, MAX_STEPS)
            each = jnp.max(count * (1 + 2 * self.substep_rate))
            return each if self.centre is None else _FROM_NORMAL + (1 - _FROM_NORMAL) * each

        return dataclasses.replace(super().traits(), cost=cost)

    def begin_tuning(self, num_chains: int) -> Kernel:
        return HMCWarmup.of(super().begin_tuning(num_chains))
