"""Slice sampling along a line, and around an ellipse."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.target import Target
from jaxmc.core.traced import Traced, trace, with_args
from jaxmc.core.tree import PyTree, over_chains, pytree, where
from jaxmc.kernels.accept import irregular
from jaxmc.kernels.adaptive import Adaptive, Point, as_scale
from jaxmc.kernels.base import Kernel, Setting, Traits
from jaxmc.kernels.info import Info
from jaxmc.kernels.local import unpacking
from jaxmc.kernels.metropolis import Proposing
from jaxmc.kernels.proposals import as_source, bind_law
from jaxmc.random.noise import Noise

_MAX_TRIES = 50  # by when the bracket has shrunk below a float's precision
_USUAL_TRIES = 8  # until the slowest of many chains has found its point


def slice_sampler(scale: PyTree = None) -> Kernel:
    """Pick a level under the density and a random line, and shrink a bracket on it to a point above (Neal 2003).

    The warm-up learns the directions' covariance and the bracket's width. `scale`, a guess at each unconstrained
    coordinate's standard deviation, is where it starts. No gradient is needed.

    >>> bool(jaxmc.sample(key, lambda x: -jnp.abs(x), 0.0, jaxmc.slice_sampler()).converged)
    True
    """
    return Slice(metric=1.0 if scale is None else as_scale(scale))


def elliptical_slice(prior: Any) -> Kernel:
    """Slice sampling around the ellipse through x and a draw from a Gaussian `prior` (Murray et al. 2010).

    The target is the full joint, prior included. `prior` is a `Normal` or `MultivariateNormal`, or a function
    `prior(position, *args)` of the other blocks that returns one. There is nothing to tune.

    >>> prior = dist.Normal(jnp.zeros(3), 1.0)
    >>> joint = lambda x: prior.log_prob(x).sum() - jnp.sum((x - 1) ** 2)
    >>> bool(jaxmc.sample(key, joint, jnp.zeros(3), jaxmc.elliptical_slice(prior)).converged)
    True
    """
    return EllipticalSlice(as_source(prior, "elliptical_slice"), None)


def shrink[T](
    noise: Noise, current: T, at: Callable[[jax.Array], tuple[T, jax.Array]], width: Any, dtype: Any
) -> tuple[T, Info]:
    """Shrink a random bracket about t = 0 until `at(t)`, a state and its log-ratio to `current`, is in the slice.

    The acceptance probability that is reported is whether the first try was.
    """
    level, offset = noise["slice"].uniform((2,), dtype)

    def attempt(carry: Any) -> Any:
        turn, low, high, state, info = carry
        t = low + (high - low) * noise["try"].at(turn).uniform((), dtype)
        new, log_ratio = at(t)
        found = ~info.accepted & (log_ratio > jnp.log(level)) & (log_ratio < jnp.inf)
        events = jax.tree.map(lambda old, now: old | (now & ~info.accepted), info.events, irregular(log_ratio))
        info = Info(info.acceptance_probability + (found & (turn == 0)), info.accepted | found, events)
        return turn + 1, jnp.where(t < 0, t, low), jnp.where(t < 0, high, t), where(found, new, state), info

    def searching(carry: Any) -> jax.Array:
        turn, *_, info = carry
        return (turn < _MAX_TRIES) & ~info.accepted.all()

    nothing = Info(jnp.zeros_like(level), level < 0, irregular(level))
    carry = jnp.int32(0), -offset * width, (1 - offset) * width, current, nothing
    *_, state, info = jax.lax.while_loop(searching, attempt, carry)
    return state, info


@pytree
class Slice(Adaptive):
    separable = standardizes = True

    def default_step(self, dimension: int) -> float:
        return 10.0

    def goal(self) -> float:
        return 0.3  # a bracket about three slices wide, so that none is needed to step out

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        z = noise["direction"].normal((self.dimension,), state.coordinates.dtype)
        direction = self.metric.displace(z / jnp.linalg.norm(z, axis=0))

        def at(t: jax.Array) -> tuple[Point, jax.Array]:
            point = self.evaluate(target, state.coordinates + t * direction)
            return point, point.logdensity - state.logdensity

        return self.reporting(*shrink(noise, state, at, self.step_size, z.dtype))

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), cost=lambda: _USUAL_TRIES)


@pytree
class EllipticalSlice(Proposing):
    law: Any
    centre: Traced | None
    moves_continuously = True

    def bind(self, setting: Setting) -> Self:
        setting.need_density("elliptical_slice")
        law = bind_law(self.law, setting.given, setting, "prior")
        if self.centre is not None:
            return self._with(law=law, centre=with_args(self.centre, setting.args))

        def centre(*inputs: Any) -> jax.Array:
            prior = unpacking(self.law)(*inputs)
            while type(prior).__name__ in ("Independent", "ExpandedDistribution"):  # NumPyro's wrappers
                prior = prior.base_dist
            if type(prior).__name__ not in ("Normal", "MultivariateNormal"):
                raise TypeError(
                    f"elliptical_slice needs a Normal or MultivariateNormal prior, not {type(prior).__name__}."
                )
            return jnp.broadcast_to(jnp.asarray(prior.loc, law.layout.dtypes[0]), law.layout.shapes[0])

        return self._with(law=law, centre=trace(centre, *setting.given, args=setting.args))

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        assert self.centre is not None
        (x, logdensity), mean_of = state, self.centre
        position, index = target.given(x)
        centre = over_chains(lambda p: mean_of(p, *index))(position)
        other, sound = self.law.draw(noise["prior"], position, index)
        log_prior = self.law.log_prob(x, position, index)

        def at(angle: jax.Array) -> tuple[Any, jax.Array]:
            y = centre + (x - centre) * jnp.cos(angle) + (other - centre) * jnp.sin(angle)
            height = target.logdensity(y)
            return (y, height), (height - logdensity) - (self.law.log_prob(y, position, index) - log_prior)

        state, info = shrink(noise, state, at, 2 * math.pi, x.dtype)
        return state, dataclasses.replace(info, events=info.events | {"invalid": ~sound})

    couple = Kernel.couple

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), cost=lambda: _USUAL_TRIES)
