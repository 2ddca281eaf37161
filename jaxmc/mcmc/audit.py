"""Checking what the user derived or promised, such as a conditional or a symmetric move, in a few of a run's chains."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced, staging
from jaxmc.core.devices import to_host
from jaxmc.core.errors import happened
from jaxmc.core.support import NUM_DRAWS, TINY, Uncovered, probe
from jaxmc.core.target import Model
from jaxmc.core.tree import PyTree, count_chains, take_chains
from jaxmc.kernels import combinator
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.coverage import confined_leaves, covers, role
from jaxmc.kernels.symmetry import asymmetries, has_moves
from jaxmc.random.noise import Noise

_CHAINS = 16
_PAIRS = 64  # of a value and a proposal, so that a fault in 5% of the moves is all but sure to be met


def audit(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array, chain_axis: int = -1) -> Any:
    """Raise what is found in a few chains. Under a trace, return whether anything was.

    A run's last positions have their chains first. Only those are tested for support and symmetry, since a start may
    lie where the target has no mass, or where no move returns.
    """
    faults, layout = {}, model.space.layout
    if any(hasattr(part, "audit") for part in combinator.innermost(kernel)):
        faults |= _audit(model, kernel, _few(value, chain_axis, _CHAINS), key_bits)
    if chain_axis == 0 and has_moves(kernel):
        inputs = model, kernel, _few(value, 0, _PAIRS), key_bits
        # Most moves are cleared by the first test, which spares compiling the second.
        if staging() or is_traced(inputs) or any(map(happened, _asymmetries(*inputs, False).values())):
            faults |= _asymmetries(*inputs, True)
    if chain_axis == 0 and confined_leaves(kernel, layout):
        uncovered = _uncovered(model, kernel, _few(value, 0, NUM_DRAWS))
        if uncovered is not None and is_traced(uncovered):
            faults["uncovered"] = uncovered.found
        elif uncovered is not None and (uncovered := to_host(uncovered)).found:
            faults[uncovered.message(layout, role(kernel, layout, int(uncovered.leaf)))] = uncovered.found
    for message, flag in faults.items():
        if happened(flag):
            raise ValueError(message)
    return jnp.array(list(faults.values())).any() if is_traced(faults) else np.False_


@compiled(quick=True, static=(1, 2))
def _few(value: PyTree, chain_axis: int, count: int) -> PyTree:
    """On its own, so that the audits at the start and at the end share one program."""
    value = jax.tree.map(lambda x: jnp.moveaxis(x, chain_axis, -1), value)
    return take_chains(value, jnp.arange(count) % count_chains(value))


def _is_tiny(model: Model, *_: Any) -> bool:
    return model.width <= TINY


@compiled(quick=True, tiny=_is_tiny)
def _audit(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array) -> combinator.Faults:
    return combinator.audit(kernel, Noise.of(key_bits, _CHAINS)["audit"], model.target(), value)


@compiled(quick=True, tiny=lambda model, *rest: _is_tiny(model) and model.space.layout.size <= 4, static=(4,))
def _asymmetries(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array, confirm: bool) -> combinator.Faults:
    return asymmetries(kernel, Noise.of(key_bits, _PAIRS)["symmetry"], model.target(), value, confirm)


@compiled(quick=True, tiny=_is_tiny)
def _uncovered(model: Model, kernel: Kernel, value: PyTree) -> Uncovered | None:
    target = model.target()
    return probe(target, value, functools.partial(covers, kernel, target), confined_leaves(kernel, model.space.layout))
