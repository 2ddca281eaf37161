"""Discrete distributions."""

import dataclasses
import functools
import itertools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc._backend.fusion import unfused
from jaxmc._backend.launches import terms_per_turn
from jaxmc._backend.tracers import platform
from jaxmc.core.tree import pytree
from jaxmc.distributions.alias import AliasTable, as_counts
from jaxmc.distributions.attempts import REJECTED, until_accepted
from jaxmc.distributions.base import Distribution, as_floats, supported
from jaxmc.distributions.special import log_unit_gamma
from jaxmc.random.noise import Noise, below

# Uniforms are 6e-8 apart near 1, which is 2e-4 of a probability of exp(-8). A rarer failure is drawn from those near 0.
_RARE = 8
_REJECTION_RATE = 0.25  # of Poisson attempts, at most. It is 0.247 at a rate of 10, and falls from there.
FEW = 16  # categories, up to which a sum over them is quicker written out than as a loop


class ByLogits(Distribution):
    """Some libraries read a bare argument as probabilities, so here it must be named."""

    discrete = True
    from_p = "jnp.log(p)"
    leading: ClassVar[tuple[str, ...]] = ()  # the arguments before it

    def __new__(cls, *args: Any, **named: Any) -> Self:
        if len(args) > len(cls.leading) or {"p", "probs"} & named.keys():
            call = f"{cls.__name__}({', '.join([*cls.leading, 'logits='])}"
            raise TypeError(f"Write {call}...), or for a probability p, {call}{cls.from_p}).")
        return super().__new__(cls)


@pytree
class Bernoulli(ByLogits):
    """`values[1]` with log-odds `logits`, and otherwise `values[0]`.

    >>> int(dist.Bernoulli(logits=-jnp.inf, values=(-1, 1)).sample(key))
    -1
    """

    _: dataclasses.KW_ONLY
    logits: Any
    values: Any = (0, 1)
    requirement = "logits that are not NaN"
    from_p = "jnp.log(p / (1 - p))"

    def parameters(self) -> tuple[jax.Array, ...]:
        (logits,), values = as_floats(self.logits), jnp.asarray(self.values)
        if values.shape != (2,):
            raise ValueError(f"Bernoulli needs two values, not {self.values}.")
        return tuple(jnp.broadcast_arrays(logits, *values))

    @staticmethod
    def valid(logits: jax.Array, no: jax.Array, yes: jax.Array) -> jax.Array:
        return ~jnp.isnan(logits)

    @staticmethod
    def draw(noise: Noise, logits: jax.Array, no: jax.Array, yes: jax.Array) -> jax.Array:
        u = noise.uniform(logits.shape[:-1], logits.dtype)
        flip = logits > _RARE
        return jnp.where((u * jnp.exp(jnp.where(flip, logits, -logits)) < 1 - u) != flip, yes, no)

    @staticmethod
    def density(x: jax.Array, logits: jax.Array, no: jax.Array, yes: jax.Array) -> jax.Array:
        return supported(
            (x == yes) | (x == no), x, no, lambda x: jax.nn.log_sigmoid(jnp.where(x == yes, logits, -logits))
        )


@pytree
class Categorical(ByLogits):
    """An index into the last axis of `logits`, which are log-probabilities up to a constant.

    A draw takes constant time, whatever the number of categories. Probabilities are resolved to 2e-10.

    >>> int(dist.Categorical(logits=jnp.array([-jnp.inf, 0.0, -jnp.inf])).sample(key))
    1
    """

    _: dataclasses.KW_ONLY
    logits: Any
    requirement = "logits of which one is finite, and none is NaN or +inf"

    @staticmethod
    def valid(logits: jax.Array) -> jax.Array:
        if logits.ndim == 0:
            raise ValueError("Categorical needs a vector of logits.")
        return jnp.all(logits < jnp.inf, -1) & jnp.any(logits > -jnp.inf, -1)

    @staticmethod
    def draw(noise: Noise, logits: jax.Array) -> jax.Array:
        size = logits.shape[-2]
        if size <= FEW:  # each stage is unfused, or XLA would work it out again for every category
            weights = unfused(_weights, (), logits, unfused(_largest, (), logits))
            return unfused(_choose, (), weights, noise.word(logits.shape[:-2]))
        counts = as_counts(jax.nn.softmax(logits, -2))
        if logits.shape[-1] > 1:
            table = jnp.cumsum(counts, -2)
            return jnp.sum(
                table <= noise.integers(table[..., -1, :], logits.shape[:-2])[..., None, :], -2, dtype=jnp.int32
            )
        rows = counts.reshape(-1, size)
        draws = jax.lax.map(
            lambda item: AliasTable.of(item[1]).draw(noise.at(item[0])),
            (jnp.arange(len(rows)), rows),
            batch_size=None if platform() == "cpu" else max(len(rows), 1),
        )
        return draws.reshape(*logits.shape[:-2], noise.num_chains)

    @staticmethod
    def density(x: jax.Array, logits: jax.Array) -> jax.Array:
        pick = jnp.vectorize(lambda row, k: row[k.astype(jnp.int32)], signature="(k),()->()")
        inside = (x >= 0) & (x < logits.shape[-1]) & (x == jnp.floor(x))
        return supported(inside, x, 0, lambda x: pick(jax.nn.log_softmax(logits), x))


def _largest(logits: jax.Array) -> jax.Array:
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), jnp.unstack(logits, axis=-2))


def _weights(logits: jax.Array, largest: jax.Array) -> jax.Array:
    return jnp.exp(logits - largest[..., None, :])


def _choose(weights: jax.Array, bits: jax.Array) -> jax.Array:
    rows = jnp.unstack(weights, axis=-2)
    share = 1 / sum(rows)
    *ends, total = itertools.accumulate(as_counts(row * share) for row in rows)
    ticket = below(bits, total)
    return sum(((ticket >= end).astype(jnp.int32) for end in ends), jnp.zeros(ticket.shape, jnp.int32))


@pytree
class Poisson(Distribution):
    """The Poisson distribution with mean `rate`.

    >>> float(dist.Poisson(1.0).log_prob(0).round(3))
    -1.0
    """

    rate: Any
    requirement = "a rate from 0 to 2e9"
    discrete = True

    @staticmethod
    def valid(rate: jax.Array) -> jax.Array:
        return (rate >= 0) & (rate <= 2e9)

    @staticmethod
    def draw(noise: Noise, rate: jax.Array) -> jax.Array:
        large = (rate >= 10) & Poisson.valid(rate)
        return jnp.where(large, _transformed_rejection(noise, jnp.where(large, rate, 10)), _inversion(noise, rate))

    @staticmethod
    def density(x: jax.Array, rate: jax.Array) -> jax.Array:
        return supported((x >= 0) & (x < jnp.inf) & (x == jnp.floor(x)), x, 0, lambda x: log_unit_gamma(x + 1, rate))


def _inversion(noise: Noise, rate: jax.Array) -> jax.Array:
    """For rates under 10. The tail is summed from its far end, where a float is precise."""
    u = noise["small"].uniform(rate.shape[:-1], rate.dtype)

    def descend(state: Any, term: jax.Array) -> Any:
        tail = state[0] + jnp.exp(term[0] * jnp.log(rate) - rate - term[1])
        return (tail, state[1] + (u < tail)), None

    terms = jnp.array([(k, math.lgamma(k + 1)) for k in range(48, 0, -1)], rate.dtype)
    start = jnp.zeros_like(rate), jnp.zeros(u.shape, jnp.int32)
    return jax.lax.scan(descend, start, terms, unroll=terms_per_turn())[0][1]


def _transformed_rejection(noise: Noise, rate: jax.Array) -> jax.Array:
    """Algorithm PTRS of Hormann (1993), for rates from 10."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    whole = jnp.floor(rate)

    def attempt(noise: Noise) -> jax.Array:
        u, v = noise.uniform((2, *rate.shape[:-1]), rate.dtype)
        edge = jnp.minimum(u, 1 - u)
        offset = jnp.floor((2 * a / edge + b) * (u - 0.5) + (rate - whole) + 0.43)
        hat = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
        accepted = (whole + offset >= 0) & (hat <= log_unit_gamma(jnp.maximum(whole + offset, 0) + 1, rate))
        return jnp.where(accepted, whole.astype(jnp.int32) + offset.astype(jnp.int32), REJECTED)

    return until_accepted(noise["large"], attempt, _REJECTION_RATE, rate.dtype, whole.astype(jnp.int32))
