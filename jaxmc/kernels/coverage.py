"""Which values a kernel can reach, for the probe of what it leaves out."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout
from jaxmc.core.support import can_probe
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, all_per_chain, is_float
from jaxmc.distributions.law import Law
from jaxmc.kernels.base import Kernel, leaves_under
from jaxmc.kernels.combinator import Combinator, innermost
from jaxmc.kernels.conditional import Conditional
from jaxmc.kernels.coordinatewise import Coordinatewise
from jaxmc.kernels.enumeration import Enumeration
from jaxmc.kernels.gibbs import Block
from jaxmc.kernels.images import usual_images
from jaxmc.kernels.metropolis import MetropolisHastings

_ROLES = {Conditional: "conditional", Enumeration: "enumeration", MetropolisHastings: "proposal"}


def confined_leaves(kernel: Kernel, layout: Layout) -> dict[int, bool]:
    """The leaves that no kernel is free to take anywhere, and whether each is discrete."""
    numbered, examples = layout.numbered(), jax.tree.leaves(layout.example())
    free = leaves_under(kernel, lambda part: not _confines(part), numbered)
    whole = leaves_under(kernel, lambda part: _confines(part) and _is_discrete(part), numbered)
    return {i: i in whole or not is_float(x) for i, x in enumerate(examples) if i not in free and can_probe(x)}


def role(kernel: Kernel, layout: Layout, leaf: int) -> str:
    """What confines a leaf, in the user's words."""
    numbered = layout.numbered()
    return " or ".join(
        name for kind, name in _ROLES.items() if leaf in leaves_under(kernel, kind.__instancecheck__, numbered)
    )


def covers(kernel: Any, target: Target, old: PyTree) -> Callable[[PyTree, PyTree], jax.Array]:
    """Whether the kernel may ever give a new value, as `core.support.Covers` has it. If in doubt, it may."""
    everywhere = jnp.ones(jax.tree.leaves(old)[0].shape[-1], bool)
    if isinstance(kernel, Block):
        part = kernel.part(target.space)
        inner = covers(kernel.kernel, target.block(part, old), part.get(old))
        return lambda new, entries: jax.lax.cond(
            jnp.stack(jax.tree.leaves(part.get(entries))).max() >= 0,
            lambda: inner(part.get(new), part.get(entries)),
            lambda: ~everywhere,
        )
    if not any(map(_confines, innermost(kernel))):
        return lambda new, entries: everywhere
    if isinstance(kernel, Coordinatewise):
        cache = kernel.build_cache(target, old)

        def at_entry(new: jax.Array, element: jax.Array) -> jax.Array:
            entry, rest = divmod(element, target.space.layout.size // kernel.size)
            index = kernel.index(entry)
            return covers(kernel.kernel, kernel.entry_target(target, old, entry, cache), old[index])(new[index], rest)

        return at_entry
    if isinstance(kernel, Combinator):
        children = [covers(child, target, old) for child in kernel.children]
        return lambda new, entries: functools.reduce(operator.or_, (child(new, entries) for child in children))
    return lambda new, entries: _gives(kernel, target, old, new)


def _gives(kernel: Any, target: Target, old: PyTree, new: PyTree) -> jax.Array:
    images = usual_images(target.space, new)
    if isinstance(kernel, Conditional):
        return jnp.stack([kernel.law.log_prob(x, *target.given(old)) > -jnp.inf for x in images]).any(0)
    if isinstance(kernel, MetropolisHastings):
        return _proposes(kernel.law, usual_images(target.space, old), images)
    values, (x,) = kernel.values, jax.tree.leaves(new)
    listed = jax.vmap(lambda value: all_per_chain(value[..., None] == x))(values).any(0)
    # Fractions, or integers with more than one gap, are a grid that was chosen, and no attempt to list them all.
    return listed | jnp.any(values % 1 != 0) | (jnp.ptp(values.astype(float)) > len(values))


def _proposes(law: Law, olds: list[PyTree], news: list[PyTree]) -> jax.Array:
    """A support that moves with the state has no edge. It holds `new` once there, or no longer holds `old`.

    Each comes as a list of its images, itself first.
    """
    pairs = [(x, given[0]) for xs, given in ((news, olds), (news, news), (olds, olds), (olds, news)) for x in xs]
    log_probs = jax.vmap(law.log_prob)(*jax.tree.map(lambda *x: jnp.stack(x), *pairs))
    there, stays, stayed, back = log_probs.reshape(4, len(news), -1).max(1)
    return (there > -jnp.inf) | (stays > -jnp.inf) | ~(stayed > -jnp.inf) | (law.is_discrete & (back == -jnp.inf))


def _confines(kernel: Kernel) -> bool:
    if isinstance(kernel, MetropolisHastings) or (isinstance(kernel, Conditional) and kernel.check):
        return kernel.law.may_have_edge
    return isinstance(kernel, Enumeration)


def _is_discrete(kernel: Any) -> bool:
    return isinstance(kernel, Enumeration) or kernel.law.is_discrete
