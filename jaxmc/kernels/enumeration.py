"""An exact Gibbs update of a discrete variable, from the joint log-density alone."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.launches import copies_at_once, largest_divisor
from jaxmc._backend.tracers import is_traced, platform
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, repeat_chains, where
from jaxmc.distributions.discrete import FEW, Categorical
from jaxmc.kernels.base import Kernel, Setting, Targets, Traits, Values
from jaxmc.kernels.combinator import Stateless
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise


def enumeration(values: Any) -> Kernel:
    """Evaluate the log-density at each of `values`, and draw one in proportion to its probability.

    For an array of such variables, wrap it in `coordinatewise`.

    >>> run = jaxmc.sample(key, lambda k: jnp.log(k + 1.0), 0, jaxmc.enumeration([0, 1, 2]))
    >>> round(float(run.expectation(lambda k: k == 2).value), 1)
    0.5
    """
    if not is_traced(values):
        values = np.asarray(values)
        if values.ndim == 0 or len(values) == 0 or len(np.unique(values, axis=0)) < len(values):
            raise ValueError(f"enumeration takes a sequence of distinct values, such as range(3), not {values}.")
    return Enumeration(jnp.asarray(values))


@pytree
class Enumeration(Stateless):
    values: jax.Array
    separable = True

    def bind(self, setting: Setting) -> Self:
        setting.need_density("enumeration")
        layout = setting.space.layout
        if layout.shapes != (self.values.shape[1:],):
            raise ValueError(
                f"enumeration updates one variable of shape {self.values.shape[1:]}, but {setting.name} has "
                f"{dict(zip(layout.names, layout.shapes, strict=True))}. Give each leaf a block, and use "
                "coordinatewise for an array."
            )
        dtype = layout.dtypes[0]
        if not (is_traced(self.values) or jnp.issubdtype(dtype, jnp.floating)):
            values = np.asarray(self.values)
            if np.any(values.astype(dtype) != values):
                raise TypeError(
                    f"The leaf '{layout.names[0]}' has dtype {dtype}, which cannot hold the values {values}."
                )
        return self._with(values=self.values.astype(dtype))

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        results = [self._draw(noise, *pair) for pair in zip(targets, values, strict=True)]
        return tuple(value for value, _ in results), results[0][1]

    def _draw(self, noise: Noise, target: Target, old: PyTree) -> tuple[PyTree, Info]:
        tree = target.space.layout.structure.unflatten
        logits = jax.lax.map(
            lambda k: target.logdensity(repeat_chains(tree([k]), noise.num_chains)),
            self.values,
            batch_size=self._batch_size(target, old, noise.num_chains),
        )
        nan = jnp.isnan(logits)
        logits = jnp.where(nan, -jnp.inf, logits)
        sound = Categorical.valid(logits.T)
        new = tree([self._value(Categorical.draw(noise, logits))])
        return where(sound, new, old), Info.certain(noise.num_chains, {"invalid": ~sound, "nan": nan.any(0)})

    def _batch_size(self, target: Target, old: PyTree, num_chains: int) -> int | None:
        """How many values to evaluate at once. The joint takes a copy of the position for each, and `local` none."""
        count, tile = len(self.values), target.tiling.size
        if platform() == "cpu":
            return largest_divisor(count, (tile or 2**14) // num_chains)
        limit = copies_at_once((old, target.context), num_chains, tile)
        return min(count, max(limit, 1 if target.local is None else FEW))

    def _value(self, number: jax.Array) -> jax.Array:
        if len(self.values) > FEW:
            return jnp.moveaxis(self.values[number], 0, -1)
        chosen = jnp.broadcast_to(self.values[0, ..., None], (*self.values.shape[1:], len(number)))
        for k in range(1, len(self.values)):
            chosen = jnp.where(number == k, self.values[k, ..., None], chosen)
        return chosen

    def traits(self) -> Traits:
        return Traits(may_reject=False, cost=lambda: len(self.values))
