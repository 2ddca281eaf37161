"""Learning how far a Hamiltonian trajectory should run, and how often it needs finer steps."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import matmul, namespace, pytree

ROUGH = 8.0  # an energy error that a step which suits the whole target hardly ever makes


@pytree
class TrajectoryTuner:
    """Running estimates, in the whitened frame."""

    direction: jax.Array  # of the largest variance, by power iteration
    variance: jax.Array
    share: jax.Array  # of the ideal length: walls shorten it
    rough: jax.Array  # the rate of large energy errors

    @staticmethod
    def start(size: int, dtype: jnp.dtype) -> "TrajectoryTuner":
        direction = np.random.default_rng(0).normal(size=size)
        values = direction / np.linalg.norm(direction), 1, 1, 0
        return TrajectoryTuner(*(jnp.asarray(value, dtype) for value in values))

    @property
    def length(self) -> jax.Array:
        """A quarter period of the slowest direction, after which it has forgotten both its side and its distance."""
        return math.pi / 2 * self.variance**0.5 * self.share

    @property
    def substep_rate(self) -> jax.Array:
        """The share of trajectories that take half or quarter steps, so as to enter regions of high curvature."""
        return 2 / 3 * jnp.minimum(100 * self.rough, 1)

    @property
    def bend_factor(self) -> jax.Array:
        """A target that is both rough and wider than its curvature suggests is bent, so the way across it is longer."""
        return 1 + self.substep_rate * jnp.clip(self.variance - 1, 0, 3)

    def update(
        self,
        differences: list[jax.Array],
        count: jax.Array,
        walls: jax.Array,
        rough: jax.Array,
        searching: jax.Array,
        nested: bool,
    ) -> "TrajectoryTuner":
        """A `nested` kernel goes by curvature: the spread across chains overstates a conditional's or a mode's."""
        x, g = differences
        xp = namespace(x)
        # Even chains find the direction and odd ones measure it, or in many dimensions noise would pass for variance.
        projection, odd = matmul(self.direction, x), np.arange(x.shape[1]) % 2 == 1
        variance = 2 * xp.sum(projection**2, where=odd) / count
        direction = 3 * self.direction + matmul(x, xp.where(odd, 0, projection)) / xp.sum(projection**2) * 2
        if nested:
            variance = xp.minimum(variance, 1.5 * len(g) * count / xp.sum(g**2))
        variance = xp.clip(variance, 1e-6, 1e6)
        new = TrajectoryTuner(
            direction / xp.linalg.norm(direction),
            self.variance * (variance / self.variance) ** xp.where(searching, 0.5, 0.15).astype(x.dtype),
            xp.where(searching, 1, xp.minimum(self.share * xp.exp(0.3 - walls.mean(dtype=x.dtype)), 1)),
            xp.where(searching, 0, 0.94 * self.rough + 0.06 * rough.mean(dtype=x.dtype)),
        )
        sound = (xp.linalg.norm(new.direction) > 0.5) & xp.isfinite(new.variance)
        return jax.tree.map(lambda a, b: xp.where(sound, a, b), new, self)
