"""Kernels in turn, and kernels at random."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc._backend.settings import standard_numerics
from jaxmc.core.errors import happened
from jaxmc.core.tree import pytree, static, where
from jaxmc.distributions.discrete import Categorical
from jaxmc.kernels.base import Kernel, Targets, Values, check_kernel
from jaxmc.kernels.combinator import Combinator, log_volume, move
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise


@standard_numerics()
def mixture(kernels: Sequence[Kernel], weights: Any = None) -> Kernel:
    """At each step, each chain uses one of `kernels`, chosen in proportion to `weights`. Each kernel is tuned.

    Chains run side by side, so a step costs as much as all the kernels together.

    >>> jump = jaxmc.metropolis(lambda key, x: -x)
    >>> kernel = jaxmc.mixture([jaxmc.random_walk(), jump], [0.9, 0.1])
    >>> bool(jaxmc.sample(key, lambda x: -(jnp.abs(x) - 9) ** 2, 9.0, kernel).converged)
    True
    """
    if isinstance(kernels, Kernel) or len(kernels) == 0:
        raise ValueError("mixture takes a list of one kernel or more.")
    parts = tuple(check_kernel(kernel, "Each part of a mixture") for kernel in kernels)
    weights = jnp.ones(len(parts)) if weights is None else jnp.asarray(weights, float)
    if weights.shape != (len(parts),) or happened(~Categorical.valid(jnp.log(weights))):
        raise ValueError(f"mixture needs {len(parts)} weights, none negative and not all zero, not {weights}.")
    return Mixture(parts, None, weights)


@pytree
class Cycle(Combinator):
    """Each kernel in turn. With `names`, they are the blocks of a Gibbs sampler."""

    kernels: tuple[Kernel, ...]
    names: tuple[Any, ...] | None = static()

    @property
    def children(self) -> tuple[Kernel, ...]:
        return self.kernels

    def with_children(self, children: Iterable[Kernel]) -> Self:
        return self._with(kernels=tuple(children))

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        parts = []
        for i, kernel in enumerate(self.kernels):
            values, info = move(kernel, noise[i], targets, values)
            parts.append(info)
        return values, self._gather(parts, [1 / len(parts)] * len(parts))

    def log_volume(self) -> jax.Array | None:
        volumes = [log_volume(kernel) for kernel in self.kernels]
        if self.names is None or any(volume is None for volume in volumes):
            return None
        return functools.reduce(jnp.add, volumes)

    def _gather(self, parts: list[Info], shares: Sequence[Any]) -> Info:
        def mean(values: Iterable[jax.Array]) -> Any:
            return sum(share * value.astype(jnp.float32) for share, value in zip(shares, values, strict=True))

        probability, accepted = mean(p.acceptance_probability for p in parts), mean(p.accepted for p in parts)
        return Info(probability, accepted, {}, tuple(parts), None, self.names)


@pytree
class Mixture(Cycle):
    weights: jax.Array

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        choice = Categorical.draw(noise["choice"], jnp.log(self.weights)[:, None])
        moved, parts = values, []
        for i, kernel in enumerate(self.kernels):
            new, info = move(kernel, noise[i], targets, values)
            moved = where(choice == i, new, moved)
            parts.append(info.only(choice == i))
        return moved, self._gather(parts, [choice == i for i in range(len(parts))])
