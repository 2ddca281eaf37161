"""Estimates with error bars, and error bars for their derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.tree import PyTree, namespace, pytree


@pytree
class Estimate:
    """A Monte Carlo estimate. `value` and `stderr` are pytrees of the same shape.

    `replicates` has one more leading axis, of independent estimates whose spread gives `stderr`. `value` and
    `replicates` are differentiable. `reliable` is false if a check failed: for a run, `converged`; for weighted draws
    and integrals, that no few terms dominate.

    >>> estimate = jaxmc.integrate(key, jnp.sin, 0.0, jnp.pi, 4096)
    >>> bool(abs(estimate.value - 2) < 4 * estimate.stderr + 1e-6)
    True
    """

    value: PyTree
    stderr: PyTree
    replicates: PyTree
    reliable: jax.Array

    @staticmethod
    def of(value: PyTree, replicates: PyTree, reliable: Any) -> "Estimate":
        return Estimate(value, standard_errors(jax.lax.stop_gradient(replicates)), replicates, reliable)

    def __repr__(self) -> str:
        if is_traced(self) or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"Estimate(value={self.value}, stderr={self.stderr})"

        def show(tree: PyTree, digits: int) -> str:
            text = jax.tree.map(
                lambda x: np.array2string(np.asarray(x), formatter={"float": f"{{:.{digits}g}}".format}), tree
            )
            return str(text).replace("'", "")

        doubt = "" if np.all(self.reliable) else ", reliable=False"
        return f"Estimate(value={show(self.value, 7)}, stderr={show(self.stderr, 2)}{doubt})"


def standard_error(replicates: Any) -> Any:
    """Of the mean of independent estimates, on the leading axis of a NumPy or JAX array. All error bars come here."""
    xp = namespace(replicates)
    deviations = xp.abs(replicates - replicates.mean(0))
    unit = deviations.max(0)  # so that squares neither overflow nor vanish
    scaled = deviations / xp.where(unit > 0, unit, 1)
    return unit * xp.sqrt(xp.mean(scaled**2, 0) / (len(replicates) - 1))


@compiled(quick=True)
def standard_errors(replicates: PyTree) -> PyTree:
    return jax.tree.map(standard_error, replicates)


def gradient(fn: Callable[..., Estimate], argnums: int = 0) -> Callable[..., Estimate]:
    """Like `jax.jacobian`, for a function that returns an `Estimate`: the derivative comes with its own error bar.

    Apply it twice for second derivatives.

    >>> area = lambda a: jaxmc.integrate(key, lambda x: jnp.exp(a * x), 0.0, 1.0, 4096)
    >>> slope = jaxmc.gradient(area)(0.0)
    >>> bool(abs(slope.value - 0.5) < 4 * slope.stderr + 1e-6)
    True
    """

    @functools.wraps(fn)
    def derivative(*args: Any, **kwargs: Any) -> Estimate:
        def parts(*args: Any) -> Any:
            estimate = fn(*args, **kwargs)
            if not isinstance(estimate, Estimate):
                raise TypeError("gradient needs a function that returns an Estimate: leave off `.value`.")
            return (estimate.value, estimate.replicates), estimate.reliable

        few = sum(np.size(leaf) for leaf in jax.tree.leaves(args[argnums])) <= 64  # there are about as many replicates
        (value, replicates), reliable = (jax.jacfwd if few else jax.jacrev)(parts, argnums, has_aux=True)(*args)
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(value)]).all()
        return Estimate.of(value, replicates, reliable & finite)

    return derivative
