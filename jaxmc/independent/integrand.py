"""An integrand over a box, which may be infinite, as a function on the unit cube."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.averages import as_float_tree
from jaxmc.core.derivatives import stopped, vanish
from jaxmc.core.errors import happened
from jaxmc.core.layout import stack_rows
from jaxmc.core.precision import check_limits
from jaxmc.core.tiles import Room, Tiling
from jaxmc.core.traced import Traced, as_args, trace
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.distributions.base import as_floats

NEAR = 1e-15  # of an axis's scale: the nearest that a point comes to a limit. Its square is still a float32.
_FAR = 1e17  # the furthest out, for the same reason


@pytree
class Integrand:
    f: Traced
    lower: jax.Array
    upper: jax.Array
    rounded: Any  # the share of the box by which rounding moved the limits
    finite: bool = static()  # known to be so

    @staticmethod
    def of(f: Callable[..., PyTree], lower: Any, upper: Any, args: Any) -> "Integrand":
        if not callable(f):
            raise TypeError(f"The integrand must be a function of one point, not {type(f).__name__}.")
        check_limits(lower, upper)
        finite = not is_traced((lower, upper)) and bool(np.isfinite(lower).all() and np.isfinite(upper).all())
        rounded = np.float32(0) if is_traced((lower, upper)) else _rounding(lower, upper)
        lower, upper = jnp.broadcast_arrays(*as_floats(lower, upper))
        if not lower.size or happened(~(lower <= upper)):
            raise ValueError(f"The limits need lower <= upper on every axis, not {lower} and {upper}.")

        def real(x: jax.Array, *args: Any) -> PyTree:
            value = f(x, *args)
            if not jax.tree.leaves(value) or any(map(jnp.iscomplexobj, jax.tree.leaves(value))):
                raise TypeError("The integrand must return real numbers. Return a complex one as (z.real, z.imag).")
            return as_float_tree(value)

        return Integrand(trace(real, lower, args=as_args(args)), lower, upper, rounded, finite)

    @property
    def dimension(self) -> int:
        return self.lower.size

    @property
    def limits(self) -> tuple[jax.Array, jax.Array]:
        """As columns, to go with points shaped `(dimension, point)`."""
        return self.lower.reshape(-1, 1), self.upper.reshape(-1, 1)

    @property
    def scale(self) -> jax.Array:
        """Each axis's length, or 1 if that is infinite."""
        lower, upper = self.limits
        return jnp.where(jnp.isfinite(upper - lower), upper - lower, 1)

    @property
    def reach(self) -> tuple[jax.Array, jax.Array]:
        """The outermost points at which it is evaluated: inside the limits, since they may hold a pole."""
        lower, upper = self.limits
        near = NEAR * self.scale
        first = jnp.where(jnp.isinf(lower), -_FAR, jnp.maximum(jnp.nextafter(lower, upper), lower + near))
        last = jnp.where(jnp.isinf(upper), _FAR, jnp.minimum(jnp.nextafter(upper, lower), upper - near))
        return jnp.minimum(first, last), jnp.maximum(first, last)

    def values(self, x: jax.Array) -> PyTree:
        """At points shaped `(dimension, ...)`, whose further axes come last in each leaf."""
        found = self.f.over_chains(x.reshape(*self.lower.shape, -1))
        return jax.tree.map(lambda y: y.reshape(*y.shape[:-1], *x.shape[1:]), found)

    def rows(self, x: jax.Array) -> jax.Array:
        """The `values` as one array, with a row for each entry. They are found a batch at a time, to bound memory."""
        return (
            Tiling(max(max(2**20, Room.of(self).enough) // self.f.width, 1))
            .map(lambda x: stack_rows(jax.tree.leaves(self.values(x))), x.reshape(len(x), -1))
            .reshape(-1, *x.shape[1:])
        )

    def at(self, x: jax.Array, weight: jax.Array) -> PyTree:
        """`weight` times the `values`."""
        return jax.tree.map(
            lambda y: (jnp.where((weight == 0) & ~jnp.isfinite(y), 0, y) * weight).astype(y.dtype), self.values(x)
        )

    def place(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The images in the box of points of the cube, and the Jacobian. An infinite end is reached by u / (1 - u)."""
        lower, upper = self.limits
        if self.finite:
            return jnp.where(z < 0, upper, lower) + (upper - lower) * z, jnp.prod(upper - lower) * jnp.ones_like(z[0])
        below, above = jnp.isinf(lower), jnp.isinf(upper)
        a, b = jnp.where(below, 0, lower), jnp.where(above, 0, upper)
        u, v = jnp.where(z < 0, 1 + z, z), jnp.where(z < 0, -z, 1 - z)
        between = jnp.where(z < 0, b, a) + (b - a) * z
        x = jnp.where(above, a + u / v, jnp.where(below, b, between)) - jnp.where(below, v / u, 0)
        return x, jnp.prod(jnp.where(below | above, above / v**2 + below / u**2, b - a), 0)

    def log_spacing(self, x: jax.Array) -> jax.Array:
        """The log of the Jacobian of `place`, as a function of the image."""
        lower, upper = self.limits
        if self.finite:
            return jnp.log(upper - lower).sum()
        one_end = (1 + jnp.minimum(x - lower, upper - x)) ** 2
        open_ended = jnp.where(jnp.isinf(lower) & jnp.isinf(upper), x**2 + 4 + 2 * jnp.sqrt(x**2 + 4), one_end)
        return jnp.log(jnp.where(jnp.isfinite(upper - lower), upper - lower, open_ended)).sum(0)

    def follow(self, x: jax.Array, still: "Integrand") -> tuple[jax.Array, jax.Array]:
        """`x` as the limits carry it along from those of `still`, and the Jacobian of that."""
        a, b = (jnp.where(jnp.isinf(old), 0, new - old) for new, old in zip(self.limits, still.limits, strict=True))
        start, length = still.limits[0], jnp.where(still.scale > 0, still.scale, 1)
        finite = jnp.isfinite(still.limits[1] - start)
        share = jnp.where(finite, (x.reshape(len(x), -1) - start) / length, jnp.isinf(start))
        return x + (a + share * (b - a)).reshape(x.shape), jnp.prod(1 + finite * (b - a) / length)

    def moving(self, x: jax.Array, weight: jax.Array) -> PyTree:
        """Zero, with the derivatives of `weight` times the `values`. It costs nothing until it is differentiated."""
        x, jacobian = self.follow(x, stopped(self))
        return jax.tree.map(lambda y: vanish(y * (weight * jacobian).astype(y.dtype)), self.values(x))


@np.errstate(all="ignore")
def _rounding(lower: Any, upper: Any) -> np.float32:
    ends = np.array(np.broadcast_arrays(lower, upper), float)
    return np.float32(np.nansum(np.abs(ends.astype(jax.dtypes.canonicalize_dtype(float)) - ends) / (ends[1] - ends[0])))
