"""Checking what the user derived, such as a conditional or a colouring, in a few of a run's chains."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.compiled import compiled
from jaxmc.core.errors import happened, is_traced
from jaxmc.core.noise import Noise
from jaxmc.core.target import Model
from jaxmc.core.tree import PyTree, count_chains, take_chains
from jaxmc.kernels.base import Kernel

_CHAINS = 16


def audit(model: Model, kernel: Kernel, value: PyTree, words: jax.Array) -> Any:
    """Raise what `kernel.audit` finds in a few chains. Under a trace, return whether it found anything."""
    faults = _audit(model, kernel, _few(value), words) if kernel.needs().audit else {}
    for message, flag in faults.items():
        if happened(flag):
            raise ValueError(message)
    return jnp.array(list(faults.values())).any() if is_traced(faults) else np.False_


@compiled(brief=True, work=lambda value: sum(x.size // x.shape[-1] for x in jax.tree.leaves(value)) * _CHAINS)
def _few(value: PyTree) -> PyTree:
    return take_chains(value, jnp.arange(_CHAINS) % count_chains(value))


@compiled(brief=True, work=lambda model, *_: 2**13 * model.width)
def _audit(model: Model, kernel: Kernel, value: PyTree, words: jax.Array) -> dict[str, jax.Array]:
    return kernel.audit(Noise.of(words, count_chains(value))["audit"], model.target(), value)
