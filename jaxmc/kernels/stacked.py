"""Kernels that wrap one other, and keep a tuned copy of it for each entry of an array or rung of a ladder."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree
from jaxmc.kernels.base import Kernel, Setting, has_tuning
from jaxmc.kernels.combinator import Combinator, Faults, Wrapper, audit
from jaxmc.random.noise import Noise


class Stacked(Wrapper):
    """What `kernel` tunes has a leading axis of `size` copies."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    def copy(self, number: Any) -> Kernel:
        copies, rebuild = own_copies(self.kernel)
        return rebuild(jax.tree.map(lambda x: x[number], copies))

    def audit(self, noise: Noise, target: Target, value: PyTree) -> Faults:
        return audit(self.copy(-1), noise, target, value)

    def each_copy(self, fn: Callable[..., Kernel], *stacked: Any) -> Self:
        """With `fn(copy, *item)` in place of each copy."""
        copies, rebuild = own_copies(self.kernel)
        if not copies:
            return self
        new = jax.vmap(lambda one, *x: own_copies(fn(rebuild(one), *x))[0], axis_size=self.size)(copies, *stacked)
        if len(new) != len(copies):
            raise TypeError(f"Inside {type(self).__name__}, what freeze() returns must have a begin_tuning of its own.")
        return self._with(kernel=rebuild(new))

    def begin_tuning(self, num_chains: int) -> Self:
        return self.each_copy(lambda kernel: kernel.begin_tuning(num_chains))

    def freeze(self) -> Self:
        return self.each_copy(lambda kernel: kernel.freeze())


def own_copies(kernel: Kernel) -> tuple[list[Kernel], Callable[[list[Kernel]], Any]]:
    """The tuned kernels inside `kernel`, of which each entry or rung has its own copy, and a way to put others back."""
    nodes, structure = jax.tree.flatten(kernel, is_leaf=is_tunable)

    def rebuild(copies: list[Kernel]) -> Any:
        supply = iter(copies)
        return structure.unflatten(next(supply) if is_tunable(node) else node for node in nodes)

    return [node for node in nodes if is_tunable(node)], rebuild


def is_tunable(node: Any) -> bool:
    return isinstance(node, Kernel) and not isinstance(node, Combinator) and has_tuning(node)


def bind_copies(kernel: Kernel, setting: Setting, count: int, stacked: bool) -> Kernel:
    """Bind `kernel`, and stack `count` copies of what it tunes, unless an earlier run has `stacked` them."""
    copies, rebuild = own_copies(kernel)
    first = rebuild(jax.tree.map(lambda x: x[0], copies)) if stacked else kernel
    fresh, rebuild = own_copies(first.bind(setting))
    if stacked and any(len(x) != count for x in jax.tree.leaves(copies)):
        raise ValueError("The kernel was tuned for an array of another size.")
    return rebuild(copies if stacked else jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), fresh))
