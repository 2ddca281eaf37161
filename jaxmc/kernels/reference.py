"""The hottest distribution of a tempering ladder: the prior, or a wide Gaussian that follows the pilots."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.space import Part, Space
from jaxmc.core.traced import with_args
from jaxmc.core.tree import PyTree, count_chains, pytree
from jaxmc.distributions.law import Law
from jaxmc.kernels.base import Setting
from jaxmc.random.noise import Noise


@pytree
class Reference:
    """The Gaussian is over the unconstrained coordinates of the floating leaves. It is flat over angles and others."""

    prior: Any
    loc: Any = None
    scale: Any = None

    def bind(self, setting: Setting) -> "Reference":
        if isinstance(self.prior, Law):
            return with_args(self, setting.args)
        if self.prior is not None:
            return Reference(
                Law.of(lambda _, *args: self.prior(*args), (None,), setting.args, "prior", setting.space.layout)
            )
        part = _floats(setting.space)
        if self.loc is not None or not part.members:
            return self
        zeros = jnp.zeros(part.space.dimension, part.space.dtype)
        return Reference(None, zeros, zeros + 10)

    def coordinates(self, space: Space, value: PyTree) -> jax.Array | None:
        part = _floats(space)
        return None if self.loc is None else part.space.unconstrain(part.get(value))

    def logdensity(self, space: Space) -> Callable[[PyTree], jax.Array]:
        def evaluate(value: PyTree) -> jax.Array:
            if self.prior is not None:
                return self.prior.log_prob(value)
            free = self.coordinates(space, value)
            if free is None:
                return jnp.zeros(count_chains(value), space.dtype)
            z, periods = (free - self.loc[:, None]) / self.scale[:, None], _floats(space).space.periods
            squares = jnp.sum((z if periods is None else jnp.where(periods[:, None] < jnp.inf, 0, z)) ** 2, 0)
            return -0.5 * squares - _floats(space).space.constrain(free)[1]

        return evaluate

    def scatter(self, noise: Noise, space: Space) -> jax.Array:
        """Unconstrained coordinates from the prior, or from the Gaussian with anything down to a tenth of its width."""
        if self.prior is not None:
            return space.unconstrain(self.prior.draw(noise)[0])
        z, width = noise.normal((space.dimension,), space.dtype), 0.1 ** noise["width"].uniform((), space.dtype)
        return self.loc[:, None] + width * self.scale[:, None] * z

    def around(self, cold: jax.Array | None) -> "Reference":
        """Moved towards covering the `cold` chains, and twenty times the width of the modes that they are in."""
        if cold is None:
            return self
        cold = cold[:, :128]
        gaps = jnp.sort(jnp.abs(cold - jnp.roll(cold, 1, -1)), -1)
        width = gaps[:, gaps.shape[1] // 5] / 0.36  # the lower gaps are within modes
        scale = jnp.maximum(20 * width, 3 * cold.std(-1))
        sound = jnp.isfinite(scale) & (scale > 0)
        loc = jnp.where(sound, self.loc + 0.1 * (cold.mean(-1) - self.loc), self.loc)
        # It never gets narrower than it began, since that would only hide modes.
        return Reference(
            None, loc, jnp.where(sound, jnp.maximum(self.scale * (scale / self.scale) ** 0.1, 10), self.scale)
        )


def _floats(space: Space) -> Part:
    return space.part([i for i, dtype in enumerate(space.layout.dtypes) if jnp.issubdtype(dtype, jnp.floating)])
