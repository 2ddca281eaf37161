"""Checking what the user derived, such as a conditional or a colouring, in a few of a run's chains."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import happened
from jaxmc.core.target import Model
from jaxmc.core.tree import PyTree, count_chains, take_chains
from jaxmc.kernels import combinator
from jaxmc.kernels.base import Kernel
from jaxmc.random.noise import Noise

_CHAINS = 16


def audit(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array, chain_axis: int = -1) -> Any:
    """Raise what the kernel's `audit` finds in a few chains. Under a trace, return whether it found anything."""
    if not any(hasattr(part, "audit") for part in combinator.innermost(kernel)):
        return np.False_
    faults = _audit(model, kernel, _few(value, chain_axis), key_bits)
    for message, flag in faults.items():
        if happened(flag):
            raise ValueError(message)
    return jnp.array(list(faults.values())).any() if is_traced(faults) else np.False_


@compiled(quick=True, static=(1,))
def _few(value: PyTree, chain_axis: int) -> PyTree:
    """On its own, so that the audits at the start and at the end share one program."""
    value = jax.tree.map(lambda x: jnp.moveaxis(x, chain_axis, -1), value)
    return take_chains(value, jnp.arange(_CHAINS) % count_chains(value))


@compiled(quick=True, tiny=lambda model, *_: model.width <= 64)
def _audit(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array) -> combinator.Faults:
    return combinator.audit(kernel, Noise.of(key_bits, _CHAINS)["audit"], model.target(), value)
