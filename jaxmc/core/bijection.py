"""A constraint that another library defines, by a pair of functions of one leaf."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.space import Constraint
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import pytree, static


@pytree
class Bijection(Constraint):
    """It has no parameter that could be differentiated. A value is inside if its inverse is finite."""

    forward: Traced  # the value, and the log-determinant of the Jacobian
    inverse: Traced
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = static()  # of the value, and of the unconstrained values

    @staticmethod
    def of(forward: Callable[[Any], tuple[Any, Any]], inverse: Callable[[Any], Any], value: Any) -> "Bijection":
        """`value` has the leaf's shape and dtype."""

        def with_total(free: jax.Array) -> tuple[jax.Array, jax.Array]:
            constrained, terms = forward(free)
            return constrained.astype(value.dtype), jnp.sum(terms).astype(value.dtype)

        back = trace(lambda x: inverse(x).astype(value.dtype), value)
        return Bijection(trace(with_total, back.output), back, (value.shape, back.output.shape))

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != self.shapes[0]:
            raise ValueError(f"it is for a whole leaf of shape {self.shapes[0]}.")
        return self.shapes[1]

    def constrain(self, free: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        return self.forward.over_chains(free)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return self.inverse.over_chains(value)

    def contains(self, value: jax.Array) -> jax.Array:
        return jnp.isfinite(self.unconstrain(jax.lax.stop_gradient(value)))
