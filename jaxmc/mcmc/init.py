"""Where chains start: around one position, from a function of a key, or each where the user says."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.layout import Layout, real_parts
from jaxmc.core.positions import PerChain, as_position, count_positions
from jaxmc.core.space import Space
from jaxmc.core.target import Target
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree, chains_last, over_chains, pytree, repeat_chains, static, take_chains, where
from jaxmc.distributions.law import KEY, as_key
from jaxmc.kernels.base import Kernel, continuous_leaves, usable
from jaxmc.random.noise import Noise

RADIUS = 2  # of the dispersal around one position, in unconstrained units
EXACT = 8  # the chain that starts at that position itself
_ATTEMPTS = 60  # at a random start: the nearest of them are within a float32's precision of the position


def per_chain(positions: PyTree) -> PerChain:
    """Give each chain its own start. The leading axis of every leaf sets the number of chains.

    >>> starts = jaxmc.per_chain(jax.random.normal(key, (200, 3)))
    >>> jaxmc.sample(key, lambda x: -jnp.sum(x**2) / 2, starts).draws.shape
    (200, 100, 3)
    """
    return PerChain(positions)


class Placed(NamedTuple):
    """Chains at their starts."""

    state: Any
    value: PyTree
    usable: jax.Array


@pytree
class Starts:
    """`source` is one position, a traced function of a key, or with a `count` that many positions."""

    source: Any
    count: int | None = static()
    dispersed: tuple[int, ...] = static()  # the leaves that are spread around one position

    @staticmethod
    def of(init: Any, kernel: Kernel, disperse: bool) -> "Starts":
        continuous = functools.partial(continuous_leaves, kernel)
        if isinstance(init, PerChain):
            positions = as_position(init.positions, continuous)
            return Starts(positions, count_positions(positions), ())
        if callable(init) and (isinstance(init, jax.tree_util.Partial) or jax.tree.leaves(init) == [init]):
            return Starts(trace(lambda key_bits: as_position(init(as_key(key_bits)), continuous), KEY), None, ())
        position = as_position(init, continuous)
        return Starts(position, None, continuous(Layout.of(position).numbered()) if disperse else ())

    @property
    def single(self) -> bool:
        return self.count is None and not isinstance(self.source, Traced)

    @property
    def undispersed(self) -> tuple[str, ...]:
        """The names of the leaves that start at one value in every chain."""
        names = Layout.of(self.source).names if self.single else ()
        return tuple(name for i, name in enumerate(names) if i not in self.dispersed)

    def example(self) -> PyTree:
        if isinstance(self.source, Traced):
            return self.source.output
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[not self.single :], x.dtype), self.source)

    def place(self, noise: Noise, kernel: Kernel, target: Target, reach: Any = 1) -> Placed:
        """A random start is redrawn until it is usable. The chains that are `near` are dispersed `reach` times as far.

        A checkpoint is recognised by the first 8 values with a `reach` of 1, so keep those.
        """

        def attempt(turn: Any) -> Placed:
            value = target.space.wrap(self._draw(noise.at(turn), target.space, turn, reach))
            state = kernel.start(target, value)
            return Placed(state, value, usable(kernel, target, state) & target.space.contains(value))

        if not (self.dispersed or isinstance(self.source, Traced)):
            return attempt(0)
        attempt = jax.jit(attempt)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, jnp.int32(0)))

        def unfinished(carry: tuple[jax.Array, Placed]) -> jax.Array:
            turn, placed = carry
            return (turn <= _ATTEMPTS) & ~placed.usable.all()

        def again(carry: tuple[jax.Array, Placed]) -> tuple[jax.Array, Placed]:
            turn, placed = carry
            return turn + 1, where(placed.usable, placed, attempt(turn))

        return jax.lax.while_loop(unfinished, again, (jnp.int32(0), nothing))[1]

    def _draw(self, noise: Noise, space: Space, turn: Any, reach: Any) -> PyTree:
        if isinstance(self.source, Traced):
            return over_chains(self.source)(jnp.stack(noise.words()))
        if self.count is not None:
            value = chains_last(self.source)
            return (
                value
                if self.count == noise.num_chains
                else take_chains(value, jnp.arange(noise.num_chains) % self.count)
            )
        value = repeat_chains(self.source, noise.num_chains)
        if not self.dispersed:
            return value
        # After a few tries, every other one is nearer, in case the support is small. The last is the position itself.
        part = space.part(list(self.dispersed))
        radius = jnp.where((turn < 5) | (turn % 2 == 0), RADIUS, 2.0 ** ((5 - turn) / 2)).astype(part.space.dtype)
        centre = part.space.unconstrain(repeat_chains(part.get(self.source), 1))
        # The branch keeps XLA from compiling the generator once for each leaf.
        shape = part.space.dimension, noise.num_chains
        u = jax.lax.cond(
            turn < _ATTEMPTS, lambda: noise.uniform(shape[:1], centre.dtype), lambda: jnp.zeros(shape, centre.dtype)
        )
        free = centre + radius * jnp.where(near(shape[1]), reach, 1).astype(radius.dtype) * (2 * u - 1) * narrowing(
            part.space
        )
        exact = (turn == _ATTEMPTS) | ((turn == 0) & (np.arange(shape[1]) == EXACT))
        return where(exact, value, part.set(value, part.space.constrain(free)[0]))


def narrowing(space: Space) -> Any:
    """A factor on each coordinate's dispersal, so that it goes at most once round a circle."""
    return 1 if space.periods is None else jnp.minimum(space.periods / (2 * RADIUS), 1)[:, None]


def near(num_chains: int) -> np.ndarray:
    """The chains whose dispersal follows the target's scale. The rest keep theirs, in case the start is on a spike."""
    return np.arange(num_chains) % 4 != 3


def complaint(kernel: Kernel, target: Target, values: PyTree, sound: jax.Array) -> str:
    """Why the first unusable chain cannot start."""
    chain, space = int(np.argmin(sound)), target.space
    value = take_chains(values, slice(chain, chain + 1))
    leaves = {name: real_parts(x, -2) for name, x in zip(space.layout.names, jax.tree.leaves(value), strict=True)}
    shown = ", ".join(
        f"'{name}' = {np.array2string(np.asarray(x[..., 0]), threshold=6)}" for name, x in list(leaves.items())[:8]
    )
    opening = f"Chain {chain} cannot start at {shown}"
    for (name, leaf), constraint in zip(leaves.items(), space.constraints, strict=True):
        if not np.isfinite(leaf).all():
            return f"{opening}: the leaf '{name}' is not finite."
        if constraint is not None and not constraint.contains(leaf).all():
            return f"{opening}: the leaf '{name}' is not strictly inside its constraint."
    state = kernel.start(target, value)
    height = float(kernel.height(target, state)[0])
    if np.isfinite(height) and hasattr(state, "gradient"):
        name = space.leaf_of(int(np.argmin(np.isfinite(state.gradient))))
        return (
            f"{opening}: the gradient for the leaf '{name}' is not finite. A jnp.where over a NaN branch does that. "
            "Mend it, start elsewhere, or use jaxmc.random_walk(), which needs no gradient."
        )
    return (
        f"{opening}: the log-density is {height}. Start inside the support, declare it with constraints=, and check "
        "the data for NaN."
    )
