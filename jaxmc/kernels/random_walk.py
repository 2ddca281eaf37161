"""Random-walk Metropolis with Gaussian steps."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.circle import shortest
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, where
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import Adaptive, Point, as_scale
from jaxmc.kernels.base import Kernel, Targets, Values
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise


def random_walk(scale: PyTree = None) -> Kernel:
    """Propose x + F z with z standard normal, and accept with probability min(1, p(y) / p(x)) (Metropolis et al. 1953).

    `scale` is each unconstrained coordinate's standard deviation: one number, or a tree like the position. A warm-up
    starts from it, and learns the covariance F F^T across chains. No gradient is needed.

    >>> run = jaxmc.sample(key, lambda x: -jnp.abs(x), 0.0, jaxmc.random_walk())
    >>> bool(run.converged)
    True
    """
    return RandomWalk() if scale is None else RandomWalk(1.0, as_scale(scale))


@pytree
class RandomWalk(Adaptive):
    separable = standardizes = shortens = True

    def default_step(self, dimension: int) -> float:
        return 2.38 / dimension**0.5

    def goal(self) -> float:
        return 0.234 + 0.2 / self.dimension  # Gelman, Roberts and Gilks (1996)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        factor = self.shortening(noise)
        point, info = self._decide(noise, target, state, self._propose(state, factor, self._normal(noise, state)))
        return self.reporting(point, self.with_shortening(info, factor))

    def couple(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        """The reflection-maximal coupling (Bou-Rabee et al. 2020), with one accept uniform for both."""
        x, y = map(self.start, targets, values)
        z, factor = self._normal(noise, x), self.shortening(noise)
        gap = self.metric.whiten(shortest(x.coordinates - y.coordinates, self.periods)) / (factor * self.step_size)
        along, squared = jnp.sum(z * gap, 0), jnp.sum(gap**2, 0)
        same = jnp.log(noise["meet"].uniform((), z.dtype)) < -along - squared / 2
        first = self._propose(x, factor, z)
        second = jnp.where(same, first, self._propose(y, factor, z - 2 * along / squared * gap))
        moved = []
        for target, value, point, proposal in zip(targets, values, (x, y), (first, second), strict=True):
            point, info = self._decide(noise, target, point, proposal)
            moved.append(where(info.accepted, self.read(target, point), value))
        return tuple(moved), info

    def _normal(self, noise: Noise, state: Point) -> jax.Array:
        return noise["step"].normal((self.dimension,), state.coordinates.dtype)

    def _propose(self, state: Point, factor: Any, z: jax.Array) -> jax.Array:
        return state.coordinates + factor * self.step_size * self.metric.displace(z)

    def _decide(self, noise: Noise, target: Target, state: Point, proposal: jax.Array) -> tuple[Point, Info]:
        new = self.evaluate(target, proposal)
        point, info = accept(noise, state, new, new.logdensity, new.logdensity - state.logdensity)
        return point, info if self.tuner is None else info.with_events(_outside=~jnp.isfinite(new.logdensity))

    def had_no_chance(self, info: Info) -> jax.Array:
        return info.events["_outside"]
