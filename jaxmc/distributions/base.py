"""What the distributions share: broadcasting, validation, and `sample` in terms of a bulk draw."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import refuse_gradient, stopped
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.precision import SHIFT, check_limits, check_location, may_be_rounded
from jaxmc.core.tree import float_type, is_float
from jaxmc.random.noise import Noise, Shape, seed


class Distribution:
    """A family supplies three static methods of its `parameters`.

    `valid(*parameters)` and `density(x, *parameters)` see ordinary arrays. `draw(noise, *parameters)` sees one more
    axis, last, whose length is 1 or the number of chains, and returns a draw for each chain.
    """

    requirement: ClassVar[str]
    discrete: ClassVar[bool] = False
    keeps_integers: ClassVar[bool] = False  # whether `density` sees x as it was given, and not as a float
    valid: ClassVar[Any]
    density: ClassVar[Any]
    draw: ClassVar[Any]

    def parameters(self) -> tuple[jax.Array, ...]:
        """The fields as floats of one shape."""
        self._check_precision()
        return tuple(jnp.broadcast_arrays(*as_floats(*vars(self).values())))

    @standard_numerics()
    def sample(self, key: jax.Array, sample_shape: int | Shape = ()) -> jax.Array:
        """Draws with `sample_shape` in front. Invalid parameters raise, or under a trace give NaN (-1 for integers)."""
        draws, valid = _sample(self._arrays(), seed(key), as_shape(sample_shape))
        if happened(~valid):
            raise ValueError(f"{type(self).__name__} needs {self.requirement}, not {self}.")
        if self.discrete:
            return refuse_gradient(draws, self, _DISCRETE)
        return draws

    @standard_numerics()
    def log_prob(self, x: Any) -> jax.Array:
        """The log-density of each event in `x`: -inf outside the support, and NaN for invalid parameters."""
        return _log_prob(self._arrays(x), jnp.asarray(x))

    def _check_precision(self, x: Any = None) -> None:
        """Refuse a location, bounds or points `x` that float32 would move by much of the distribution's width."""
        fields: dict[str, Any] = vars(self)
        if "low" in fields:  # with a loc, a bound that overflows is as good as none
            check_limits(fields["low"], fields["high"], SHIFT, may_overflow="loc" in fields)
        points = {name: fields.get(name) for name in ("loc", "low", "high")} | {"argument": x}
        points = {name: point for name, point in points.items() if point is not None and may_be_rounded(point)}
        if "loc" not in fields or not points or is_traced(fields):
            return
        loc, scale = np.asarray(fields["loc"], float), np.asarray(fields.get("scale", np.inf))
        if (matrix := np.asarray(fields.get("covariance", fields.get("shape", 0)))).ndim >= 2:
            scale = np.sqrt(np.abs(np.diagonal(matrix, 0, -2, -1)))
        if (matrix := np.asarray(fields.get("precision", 0))).ndim >= 2:
            with np.errstate(divide="ignore"):
                scale = 1 / np.sqrt(np.abs(np.diagonal(matrix, 0, -2, -1)))
        if np.any(np.abs(loc) * np.finfo(np.float32).eps > SHIFT * scale):
            for name, point in points.items():
                distance = np.abs(np.asarray(point, float) - loc)
                check_location(f"the {name} of {type(self).__name__}", point, scale + distance)

    def _arrays(self, x: Any = None) -> "Distribution":
        """With arrays in place of lists, which JAX would take for trees."""
        self._check_precision(x)
        lists = {name: jnp.asarray(value) for name, value in vars(self).items() if isinstance(value, list | tuple)}
        return dataclasses.replace(self, **lists)  # type: ignore[type-var]


_DISCRETE = (
    "A discrete draw has no pathwise derivative. Average over it with the `expectation` of jaxmc.importance_sample "
    "or jaxmc.sample, which is differentiable, or put jax.lax.stop_gradient on its parameters."
)


@jax.jit
def _log_prob(distribution: Distribution, x: jax.Array) -> jax.Array:
    parameters = distribution.parameters()
    x = x if distribution.keeps_integers else x.astype(float_type(x, parameters[0]))
    density = distribution.density(x, *parameters)
    return jnp.where(distribution.valid(*parameters), density, jnp.nan)


@compiled(static=(2,))
def _sample(distribution: Distribution, key_bits: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    parameters = (stopped(distribution) if distribution.discrete else distribution).parameters()
    draws = distribution.draw(Noise.of(key_bits, math.prod(shape)), *(p[..., None] for p in parameters))
    valid = distribution.valid(*parameters)
    invalid = jnp.nan if is_float(draws) else -1
    draws = jnp.where(
        valid.reshape(valid.shape + (1,) * (draws.ndim - valid.ndim)), draws, np.array(invalid).astype(draws.dtype)
    )
    return jnp.moveaxis(draws, -1, 0).reshape(*shape, *draws.shape[:-1]), valid.all()


def as_shape(shape: int | Shape) -> Shape:
    return tuple(
        whole_number("sample_shape", size, 0) for size in (shape if isinstance(shape, tuple | list) else (shape,))
    )


def as_floats(*values: Any) -> list[jax.Array]:
    arrays = [jnp.asarray(value) for value in values]
    return [array.astype(float_type(*arrays)) for array in arrays]


def positive(*values: jax.Array) -> jax.Array:
    return functools.reduce(jnp.logical_and, [(value > 0) & jnp.isfinite(value) for value in values])


def supported(inside: jax.Array, x: jax.Array, safe: Any, density: Any) -> jax.Array:
    """`density(x)` inside the support and -inf outside, where it is evaluated at `safe` to keep gradients finite."""
    return jnp.where(inside, density(jnp.where(inside, x, safe)), jnp.where(jnp.isnan(x), jnp.nan, -jnp.inf))
