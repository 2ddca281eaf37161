"""A Gaussian fit to each of a target's separated modes, in unconstrained coordinates."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.top_k import top_k
from jaxmc._backend.tracers import platform
from jaxmc.core.circle import is_shortest, shortest, unwrap
from jaxmc.core.tree import pytree, static
from jaxmc.tuning.low_rank import LowRank
from jaxmc.tuning.metric import Metric

MAX_MODES = 16
MAX_SIZE = 4096  # coordinates, beyond which no modes are looked for
NEGLIGIBLE = 12.0  # how far a mode's log-mass lies below the heaviest's, when it is left out: a share of 6e-6
FREEDOM = 8  # of the Student t by which a mode claims points. Its tails keep a narrow mode's outliers at home.
_AT_ONCE = 2**26  # elements of all the modes together, beyond which a loop's waits are short beside its work


@pytree
class Modes:
    """Mode k is about N(centre, F F^T), with F its factor. Modes are on the first axis, of which `count` are in use."""

    centres: jax.Array
    factors: jax.Array  # as in a `Metric`
    inverses: jax.Array
    log_masses: jax.Array  # estimated
    count: Any  # or None for all, which outside a trace is known
    periods: Any = None  # of the coordinates, alike for each mode. A mode reaches half a period from its centre.
    low_rank: LowRank | None = None  # as in a `Metric`
    several: bool | None = static(default=None)  # whether a `count` that is data is over 1, if that much is known

    @staticmethod
    def fit(point: Any, metric: Metric, periods: Any) -> "Modes":
        """One mode, with no leading axis, from chains at `point` in a region whose covariance is the `metric`.

        For a Gaussian, x + Cov gradient is the centre at every x, and the mass follows from any one log-density.
        """
        x, size = unwrap(point.coordinates, periods), metric.dimension
        centre = _median(x + metric.displace(metric.force(point.gradient)))
        inverse = metric.whiten(jnp.eye(size, dtype=x.dtype)) if metric.dense else 1 / metric.factor
        z = metric.stretch(Metric(inverse).displace(x - centre[:, None]), -1)
        # Chains that lie far from a poor fit must not lend it mass, nor a metric that is far wider than they are.
        squares = jnp.minimum(jnp.sum(z**2, 0), size + 2 * size**0.5)
        log_volume = metric.log_volume + jnp.log(jnp.minimum(2 * z.std(-1), 1)).sum()
        log_mass = _median(point.logdensity + squares / 2) + log_volume + size / 2 * math.log(2 * math.pi)
        log_mass = jnp.where(jnp.isfinite(log_mass), log_mass, -jnp.inf)
        return Modes(centre, metric.factor, inverse, log_mass, None, periods, metric.low_rank)

    def metric(self, k: Any = ...) -> Metric:
        """Of mode k, or of the only one if there is no leading axis."""
        return Metric(self.factors[k], jax.tree.map(lambda x: x[k], self.low_rank))

    def standard(self, offsets: jax.Array, k: Any = ...) -> jax.Array:
        """Its `whiten`, with no solve."""
        return self.metric(k).stretch(Metric(self.inverses[k]).displace(offsets), -1)

    @property
    def size(self) -> Any:
        return 1 if self.several is False else len(self.centres) if self.count is None else self.count

    @property
    def is_several(self) -> Any:
        return self.several or self.size > 1

    @property
    def in_use(self) -> jax.Array:
        return jnp.arange(len(self.centres)) < self.size

    @property
    def weights(self) -> jax.Array:
        return jax.nn.softmax(self.log_masses, where=self.in_use)

    @property
    def log_volumes(self) -> jax.Array:
        return jax.vmap(lambda *parts: Metric(*parts).log_volume)(self.factors, self.low_rank)

    def heaviest(self) -> tuple["Modes", jax.Array, jax.Array]:
        """Those that are not negligible, heaviest first; where they were; and how many there are without the limit."""
        masses = jnp.where(self.in_use, self.log_masses, -jnp.inf)
        order = top_k(masses, MAX_MODES)[1]
        count = jnp.maximum(jnp.sum(masses > masses.max() - NEGLIGIBLE, dtype=jnp.int32), 1)
        order = jnp.where(jnp.arange(MAX_MODES) < count, order, order[0])
        modes = jax.tree.map(lambda x: x[order], dataclasses.replace(self, count=None))
        return dataclasses.replace(modes, count=jnp.minimum(count, MAX_MODES)), order, count

    def whiten(self, labels: jax.Array, x: jax.Array) -> jax.Array:
        """Each chain's coordinates in the frame of the mode that its label names."""
        return self.by_label(labels, lambda k: self._whiten(k, x))

    def restore(self, labels: jax.Array, z: jax.Array) -> jax.Array:
        return self.by_label(labels, lambda k: self.centres[k][:, None] + self.metric(k).displace(z))

    def reaches(self, labels: jax.Array, x: jax.Array) -> Any:
        """Whether points that `restore` gave are near enough to their modes for `whiten` to undo it."""
        return self.periods is None or is_shortest(x - self.centres[labels].T, self.periods[0])

    def log_densities(self, x: jax.Array) -> jax.Array:
        """`(mode, chain)`: of each mode's Student t."""
        size, volumes = len(x), self.log_volumes
        constant = math.lgamma((FREEDOM + size) / 2) - math.lgamma(FREEDOM / 2) - size / 2 * math.log(FREEDOM * math.pi)

        def row(k: Any) -> jax.Array:
            squares = jnp.minimum(jnp.sum(self._whiten(k, x) ** 2, 0), 1e30)
            return constant - volumes[k] - (FREEDOM + size) / 2 * jnp.log1p(squares / FREEDOM)

        nowhere = jnp.full((len(self.centres), x.shape[1]), -jnp.inf, x.dtype)
        if self._at_once(x.size):
            return jnp.where(self.in_use[:, None], jax.vmap(row)(jnp.arange(len(self.centres))), nowhere)
        return jax.lax.fori_loop(0, self.size, lambda k, rows: rows.at[k].set(row(k)), nowhere)

    def log_claims(self, x: jax.Array) -> jax.Array:
        """`(mode, chain)`: the log of the probability that a point belongs to a mode."""
        relative = self.log_masses - self.log_masses[0]
        return jax.nn.log_softmax(self.log_densities(x) + relative[:, None].astype(x.dtype), 0)

    def by_label(self, labels: jax.Array, fn: Callable[[Any], jax.Array]) -> jax.Array:
        """`fn(k)` in the chains whose label is k."""
        first = fn(0)
        if self._at_once(first.size):
            each = jnp.arange(len(self.centres))
            return jnp.where(labels == each[:, None, None], jax.vmap(fn)(each), 0).sum(0)
        return jax.lax.fori_loop(1, self.size, lambda k, out: jnp.where(labels == k, fn(k), out), first)

    def _at_once(self, elements: int) -> bool:
        """Whether to evaluate every mode that there is room for in one launch, as an accelerator prefers."""
        return platform() != "cpu" and self.several is not False and len(self.centres) * elements <= _AT_ONCE

    def _whiten(self, k: Any, x: jax.Array) -> jax.Array:
        periods = None if self.periods is None else self.periods[0]
        return self.standard(shortest(x - self.centres[k][:, None], periods), k)


def _median(values: jax.Array) -> jax.Array:
    return jnp.sort(values, -1)[..., values.shape[-1] // 2]
