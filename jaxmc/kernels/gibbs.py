"""The Gibbs sampler: each block of the position in turn, given the newest values of the rest."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.positions import lookup
from jaxmc.core.space import Part, Space
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, Setting, Targets, Values, check_kernel, leaves_under
from jaxmc.kernels.combinator import Combinator, Wrapper, audit, log_volume, move
from jaxmc.kernels.info import Info
from jaxmc.kernels.mixture import Cycle, Mixture
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase


def gibbs(blocks: Mapping[Any, Kernel], scan: str = "systematic") -> Kernel:
    """Update each block by its own kernel, holding the others fixed (Gelfand and Smith 1990).

    `blocks` maps a name in the position, or a tuple of names, to a kernel, which is tuned for its block. A kernel
    for a tuple sees a dict of those names. A systematic scan goes in the order written. With `scan="random"`, each
    chain updates one block at each step.

    >>> kernel = jaxmc.gibbs({"k": jaxmc.enumeration([0, 1]), "x": jaxmc.random_walk()})
    >>> run = jaxmc.sample(key, lambda p: -(p["x"] - p["k"]) ** 2, {"k": 0, "x": 0.0}, kernel)
    >>> list(run.acceptance_rate)
    ['k', 'x']
    """
    if not isinstance(blocks, Mapping) or not blocks:
        raise TypeError("gibbs takes a dict from names in the position, or tuples of names, to kernels.")
    parts = tuple(Block(check_kernel(kernel, f"The block {name!r}"), name) for name, kernel in blocks.items())
    if scan not in ("systematic", "random"):
        raise ValueError(f"scan must be 'systematic' or 'random', not {scan!r}.")
    if len(parts) > 1 and any(map(_collapsed, parts if scan == "random" else parts[-1:])):
        raise ValueError(
            "What a collapsed block integrates out must be redrawn next: put it before that, in a systematic scan."
        )
    return (
        Gibbs(parts, tuple(blocks)) if scan == "systematic" else RandomScan(parts, tuple(blocks), jnp.ones(len(parts)))
    )


def draws_exactly(kernel: Kernel) -> bool:
    """Whether a step is one exact draw of the whole variable. A state that it never leaves is then certain."""
    if isinstance(kernel, Block | Cycle) and len(kernel.children) == 1:
        return draws_exactly(kernel.children[0])
    return not isinstance(kernel, Combinator) and not kernel.traits().may_reject


def _collapsed(kernel: Kernel) -> bool:
    """Whether `kernel` leaves something to be redrawn. A Gibbs sampler has seen to its own."""
    if isinstance(kernel, Combinator):
        return not isinstance(kernel, Gibbs) and any(map(_collapsed, kernel.children))
    return getattr(kernel, "collapsed", False)


@pytree
class Block(Wrapper):
    """A kernel that sees only some leaves of the variable."""

    kernel: Kernel
    name: Any = static()

    def select(self, numbered: PyTree) -> PyTree:
        if isinstance(self.name, tuple):
            return {name: lookup(numbered, name, "gibbs") for name in self.name}
        return lookup(numbered, self.name, "gibbs")

    def part(self, space: Space) -> Part:
        return space.part(self.select(space.layout.numbered()))

    def leaves_under(self, test: Any, numbered: PyTree) -> set[int]:
        return leaves_under(self.kernel, test, self.select(numbered))

    def bind(self, setting: Setting) -> Self:
        inner = dataclasses.replace(
            setting, space=self.part(setting.space).space, name=f"the block {self.name!r}", nested=True
        )
        return self._with(kernel=self.kernel.bind(inner))

    def audit(self, noise: Noise, target: Target, value: PyTree) -> dict[str, jax.Array]:
        part = self.part(target.space)
        return audit(self.kernel, noise, target.block(part, value), part.get(value))

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        part = self.part(targets[0].space)
        inner = tuple(target.block(part, value) for target, value in zip(targets, values, strict=True))
        moved, info = move(self.kernel, noise, inner, tuple(map(part.get, values)))
        return tuple(map(part.set, values, moved)), info

    def update(self, info: Info, phase: Phase) -> Self:
        return self._with(kernel=self.kernel.update(info, phase))

    def log_volume(self) -> jax.Array | None:
        return log_volume(self.kernel)


class _Partition:
    """Blocks that must cover the variable exactly once."""

    kernels: Any

    @property
    def blocks(self) -> dict[Any, Kernel]:
        """Each block's kernel."""
        return {block.name: block.kernel for block in self.kernels}

    def bind(self, setting: Setting) -> Any:
        uses = collections.Counter(i for block in self.kernels for i in block.part(setting.space).members)
        for i, name in enumerate(setting.space.layout.names):
            if uses[i] != 1:
                fault = "in no block, so it would never move" if uses[i] == 0 else "in more than one block"
                raise ValueError(f"The leaf '{name}' is {fault}. Put every leaf in exactly one.")
        return super().bind(setting)  # type: ignore[misc]


@pytree
class Gibbs(_Partition, Cycle):
    pass


@pytree
class RandomScan(_Partition, Mixture):
    pass
