"""A heavy-tailed proposal, fitted to a target by a short run."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.settings import in_own_precision, standard_numerics
from jaxmc.constraints import Bounded
from jaxmc.core.circle import circular_mean
from jaxmc.core.derivatives import stopped
from jaxmc.core.layout import stack_rows
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, chains_first, chains_last, is_float, matmul, pytree
from jaxmc.distributions.base import as_shape
from jaxmc.distributions.multivariate import MultivariateStudentT
from jaxmc.mcmc.sample import sample
from jaxmc.random.noise import Shape


@pytree
class FittedProposal:
    """A Student t, `base`, over the unconstrained coordinates of a position.

    In `space`, each circle of the position's own space, `whole`, is cut open into an interval around its mean.
    """

    base: MultivariateStudentT
    space: Space
    whole: Space

    @standard_numerics()
    def sample(self, key: jax.Array, sample_shape: int | Shape = ()) -> PyTree:
        shape = as_shape(sample_shape)
        value = chains_first(self.whole.wrap(self.space.constrain(self.base.sample(key, math.prod(shape)).T)[0]))
        return jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), value)

    @standard_numerics()
    def log_prob(self, x: PyTree) -> jax.Array:
        first = jax.tree.leaves(x)[0]
        shape = jnp.shape(first)[: jnp.ndim(first) - len(self.space.layout.shapes[0])]
        value = chains_last(
            jax.tree.map(lambda a, like: jnp.reshape(a, (-1, *like.shape)), x, self.space.layout.example())
        )
        opened = _into(self.space, self.whole, value)
        free = self.space.unconstrain(opened)
        log_prob = self.space.restrict(opened, self.base.log_prob(free.T) - self.space.constrain(free)[1])
        return self.whole.restrict(value, log_prob).reshape(shape)


def _cut_open(space: Space, draws: PyTree) -> Space:
    """With an interval for each circle, whose ends lie opposite the mean of the `draws`."""
    constraints = list(space.constraints)
    for i, (leaf, period) in enumerate(zip(jax.tree.leaves(draws), space.leaf_periods, strict=True)):
        if period is not None:
            mean = circular_mean(stack_rows([leaf]), space.part(i).space.periods).reshape(leaf.shape[:-1])
            half = jnp.full_like(mean, period / 2)
            constraints[i] = Bounded(mean - half, mean + half)
    return Space(tuple(constraints), space.layout)


def _into(opened: Space, whole: Space, value: PyTree) -> PyTree:
    """The image of `value` in the intervals."""
    if not whole.is_periodic:
        return value
    return whole.unwrap(value, opened.constrain(jnp.zeros((opened.dimension, 1), opened.dtype))[0])


@in_own_precision
@standard_numerics()
def fit_proposal(
    key: jax.Array, logdensity: Callable[..., Any], init: Any, *, df: float = 5.0, **options: Any
) -> FittedProposal:
    """A Student t with the target's mean and covariance as its centre and shape, for importance or rejection sampling.

    `options`, such as `args`, `constraints` and `kernel`, go to `sample`. The fit is always to positions, whatever
    `record` is, and is a constant to derivatives.

    >>> target = lambda x: -jnp.sum((x - 50) ** 2) / 2
    >>> proposal = jaxmc.fit_proposal(key, target, jnp.zeros(2))
    >>> bool(jaxmc.importance_sample(jax.random.key(1), target, proposal, 1000).ess > 700)
    True
    """
    options = {"num_chains": 256, "num_draws": 50} | options | {"record": None}
    run = stopped(sample(key, logdensity, init, **options))
    if not all(map(is_float, jax.tree.leaves(run.last_position))):
        raise TypeError("fit_proposal needs a position whose leaves are all floats.")
    whole = run.job.model.space
    draws = chains_last(whole.layout.unpack([pack.reshape(-1, pack.shape[-1]) for pack in run.packs]))
    space = _cut_open(whole, draws)
    free = space.unconstrain(_into(space, whole, draws))
    if whole.is_periodic:  # a draw on a cut has no coordinate
        free = jnp.nan_to_num(free, posinf=0, neginf=0)
    offsets = free - free.mean(-1, keepdims=True)
    covariance = matmul(offsets, offsets.T) / free.shape[-1]
    shape = covariance + 1e-5 * jnp.diag(jnp.diag(covariance))
    return FittedProposal(MultivariateStudentT(df, free.mean(-1), shape), space, whole)
