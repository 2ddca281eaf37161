"""The kernel contract: what `sample` and the combinators call for all chains, and what users call for one."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc.core.compiled import compiled
from jaxmc.core.derivatives import refuse_gradient, stopped
from jaxmc.core.errors import happened
from jaxmc.core.noise import Noise, seed
from jaxmc.core.positions import as_position, make_space
from jaxmc.core.settings import standard_numerics
from jaxmc.core.space import Space
from jaxmc.core.target import Model, Target
from jaxmc.core.traced import as_args
from jaxmc.core.tree import PyTree, finite_chains, poison, pytree, repeat_chains, take_chains
from jaxmc.kernels.info import Info
from jaxmc.tuning.schedule import Phase

Targets = tuple[Target, ...]
Values = tuple[PyTree, ...]

NO_GRADIENT = (
    "MCMC draws have no derivative: autodiff would drop that of each accept decision, and give a wrong number. "
    "Differentiate run.expectation(f) or run.log_normalizer_change, or put jax.lax.stop_gradient on the parameters."
)


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where a kernel is about to be used."""

    space: Space  # of the variable that it updates
    args: tuple[Any, ...]
    given: tuple[Any, ...]  # examples of what a conditional is a function of: the position, and in a sweep the index
    has_density: bool
    num_chains: int
    name: str = "the kernel"
    nested: bool = False  # the target changes between its steps

    @staticmethod
    def of(model: Model, args: tuple[Any, ...], num_chains: int, nested: bool = False) -> "Setting":
        return Setting(
            model.space, args, (model.space.layout.example(),), model.density is not None, num_chains, nested=nested
        )

    @property
    def position_size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.given[0]))

    def need_density(self, who: str) -> None:
        if not self.has_density:
            raise ValueError(f"{who} needs the log-density. It may be None only when every block is a conditional.")


@pytree
class State:
    """One chain's `position`, and what its kernel has cached about it.

    >>> float(jaxmc.hmc().init(key, lambda x: -x**2 / 2, 1.5).position)
    1.5
    """

    position: PyTree
    cache: Any
    space: Space


class Kernel:
    """A Markov transition that leaves a target invariant. Subclasses are `pytree`s, and never store the target.

    `init`, `step` and `refresh` drive one chain, with the kernel as it is: they tune nothing. The other methods see
    all chains, on the last axis of every leaf. A new kernel needs only `advance`.

    >>> kernel, normal = jaxmc.random_walk(1.0), lambda x: -x**2 / 2
    >>> step = lambda state, key: kernel.step(key, normal, state)
    >>> state, infos = jax.lax.scan(step, kernel.init(key, normal, 0.0), jax.random.split(key, 100))
    >>> infos.accepted.shape
    (100,)
    """

    @standard_numerics()
    def init(
        self, key: jax.Array, logdensity: Any, position: PyTree, args: tuple[Any, ...] = (), constraints: PyTree = None
    ) -> State:
        """The state of a chain at `position`."""
        position = as_position(position, self.continuous)
        return self.refresh(logdensity, State(position, None, make_space(position, constraints)), args)

    @standard_numerics()
    def refresh(self, logdensity: Any, state: State, args: tuple[Any, ...] = ()) -> State:
        """`state` with its cache recomputed, after the target or `state.position` has changed."""
        inputs = *self._for_one_chain(logdensity, state, args), state
        state, usable = _refresh(*stopped(inputs))
        if happened(~usable):
            raise ValueError(f"The log-density, or its gradient, is not finite at the position {state.position}.")
        return refuse_gradient(state, inputs, NO_GRADIENT)

    @standard_numerics()
    def step(self, key: jax.Array, logdensity: Any, state: State, args: tuple[Any, ...] = ()) -> tuple[State, Info]:
        """One transition."""
        inputs = *self._for_one_chain(logdensity, state, args), state
        return refuse_gradient(_step(*stopped(inputs), seed(key)), inputs, NO_GRADIENT)

    def _for_one_chain(self, logdensity: Any, state: State, args: tuple[Any, ...]) -> tuple["Kernel", Model]:
        model = Model.of(logdensity, state.space, args := as_args(args))
        return self.bind(Setting.of(model, args, 1)), model

    # Before the first step

    moves_continuously: ClassVar[bool] = False  # its leaves may take any real value, and so can be dispersed
    may_reject: ClassVar[bool] = True
    separable: Any = False  # once tuned, no chain reads another's but in its `company`, so blocks can run apart

    def continuous(self, numbered: PyTree) -> set[int]:
        return self.leaves_under(lambda kernel: kernel.moves_continuously, numbered)

    def leaves_under(self, test: Callable[["Kernel"], bool], numbered: PyTree) -> set[int]:
        """Which leaves are moved by a kernel that passes `test`, given the variable's tree of leaf numbers."""
        if self.children:
            return set().union(*(child.leaves_under(test, numbered) for child in self.children))
        return set(jax.tree.leaves(numbered)) if test(self) else set()

    def bind(self, setting: Setting) -> Self:
        """Check the kernel against its setting, fill in its defaults and trace the user's functions."""
        if not self.children:
            setting.need_density(type(self).__name__)
        return self.with_children(child.bind(setting) for child in self.children)

    def audit(self, noise: Noise, target: Target, value: PyTree) -> dict[str, jax.Array]:
        """Faults in what the user derived, as flags under their messages."""
        return merged(child.audit(noise[i], target, value) for i, child in enumerate(self.children))

    # Stepping. By default the state is the value itself.

    def start(self, target: Target, value: PyTree) -> Any:
        """The state at `value`: a tree whose every leaf has the chains on its last axis."""
        return value

    def restart(self, target: Target, value: PyTree, old: Any) -> Any:
        """`start`, keeping whatever of the `old` state does not depend on the target."""
        return self.start(target, value)

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        """The next state."""
        (value,), info = self.move(noise, (target,), (state,))
        return value, info

    def read(self, target: Target, state: Any) -> PyTree:
        """The value that `state` stands for."""
        return state

    def height(self, target: Target, state: Any) -> jax.Array:
        """The log-density of each chain, in the coordinates in which the kernel moves."""
        value = self.read(target, state)
        return target.logdensity(value) if target.joint else jnp.where(finite_chains(value), 0.0, -jnp.inf)

    def usable(self, target: Target, state: Any) -> jax.Array:
        return jnp.isfinite(self.height(target, state)) & finite_chains(state)

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        """A step from a bare value, with no cache to go stale. Two values take a coupled step, and may meet."""
        if len(values) == 2:
            return self.couple(noise, targets, values)
        state, info = self.advance(noise, targets[0], self.start(targets[0], values[0]))
        return (self.read(targets[0], state),), info

    def couple(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        """A step of each of two values, which has the law of `advance` for each, and may make them equal."""
        raise TypeError(
            f"{type(self).__name__} has no coupling. Use random_walk, metropolis_hastings, metropolis, conditional or "
            "enumeration, or combinations of those."
        )

    # Tuning, which combinators forward to their children

    @property
    def children(self) -> tuple["Kernel", ...]:
        return ()

    def with_children(self, children: Iterable["Kernel"]) -> Self:
        return self

    def begin_tuning(self, num_chains: int) -> Self:
        """The kernel with whatever tuning that many pilots needs, as leaves."""
        return self.with_children(child.begin_tuning(num_chains) for child in self.children)

    def update(self, info: Info, phase: Phase) -> Self:
        """The kernel after learning from the pilots' last step, with the same structure."""
        return self.with_children(
            child.update(part, phase) for child, part in zip(self.children, info.parts, strict=True)
        )

    def freeze(self) -> Self:
        """The tuned kernel, with no leaf for each pilot."""
        return self.with_children(child.freeze() for child in self.children)

    def log_volume(self) -> jax.Array | None:
        """While tuning, the log of the room around each pilot. Without it, no pilot is ever replaced."""
        return None

    # What the driver asks

    def needs(self) -> "Needs":
        return functools.reduce(Needs.join, [child.needs() for child in self.children] or [Needs()])

    def cost(self) -> Any:
        """Roughly, the log-density evaluations in a step."""
        return sum(child.cost() for child in self.children) if self.children else 1

    def _with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a kernel asks of the run."""

    pace: int = 25  # steps in which it crosses a well-scaled target
    pilots: int = 64
    tunes: bool = False
    density: bool = True  # whether its moves compare log-densities
    audit: bool = False
    company: int = 1  # consecutive chains that interact

    def join(self, other: "Needs") -> "Needs":
        return Needs(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


def merged(faults: Iterable[dict[str, jax.Array]]) -> dict[str, jax.Array]:
    found: dict[str, jax.Array] = {}
    for message, flag in (pair for part in faults for pair in part.items()):
        found[message] = found.get(message, False) | flag
    return found


def check_kernel(kernel: Any, who: str) -> Kernel:
    if not isinstance(kernel, Kernel):
        advice = (
            " Call it, or wrap a function that returns a distribution in jaxmc.conditional." if callable(kernel) else ""
        )
        raise TypeError(f"{who} must be a kernel, such as jaxmc.random_walk(), not {kernel!r}.{advice}")
    kind = type(kernel)
    if jax.tree_util.all_leaves([kernel]):
        raise TypeError(f"{kind.__name__} needs the decorator @jaxmc.extend.pytree.")
    if (kind.advance, kind.move) == (Kernel.advance, Kernel.move):
        raise TypeError(f"{kind.__name__} needs a method advance(noise, target, state).")
    return kernel


def as_leafless(fn: Callable[..., Any], who: str) -> Any:
    """A user's function as part of a kernel's structure."""
    if not callable(fn):
        raise TypeError(f"{who} takes a function, not {type(fn).__name__}.")
    return fn if isinstance(fn, jax.tree_util.Partial) else jax.tree_util.Partial(fn)


@compiled(brief=True)
def _refresh(kernel: Kernel, model: Model, state: State) -> tuple[State, jax.Array]:
    target, value = model.target(), repeat_chains(state.position, 1)
    cache = kernel.start(target, value) if state.cache is None else kernel.restart(target, value, state.cache)
    usable = kernel.usable(target, cache)[0]
    return State(poison(~usable, state.position), poison(~usable, cache), state.space), usable


@compiled(brief=True)
def _step(kernel: Kernel, model: Model, state: State, words: jax.Array) -> tuple[State, Info]:
    target = model.target()
    cache, info = kernel.advance(Noise.of(words, 1), target, state.cache)
    cache = poison(info.invalid().any(), cache)
    return State(take_chains(kernel.read(target, cache), 0), cache, state.space), take_chains(info, 0)
