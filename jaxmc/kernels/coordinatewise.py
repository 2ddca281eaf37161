"""Gibbs sampling inside one array, an entry at a time."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.layout import Layout
from jaxmc.core.space import Space
from jaxmc.core.support import some_entries
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, Setting, Targets, Values, check_kernel
from jaxmc.kernels.combinator import audit, move
from jaxmc.kernels.info import Info
from jaxmc.kernels.stacked import Stacked, bind_copies, own_copies
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase

_AUDITED = 96  # entries


def coordinatewise(kernel: Kernel) -> Kernel:
    """Update x_1, ..., x_n in turn by `kernel`, in a loop whose compile time does not grow with n.

    A conditional is `fn(position, index, *args)`, where `x[index]` is the entry. Any other kernel evaluates the whole
    log-density for each entry, and is tuned for each.

    >>> chain = lambda s: 0.3 * jnp.sum(s[1:] * s[:-1])
    >>> run = jaxmc.sample(key, chain, jnp.ones(5, jnp.int8), jaxmc.coordinatewise(jaxmc.enumeration([-1, 1])))
    >>> run.draws.shape, run.draws.dtype
    ((1024, 100, 5), dtype('int8'))
    """
    return Coordinatewise(check_kernel(kernel, "The argument of coordinatewise"), None)


@pytree
class Coordinatewise(Stacked):
    kernel: Kernel
    shape: tuple[int, ...] | None = static()

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    def bind(self, setting: Setting) -> Self:
        space, who = setting.space, type(self).__name__.lower()
        if not isinstance(space.layout.numbered(), int) or not space.layout.shapes[0]:
            raise ValueError(
                f"{who} updates one array, but {setting.name} has {space.layout.example()}. Give it a gibbs block."
            )
        if space.constraints[0] is not None and not space.constraints[0].elementwise:
            raise ValueError(f"The constraint on '{space.layout.names[0]}' ties its entries, so {who} cannot move one.")
        bound = self._with(shape=space.layout.shapes[0])
        given = setting.given[0], jax.eval_shape(bound.index, np.int32(0))
        inner = dataclasses.replace(setting, space=bound.entry_space(space, np.int32(0)), given=given, nested=True)
        bound = bound._with(kernel=bind_copies(self.kernel, inner, bound.size, self.shape is not None))
        if not jnp.ndim(space.leaf_periods[0] if space.is_periodic else 0):
            return bound
        return bound.each_copy(  # since each entry has a period of its own
            lambda copy, entry: copy.bind(dataclasses.replace(inner, space=bound.entry_space(space, entry))),
            jnp.arange(bound.size, dtype=jnp.int32),
        )

    def index(self, entry: Any) -> Any:
        assert self.shape is not None
        return entry if len(self.shape) == 1 else jnp.unravel_index(entry, self.shape)

    def entry_space(self, space: Space, entry: Any) -> Space:
        def pick(bound: Any) -> Any:
            return jnp.broadcast_to(bound, space.layout.shapes[0])[self.index(entry)] if jnp.ndim(bound) else bound

        layout: Layout = dataclasses.replace(space.layout, shapes=((),))
        return Space(jax.tree.map(pick, space.constraints), layout)

    def entry_target(self, target: Target, array: jax.Array, entry: jax.Array) -> Target:
        return target.at(self.entry_space(target.space, entry), array, self.index(entry))

    def visit(
        self, noise: Noise, targets: Targets, arrays: Values, entry: jax.Array, kernel: Kernel
    ) -> tuple[Values, Info]:
        """The new values of one entry."""
        inner = tuple(self.entry_target(target, array, entry) for target, array in zip(targets, arrays, strict=True))
        return move(kernel, noise.at(entry), inner, tuple(array[self.index(entry)] for array in arrays))

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        copies, rebuild = own_copies(self.kernel)

        def update(arrays: Values, item: Any) -> tuple[Values, Info]:
            new, info = self.visit(noise, targets, arrays, item[0], rebuild(item[1]))
            return tuple(array.at[self.index(item[0])].set(x) for array, x in zip(arrays, new, strict=True)), info

        values, infos = jax.lax.scan(update, values, (jnp.arange(self.size, dtype=jnp.int32), copies))
        return values, over_entries(infos, infos if copies else None)

    def audit(self, noise: Noise, target: Target, value: PyTree) -> dict[str, jax.Array]:
        def check(entry: jax.Array) -> dict[str, jax.Array]:
            return audit(
                self.kernel, noise.at(entry), self.entry_target(target, value, entry), value[self.index(entry)]
            )

        return jax.tree.map(jnp.any, jax.lax.map(check, some_entries(self.size, _AUDITED)))

    def update(self, info: Info, phase: Phase) -> Self:
        return self.each_copy(lambda kernel, own: kernel.update(own, phase), info.evidence)


def over_entries(infos: Info, evidence: Any = None) -> Info:
    """One `Info` from those of many entries, which lie on a leading axis."""
    events: dict[str, jax.Array] = {}
    for name, flags in infos.all_events():
        if name != "_skipped":
            events[name] = events.get(name, False) | flags.any(0)
    return Info(infos.acceptance_probability.mean(0), infos.accepted.mean(0, dtype=jnp.float32), events, (), evidence)
