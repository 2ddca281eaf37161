"""The set in which a position lives, and its map to one unconstrained `(coordinate, chain)` matrix."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout, spans, stack_rows
from jaxmc.core.tree import PyTree, all_per_chain, count_chains, namespace, pytree, static


class Constraint:
    """A smooth bijection from unconstrained values, or a periodic map. Every method sees chains on the last axis."""

    elementwise = False

    @property
    def period(self) -> Any:
        """Of each entry, if the leaf is periodic. Its unconstrained values are then the values themselves."""
        return None

    def wrap(self, value: jax.Array) -> jax.Array:
        """A periodic value, brought into its range."""
        return value

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the unconstrained values. Raises `ValueError` for a shape that cannot be so constrained."""
        return shape

    def constrain(self, free: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """The constrained value, and terms that sum to the log-determinant of the Jacobian."""
        raise NotImplementedError

    def unconstrain(self, value: jax.Array) -> jax.Array:
        raise NotImplementedError

    def contains(self, value: jax.Array) -> jax.Array:
        """Conditions that must all hold in a chain."""
        raise NotImplementedError

    def outward(self, shape: tuple[int, ...]) -> Any:
        """A unit step of the unconstrained values, which either way leads towards the bounds."""
        return 1

    def follow(self, value: jax.Array, still: Any) -> tuple[jax.Array, jax.Array]:
        """`value`, held fixed in unconstrained space as the constraint moves from `still` to this one.

        Also returns the terms of the log-Jacobian that depend on the constraint's parameters.
        """
        return value, jnp.zeros(value.shape[-1], value.dtype)


@pytree
class Space:
    constraints: tuple[Constraint | None, ...]
    layout: Layout = static()

    @property
    def free_shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self.constraints, self.layout.shapes, strict=True)
        return [shape if constraint is None else constraint.free_shape(shape) for constraint, shape in pairs]

    @property
    def dimension(self) -> int:
        return sum(map(math.prod, self.free_shapes))

    @property
    def dtype(self) -> Any:
        return self.layout.float_type

    @property
    def leaf_periods(self) -> list[Any]:
        """Each leaf's `Constraint.period`, or None."""
        return [None if constraint is None else constraint.period for constraint in self.constraints]

    @property
    def is_periodic(self) -> bool:
        return any(period is not None for period in self.leaf_periods)

    @property
    def periods(self) -> Any:
        """Of the coordinates, as circle.py takes them."""
        return self.periods_of(list(enumerate(self.free_shapes)))

    def periods_of(self, blocks: Sequence[tuple[int, tuple[int, ...]]]) -> Any:
        """The `periods` of rows that come in blocks, each given as its leaf's number and its shape."""
        if not self.is_periodic:
            return None
        xp, periods = namespace(self.constraints), [math.inf if p is None else p for p in self.leaf_periods]
        return xp.concatenate([xp.full(shape, periods[i], self.dtype).ravel() for i, shape in blocks])

    def wrap(self, position: PyTree) -> PyTree:
        """`position`, with any periodic leaves brought into their ranges."""
        if not self.is_periodic:
            return position
        leaves, structure = jax.tree.flatten(position)
        return structure.unflatten(x if c is None else c.wrap(x) for c, x in zip(self.constraints, leaves, strict=True))

    def wrap_coordinates(self, coordinates: jax.Array) -> jax.Array:
        """`wrap`, for unconstrained coordinates, which would otherwise drift off and lose their precision."""
        if not self.is_periodic:
            return coordinates
        return stack_rows(self.wrap(self._by_leaf(coordinates)))

    def unwrap(self, position: PyTree, centre: PyTree) -> PyTree:
        """`position`, with any periodic entries moved by whole periods to lie nearest to those of `centre`."""
        leaves, structure = jax.tree.flatten(position)
        for i, (near, period) in enumerate(zip(jax.tree.leaves(centre), self.leaf_periods, strict=True)):
            if period is not None:
                period = jnp.asarray(period, near.dtype)[..., None]
                leaves[i] -= period * jnp.round((leaves[i] - near) / period)
        return structure.unflatten(leaves)

    def _by_leaf(self, coordinates: jax.Array) -> list[jax.Array]:
        shapes = self.free_shapes
        parts = jax.lax.split(coordinates, [math.prod(shape) for shape in shapes])
        return [part.reshape(*shape, coordinates.shape[-1]) for part, shape in zip(parts, shapes, strict=True)]

    def constrain(self, coordinates: jax.Array) -> tuple[PyTree, jax.Array]:
        """The position, and the log-determinant of the Jacobian: -inf where rounding has left the space."""
        chains, layout = coordinates.shape[-1], self.layout
        leaves, log_jacobian = [], jnp.zeros(chains, coordinates.dtype)
        for i, (constraint, value) in enumerate(zip(self.constraints, self._by_leaf(coordinates), strict=True)):
            if constraint is not None:
                value, terms = constraint.constrain(value, layout.shapes[i])
                log_jacobian += terms.reshape(-1, chains).sum(0)
            leaves.append(value.astype(layout.dtypes[i]))
        position = layout.structure.unflatten(leaves)
        return position, self.restrict(position, log_jacobian)

    def unconstrain(self, position: PyTree) -> jax.Array:
        leaves = [leaf.astype(self.dtype) for leaf in jax.tree.leaves(position)]
        pairs = zip(self.constraints, leaves, strict=True)
        return stack_rows([x if c is None else c.unconstrain(x) for c, x in pairs]).astype(self.dtype)

    def contains(self, position: PyTree) -> jax.Array:
        pairs = zip(self.constraints, jax.tree.leaves(position), strict=True)
        inside = [all_per_chain(constraint.contains(leaf)) for constraint, leaf in pairs if constraint is not None]
        return functools.reduce(operator.and_, inside, jnp.ones(count_chains(position), bool))

    def restrict(self, position: PyTree, logdensity: jax.Array) -> jax.Array:
        """`logdensity`, and -inf outside the space."""
        constrained = any(constraint is not None for constraint in self.constraints)
        return jnp.where(self.contains(position), logdensity, -jnp.inf) if constrained else logdensity

    def follow(self, position: PyTree, still: "Space") -> tuple[PyTree, Any]:
        """See `Constraint.follow`."""
        leaves, log_jacobian = jax.tree.leaves(position), 0
        for i, constraint in enumerate(self.constraints):
            if constraint is not None:
                leaves[i], terms = constraint.follow(leaves[i], still.constraints[i])
                log_jacobian += terms.reshape(-1, terms.shape[-1]).sum(0)
        return self.layout.structure.unflatten(leaves), log_jacobian

    def leaf_of(self, coordinate: int) -> str:
        """The name of the leaf that a coordinate belongs to."""
        return next(
            name
            for name, span in zip(self.layout.names, spans(self.free_shapes), strict=True)
            if coordinate < span.stop
        )

    def part(self, numbered: PyTree) -> "Part":
        """The leaves whose numbers `numbered` holds, arranged as they are there."""
        members, structure = jax.tree.flatten(numbered)

        def pick(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(values[i] for i in members)

        layout = Layout(structure, pick(self.layout.shapes), pick(self.layout.dtypes), pick(self.layout.names))
        return Part(Space(pick(self.constraints), layout), tuple(members))


@dataclasses.dataclass(frozen=True)
class Part:
    """Some leaves of a position."""

    space: Space
    members: tuple[int, ...]

    def get(self, position: PyTree) -> PyTree:
        leaves = jax.tree.leaves(position)
        return self.space.layout.structure.unflatten(leaves[i] for i in self.members)

    def set(self, position: PyTree, value: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(position)
        for i, leaf in zip(self.members, jax.tree.leaves(value), strict=True):
            leaves[i] = leaf
        return structure.unflatten(leaves)
