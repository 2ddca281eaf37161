"""The density that a kernel sees: the user's, or a conditional or tempered view of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.rows import holds_no_rows, in_row_tiles
from jaxmc._backend.settings import callers_promotion
from jaxmc.core.heat import Heat, tempered
from jaxmc.core.space import Part, Space
from jaxmc.core.tiles import SECOND_ORDER, Room, Tiling
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree, count_chains, float_type, pytree, static

# A trajectory evaluates the log-density apart from its gradients, once, if logarithms take this share of it. For less
# time than this, it is not worth compiling twice.
_DEAR_SHARE, _DEAR_SECONDS = 0.3, 1e-6
_SHARING_ROWS = 64  # chains, which are enough to repay reading a tile of data
_EACH_ENTRY = 4e-9  # seconds, for a leapfrog step and its share of the noise, the metric and the store


@pytree
class Cached:
    """What a sweep with a cache hands to the user's functions, in place of the bare position."""

    position: PyTree
    cache: PyTree


@dataclasses.dataclass(frozen=True)
class Target:
    """A log-density of the variable that a kernel updates, for all chains at once.

    `joint` takes the whole position, which `embed(value, context)` builds from the variable and what is held fixed.
    Kernels are handed one, and mostly call `logdensity(value)`.

    >>> def log_ratio(target: jaxmc.extend.Target, proposed, current):
    ...     return target.logdensity(proposed) - target.logdensity(current)  # one number for each chain
    """

    space: Space
    joint: Callable[[PyTree], jax.Array] | None
    tiling: Tiling
    embed: Callable[[PyTree, PyTree], PyTree] = lambda value, context: value
    context: PyTree = None
    entry: tuple[PyTree, Any] | None = None  # in a sweep: the whole position, and the index being updated
    heat: Heat | None = None  # if it is tempered. `joint` then is too, but `local` is the user's.
    may_raise: bool = False  # at extreme values, as a solver does that reports its failures
    box: tuple[jax.Array, jax.Array] | None = None  # of coordinates, outside which it is zero and is never evaluated
    without_data: Callable[[PyTree], jax.Array] | None = None  # `joint`, less any sums over rows of data
    local: Callable[[PyTree, PyTree], jax.Array] | None = None  # of (value, context): the terms that involve the value
    width: int = 0  # elements of the largest array that `joint` makes for one chain
    has_dear_values: bool = False  # its gradient costs much less without them
    skips_values: bool = False

    @property
    def heat_is_local(self) -> bool:
        """Whether tempering, if there is any, adds to an entry's local terms nothing that involves other entries."""
        return self.heat is None or self.heat.is_local

    def logdensity(self, value: PyTree) -> jax.Array:
        """A number for each chain, from constrained values: -inf outside the constraints."""
        return self.space.restrict(value, self._map(self.tiling, self._joint, value))

    def free_logdensity(self, coordinates: jax.Array) -> jax.Array:
        """The log-density of unconstrained coordinates, Jacobian included."""
        return self._map(self.tiling, self._free, coordinates)

    def free_gradient(self, coordinates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`free_logdensity`, or zero if it `skips_values`, and its gradient."""
        return self._map(self.tiling.differentiated(), self._free_gradient, coordinates)

    def bare_gradient(self, coordinates: jax.Array, data: bool) -> jax.Array:
        """The gradient alone, in tiles that can be differentiated again. Without `data`, less any sums over rows."""
        joint = self.joint if data else self.without_data or self.joint

        def total(coordinates: jax.Array, context: PyTree) -> jax.Array:
            assert joint is not None
            value, log_jacobian = self.space.constrain(coordinates)
            return jnp.sum(joint(self.embed(value, context)) + log_jacobian)

        tiling = Tiling(None, self.tiling.shards, self.tiling.tapes).differentiated(2 * SECOND_ORDER)  # a secant's ends
        if tiling.size is None or coordinates.shape[-1] <= tiling.size:
            return jax.grad(total)(coordinates, self.context)
        return tiling.map(jax.checkpoint(jax.grad(total)), coordinates, self.context)

    def in_tiles(self, fn: Callable[["Target", jax.Array], Any], coordinates: jax.Array) -> Any:
        """`fn(target, coordinates)`, for a tile of the chains at a time."""
        return self.tiling.map(
            lambda part, context: fn(dataclasses.replace(self, context=context), part), coordinates, self.context
        )

    def reference(self, value: PyTree) -> Any:
        """Of a tempered target: the log-density that it tends to, up to terms that do not involve `value`."""
        return self._reference(value, self.context)

    def given(self, value: PyTree) -> tuple[PyTree, tuple[Any, ...]]:
        """What a conditional is a function of: the whole position, and in a sweep the index."""
        if self.entry is None:
            return self.embed(value, self.context), ()
        # A conditional has no use for its own entry, and writing that back would copy the array.
        return self.entry[0], self.entry[1:]

    def within(self, space: Space, rest: PyTree, insert: Callable[[PyTree, PyTree], PyTree]) -> "Target":
        """The conditional of a smaller variable, which `insert(rest, value)` puts back into this one."""

        def outer(fn: Any) -> Any:
            return fn and (lambda value, context: fn(insert(context[1], value), context[0]))

        heat = self.heat and dataclasses.replace(self.heat, factors=(None,) * len(space.constraints))
        return dataclasses.replace(
            self, space=space, embed=outer(self.embed), local=outer(self.local), context=(self.context, rest), heat=heat
        )

    def at(
        self,
        space: Space,
        array: jax.Array,
        index: Any,
        cache: PyTree = None,
        local: Any = None,
        tapes: int | None = None,
    ) -> "Target":
        """The conditional of `array[index]`. If given, `local(position, index, value)` takes the joint's place.

        `tapes` is as in `Tiling`, for `local`.
        """

        def position(context: PyTree) -> PyTree:
            outer, (array, cache) = context
            return self.embed(array, outer) if cache is None else Cached(self.embed(array, outer), cache)

        heat = self.heat and self.heat.of_entry(index)
        inner = self.within(space, (array, cache), lambda rest, value: rest[0].at[index].set(value))
        inner = dataclasses.replace(inner, entry=(position(inner.context), index), heat=heat)
        if local is None:
            return inner
        return dataclasses.replace(
            inner,
            local=lambda value, context: local(position(context), index, value),
            tiling=Tiling(None, self.tiling.shards, tapes),
        )

    def block(self, part: Part, value: PyTree) -> "Target":
        heat = self.heat and self.heat.of_leaves(part.members)
        return dataclasses.replace(self.within(part.space, value, part.set), heat=heat)

    def of_chains(self, select: Callable[[PyTree], PyTree]) -> "Target":
        """The target of the chains that `select` takes from any tree."""
        return dataclasses.replace(self, context=select(self.context))

    def towards(self, heat: Heat) -> "Target":
        """The density proportional to reference^(1 - beta) * joint^beta, on the support of the joint."""

        def joint(position: PyTree) -> jax.Array:
            return tempered(heat.beta, self._joint(position, None), heat.reference(position))

        return dataclasses.replace(self, joint=joint, without_data=None, heat=heat)

    def _map(self, tiling: Tiling, fn: Callable[[PyTree, PyTree], Any], value: PyTree) -> Any:
        """`fn(value, context)`, in tiles of the chains, and within those of the rows of data."""
        width = self.width if self.local is None else 0

        def in_rows(*inputs: PyTree) -> Any:
            return in_row_tiles(fn, width, count_chains(inputs), *inputs)

        if tiling.size is not None and tiling.size < min(_SHARING_ROWS, count_chains(value)):  # for want of memory
            roomy = dataclasses.replace(tiling, size=_SHARING_ROWS)
            if holds_no_rows(functools.partial(roomy.map, in_rows), width, value, self.context):
                tiling = roomy
        return tiling.map(in_rows, value, self.context)

    def _free_gradient(self, coordinates: jax.Array, context: PyTree) -> tuple[jax.Array, jax.Array]:
        value, pull = jax.vjp(lambda u: self._free(u, context), coordinates)
        return jnp.zeros_like(value) if self.skips_values else value, pull(jnp.ones_like(value))[0]

    def _reference(self, value: PyTree, context: PyTree) -> Any:
        assert self.heat is not None
        return self.heat.terms(self.space, value, lambda value: self.embed(value, context))

    def _joint(self, value: PyTree, context: PyTree) -> jax.Array:
        if self.local is not None:
            terms = self.local(value, context)
            return terms if self.heat is None else tempered(self.heat.beta, terms, self._reference(value, context))
        assert self.joint is not None
        return self.joint(self.embed(value, context))

    def _free(self, coordinates: jax.Array, context: PyTree) -> jax.Array:
        allowed = coordinates if self.box is None else jnp.clip(coordinates, *self.box)
        value, log_jacobian = self.space.constrain(allowed)
        if self.box is not None:
            log_jacobian = jnp.where((allowed == coordinates).all(0), log_jacobian, -jnp.inf)
        return jnp.where(log_jacobian == -jnp.inf, -jnp.inf, self._joint(value, context) + log_jacobian)


@pytree
class Model:
    """The user's log-density, if there is one, and the space of its positions."""

    density: Traced | None
    space: Space
    tiling: Tiling = static()

    @staticmethod
    def of(logdensity: Any, space: Space, args: tuple[Any, ...]) -> "Model":
        density = None if logdensity is None else trace_density(logdensity, space.layout.example(), args)
        return Model(density, space, Tiling()).tiled_for(Room.of(density))

    def tiled_for(self, room: Room, shards: int = 1) -> "Model":
        return Model(self.density, self.space, Tiling.of(self.width, self.tape, self.space.layout.size, room, shards))

    @property
    def tape(self) -> int:
        return 0 if self.density is None else self.density.tape

    @property
    def width(self) -> int:
        return 1 if self.density is None else self.density.width

    @property
    def cost(self) -> float:
        """A guess at the seconds that a CPU takes for one chain's gradient, and for the leapfrog step around it."""
        return (0 if self.density is None else self.density.cost.gradient) + _EACH_ENTRY * self.space.layout.size

    @property
    def has_data(self) -> bool:
        """Whether it makes arrays that are larger than the position, as a sum over rows of data does."""
        return self.width > self.space.layout.size

    @property
    def may_have_scale(self) -> bool:
        """Whether it could be a hierarchy, and can safely be evaluated wherever that has to be looked into."""
        density = self.density
        return density is not None and not density.program.may_raise and density.may_have_scale(self.space.layout.size)

    def target(self) -> Target:
        if (density := self.density) is None:
            return Target(self.space, None, self.tiling)
        size = self.space.layout.size
        return Target(
            self.space,
            density.over_chains,
            self.tiling,
            may_raise=density.program.may_raise,
            without_data=(lambda position: density.without_data(size).over_chains(position)) if self.has_data else None,
            width=self.width,
            has_dear_values=density.cost.logarithms > max(_DEAR_SHARE * density.cost.value, _DEAR_SECONDS),
        )


def trace_density(logdensity: Any, position: PyTree, args: tuple[Any, ...], name: str = "logdensity") -> Traced:
    return trace(as_logdensity(logdensity, name), position, args=args)


def as_logdensity(logdensity: Any, name: str) -> Callable[..., jax.Array]:
    """The user's function, made to give one float or to say what it gave instead."""
    if not callable(logdensity):
        raise TypeError(f"{name} must be a function of one position, not {type(logdensity).__name__}.")

    def scalar(position: PyTree, *args: Any) -> jax.Array:
        try:
            with callers_promotion():
                value = logdensity(position, *args)
        except AssertionError as error:  # which is all that numpyro.sample says without a key
            error.add_note(f"If {name} is a NumPyro model, write jaxmc.sample(key, **jaxmc.from_numpyro(model, data)).")
            raise
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            found = f"an array of shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"{name} must return a scalar, but returned {found}. Is a jnp.sum missing?")
        if jnp.result_type(value) == jnp.bool_ or jnp.iscomplexobj(value):
            raise TypeError(f"{name} must return the log of a density, not a {jnp.result_type(value)} value.")
        return jnp.asarray(value, float_type(value))

    return scalar
