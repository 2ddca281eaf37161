"""Sharing an integral among the maps of its peaks, and points that are not adapted at all.

Each kind of point takes a share of the integrand in proportion to its squared density: the power heuristic of Veach and
Guibas (1995). So whatever the maps miss, no weight is much larger than if the unadapted points were alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.vegas import Mapped, Maps

CHUNKS = 32  # equal runs of a Sobol sequence, which are dealt among the channels
DEFENSIVE = 16  # adapted points for each unadapted one


@pytree
class Channels:
    maps: Maps
    dealt: jax.Array  # each chunk's channel
    shares: jax.Array  # of the chunks that each channel has

    @staticmethod
    def of(maps: Maps, weights: jax.Array) -> "Channels":
        """One chunk for each channel, and the others by weight."""
        slots = jnp.arange(len(weights))
        weights = jnp.where(slots < maps.count, jnp.nan_to_num(weights / weights.max()) + 1e-6, 0)
        ends = jnp.round(
            jnp.minimum(slots + 1, maps.count) + (CHUNKS - maps.count) * jnp.cumsum(weights) / weights.sum()
        )
        dealt = jnp.sum(ends <= jnp.arange(CHUNKS)[:, None], 1, dtype=jnp.int32)
        return Channels(maps, dealt, jnp.diff(ends, prepend=0).astype(weights.dtype) / CHUNKS)

    def adapted(self, integrand: Integrand, z: jax.Array, channel: jax.Array) -> tuple[Mapped, jax.Array]:
        """The images of points of the cube, and their weights."""
        mapped = self.maps.warp(z, channel)
        weight = jnp.fmin(mapped.jacobians.prod(0), jnp.finfo(z.dtype).max / CHUNKS**2) / self.shares[channel, None]
        return mapped, weight * self.claim(integrand, mapped.x, mapped.t, channel)

    def claim(self, integrand: Integrand, x: jax.Array, t: jax.Array, channel: jax.Array) -> jax.Array:
        """The share of the integrand at `x` that is its `channel`'s."""
        own = self._log_density(t, channel)
        others = jnp.exp(2 * (_log_unadapted(integrand, x) - own))
        return 1 / self._add_squares(1 + others, x, own, channel, 1)

    def unadapted_claim(self, integrand: Integrand, x: jax.Array) -> jax.Array:
        own = _log_unadapted(integrand, x)
        return 1 / self._add_squares(jnp.ones_like(x[0]), x, own, jnp.zeros(1, jnp.int32), 0)

    def _add_squares(
        self, total: jax.Array, x: jax.Array, unit: jax.Array, channel: jax.Array, first: int
    ) -> jax.Array:
        """Those of the densities of the channels from the `first` after `channel`, in units of exp(`unit`)."""

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            other = (channel + step) % self.maps.count
            return total + jnp.exp(2 * (self._log_density(self.maps.coordinate(x, other), other) - unit))

        return jax.lax.fori_loop(jnp.int32(first), self.maps.count, add, total)

    def _log_density(self, t: jax.Array, channel: jax.Array) -> jax.Array:
        return self.maps.log_density(t, channel) + jnp.log(self.shares[channel, None])


def _log_unadapted(integrand: Integrand, x: jax.Array) -> Any:
    logs = jnp.broadcast_to(integrand.log_spacing(x.reshape(len(x), -1)), (x[0].size,))
    return -(math.log(DEFENSIVE) + logs).reshape(x.shape[1:])
