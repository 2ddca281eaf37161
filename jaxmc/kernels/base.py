"""The kernel contract: what `sample` and the combinators call for all chains, and what users call for one.

A few kernels also have `restart`, `audit` or `log_volume`. Call those through the functions of the same names, here and
in combinator.py.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc.core.derivatives import refuse_gradient, stopped
from jaxmc.core.errors import happened
from jaxmc.core.positions import as_position, make_space
from jaxmc.core.space import Space
from jaxmc.core.target import Model, Target
from jaxmc.core.traced import as_args
from jaxmc.core.tree import PyTree, finite_chains, nan_where, pytree, repeat_chains, take_chains
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise, seed
from jaxmc.tuning.schedule import Phase

Targets = tuple[Target, ...]
Values = tuple[PyTree, ...]

NO_GRADIENT = (
    "MCMC draws have no derivative: autodiff would drop that of each accept decision, and give a wrong number. "
    "Differentiate run.expectation(f) or run.log_normalizer_change, or put jax.lax.stop_gradient on the parameters."
)


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where a kernel is about to be used, as its `bind` is told.

    >>> def bind(self, setting: jaxmc.extend.Setting):
    ...     setting.need_density("my kernel")
    ...     return dataclasses.replace(self, size=setting.space.dimension)
    """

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


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a run has to know of a kernel.

    >>> jaxmc.enumeration([0, 1, 2]).traits().cost()
    3
    """

    mixing_steps: int = 25  # in which it crosses a well-scaled target: the warm-up's first window
    num_pilots: int = 64  # the fewest that its tuning needs
    tunes: bool = False
    compares_densities: bool = True  # and so suffers if the log-density is rounded coarsely
    may_reject: bool = True
    ensemble_size: int = 1  # consecutive chains that interact
    cost: Callable[[], Any] = lambda: 1  # roughly, the evaluations of the log-density in a step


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

    moves_continuously: ClassVar[bool] = False  # its leaves may take any real value, and so can be dispersed
    separable: Any = False  # once tuned, no chain reads another's outside its ensemble, so blocks can run apart

    # For users

    @standard_numerics()
    def init(
        self, key: jax.Array, logdensity: Any, position: PyTree, args: tuple[Any, ...] = (), constraints: PyTree = None
    ) -> State:
        """The state of a chain at `position`."""
        position = as_position(position, functools.partial(continuous_leaves, self))
        return self.refresh(logdensity, State(position, None, make_space(position, constraints)), args)

    @standard_numerics()
    def refresh(self, logdensity: Any, state: State, args: tuple[Any, ...] = ()) -> State:
        """`state` with its cache recomputed, after the target or `state.position` has changed."""
        inputs = *_for_one_chain(self, logdensity, state, args), state
        state, sound = _refresh(*stopped(inputs))
        if happened(~sound):
            raise ValueError(f"The log-density, or its gradient, is not finite at the position {state.position}.")
        return refuse_gradient(state, inputs, NO_GRADIENT)

    @standard_numerics()
    def step(self, key: jax.Array, logdensity: Any, state: State, args: tuple[Any, ...] = ()) -> tuple[State, Info]:
        """One transition."""
        inputs = *_for_one_chain(self, logdensity, state, args), state
        return refuse_gradient(_step(*stopped(inputs), seed(key)), inputs, NO_GRADIENT)

    # Stepping. By default the state is the value itself.

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        """The next state."""
        raise NotImplementedError

    def start(self, target: Target, value: PyTree) -> Any:
        """The state at `value`: a tree whose every leaf has the chains on its last axis."""
        return value

    def read(self, target: Target, state: Any) -> PyTree:
        """The value that `state` stands for."""
        return state

    def height(self, target: Target, state: Any) -> jax.Array:
        """The log-density of each chain, in the coordinates in which the kernel moves."""
        value = self.read(target, state)
        return target.logdensity(value) if target.joint else jnp.where(finite_chains(value), 0.0, -jnp.inf)

    def couple(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        """A step of each of two values, which has the law of `advance` for each, and may make them equal."""
        raise TypeError(
            f"{type(self).__name__} has no coupling. Use random_walk, metropolis_hastings, metropolis, conditional or "
            "enumeration, or combinations of those."
        )

    # Before the first step

    def bind(self, setting: Setting) -> Self:
        """Check the kernel against its setting, fill in its defaults and trace the user's functions."""
        setting.need_density(type(self).__name__)
        return self

    def traits(self) -> Traits:
        """Of the bound kernel."""
        return Traits(tunes=has_tuning(self))

    # Tuning

    def begin_tuning(self, num_chains: int) -> "Kernel":
        """The kernel that warms up that many pilots, with whatever it learns as leaves."""
        return self

    def update(self, info: Info, phase: Phase) -> Self:
        """The warm-up kernel after learning from the pilots' last step, with the same structure."""
        return self

    def freeze(self) -> "Kernel":
        """The tuned kernel, with no leaf for each pilot."""
        return self

    def _with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def has_tuning(kernel: Kernel) -> bool:
    return (type(kernel).begin_tuning, type(kernel).update) != (Kernel.begin_tuning, Kernel.update)


def usable(kernel: Kernel, target: Target, state: Any) -> jax.Array:
    """Which chains can go on from `state`."""
    return jnp.isfinite(kernel.height(target, state)) & finite_chains(state)


def restart(kernel: Kernel, target: Target, value: PyTree, old: Any) -> Any:
    """`start`, unless the kernel has a `restart` that keeps some of its `old` state."""
    return kernel.restart(target, value, old) if hasattr(kernel, "restart") else kernel.start(target, value)


def leaves_under(kernel: Kernel, test: Callable[[Kernel], bool], numbered: PyTree) -> set[int]:
    """Which leaves are moved by an innermost kernel that passes `test`, given the variable's tree of leaf numbers."""
    if hasattr(kernel, "leaves_under"):  # a combinator
        return kernel.leaves_under(test, numbered)
    return set(jax.tree.leaves(numbered)) if test(kernel) else set()


def continuous_leaves(kernel: Kernel, numbered: PyTree) -> tuple[int, ...]:
    return tuple(sorted(leaves_under(kernel, lambda part: part.moves_continuously, numbered)))


def check_kernel(kernel: Any, who: str) -> Kernel:
    if not isinstance(kernel, Kernel):
        advice = (
            " Call it, or wrap a function that returns a distribution in jaxmc.conditional." if callable(kernel) else ""
        )
        raise TypeError(f"{who} must be a kernel, such as jaxmc.random_walk(), not {kernel!r}.{advice}")
    kind = type(kernel)
    if jax.tree_util.all_leaves([kernel]):
        raise TypeError(f"{kind.__name__} needs the decorator @jaxmc.extend.pytree.")
    if kind.advance is Kernel.advance:
        raise TypeError(f"{kind.__name__} needs a method advance(noise, target, state).")
    return kernel


def as_leafless(fn: Callable[..., Any], who: str) -> Any:
    """A user's function as part of a kernel's structure."""
    if not callable(fn):
        raise TypeError(f"{who} takes a function, not {type(fn).__name__}.")
    return fn if isinstance(fn, jax.tree_util.Partial) else jax.tree_util.Partial(fn)


def _for_one_chain(kernel: Kernel, logdensity: Any, state: State, args: tuple[Any, ...]) -> tuple[Kernel, Model]:
    model = Model.of(logdensity, state.space, args := as_args(args))
    return kernel.bind(Setting.of(model, args, 1)), model


@compiled(quick=True)
def _refresh(kernel: Kernel, model: Model, state: State) -> tuple[State, jax.Array]:
    target, value = model.target(), model.space.wrap(repeat_chains(state.position, 1))
    cache = kernel.start(target, value) if state.cache is None else restart(kernel, target, value, state.cache)
    sound = usable(kernel, target, cache)[0]
    return State(nan_where(~sound, take_chains(value, 0)), nan_where(~sound, cache), state.space), sound


@compiled(quick=True)
def _step(kernel: Kernel, model: Model, state: State, key_bits: jax.Array) -> tuple[State, Info]:
    target = model.target()
    cache, info = kernel.advance(Noise.of(key_bits, 1), target, state.cache)
    cache = nan_where(info.invalid().any(), cache)
    return State(take_chains(kernel.read(target, cache), 0), cache, state.space), take_chains(
        info.without_evidence(), 0
    )
