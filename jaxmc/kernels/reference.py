"""The hottest distribution of a tempering ladder: the prior, a wide Gaussian that follows the pilots, or flat."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc import distributions as dist
from jaxmc.core.heat import FLAT, Factor, Heat
from jaxmc.core.layout import spans
from jaxmc.core.space import Part, Space
from jaxmc.core.traced import with_args
from jaxmc.core.tree import PyTree, count_chains, float_type, over_chains, pytree, static
from jaxmc.distributions.law import Law
from jaxmc.distributions.special import LOG_ROOT_TWO_PI
from jaxmc.kernels.base import Setting
from jaxmc.random.noise import Noise

# Families whose parameters have the leading axes of a draw, and whose entries are independent.
_ELEMENTWISE: tuple[type, ...] = dist.Normal, dist.TruncatedNormal, dist.StudentT, dist.Uniform, dist.Exponential
_ELEMENTWISE += dist.Gamma, dist.InverseGamma, dist.Beta, dist.Bernoulli, dist.Categorical, dist.Poisson


@pytree
class Reference:
    """The Gaussian is over the unconstrained floating coordinates, and flat over angles and the rest.

    If the reference is `flat`, the Gaussian only says where to search for modes.
    """

    prior: Any
    loc: Any = None
    scale: Any = None
    flat: bool = static(default=False)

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
        return dataclasses.replace(self, loc=zeros, scale=zeros + 10)

    def coordinates(self, space: Space, value: PyTree) -> jax.Array | None:
        part = _floats(space)
        return None if self.loc is None else part.space.unconstrain(part.get(value))

    def logdensity(self, space: Space, value: PyTree) -> jax.Array:
        if self.prior is not None:
            return self.prior.log_prob(value)
        if self.flat or self.loc is None:
            return jnp.zeros(count_chains(value), space.dtype)
        part = _floats(space)
        return _gaussian(part.space, part.get(value), self.loc, self.scale)

    def heat(self, space: Space, beta: jax.Array) -> Heat:
        return Heat(beta, functools.partial(self.logdensity, space), tuple(self._factors(space)))

    def _factors(self, space: Space) -> list[Factor | None]:
        if self.prior is not None:
            if type(self.prior) is not Law or self.prior.family not in _ELEMENTWISE:
                return [None] * len(space.constraints)
            parameters, _ = self.prior.source(jnp.zeros(2, jnp.uint32), None)
            return [Factor(functools.partial(_of_family, self.prior.family), parameters)]
        factors: list[Factor | None] = [FLAT] * len(space.constraints)
        if not self.flat:
            part = _floats(space)
            for i, shape, span in zip(part.members, part.space.free_shapes, spans(part.space.free_shapes), strict=True):
                factors[i] = Factor(_gaussian, (self.loc[span].reshape(shape), self.scale[span].reshape(shape)))
        return factors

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
        scale = jnp.where(sound, jnp.maximum(self.scale * (scale / self.scale) ** 0.1, 10), self.scale)
        return dataclasses.replace(self, loc=loc, scale=scale)


def _gaussian(space: Space, value: PyTree, loc: jax.Array, scale: jax.Array) -> jax.Array:
    free, loc, scale = space.unconstrain(value), loc.reshape(-1, 1), scale.reshape(-1, 1)
    terms = 0.5 * ((free - loc) / scale) ** 2 + jnp.log(scale) + LOG_ROOT_TWO_PI
    if (periods := space.periods) is not None:
        terms = jnp.where(periods[:, None] < jnp.inf, jnp.log(periods[:, None]), terms)
    return -terms.sum(0) - space.constrain(free)[1]


def _of_family(family: Any, space: Space, value: jax.Array, *parameters: jax.Array) -> jax.Array:
    return over_chains(lambda x: family.density(x.astype(float_type(x, parameters[0])), *parameters).sum())(value)


def _floats(space: Space) -> Part:
    return space.part([i for i, dtype in enumerate(space.layout.dtypes) if jnp.issubdtype(dtype, jnp.floating)])
