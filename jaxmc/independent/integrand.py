"""An integrand over a box, which may be infinite, as a function on the unit cube."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.averages import as_float_tree
from jaxmc.core.errors import happened
from jaxmc.core.traced import Traced, as_args, trace
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.distributions.base import as_floats


@pytree
class Integrand:
    f: Traced
    lower: jax.Array
    upper: jax.Array
    finite: bool = static()  # known to be so

    @staticmethod
    def of(f: Callable[..., PyTree], lower: Any, upper: Any, args: Any) -> "Integrand":
        if not callable(f):
            raise TypeError(f"The integrand must be a function of one point, not {type(f).__name__}.")
        finite = not is_traced((lower, upper)) and bool(np.isfinite(lower).all() and np.isfinite(upper).all())
        lower, upper = jnp.broadcast_arrays(*as_floats(lower, upper))
        if not lower.size or happened(~(lower <= upper)):
            raise ValueError(f"The limits need lower <= upper on every axis, not {lower} and {upper}.")

        def real(x: jax.Array, *args: Any) -> PyTree:
            value = f(x, *args)
            if not jax.tree.leaves(value) or any(map(jnp.iscomplexobj, jax.tree.leaves(value))):
                raise TypeError("The integrand must return real numbers. Return a complex one as (z.real, z.imag).")
            return as_float_tree(value)

        return Integrand(trace(real, lower, args=as_args(args)), lower, upper, finite)

    @property
    def dimension(self) -> int:
        return self.lower.size

    @property
    def centre(self) -> jax.Array:
        """A point inside the limits."""
        return self.place(jnp.full((self.dimension, 1), 0.5, self.lower.dtype))[0].reshape(self.lower.shape)

    def at(self, x: jax.Array, weight: jax.Array) -> PyTree:
        """`weight` times the integrand, at points on the last axis."""
        values = self.f.over_chains(x.reshape(*self.lower.shape, -1))
        return jax.tree.map(
            lambda y: (jnp.where((weight == 0) & ~jnp.isfinite(y), 0, y) * weight).astype(y.dtype), values
        )

    def on_cube(self, u: jax.Array, weight: Any = 1) -> PyTree:
        x, jacobian = self.place(u)
        return self.at(x, weight * jacobian)

    def place(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The points in the box, and the Jacobian. Infinite axes are reached by u / (1 - u), or its two-sided form."""
        lower, upper = self.lower.reshape(-1, 1), self.upper.reshape(-1, 1)
        if self.finite:
            return lower + (upper - lower) * u, jnp.prod(upper - lower) * jnp.ones_like(u[0])
        below, above = jnp.isinf(lower), jnp.isinf(upper)
        a, b = jnp.where(below, 0, lower), jnp.where(above, 0, upper)
        rising, falling = u / (1 - u), (1 - u) / u
        x = jnp.where(above, a + rising, jnp.where(below, b, a + (b - a) * u)) - jnp.where(below, falling, 0)
        slopes = jnp.where(below | above, above / (1 - u) ** 2 + below / u**2, b - a)
        return x, jnp.prod(slopes, 0)
