"""The No-U-Turn sampler, with all chains building their trees in step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.tracers import platform
from jaxmc.core.circle import is_shortest
from jaxmc.core.errors import whole_number
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static, where
from jaxmc.kernels.accept import irregular
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.base import Kernel, Traits
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.info import Info
from jaxmc.kernels.leapfrog import PhasePoint, settings
from jaxmc.random.noise import Noise

# Coordinates times chains, up to which an accelerator masks what a leapfrog step does not need. That passes about 50
# more times over the state, which at this size takes an H100 as long as ten waits for the host.
_MOST_MASKED = 2**21


def nuts(step_size: Any = None, *, scale: PyTree = None, target_acceptance: float = 0.8, max_depth: int = 10) -> Kernel:
    """Double each trajectory until it turns back, and draw one of its points by weight (Hoffman and Gelman 2014).

    This is the multinomial variant (Betancourt 2017), without recursion (Phan et al. 2019). Its settings, and its
    warm-up, are those of `hmc`. Every chain waits for the longest trajectory, so it is best with few chains.

    >>> run = jaxmc.sample(key, lambda x: -jnp.sum(x**2) / 2, jnp.zeros(3), jaxmc.nuts(), num_chains=4, num_draws=1000)
    >>> bool(run.converged)
    True
    """
    if (max_depth := whole_number("max_depth", max_depth)) > 20:
        raise ValueError(f"max_depth must be at most 20, not {max_depth}.")
    return NUTS(**settings(step_size, scale, target_acceptance), max_depth=max_depth)


@pytree
class Piece:
    """Consecutive points of a trajectory, of which one is chosen by weight."""

    choice: tuple[Point, jax.Array]  # and its energy
    log_weight: jax.Array
    momentum: jax.Array  # summed over its points


@pytree
class Tree:
    """A trajectory in the middle of a doubling: `new` grows at the `tip` until it is as long as `old`."""

    old: Piece
    new: Piece
    tip: PhasePoint
    tail: PhasePoint
    step: jax.Array  # whose sign is the direction of time at the tip
    depth: jax.Array  # `old` has 2^depth points
    leaves: jax.Array  # the points in `new`
    pick: jax.Array  # the uniform draw that is to choose between the two
    alive: jax.Array
    events: dict[str, jax.Array]
    acceptance: jax.Array  # the sum of the points' acceptance probabilities, and their number

    @property
    def is_doubling(self) -> jax.Array:
        return (self.leaves < 1 << self.depth) & self.alive.any()


# A tree, and for each of its open subtrees the first momentum, the one before that, and the sum before it.
Marked = tuple[Tree, jax.Array]


@pytree
class NUTS(HMC):
    max_depth: int = static(default=10)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        start, substeps = self.draw_momentum(noise, target, state), self.shared_draws(noise)[2]
        zero, factor = jnp.zeros_like(state.logdensity), self.shortening(noise)
        max_depth = jnp.where(factor < 1, min(self.max_depth, 2), self.max_depth)  # short steps need not get far
        masked = platform() != "cpu" and start.momentum.size <= _MOST_MASKED

        def extend(marked: Marked) -> Marked:
            return self._extend(noise, target, start, *marked, masked)

        def one_doubling(marked: Marked) -> Marked:
            tree, marks = jax.lax.while_loop(lambda m: m[0].is_doubling, extend, (_turn(noise, marked[0]), marked[1]))
            return self._join(tree, marks), marks

        def one_leaf(marked: Marked) -> Marked:
            """The same with no inner loop, at each test of which an accelerator would wait for the host."""
            tree, marks = extend(marked)
            return where(tree.leaves < 1 << tree.depth, tree, _turn(noise, self._join(tree, marks))), marks

        def growing(marked: Marked) -> jax.Array:
            return (marked[0].depth < max_depth) & marked[0].alive.any()

        root, none = Piece((state, start.energy), zero, start.momentum), jnp.int32(0)
        step = jnp.ones_like(state.coordinates[0]) * factor * self.step_size / substeps
        events, pick = jax.tree.map(jnp.zeros_like, _events(start, start)), zero.astype(jnp.float32)
        tree = Tree(root, root, start, start, step, none, none, pick, zero == 0, events, jnp.stack([zero, zero]))
        marks = jnp.zeros((self.max_depth, 3, *start.momentum.shape), start.momentum.dtype)
        if masked:
            tree, _ = jax.lax.while_loop(growing, one_leaf, (_turn(noise, tree), marks))
        else:
            tree, _ = jax.lax.while_loop(growing, one_doubling, (tree, marks))
        point, energy = tree.old.choice
        moved = jnp.any(point.coordinates != state.coordinates, 0)
        info = Info(tree.acceptance[0] / tree.acceptance[1], moved, tree.events, energy=energy)
        info = self.with_shortening(info, factor)
        return point, self.with_substep_events(info, substeps, truncated=tree.alive & (max_depth >= 10))

    def _extend(
        self, noise: Noise, target: Target, start: PhasePoint, tree: Tree, marks: jax.Array, masked: bool
    ) -> Marked:
        """One more point. The new piece dies if that diverges, or closes a balanced subtree that turns back."""
        new, leaf, tip = tree.new, tree.leaves, self.leapfrog(target, tree.tip, tree.step)
        events = _events(tip, start)
        sound = ~(events["_wall"] | events["divergent"] | events["infinite"])
        weight = jnp.where(sound, -tip.energy_above(start), -jnp.inf)
        total, momentum = jnp.logaddexp(new.log_weight, weight), new.momentum + tip.momentum
        u = noise["grow"].at(tree.depth).at(leaf).uniform()
        choice = where(jnp.log(u) < weight - total, (tip.point, tip.energy), new.choice)

        # An even leaf opens subtrees, and an odd one closes as many as it has trailing ones.
        top = jax.lax.population_count(leaf >> 1) + 1
        bottom = top - jax.lax.population_count(leaf & ~(leaf + 1))
        marks = marks.at[top - 1 + leaf % 2].set(jnp.stack([tip.momentum, tree.tip.momentum, new.momentum]))

        def goes_on(first_half: jax.Array, second_half: jax.Array) -> jax.Array:
            (first, _, before), (right, left, between) = first_half, second_half
            turned = _turned((first, left, between - before), (right, tip.momentum, momentum - between))
            return ~turned & self._is_within_one_turn(momentum - before, tree.step)

        alive = tree.alive & sound
        if masked:
            slots = jnp.arange(len(marks) - 1)[:, None]
            alive &= jnp.all(jax.vmap(goes_on)(marks[:-1], marks[1:]) | (slots < bottom) | (slots >= top), 0)
        else:
            alive = jax.lax.fori_loop(bottom, top, lambda i, alive: alive & goes_on(marks[i], marks[i + 1]), alive)
        events = jax.tree.map(lambda old, now: old | (now & tree.alive), tree.events, events)
        acceptance = tree.acceptance + tree.alive * jnp.stack([jnp.exp(jnp.minimum(weight, 0)), jnp.ones_like(weight)])
        tree = dataclasses.replace(tree, new=Piece(choice, total, momentum), tip=tip, leaves=leaf + 1)
        return dataclasses.replace(tree, alive=alive, events=events, acceptance=acceptance), marks

    def _join(self, tree: Tree, marks: jax.Array) -> Tree:
        """End a doubling. The choice favours the new piece, if that is alive."""
        old, new, (right, left, _) = tree.old, tree.new, marks[0]
        choice = where(tree.alive & (jnp.log(tree.pick) < new.log_weight - old.log_weight), new.choice, old.choice)
        turned = _turned((tree.tail.momentum, left, old.momentum), (right, tree.tip.momentum, new.momentum))
        momentum = old.momentum + new.momentum
        alive = tree.alive & ~turned & self._is_within_one_turn(momentum, tree.step)
        old = Piece(choice, jnp.logaddexp(old.log_weight, new.log_weight), momentum)
        return dataclasses.replace(tree, old=old, alive=alive, depth=tree.depth + 1)

    def _is_within_one_turn(self, momentum: jax.Array, step: jax.Array) -> Any:
        """Whether a piece with that total momentum is shorter than every period. Round a circle it need never turn."""
        return self.periods is None or is_shortest(step * self.metric.displace(momentum) / 2, self.periods)

    def begin_tuning(self, num_chains: int) -> Kernel:
        return super().begin_tuning(num_chains)._with(stands_in=True)

    def traits(self) -> Traits:
        of_hmc = super().traits()
        return dataclasses.replace(of_hmc, cost=lambda: 4 * of_hmc.cost())  # all chains wait for the longest


def _turn(noise: Noise, tree: Tree) -> Tree:
    """Begin a doubling, at either end."""
    flip, pick = noise["double"].at(tree.depth).uniform((2,))
    tip, tail, step = where(flip < 0.5, (tree.tail, tree.tip, -tree.step), (tree.tip, tree.tail, tree.step))
    new = Piece(tree.new.choice, jnp.full_like(tree.new.log_weight, -jnp.inf), jnp.zeros_like(tip.momentum))
    return dataclasses.replace(tree, new=new, tip=tip, tail=tail, step=step, leaves=jnp.int32(0), pick=pick)


def _events(particle: PhasePoint, start: PhasePoint) -> dict[str, jax.Array]:
    return irregular(particle.point.logdensity) | particle.failures(start)


def _turned(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> jax.Array:
    """Whether two pieces, each as its first, last and total momentum, turn back when joined.

    Each is also tried with just one point of the other, or a trajectory that has come full circle would go on.
    """

    def turned(first: jax.Array, last: jax.Array, total: jax.Array) -> jax.Array:
        between = total - (first + last) / 2
        return (jnp.sum(first * between, 0) <= 0) | (jnp.sum(last * between, 0) <= 0)

    whole = turned(left[0], right[1], left[2] + right[2])
    return whole | turned(left[0], right[0], left[2] + right[0]) | turned(left[1], right[1], left[1] + right[2])
