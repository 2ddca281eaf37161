"""A change of variables that takes the funnel out of a hierarchy.

A latent x, given the hyperparameters h above it, is close to a normal whose precision D(h) and mean m(h) can be read
off the log-density's gradient. The kernel moves z in its place:

    x = m(h) + z / sqrt(D(h)),    with log-density    log p(x, h) - sum(log D(h)) / 2.

D is the secant of the gradient across a fixed bracket, and m is one Newton step from the bracket's centre, after
Kleppe's dynamically rescaled HMC (2019). Both are exact for a Gaussian prior, however far down the neck. The map is
triangular, so the density above is right for any m and any positive D: a poor fit only mixes slowly.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.target import Target
from jaxmc.core.tree import either, pytree, static

MAX_LEVELS = 3
# A latent's scale must be this many times the spacing of its floats. Further down the neck, rounding would put x on its
# mean whatever z is, and chains would be drawn into that false peak. So the density is zero there.
_LEAST_SPACINGS = 16


@pytree
class Level:
    """Latents that are independent under their prior. Every field has an entry for each coordinate."""

    members: Any
    parents: Any  # the coordinates that D and m follow. All others are held at the centre.
    precision: Any  # added to the secant, and to the gradient, for the terms that those leave out or count wrongly
    gradient: Any
    floor: Any  # of D


class Usage(NamedTuple):
    """How the levels are used."""

    depth: Any  # how many of them
    data: Any  # whether D and m follow the sums over rows of data, as they must in a model that is written non-centred
    diagonal: Any  # whether the new coordinates are so nearly independent that a diagonal metric will do


@pytree
class Latents:
    """The `levels` are stacked, from the lowest up.

    Under a trace, what the warm-up `found` is data. Otherwise it is `known` as structure too, which compiles to less
    and runs faster.
    """

    centre: Any
    sd: Any  # of the pilots that it was fitted to
    half_width: Any  # of the bracket
    levels: Level
    found: Usage
    known: Usage | None = static(default=None)

    @staticmethod
    def none(size: int, dtype: Any) -> "Latents":
        no, zeros = np.zeros((MAX_LEVELS, size), bool), np.zeros((MAX_LEVELS, size), dtype)
        found = Usage(np.int32(0), np.False_, np.False_)
        return Latents(zeros[0], zeros[0], zeros[0] + 1, Level(no, no, zeros, zeros, zeros + 1), found)

    def settled(self) -> "Latents":
        return dataclasses.replace(self, known=Usage(*(np.asarray(x).item() for x in self.found)))

    @property
    def usage(self) -> Usage:
        return self.known or self.found

    @property
    def members(self) -> Any:
        """Which coordinates are standardised."""
        return self.members_by_level.any(0)

    @property
    def members_by_level(self) -> Any:
        return self.levels.members & (np.arange(MAX_LEVELS) < self.found.depth)[:, None]

    def evaluate(self, target: Target, z: jax.Array, with_gradient: bool) -> tuple[jax.Array, Any, jax.Array]:
        """The log-density of `z`, its gradient or None, and the target's own unconstrained coordinates there."""

        def value(target: Target, z: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
            x, log_jacobian = self._restore(target, z)
            return target.free_logdensity(x) + log_jacobian, None, x

        def both(target: Target, z: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
            x, log_jacobian, pull = self._restore_with_pullback(target, z)
            logdensity, gradient = target.free_gradient(x)
            return logdensity + log_jacobian, pull(gradient), x

        return target.in_tiles(both if with_gradient else value, z)

    def standardize(self, target: Target, x: jax.Array) -> jax.Array:
        """The z of the target's own unconstrained coordinates."""

        def whole(target: Target, x: jax.Array) -> jax.Array:
            def step(level: Level, z: jax.Array) -> jax.Array:
                mean, scale = self._conditional(target, level, z)
                return (z - mean) / scale

            return self._each_level(step, x, downwards=False)

        return target.in_tiles(whole, x)

    def headroom(self, target: Target, x: jax.Array) -> jax.Array:
        """Each latent's scale at `x`, over the least that its float type allows. For other coordinates, infinity."""

        def whole(target: Target, x: jax.Array) -> jax.Array:
            def step(level: Level, least: jax.Array) -> jax.Array:
                return jnp.minimum(least, self._headroom(level, *self._conditional(target, level, x)))

            return self._each_level(step, jnp.full_like(x, jnp.inf), downwards=False)

        return target.in_tiles(whole, x)

    def _headroom(self, level: Level, mean: jax.Array, scale: jax.Array) -> jax.Array:
        spacing = jnp.finfo(scale.dtype).eps * jnp.maximum(jnp.abs(mean), jnp.abs(self.centre[:, None]))
        return jnp.where(level.members[:, None], scale / (_LEAST_SPACINGS * spacing), jnp.inf)

    def _restore(self, target: Target, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inverse of `standardize`, and the log-determinant of its Jacobian."""

        def step(level: Level, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, log_jacobian = carry
            mean, scale = self._conditional(target, level, x)
            terms = jnp.where(self._headroom(level, mean, scale) < 1, -jnp.inf, jnp.log(scale))
            return mean + x * scale, log_jacobian + terms.sum(0)

        return self._each_level(step, (z, jnp.zeros_like(z[0])), downwards=True)

    def _restore_with_pullback(self, target: Target, z: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        """`_restore`, and a function from the target's gradient in x to that of the new log-density in z."""
        if self.known is not None:
            (x, log_jacobian), pull = jax.vjp(lambda z: self._restore(target, z), z)
            return x, log_jacobian, lambda g: pull((g, jnp.ones_like(log_jacobian)))[0]
        x, log_jacobian = self._restore(target, z)

        def step(level: Level, g: jax.Array) -> jax.Array:  # JAX cannot reverse a loop whose length is data
            def follow(data: bool) -> jax.Array:
                (_, scale), pull = jax.vjp(lambda x: self._conditional(target, level, x, data), x)
                return g * scale + pull((g, g * z + 1 / scale))[0]

            return either(self.follows_data(target), follow)

        return x, log_jacobian, lambda g: self._each_level(step, g, downwards=False)

    def follows_data(self, target: Target) -> Any:
        return True if target.without_data is None else self.usage.data

    def secant(self, target: Target, level: Level, x: jax.Array, data: Any) -> tuple[jax.Array, jax.Array]:
        """Minus the slope of the members' gradient across their bracket, and its mean at the two ends."""
        held = jnp.where(level.parents[:, None], x, self.centre[:, None])
        step = jnp.where(level.members, self.half_width, 0)[:, None]
        ends = held + jnp.stack([-step, step])
        below, above = either(data, lambda data: jax.vmap(lambda x: target.bare_gradient(x, data))(ends))
        return (below - above) * (0.5 / self.half_width[:, None]), (below + above) / 2

    def _conditional(
        self, target: Target, level: Level, x: jax.Array, data: bool | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The mean m and the scale of each member, and 0 and 1 for the other coordinates."""
        slope, force = self.secant(target, level, x, self.follows_data(target) if data is None else data)
        # Where the bracket lies beyond a wall, the gradient says nothing.
        informed = jnp.isfinite(slope) & ((slope != 0) | (force != 0)) & level.members[:, None]
        members, otherwise = level.members[:, None], jnp.where(level.members, self.half_width, 1)[:, None]
        precision = jnp.maximum(jnp.abs(jnp.where(informed, slope, 1) + level.precision[:, None]), level.floor[:, None])
        scale = jnp.where(informed, jax.lax.rsqrt(precision), otherwise)
        shift = jnp.where(informed, force + level.gradient[:, None], 0) * scale**2
        return jnp.where(members, self.centre[:, None], 0) + shift, scale

    def _each_level(self, step: Callable[[Level, Any], Any], carry: Any, downwards: bool) -> Any:
        count = self.usage.depth

        def visit(turn: Any, carry: Any) -> Any:
            index = count - 1 - turn if downwards else turn
            return step(jax.tree.map(lambda x: jnp.asarray(x)[index], self.levels), carry)

        if self.known is None:
            return jax.lax.fori_loop(0, count, visit, carry)
        for turn in range(count):
            carry = visit(turn, carry)
        return carry
