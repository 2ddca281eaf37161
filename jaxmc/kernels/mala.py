"""The Metropolis-adjusted Langevin algorithm."""

from typing import Any

from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.info import Info
from jaxmc.kernels.leapfrog import Hamiltonian, settings
from jaxmc.random.noise import Noise


def mala(step_size: Any = None, *, scale: PyTree = None, target_acceptance: float = 0.574) -> Kernel:
    """Propose x + (h^2 / 2) S g + h F z, with S = F F^T and h the step size (Roberts and Tweedie 1996).

    That is one leapfrog step. The settings are those of `hmc`.

    >>> bool(jaxmc.sample(key, lambda x: -jnp.sum(x**2) / 2, jnp.zeros(3), jaxmc.mala()).converged)
    True
    """
    return MALA(**settings(step_size, scale, target_acceptance))


@pytree
class MALA(Hamiltonian):
    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        factor = self.shortening(noise)
        point, info = self.trajectory(noise, target, state, factor * self.step_size, 1)
        return point, self.with_shortening(info, factor)
