"""The No-U-Turn sampler, with all chains building their trees in step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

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
class Branch:
    """A piece of trajectory that grows at its `tip`."""

    tip: PhasePoint
    choice: Point
    log_weight: jax.Array
    momentum: jax.Array  # summed over its points
    alive: jax.Array
    events: dict[str, jax.Array]
    acceptance: jax.Array  # the sum of its points' acceptance probabilities, and their number


@pytree
class NUTS(HMC):
    max_depth: int = static(default=10)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        start, substeps = self.draw_momentum(noise, target, state), self.shared_draws(noise)[2]
        zero, factor = jnp.zeros_like(state.logdensity), self.shortening(noise)
        max_depth = jnp.where(factor < 1, min(self.max_depth, 2), self.max_depth)  # short steps need not get far
        events = jax.tree.map(jnp.zeros_like, _events(start, start))
        root = Branch(start, state, zero, start.momentum, zero == 0, events, jnp.stack([zero, zero]))

        def double(carry: tuple[jax.Array, Branch, PhasePoint, jax.Array]) -> Any:
            """`tail` is the tree's other end, and `sign` the direction of time at its tip."""
            depth, tree, tail, sign = carry
            flip, pick = noise["double"].at(depth).uniform((2,))
            tip, tail = where(flip < 0.5, (tail, tree.tip), (tree.tip, tail))
            sign = jnp.where(flip < 0.5, -sign, sign)
            step = sign * factor * self.step_size / substeps
            new, first = self._grow(
                noise["grow"].at(depth), target, start, dataclasses.replace(tree, tip=tip), depth, step
            )
            choice = where(new.alive & (jnp.log(pick) < new.log_weight - tree.log_weight), new.choice, tree.choice)
            alive = new.alive & ~_turned(
                (tail.momentum, tip.momentum, tree.momentum), (first, new.tip.momentum, new.momentum)
            )
            weight, momentum = jnp.logaddexp(tree.log_weight, new.log_weight), tree.momentum + new.momentum
            alive &= self._is_within_one_turn(momentum, step)
            return depth + 1, Branch(new.tip, choice, weight, momentum, alive, new.events, new.acceptance), tail, sign

        def growing(carry: Any) -> jax.Array:
            depth, tree, *_ = carry
            return (depth < max_depth) & tree.alive.any()

        _, tree, *_ = jax.lax.while_loop(
            growing, double, (jnp.int32(0), root, start, jnp.ones_like(state.coordinates[0]))
        )
        moved = jnp.any(tree.choice.coordinates != state.coordinates, 0)
        info = self.with_shortening(Info(tree.acceptance[0] / tree.acceptance[1], moved, tree.events), factor)
        return tree.choice, self.with_substep_events(info, substeps, truncated=tree.alive & (max_depth >= 10))

    def _grow(
        self, noise: Noise, target: Target, start: PhasePoint, tree: Branch, depth: jax.Array, step: jax.Array
    ) -> tuple[Branch, jax.Array]:
        """2^depth more points, and the first's momentum. They die if one diverges, or a balanced subtree turns back."""

        def extend(carry: Any) -> Any:
            leaf, branch, marks = carry
            tip = self.leapfrog(target, branch.tip, step)
            events = _events(tip, start)
            sound = ~(events["_wall"] | events["divergent"] | events["infinite"])
            weight = jnp.where(sound, -tip.energy_above(start), -jnp.inf)
            total = jnp.logaddexp(branch.log_weight, weight)
            choice = where(jnp.log(noise.at(leaf).uniform()) < weight - total, tip.point, branch.choice)
            momentum = branch.momentum + tip.momentum
            # An even leaf opens subtrees, and an odd one closes as many as it has trailing ones. For each open one,
            # `marks` holds its first momentum, the one before that, and the sum before it.
            slot = jax.lax.population_count(leaf >> 1)
            marks = marks.at[slot + leaf % 2].set(jnp.stack([tip.momentum, branch.tip.momentum, branch.momentum]))

            def check(back: jax.Array, alive: jax.Array) -> jax.Array:
                (first, _, before), (right, left, between) = marks[slot - back], marks[slot - back + 1]
                alive &= self._is_within_one_turn(momentum - before, step)
                return alive & ~_turned((first, left, between - before), (right, tip.momentum, momentum - between))

            alive = jax.lax.fori_loop(0, jax.lax.population_count(leaf & ~(leaf + 1)), check, branch.alive & sound)
            events = jax.tree.map(lambda old, new: old | (new & branch.alive), branch.events, events)
            acceptance = branch.acceptance + branch.alive * jnp.stack(
                [jnp.exp(jnp.minimum(weight, 0)), jnp.ones_like(weight)]
            )
            return leaf + 1, Branch(tip, choice, total, momentum, alive, events, acceptance), marks

        empty = dataclasses.replace(
            tree, log_weight=jnp.full_like(tree.log_weight, -jnp.inf), momentum=jnp.zeros_like(tree.momentum)
        )
        marks = jnp.zeros((self.max_depth + 1, 3, *tree.momentum.shape), tree.momentum.dtype)
        carry = jnp.int32(0), empty, marks
        _, branch, marks = jax.lax.while_loop(lambda c: (c[0] < 1 << depth) & c[1].alive.any(), extend, carry)
        return branch, marks[0, 0]

    def _is_within_one_turn(self, momentum: jax.Array, step: jax.Array) -> Any:
        """Whether a piece with that total momentum is shorter than every period. Round a circle it need never turn."""
        return self.periods is None or is_shortest(step * self.metric.displace(momentum) / 2, self.periods)

    def begin_tuning(self, num_chains: int) -> Kernel:
        return super().begin_tuning(num_chains)._with(stands_in=True)

    def traits(self) -> Traits:
        of_hmc = super().traits()
        return dataclasses.replace(of_hmc, cost=lambda: 4 * of_hmc.cost())  # all chains wait for the longest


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
