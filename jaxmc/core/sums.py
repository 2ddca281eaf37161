"""Long sums that keep their precision in float32."""

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree


@pytree
class Sum:
    """A running total with Kahan's compensation."""

    total: jax.Array
    lost: jax.Array

    @staticmethod
    def zeros_like(like: jax.Array | jax.ShapeDtypeStruct) -> "Sum":
        return Sum(jnp.zeros(like.shape, like.dtype), jnp.zeros(like.shape, like.dtype))

    def add(self, term: jax.Array) -> "Sum":
        corrected = term - self.lost
        total = self.total + corrected
        return Sum(total, jnp.where(jnp.isfinite(total), (total - self.total) - corrected, 0))
