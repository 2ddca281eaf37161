"""Checking what the user derived or promised, such as a conditional or a symmetric move, in a few of a run's chains."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import happened
from jaxmc.core.support import NUM_DRAWS, TINY, Lines, probe, weigh
from jaxmc.core.target import Model
from jaxmc.core.traced import functions, nodes
from jaxmc.core.tree import PyTree, count_chains, only_if, take_chains
from jaxmc.kernels import combinator, symmetry
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.coordinatewise import Coordinatewise
from jaxmc.kernels.coverage import confined_leaves, covers, role
from jaxmc.random.noise import Noise

_CHAINS = 16
_PAIRS = 64  # of a value and a proposal, so that a fault in 5% of the moves is all but sure to be met


def audit(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array, settled: bool = False) -> Any:
    """Raise what is found in a few chains. Under a trace, return whether anything was.

    A run's last positions are `settled`, and have their chains first. Only those are tested for support and symmetry,
    since a start may lie where the target has no mass, or where no move returns.
    """
    faults: combinator.Faults = {}
    if functions(nodes(kernel, Coordinatewise)) or any(hasattr(part, "audit") for part in combinator.innermost(kernel)):
        faults |= _audit(model, kernel, _few(value, 0 if settled else -1, _CHAINS), key_bits)
    if settled and symmetry.has_moves(kernel):
        faults = combinator.merged([faults, *_asymmetries(model, kernel, _few(value, 0, _PAIRS), key_bits)])
    if settled and model.density is not None and confined_leaves(kernel, model.space.layout):
        faults |= _gaps(model, kernel, _few(value, 0, NUM_DRAWS))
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


def _asymmetries(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array) -> list[combinator.Faults]:
    """Most moves are cleared by the first test, which spares compiling the second."""
    test = functools.partial(_test_moves, model, kernel, value, key_bits)
    found = {place: symmetry.compare(returns) for place, returns in test(symmetry.Returns.of).items()}
    confirmed = only_if(
        functools.reduce(operator.or_, (suspect for _, suspect in found.values()), False),
        lambda _: {place: flags.any() for place, flags in test(symmetry.is_irreversible).items()},
        dict.fromkeys(found, False),
    )
    return [{place[0]: sure | (suspect & confirmed[place])} for place, (sure, suspect) in found.items()]


@compiled(quick=True, tiny=_is_tiny, static=(4,))
def _test_moves(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array, test: Any) -> dict[Any, Any]:
    return symmetry.each_move(test, kernel, Noise.of(key_bits, _PAIRS)["symmetry"], model.target(), value)


def _gaps(model: Model, kernel: Kernel, value: PyTree) -> combinator.Faults:
    uncovered, layout = weigh(_probe(model, kernel, value)), model.space.layout
    if uncovered is None:
        return {}
    message = uncovered.message(layout, role(kernel, layout, uncovered.leaf)) if happened(uncovered.found) else ""
    return {message: uncovered.found}


@compiled(quick=True, tiny=_is_tiny)
def _probe(model: Model, kernel: Kernel, value: PyTree) -> Lines | None:
    target = model.target()
    return probe(target, value, functools.partial(covers, kernel, target), confined_leaves(kernel, model.space.layout))
