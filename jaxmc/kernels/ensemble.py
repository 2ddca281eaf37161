"""Ensemble samplers, whose walkers take their steps from each other's positions."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.fusion import unfused
from jaxmc.core.circle import is_shortest, shortest
from jaxmc.core.errors import happened
from jaxmc.core.target import Target
from jaxmc.core.tree import matmul, pytree, static
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import Point, Warmup
from jaxmc.kernels.base import Kernel, Setting, Traits
from jaxmc.kernels.info import Info
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.random.noise import Noise


def ensemble(stretch: float = 0.1) -> Kernel:
    """Differential evolution (ter Braak 2006), and for a share `stretch` the stretch move (Goodman and Weare 2010).

    The chains are cut into independent ensembles, and each half of one moves by the positions of the other half.
    Error bars come from whole ensembles. The pilots find the target by a random walk. It needs a population of at
    least twice the dimension, so it cannot drive a single chain.

    >>> bool(jaxmc.sample(key, lambda x: -jnp.sum(jnp.abs(x)), jnp.zeros(2), jaxmc.ensemble()).converged)
    True
    """
    if happened((stretch < 0) | (stretch > 1)):
        raise ValueError(f"stretch must lie from 0 to 1, not {stretch}.")
    return Ensemble(stretch=stretch)


@pytree
class Ensemble(RandomWalk):
    stretch: Any = 0.1
    walkers: int = static(default=0)
    may_lengthen = False  # its step size sets only a little noise, which can lower the acceptance but never raise it

    def bind(self, setting: Setting) -> Self:
        chains, least = setting.num_chains, 2 * setting.space.dimension + 2
        if chains < least:
            raise ValueError(
                f"ensemble needs a population of at least {least} chains here, not {chains}. Give it more chains."
            )
        wanted = max(32, 2 * setting.position_size + 2)  # the same for every block
        walkers = next((size for size in range(wanted, chains) if chains % size == 0), chains)
        return super().bind(setting)._with(walkers=walkers)

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        chains, middle = np.arange(noise.num_chains).reshape(-1, self.walkers), self.walkers // 2
        halves = slice(middle), slice(middle, None)

        def cut(half: slice, tree: Any) -> Any:
            return jax.tree.map(
                lambda x: x.reshape(*x.shape[:-1], *chains.shape)[..., half].reshape(*x.shape[:-1], -1), tree
            )

        def join(*parts: jax.Array) -> jax.Array:
            whole = jnp.concatenate([x.reshape(*x.shape[:-1], len(chains), -1) for x in parts], -1)
            return whole.reshape(*whole.shape[:-2], -1)

        # Fused into what reads them, the cut and the proposal would keep it from being vectorised.
        points = [jax.tree.map(functools.partial(unfused, jnp.asarray, ()), cut(half, state)) for half in halves]
        infos = []
        for i, half in enumerate(halves):
            others = points[1 - i].coordinates.reshape(self.dimension, len(chains), -1)
            own = target.of_chains(functools.partial(cut, half))
            points[i], info = self._move_half(
                noise[i].share(chains[0, half].size, self.walkers), own, points[i], others
            )
            infos.append(info)
        return jax.tree.map(join, *points), jax.tree.map(join, *infos)

    def _move_half(self, noise: Noise, target: Target, state: Point, others: jax.Array) -> tuple[Point, Info]:
        others = others[..., : 2 * self.dimension + 32]  # enough to span the space, however large the ensemble
        x, (size, ensembles, count) = state.coordinates, others.shape
        # The ensembles share one choice of partners, so that a matrix product can fetch them: a gather is slower.
        picks = noise.resized(x.shape[1] // ensembles)
        first = picks["first"].integers(count)
        second = (first + 1 + picks["second"].integers(count - 1)) % count
        a, b = (
            matmul(others, jax.nn.one_hot(k, count, dtype=x.dtype, axis=0)).reshape(x.shape) for k in (first, second)
        )
        kind, u = noise["move"].uniform((2,), x.dtype)
        z = (u + 1) ** 2 / 2  # density proportional to 1 / sqrt(z) from 1/2 to 2
        gamma = jnp.where(kind > 0.98, 1, (0.75 + u / 2) * 2.38 / (2 * size) ** 0.5)  # a whole difference changes mode
        # A little noise lets walkers that lie in a plane, or on one point, leave it.
        blur = 0.01 * self.step_size * self.metric.displace(noise["blur"].normal((size,), x.dtype))
        stretching, ray = kind < self.stretch, z * shortest(x - a, self.periods)
        evolved = x + gamma * shortest(a - b, self.periods) + blur
        new = self.evaluate(target, unfused(jnp.where, (), stretching, a + ray, evolved))
        log_ratio = new.logdensity - state.logdensity + jnp.where(stretching, (size - 1) * jnp.log(z), 0)
        log_ratio = jnp.where(~stretching | is_shortest(ray, self.periods), log_ratio, -jnp.inf)
        return accept(noise, state, new, new.logdensity, log_ratio)

    couple = Kernel.couple

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), ensemble_size=self.walkers)

    def begin_tuning(self, num_chains: int) -> Kernel:
        return EnsembleWarmup(super().begin_tuning(num_chains), stands_in=True)


@pytree
class EnsembleWarmup(Warmup):
    """The pilots find the target by a random walk, since far apart they would only lead each other astray."""

    def advance(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        return RandomWalk.advance(self.kernel, noise, target, state)
