"""The binomial distribution. Counts stay integers throughout, since float32 holds only those up to 2^24."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.launches import terms_per_turn
from jaxmc._backend.tracers import platform
from jaxmc.core.precision import may_be_rounded
from jaxmc.core.tree import is_float, pytree
from jaxmc.distributions.attempts import REJECTED, until_accepted
from jaxmc.distributions.base import as_floats
from jaxmc.distributions.discrete import Bernoulli, ByLogits
from jaxmc.distributions.special import log_poisson
from jaxmc.random.noise import Noise

_MOST = 2_000_000_000  # trials, which int32 holds
_LARGE = 10  # the least mean for which Hormann's hat is valid
_REJECTION_RATE = 0.3  # at most. It is 0.291 for 20 trials at even odds, which have the least variance.
_LONGEST = 48  # terms of `_inversion`, in whole turns of its loop. It needs 46 at a mean of 10.
_CERTAIN = 60  # at these log-odds, even `_MOST` trials have a rare outcome less often than float64's uniforms resolve


@pytree
class Binomial(ByLogits):
    """The number of successes in `count` trials, each with log-odds `logits`.

    >>> dist.Binomial(jnp.array([0, 7]), logits=jnp.inf).sample(key).tolist()
    [0, 7]
    """

    count: Any
    _: dataclasses.KW_ONLY
    logits: Any
    requirement = "a whole count from 0 to 2e9, and logits that are not NaN"
    from_p = Bernoulli.from_p
    leading = ("count",)
    keeps_integers = True

    def parameters(self) -> tuple[jax.Array, ...]:
        self._check_precision()
        return tuple(jnp.broadcast_arrays(_as_count(jnp.asarray(self.count)), *as_floats(self.logits)))

    def _check_precision(self, x: Any = None) -> None:
        """Refuse a number of trials or successes that its conversion to 32 bits would change."""
        for name, value in ("count", self.count), ("argument", x):
            if value is not None and may_be_rounded(value):
                value = np.asarray(value)
                converted = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
                if np.any((np.abs(value) > 2**24) & (converted != value)):
                    raise ValueError(f"The {name} of Binomial does not fit in {converted.dtype}: use integers to 2e9.")

    @staticmethod
    def valid(count: jax.Array, logits: jax.Array) -> jax.Array:
        return (count >= 0) & ~jnp.isnan(logits)

    @staticmethod
    def draw(noise: Noise, count: jax.Array, logits: jax.Array) -> jax.Array:
        rare = -jnp.minimum(jnp.abs(logits), _CERTAIN)
        count = jnp.where(Binomial.valid(count, logits), count, 0)
        large = count * jax.nn.sigmoid(rare) >= _LARGE
        few = _inversion(noise["small"], jnp.where(large, 0, count), rare)
        drawn = jnp.where(large, _transformed_rejection(noise["large"], count, rare, large), few)
        return jnp.where(logits > 0, count - drawn, drawn)

    @staticmethod
    def density(x: jax.Array, count: jax.Array, logits: jax.Array) -> jax.Array:
        k = _as_count(x)
        inside = (k >= 0) & (k <= count)
        k, rare = jnp.where(inside, jnp.where(logits > 0, count - k, k), 0), jnp.where(logits > 0, -logits, logits)
        beyond = k * jnp.where((rare < -_CERTAIN) & (k > 0), rare + _CERTAIN, 0)
        density = _log_mass(k, count, jnp.where(rare < -_CERTAIN, -_CERTAIN, rare)) + beyond
        return jnp.where(inside, density, jnp.where(jnp.isnan(x), jnp.nan, -jnp.inf))


def _as_count(x: jax.Array) -> jax.Array:
    """As int32, with -1 for whatever is no count."""
    x = x if x.dtype.itemsize >= 4 else x.astype(jnp.float32 if is_float(x) else jnp.int32)
    return jnp.where((x >= 0) & (x <= _MOST) & (x == jnp.floor(x)), x.astype(jnp.int32), -1)


def _mean(count: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Its whole part and its fraction. Near even odds it is measured from count / 2, which keeps more digits."""
    even = logits > -1
    rest = jnp.where(even, (count % 2 + count * jnp.tanh(logits / 2)) / 2, count * jax.nn.sigmoid(logits))
    return jnp.where(even, count // 2, 0) + jnp.floor(rest).astype(jnp.int32), rest - jnp.floor(rest)


def _log_mass(k: jax.Array, count: jax.Array, logits: jax.Array) -> jax.Array:
    """For logits up to 0. Successes and failures are independent Poissons, given that they sum to `count`."""
    whole, fraction = _mean(count, logits)
    excess, n = (whole - k) + fraction, count.astype(logits.dtype)
    successes = log_poisson(k, n * jax.nn.sigmoid(logits), excess)
    failures = log_poisson(count - k, n * jax.nn.sigmoid(-logits), -excess)
    return successes + failures - log_poisson(count, n, jnp.zeros_like(n))


def _inversion(noise: Noise, count: jax.Array, logits: jax.Array) -> jax.Array:
    """For means under 10. The tail is summed from its far end, where a float is precise, and first for its total."""
    odds = jnp.exp(logits)
    # At every such mean, this leaves out under 1e-15 of the mass, and the weights below stay under 1e35.
    last = jnp.minimum(count, jnp.ceil(40 / jnp.log(1.5 + 9 / (count * jax.nn.sigmoid(logits)))).astype(jnp.int32))
    top = last.max(initial=0) if platform() == "cpu" else np.int32(_LONGEST)  # for which the host need not wait

    def descend(level: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(i: jax.Array, state: Any) -> Any:
            k = top - i
            weight = jnp.where(k == last, 1, state[0])
            tail = state[1] + weight
            return weight * k / (jnp.maximum(count - k + 1, 1) * odds), tail, state[2] + (level < tail)

        start = jnp.zeros_like(odds), jnp.zeros_like(odds), jnp.zeros(level.shape, jnp.int32)
        weight, tail, drawn = jax.lax.fori_loop(np.int32(0), top, step, start, unroll=terms_per_turn())
        return weight + tail, drawn

    total = descend(jnp.zeros_like(odds))[0]
    return descend(total * noise.uniform(odds.shape[:-1], odds.dtype))[1]


def _transformed_rejection(noise: Noise, count: jax.Array, logits: jax.Array, wanted: jax.Array) -> jax.Array:
    """Algorithm BTRS of Hormann (1993), for means from 10."""
    p, (whole, fraction) = jax.nn.sigmoid(logits), _mean(count, logits)
    sd = jnp.sqrt(count * p * (1 - p))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    height = (2.83 + 5.1 / b) * sd * jnp.exp(_log_mass(whole + (fraction + p >= 1), count, logits))

    def attempt(noise: Noise) -> jax.Array:
        u, v = noise.uniform((2, *p.shape[:-1]), p.dtype)
        edge = jnp.minimum(u, 1 - u)
        offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + fraction + 0.5).astype(jnp.int32)
        k = whole + jnp.clip(offset, -whole, count - whole)
        accepted = (k - whole == offset) & (jnp.log(v * height / (a / edge**2 + b)) <= _log_mass(k, count, logits))
        return jnp.where(accepted, k, REJECTED)

    return until_accepted(noise, attempt, _REJECTION_RATE, p.dtype, whole, wanted)
