"""`retune`: moving step sizes towards their target acceptance, between the steps of the user's own loop.

`step` has the bound kernel, which knows the defaults and the goals. So it leaves a `Tally` for each `Adaptive` kernel
in the `evidence` of its `Info`, and `retune` needs nothing else.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.core.tree import pytree
from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import Combinator, Wrapper, innermost
from jaxmc.kernels.info import Info
from jaxmc.kernels.stacked import Stacked
from jaxmc.kernels.tempering import ParallelTempering

# The logit of the acceptance rate falls by up to about 4 for each unit of the log step size, so this is a Newton step.
_GAIN = 0.25
_MOST = 1.0  # change in the log step size, for a goal near 0 or 1
_FEW = 3  # moves, at which the gain is halved: one move says little
_RANGE = 1e-17, 1e17  # of a step size, whose square float32 must hold
_FOREIGN = "This info comes from the step of another kernel. Give retune that of its own."


@pytree
class Tally:
    """Of one `Adaptive` kernel. Inside a sweep or a ladder, every leaf has a leading axis of its copies."""

    lengths: dict[str, jax.Array]  # with which it stepped
    longest: jax.Array | None  # step size, if there are periodic coordinates
    goal: jax.Array
    acceptance: jax.Array  # the sum of its moves' acceptance probabilities
    moves: jax.Array


def acceptances(kernel: Kernel, info: Info) -> list[tuple[jax.Array, jax.Array]]:
    """For each `Adaptive` kernel and chain: a move's acceptance probability, and 1. A shortened move has two zeros."""
    found = []
    for own in _adaptive_infos(kernel, info):
        counts = ~own.events.get("_shortened", jnp.zeros(own.acceptance_probability.shape, bool))
        found.append((jnp.where(counts & (own.acceptance_probability > 0), own.acceptance_probability, 0), counts))
    return found


def shares_rungs(kernel: Kernel) -> bool:
    """Whether it is a ladder with one step size for all rungs. Pooled, the hot ones would make that far too long."""
    return isinstance(kernel, ParallelTempering) and not kernel.bound


def tallies(
    kernel: Kernel, totals: list[tuple[jax.Array, jax.Array]], valid: jax.Array, coldest: bool
) -> tuple[Tally, ...]:
    """From the `acceptances` of the bound kernel, added up over steps. A ladder's may be cut to its `coldest` rung."""
    found = tuple(
        Tally(
            part.lengths(),
            part.longest_step(),
            jnp.broadcast_to(jnp.asarray(part.goal(), jnp.float32), part.step_size.shape),
            *(jnp.sum(x, -1, jnp.float32, where=valid) for x in sums),
        )
        for part, sums in zip(_adaptive(kernel), totals, strict=True)
    )
    return jax.tree.map(lambda x: x[-1], found) if coldest else found


def retune(kernel: Kernel, info: Info) -> Any:
    if not isinstance(info, Info) or not isinstance(info.evidence, tuple):
        raise TypeError("retune takes the whole info that kernel.step returned: state, info = kernel.step(...).")
    parts = _adaptive(kernel)
    if not parts:
        return kernel
    if len(parts) != len(info.evidence):
        raise ValueError(_FOREIGN)
    supply = iter(_nudged([part.lengths() for part in parts], info.evidence, tuple(x.may_lengthen for x in parts)))

    def install(node: Kernel) -> Kernel:
        if isinstance(node, Combinator):
            return node.with_children(map(install, node.children))
        return node._with(**next(supply)) if isinstance(node, Adaptive) else node

    return install(kernel)


@compiled(quick=True, static=(2,))
def _nudged(lengths: list[dict[str, Any]], evidence: tuple[Tally, ...], may_lengthen: tuple[bool, ...]) -> list[Any]:
    return list(map(_nudge, lengths, evidence, may_lengthen))


def _nudge(lengths: dict[str, jax.Array], tally: Tally, may_lengthen: bool) -> dict[str, jax.Array]:
    """log h += gain (acceptance - goal) / (goal (1 - goal)), by stochastic approximation (Robbins and Monro 1951).

    It pools the leading axes that the kernel's own step size lacks: copies that it does not keep, and any that `vmap`
    or `scan` added.
    """
    shape = lengths["step_size"].shape
    pooled = tuple(range(tally.moves.ndim - len(shape)))
    if lengths.keys() != tally.lengths.keys() or tally.moves.shape[len(pooled) :] != shape:
        raise ValueError(_FOREIGN)
    miss = (tally.acceptance - tally.goal * tally.moves) / (tally.goal * (1 - tally.goal))
    change = jnp.clip(_GAIN * miss.sum(pooled) / (tally.moves.sum(pooled) + _FEW), -_MOST, _MOST * may_lengthen)
    if tally.longest is not None:
        change = jnp.minimum(change, jnp.log(tally.longest / tally.lengths["step_size"]).mean(pooled))

    def moved(old: jax.Array, used: jax.Array) -> jax.Array:
        new = jnp.clip(jnp.exp(jnp.log(used).mean(pooled) + change), *_RANGE)
        # A Python number stays weakly typed, or `jit` would compile the user's step again.
        return new.astype(old.dtype) if shape else jax.lax.full_like(1.0 * old, new)

    return {name: moved(old, tally.lengths[name]) for name, old in lengths.items()}


def _adaptive(kernel: Kernel) -> list[Adaptive]:
    return [part for part in innermost(kernel) if isinstance(part, Adaptive)]


def _adaptive_infos(kernel: Kernel, info: Info) -> Iterator[Info]:
    """The own info of each of the `_adaptive` kernels."""
    if not _adaptive(kernel):
        return
    if isinstance(kernel, Stacked):  # whose evidence is its copies' stacked infos, or a tuple that begins with them
        yield from _adaptive_infos(kernel.kernel, info.evidence[0] if type(info.evidence) is tuple else info.evidence)
    elif isinstance(kernel, Wrapper):
        yield from _adaptive_infos(kernel.kernel, info)
    elif isinstance(kernel, Combinator):
        for child, part in zip(kernel.children, info.parts, strict=True):
            yield from _adaptive_infos(child, part)
    else:
        yield info
