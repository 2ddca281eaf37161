"""What tempers a target: an inverse temperature, and the reference distribution that it reaches at zero."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree


class Factor(NamedTuple):
    """The terms of a reference that belong to one leaf, if they are a sum over its entries.

    `logdensity(space, value, *parameters)` takes the leaf or any piece of it, with the same piece of each parameter.
    """

    logdensity: Callable[..., Any]
    parameters: tuple[jax.Array, ...]


FLAT = Factor(lambda space, value: 0, ())


@dataclasses.dataclass(frozen=True)
class Heat:
    beta: jax.Array
    reference: Callable[[PyTree], jax.Array]  # the log-density of the whole position
    factors: tuple[Factor | None, ...]  # for each leaf of the variable: None where the reference ties its entries

    @property
    def is_flat(self) -> bool:
        return all(factor is FLAT for factor in self.factors)

    @property
    def is_local(self) -> bool:
        return all(factor is not None for factor in self.factors)

    def of_leaves(self, members: Sequence[int]) -> "Heat":
        return dataclasses.replace(self, factors=tuple(self.factors[i] for i in members))

    def of_entry(self, index: Any) -> "Heat":
        """For that entry of a variable that is one array."""
        (factor,) = self.factors
        if factor is None or factor is FLAT:
            return self
        return dataclasses.replace(
            self, factors=(Factor(factor.logdensity, tuple(x[index] for x in factor.parameters)),)
        )

    def terms(self, space: Space, value: PyTree, embed: Callable[[PyTree], PyTree]) -> Any:
        """The reference, up to terms that do not involve the variable. `embed` makes the whole position."""
        total = 0
        for i, (factor, leaf) in enumerate(zip(self.factors, jax.tree.leaves(value), strict=True)):
            if factor is None:
                return self.reference(embed(value))
            total += factor.logdensity(space.part(i).space, leaf, *factor.parameters)
        return total


def tempered(beta: jax.Array, logdensity: jax.Array, reference: Any) -> jax.Array:
    """beta logdensity + (1 - beta) reference. Where the density is zero it stays so, even at a `beta` of 0."""
    finite = jnp.isfinite(logdensity)
    return jnp.where(finite, beta * jnp.where(finite, logdensity, 0) + (1 - beta) * reference, logdensity)
