"""What the kernels that are made of other kernels share. None of it is part of the contract."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax

from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, where
from jaxmc.kernels.adaptive import Adaptive, Warmup
from jaxmc.kernels.base import Kernel, Setting, Targets, Traits, Values, leaves_under
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase

Faults = dict[str, jax.Array]  # flags, under their messages


class Stateless(Kernel):
    """A kernel whose state is the value, and whose `move` takes one value or a coupled pair alike."""

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        raise NotImplementedError

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        (value,), info = self.move(noise, (target,), (state,))
        return value, info

    def couple(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        return self.move(noise, targets, values)


class Combinator(Stateless):
    """By default it hands every call on to its `children`."""

    @property
    def children(self) -> tuple[Kernel, ...]:
        raise NotImplementedError

    def with_children(self, children: Iterable[Kernel]) -> Self:
        raise NotImplementedError

    @property
    def separable(self) -> bool:
        return all(child.separable for child in self.children)

    def leaves_under(self, test: Callable[[Kernel], bool], numbered: PyTree) -> set[int]:
        return set().union(*(leaves_under(child, test, numbered) for child in self.children))

    def bind(self, setting: Setting) -> Self:
        return self.with_children(child.bind(setting) for child in self.children)

    def traits(self) -> Traits:
        parts = [child.traits() for child in self.children]
        most: Any = {name: max(vars(part)[name] for part in parts) for name in vars(parts[0]) if name != "cost"}
        return Traits(**most, cost=lambda: sum(part.cost() for part in parts))

    def begin_tuning(self, num_chains: int) -> Self:
        return self.with_children(child.begin_tuning(num_chains) for child in self.children)

    def update(self, info: Info, phase: Phase) -> Self:
        pairs = zip(self.children, info.parts, strict=True)
        return self.with_children(child.update(part, phase) for child, part in pairs)

    def freeze(self) -> Self:
        return self.with_children(child.freeze() for child in self.children)

    def audit(self, noise: Noise, target: Target, value: PyTree) -> Faults:
        return merged(audit(child, noise[i], target, value) for i, child in enumerate(self.children))


class Wrapper(Combinator):
    """A combinator of one child."""

    kernel: Kernel

    @property
    def children(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def with_children(self, children: Iterable[Kernel]) -> Self:
        return self._with(kernel=next(iter(children)))


def move(kernel: Kernel, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
    """A step from a bare value, with no cache to go stale. Two values take a coupled step, and may meet."""
    if len(values) == 2:
        return kernel.couple(noise, targets, values)
    if isinstance(kernel, Stateless):
        return kernel.move(noise, targets, values)
    (target,), (old,) = targets, values
    state, info = kernel.advance(noise, target, kernel.start(target, old))
    new = kernel.read(target, state)
    # The way to unconstrained coordinates and back may round, which must not move a chain that rejected.
    return (where(info.accepted, new, old) if isinstance(kernel, Adaptive | Warmup) else new,), info


def innermost(kernel: Kernel) -> Iterator[Kernel]:
    """The kernels in `kernel` that are no combinators."""
    if isinstance(kernel, Combinator):
        for child in kernel.children:
            yield from innermost(child)
    else:
        yield kernel


def uses_gradient(kernel: Kernel) -> bool:
    return any(getattr(part, "uses_gradient", False) for part in innermost(kernel))


def audit(kernel: Kernel, noise: Noise, target: Target, value: PyTree) -> Faults:
    """Faults in what the user derived, such as a conditional or a colouring."""
    return kernel.audit(noise, target, value) if hasattr(kernel, "audit") else {}


def merged(parts: Iterable[Faults]) -> Faults:
    faults: Faults = {}
    for part in parts:
        for message, flag in part.items():
            faults[message] = faults.get(message, False) | flag
    return faults


def log_volume(kernel: Kernel) -> jax.Array | None:
    """While tuning, the log of the volume of the region that each pilot is in. Without it, no pilot is replaced."""
    return kernel.log_volume() if hasattr(kernel, "log_volume") else None
