"""Hamiltonian dynamics in the whitened frame, for the gradient kernels."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.core.errors import check_positive, happened
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import UNSET, Adaptive, Point, as_scale
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise
from jaxmc.tuning.trajectory import ROUGH

DIVERGENT = 1000.0  # an energy error at which the integrator has become unstable


@pytree
class PhasePoint:
    point: Point
    momentum: jax.Array
    force: jax.Array

    @property
    def kinetic(self) -> jax.Array:
        return 0.5 * jnp.sum(self.momentum**2, 0)

    @property
    def energy(self) -> jax.Array:
        return self.kinetic - self.point.logdensity

    def energy_above(self, start: "PhasePoint") -> jax.Array:
        return (start.point.logdensity - self.point.logdensity) + (self.kinetic - start.kinetic)

    def failures(self, start: "PhasePoint") -> dict[str, jax.Array]:
        """Leaving the support at a modest speed is hitting a wall, which a smaller step would not have avoided."""
        error = self.energy_above(start)
        wall = ~jnp.isfinite(self.point.logdensity) & (self.kinetic - start.kinetic < DIVERGENT**2)
        return {"_wall": wall, "divergent": ~wall & ~(error < DIVERGENT), "_rough": ~wall & ~(error < ROUGH)}


@pytree
class Hamiltonian(Adaptive):
    target_acceptance: Any = 0.8
    uses_gradient: ClassVar[bool] = True
    separable = standardizes = shortens = True

    def default_step(self, dimension: int) -> float:
        return 0.8 / dimension**0.25

    def goal(self) -> Any:
        return self.target_acceptance

    def draw_momentum(self, noise: Noise, target: Target, point: Point) -> PhasePoint:
        return PhasePoint(
            point, noise["momentum"].normal((self.dimension,), point.coordinates.dtype), self._force(target, point)
        )

    def leapfrog(self, target: Target, particle: PhasePoint, step: jax.Array) -> PhasePoint:
        momentum = particle.momentum + step / 2 * particle.force
        point = self.evaluate(target, particle.point.coordinates + step * self.metric.displace(momentum))
        force = self._force(target, point)
        return PhasePoint(point, momentum + step / 2 * force, force)

    def trajectory(self, noise: Noise, target: Target, state: Point, step: jax.Array, count: Any) -> tuple[Point, Info]:
        """Propose the end of `count` leapfrog steps, and accept it by its energy error.

        Only the end's log-density is needed, so if that is dear, the steps do without.
        """
        start, single = self.draw_momentum(noise, target, state), isinstance(count, int) and count == 1
        if single or not target.has_dear_values or target.local is not None:
            return self.decide(noise, start, self.follow(target, start, step, count))
        end = self.follow(dataclasses.replace(target, skips_values=True), start, step, count)
        logdensity = end.point.logdensity + target.free_logdensity(end.point.free)  # the first is any latents' Jacobian
        return self.decide(
            noise, start, dataclasses.replace(end, point=dataclasses.replace(end.point, logdensity=logdensity))
        )

    def follow(self, target: Target, start: PhasePoint, step: jax.Array, count: Any) -> PhasePoint:
        return jax.lax.fori_loop(0, count, lambda _, particle: self.leapfrog(target, particle, step), start)

    def decide(self, noise: Noise, start: PhasePoint, end: PhasePoint) -> tuple[Point, Info]:
        point, info = accept(noise, start.point, end.point, end.point.logdensity, -end.energy_above(start))
        info = dataclasses.replace(info, energy=jnp.where(info.accepted, end.energy, start.energy))
        return self.reporting(point, info.with_events(**end.failures(start)))

    def _force(self, target: Target, point: Point) -> jax.Array:
        # Any force that depends only on the position keeps the dynamics reversible, so zero can stand in for NaN.
        return self.metric.force(jnp.where(jnp.isnan(point.gradient), 0, point.gradient))


def settings(step_size: Any, scale: PyTree, target_acceptance: Any) -> dict[str, Any]:
    """The fields of a `Hamiltonian`. A step size means nothing in a metric yet to be learnt, so it fixes that too."""
    check_positive("step_size", step_size)
    if jnp.ndim(0 if step_size is None else step_size):
        raise ValueError("step_size must be one number. Give each coordinate's size as scale=.")
    if happened((target_acceptance <= 0) | (target_acceptance >= 1)):
        raise ValueError(f"target_acceptance must lie between 0 and 1, not {target_acceptance}.")
    fixed = {"step_size", "metric"} if step_size is not None else {"metric"} if scale is not None else set()
    metric = 1.0 if scale is None else as_scale(scale)
    step_size = UNSET if step_size is None else step_size
    return {"step_size": step_size, "metric": metric, "target_acceptance": target_acceptance, "fixed": frozenset(fixed)}
