"""Draws with weights: the result of importance sampling and of SMC."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc.averages import Draws
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import happened, warn, whole_number
from jaxmc.core.tree import PyTree, each_result, nan_where, pytree, static
from jaxmc.diagnostics.pareto import pareto_k, pareto_smooth
from jaxmc.distributions.discrete import Categorical
from jaxmc.estimate import Advice, Estimate, reported
from jaxmc.random.noise import Noise, seed

NO_GRADIENT = (
    "These draws and their weights have no derivative of their own. Differentiate expectation(f) or log_normalizer, "
    "or put jax.lax.stop_gradient on the parameters."
)


@pytree
class WeightedDraws:
    """`reliable` is false if the weights cannot be trusted. Estimates that rest on them then warn.

    >>> result = jaxmc.importance_sample(key, lambda x: -x**2 / 2, dist.StudentT(4.0), 10_000)
    >>> result.draws.shape, bool(result.ess > 9000), bool(result.pareto_k < 0.5)
    ((10000,), True, True)
    """

    reliable: jax.Array
    source: Draws
    causes: Any  # see `influence`: what the draws themselves depend on
    advice: str = static()

    @property
    def draws(self) -> PyTree:
        """With the draws on the leading axis."""
        return refuse_gradient(self.source.positions(), self.causes, NO_GRADIENT)

    @property
    def log_weights(self) -> jax.Array:
        """Unnormalised: their mean, as weights, estimates the normalising constant."""
        return refuse_gradient(self._log_weights, (self.causes, influence(self.source.model)), NO_GRADIENT)

    @property
    @standard_numerics()
    def ess(self) -> jax.Array:
        """Kish's effective sample size, (sum w)^2 / sum w^2."""
        return 1 / jnp.sum(jax.nn.softmax(self.log_weights) ** 2, -1)

    @property
    def pareto_k(self) -> jax.Array:
        """The shape of the weights' tail. Over 1/2 their variance is infinite, and over 0.7 estimates are unusable."""
        return self._each(lambda one: pareto_k(one._log_weights))

    @property
    def log_normalizer(self) -> Estimate:
        """The log of the integral of the unnormalised density. It is differentiable."""
        return reported(self._each(lambda one: Estimate.of(one.source.log_normalizer(), one.reliable, self._advice())))

    @standard_numerics()
    def expectation(
        self, f: Callable[[PyTree], PyTree] | None = None, *, self_normalize: bool = True, smooth: bool = False
    ) -> Estimate:
        """sum w f / sum w, or without `self_normalize` the plain mean of w f, for a target that is normalised.

        A rare event needs the latter. `smooth` replaces the largest weights by Pareto smoothing.
        """

        def estimate(one: WeightedDraws) -> Estimate:
            source = one.source
            if smooth:
                smoothed = pareto_smooth(one._log_weights) + jax.nn.logsumexp(one._log_weights)
                source = dataclasses.replace(source, log_weights=smoothed[:, None])
            return source.expectation(f, one.reliable if self_normalize else one._covers(f), advice, self_normalize)

        advice = self._advice(
            " For a rare event under a normalised target, pass self_normalize=False." * self_normalize
        )
        return reported(self._each(estimate))

    def resample(self, key: jax.Array, num_draws: int) -> PyTree:
        """Unweighted draws, picked with replacement in proportion to the weights."""
        key_bits, count = seed(key), whole_number("num_draws", num_draws)
        if happened(~self.reliable):
            warn(f"These draws are unreliable. {self.advice}")
        draws = self._each(lambda one: _resample(stopped(one.source), key_bits, count))
        return refuse_gradient(draws, (self.causes, influence(self.source.model)), NO_GRADIENT)

    def __repr__(self) -> str:
        return f"WeightedDraws({self._log_weights.shape[-1]} draws, reliable={self.reliable})"

    @property
    def _log_weights(self) -> jax.Array:
        assert self.source.log_weights is not None
        return self.source.log_weights[..., 0]

    def _covers(self, f: Callable[[PyTree], PyTree] | None) -> jax.Array:
        """Whether the draws stand for the target wherever `f` is not zero."""
        return ~self.source.broken

    def _each(self, fn: Callable[["WeightedDraws"], Any]) -> Any:
        return each_result(fn, self, self.reliable)

    def _advice(self, hint: str = "") -> Advice:
        remedy = (
            "Take more draws, or use importance_sample with a proposal that goes where f times the target is large."
        )
        return Advice(heavy_tail=remedy, few_hits=remedy, source=self.advice + hint)


@compiled(static=(2,))
def _resample(source: Draws, key_bits: jax.Array, count: int) -> PyTree:
    assert source.log_weights is not None
    picks = Categorical.draw(Noise.of(key_bits, count), source.log_weights)
    return nan_where(source.broken, jax.tree.map(lambda x: x[picks], source.positions()))
