"""The kernel contract: what `sample` and the combinators call, and what users call in a loop of their own.

A few kernels also have `restart`, `audit` or `log_volume`. Call those through the functions of the same names, here and
in combinator.py.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc.core.space import Space
from jaxmc.core.target import Model, Target
from jaxmc.core.traced import Absent, nodes
from jaxmc.core.tree import PyTree, finite_chains
from jaxmc.kernels.info import Info
from jaxmc.kernels.state import State
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase

Targets = tuple[Target, ...]
Values = tuple[PyTree, ...]

NO_GRADIENT = (
    "MCMC draws have no derivative: autodiff would drop that of each accept decision, and give a wrong number. "
    "Differentiate run.expectation(f), jaxmc.average or run.log_normalizer_change, or put jax.lax.stop_gradient on "
    "the parameters."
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

    `init`, `step`, `refresh` and `retune` are for a loop of your own: see docs/own-loop.md. The other methods see all
    chains, on the last axis of every leaf. A new kernel needs only `advance`.

    >>> kernel, normal = jaxmc.random_walk(), lambda x: -x**2 / 2
    >>> state = kernel.init(key, normal, jaxmc.per_chain(jnp.zeros(64)))
    >>> state, info = kernel.step(key, normal, state, num_steps=20)
    >>> state.position.shape, info.accepted.shape, bool(kernel.retune(info).step_size > 0)
    ((64,), (64,), True)
    """

    moves_continuously: ClassVar[bool] = False  # its leaves may take any real value, and so can be dispersed
    separable: Any = False  # once tuned, no chain reads another's outside its ensemble, so blocks can run apart

    # For users. Their code is imported late, since it needs the combinators, which are subclasses of this one.

    def init(
        self, key: jax.Array, logdensity: Any, position: PyTree, args: tuple[Any, ...] = (), constraints: PyTree = None
    ) -> State:
        """The state of one chain at `position`, or of many at `per_chain(positions)`.

        It checks what the user derived, such as conditionals, as `sample` does at its start.
        """
        from jaxmc.kernels import stepping

        return stepping.init(self, key, logdensity, position, args, constraints)

    def refresh(self, logdensity: Any, state: State, args: tuple[Any, ...] = ()) -> State:
        """`state` with its cache recomputed, and checked. `step` recomputes it too, if target or position is new."""
        from jaxmc.kernels import stepping

        return stepping.refresh(self, logdensity, state, args)

    def step(
        self, key: jax.Array, logdensity: Any, state: State, args: tuple[Any, ...] = (), *, num_steps: int = 1
    ) -> tuple[State, Info]:
        """`num_steps` transitions of every chain. The `Info` has each chain's mean acceptance, and any event."""
        from jaxmc.kernels import stepping

        return stepping.step(self, key, logdensity, state, args, num_steps)

    def retune(self, info: Info) -> Self:
        """The kernel with its step sizes nudged towards their target acceptance, given the `info` of its `step`."""
        from jaxmc.kernels import retuning

        return retuning.retune(self, info)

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
    if nodes(kernel, Absent):
        raise ValueError(f"{who} is from a loaded run, and lacks its functions. Give them to jaxmc.load, as kernel=.")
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
