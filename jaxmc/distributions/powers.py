"""Families that are closed under powers: the density to the power beta, normalised, is another member."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import over_chains
from jaxmc.distributions.discrete import Bernoulli, Categorical
from jaxmc.distributions.elementary import Exponential, Normal, Uniform
from jaxmc.distributions.gamma import Beta, Dirichlet, Gamma, InverseGamma, StudentT
from jaxmc.distributions.law import Law
from jaxmc.distributions.multivariate import MultivariateNormal, MultivariateStudentT
from jaxmc.distributions.truncated import TruncatedNormal
from jaxmc.distributions.wishart import InverseWishart, Wishart
from jaxmc.random.noise import Noise

_NEARLY_ZERO = 1e-24  # a power that leaves a normal flat between any bounds, and its scale within float32


def _logits(beta: jax.Array, logits: jax.Array) -> jax.Array:
    """Those that are infinite stay so at a `beta` of 0."""
    return jnp.maximum(beta, jnp.finfo(logits.dtype).tiny) * logits


def _concentration(beta: jax.Array, a: jax.Array) -> jax.Array:
    """Of x^(a - 1), in a form that keeps a tiny `a` at a `beta` of 1."""
    return beta * a + (1 - beta)


def _truncated(beta: jax.Array, loc: jax.Array, scale: jax.Array, low: jax.Array, high: jax.Array) -> Any:
    beta = jnp.where(jnp.isfinite(high - low), jnp.maximum(beta, _NEARLY_ZERO), beta)
    return loc, scale / jnp.sqrt(beta), low, high


def _student(beta: jax.Array, df: jax.Array, loc: jax.Array, scale: jax.Array) -> Any:
    new = beta * df - (1 - beta)
    return new, loc, scale * jnp.sqrt(df / new)


def _multivariate_student(beta: jax.Array, df: jax.Array, loc: jax.Array, factor: jax.Array) -> Any:
    new = beta * df - (1 - beta) * loc.shape[-2]
    return new, loc, factor * jnp.sqrt(df / new)[..., None, None, :]


# The parameters of the power, from beta and the family's own, all as `draw` takes them: with the chains last.
RULES: dict[type, Callable[..., tuple[jax.Array, ...]]] = {
    Bernoulli: lambda beta, logits, no, yes: (_logits(beta, logits), no, yes),
    Categorical: lambda beta, logits: (_logits(beta, logits),),
    Uniform: lambda beta, low, high: (low, high),
    Normal: lambda beta, loc, scale: (loc, scale / jnp.sqrt(beta)),
    MultivariateNormal: lambda beta, loc, factor: (loc, factor / jnp.sqrt(beta)),
    TruncatedNormal: _truncated,
    StudentT: _student,
    MultivariateStudentT: _multivariate_student,
    Exponential: lambda beta, rate: (beta * rate,),
    Gamma: lambda beta, a, rate: (_concentration(beta, a), beta * rate),
    InverseGamma: lambda beta, a, rate: (beta * a - (1 - beta), beta * rate),
    Beta: lambda beta, a, b: (_concentration(beta, a), _concentration(beta, b)),
    Dirichlet: lambda beta, a: (_concentration(beta, a),),
    Wishart: lambda beta, df, factor: (beta * df + (1 - beta) * (factor.shape[-2] + 1), factor / jnp.sqrt(beta)),
    InverseWishart: lambda beta, df, factor: (beta * df - (1 - beta) * (factor.shape[-2] + 1), factor * jnp.sqrt(beta)),
}


def has_powers(law: Law) -> bool:
    return law.family in RULES


def power(law: Law, beta: jax.Array) -> Law:
    """Only for drawing from `law` to the power `beta`, which may differ by chain. An improper one has no sound draw."""
    return dataclasses.replace(law, family=_Power(law.family, beta))


@dataclasses.dataclass(frozen=True)
class _Power:
    family: Any
    beta: jax.Array

    def draw(self, noise: Noise, *parameters: jax.Array) -> jax.Array:
        raised = RULES[self.family](self.beta.astype(parameters[0].dtype), *parameters)
        chains = max(x.shape[-1] for x in raised)
        raised = tuple(jnp.broadcast_to(x, (*x.shape[:-1], chains)) for x in raised)
        if self.family.discrete:  # of finite support, so every power is proper
            return self.family.draw(noise, *raised)
        proper = over_chains(lambda *x: self.family.valid(*x).all())(*raised)
        drawn = self.family.draw(noise, *(jnp.where(proper, *pair) for pair in zip(raised, parameters, strict=True)))
        return jnp.where(proper, drawn, jnp.nan)
