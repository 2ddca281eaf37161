"""Hamiltonian Monte Carlo, with one jittered trajectory length for all chains."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.errors import check_positive, whole_number
from jaxmc.core.noise import Noise
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.base import Kernel, Setting
from jaxmc.kernels.info import Info
from jaxmc.kernels.leapfrog import Hamiltonian, settings
from jaxmc.tuning.trajectory import Reach

MAX_STEPS = 256  # at the full step size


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
        fields["fixed"] |= {"trajectory_length"}
    count = None if num_steps is None else whole_number("num_steps", num_steps)
    return HMC(**fields, trajectory_length=trajectory_length, num_steps=count)


@pytree
class HMC(Hamiltonian):
    trajectory_length: Any = None
    caution: Any = 0.0
    reach: Reach | None = None
    num_steps: int | None = static(default=None)
    brief: bool = static(default=False)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        jitter, rounding, fineness = self.shared_draws(noise)
        length, step, wanted = (0.5 + jitter) * self.trajectory_length, self.step_size, self.num_steps
        if wanted is None:
            wanted = length / step.ravel()[0] + rounding
            step = step if "step_size" in self.fixed else jnp.minimum(step, length)
        if self.tuner is not None:  # short flights shed the energy of a far start
            wanted = jnp.where(self.tuner.searching, 3 + 3 * jitter, wanted)
            step = jnp.where(self.tuner.searching, self.step_size, step)
        count = self.num_steps or jnp.clip(wanted, 1, MAX_STEPS).astype(jnp.int32)
        point, info = self.fly(noise, target, state, step / fineness, count * fineness)
        return point, self.judged(info, fineness, wanted > 2 * count)

    def shared_draws(self, noise: Noise) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For all chains alike: two uniforms, and the number of pieces that each step is cut into.

        That is 1, or for a share `caution` of the trajectories 2 or 4. One draw compiles the generator once.
        """
        first, second, u = noise["length"].resized(1).uniform((3,))[:, 0].astype(self.step_size.dtype)
        return first, second, jnp.where(u < self.caution / 2, 4, jnp.where(u < self.caution, 2, 1)).astype(jnp.int32)

    def judged(self, info: Info, fineness: jax.Array, cramped: jax.Array) -> Info:
        """Of the large energy errors, only those at the finest step are worth counting."""
        events, finest = dict(info.events), fineness == 4
        rough = events["rough"] if self.tuner else events.pop("rough")
        return dataclasses.replace(info, events=events).with_events(
            finest=finest, rough_at_finest=finest & rough, cramped=cramped
        )

    def bind(self, setting: Setting) -> Self:
        dtype, length = setting.space.dtype, 1.6 if self.trajectory_length is None else self.trajectory_length
        changes = {"trajectory_length": jnp.asarray(length, dtype), "caution": jnp.asarray(self.caution, dtype)}
        return super().bind(setting)._with(**changes, brief=setting.nested)

    def begin_tuning(self, num_chains: int) -> Self:
        reach = Reach.start(self.dimension, self.step_size.dtype)
        return super().begin_tuning(num_chains)._with(reach=reach, caution=jnp.zeros_like(self.caution))

    def learn(self, differences: list[jax.Array], count: jax.Array, info: Info) -> Self:
        assert self.reach is not None and self.tuner is not None
        reach = self.reach.update(
            differences, count, info.events["wall"], info.events["rough"], self.tuner.searching, self.brief
        )
        length = self.trajectory_length if "trajectory_length" in self.fixed else reach.length
        step_size = self.step_size
        if "step_size" not in self.fixed and self.num_steps is None:  # a longer step would never be tried
            step_size = jnp.where(self.tuner.searching, step_size, jnp.minimum(step_size, 1.5 * length))
        return self._with(reach=reach, trajectory_length=length, step_size=step_size)

    def freeze(self) -> Self:
        assert self.reach is not None
        frozen = super().freeze()._with(reach=None)
        if "step_size" in self.fixed or self.num_steps is not None:
            return frozen
        length = self.trajectory_length if "trajectory_length" in self.fixed else self.reach.length * self.reach.detour
        return frozen._with(caution=self.reach.caution, trajectory_length=length)

    def cost(self) -> Any:
        count = self.num_steps or jnp.clip(self.trajectory_length / self.step_size, 1, MAX_STEPS)
        return jnp.max(count * (1 + 2 * self.caution))
