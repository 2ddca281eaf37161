"""Non-reversible parallel tempering, with a ladder that tunes itself."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.errors import whole_number
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static, where
from jaxmc.kernels.accept import accept
from jaxmc.kernels.base import Kernel, Setting, Traits, check_kernel
from jaxmc.kernels.combinator import move
from jaxmc.kernels.info import Info
from jaxmc.kernels.proposals import as_source
from jaxmc.kernels.reference import Reference
from jaxmc.kernels.stacked import Stacked, bind_copies, own_copies
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase


def parallel_tempering(kernel: Kernel, *, num_rungs: int = 16, prior: Any = None) -> Kernel:
    """Run `kernel` on reference^(1 - b) * target^b for b from 0 to 1, with even-odd swaps (Syed et al. 2022).

    The reference is a wide Gaussian about the pilots. Given the `prior`, a distribution of the position, it is that,
    so only the likelihood is tempered; the target is still the full joint. The warm-up spaces the rungs so that all
    swaps are rejected equally often, and tunes each rung's kernel.

    >>> modes = lambda x: jnp.logaddexp(-8 * (x + 4) ** 2, -8 * (x - 4) ** 2)
    >>> run = jaxmc.sample(key, modes, 4.0, jaxmc.parallel_tempering(jaxmc.random_walk()), num_chains=256)
    >>> round(float(run.expectation(lambda x: x > 0).value), 1)
    0.5
    """
    betas = np.append(0, np.geomspace(1, 1e-3, whole_number("num_rungs", num_rungs, 2) - 1)[::-1])
    reference = Reference(None if prior is None else as_source(prior, "prior"))
    return ParallelTempering(check_kernel(kernel, "The argument of parallel_tempering"), betas, reference)


@pytree
class Rungs:
    """With rungs on the first axis, hottest first."""

    values: PyTree
    rising: jax.Array  # whether each value has been at the hottest rung since it was last at the coldest
    heated: jax.Array  # and whether it has since tuning ended: if not, it still stands for the start
    parity: jax.Array


@pytree
class ParallelTempering(Stacked):
    kernel: Kernel
    betas: Any
    reference: Reference
    tuning: bool = static(default=False)
    bound: bool = static(default=False)

    def move(self, noise: Noise, targets: Any, values: Any) -> Any:
        raise TypeError(
            "parallel_tempering must be the outermost kernel, and has no coupling: its hot rungs belong to the whole "
            "position. Write parallel_tempering(gibbs(...))."
        )

    def advance(self, noise: Noise, target: Target, state: Rungs) -> tuple[Rungs, Info]:
        copies, rebuild = own_copies(self.kernel)
        reference, rung = self.reference.logdensity(target.space), jnp.arange(len(self.betas))

        def explore(i: jax.Array, copy: Any, value: PyTree) -> Any:
            (value,), info = move(
                rebuild(copy), noise["explore"].at(i), (target.towards(reference, self.betas[i]),), (value,)
            )
            return value, info, target.logdensity(value) - reference(value)

        values, infos, excess = jax.lax.map(lambda item: explore(*item), (rung, copies, state.values))
        log_ratio = jnp.diff(self.betas)[:, None] * (excess[:-1] - excess[1:])
        swaps = jax.vmap(lambda i, r: accept(noise["swap"].at(i), (), (), jnp.zeros_like(r), r)[1])(
            rung[:-1], log_ratio
        )
        swapped = swaps.accepted & (rung[:-1, None] % 2 == state.parity)

        def exchange(x: jax.Array) -> jax.Array:
            mask = swapped.reshape(len(swapped), *[1] * (x.ndim - 2), -1)
            up = jnp.concatenate([jnp.where(mask, x[1:], x[:-1]), x[-1:]])
            return jnp.concatenate([up[:1], jnp.where(mask, x[:-1], up[1:])])

        values, rising, heated = jax.tree.map(exchange, (values, state.rising, state.heated))
        new = Rungs(
            values, rising.at[0].set(True).at[-1].set(False), heated.at[0].set(not self.tuning), 1 - state.parity
        )
        info = jax.tree.map(lambda x: x[-1], infos).with_events(_round_trip=rising[-1], _never_hot=~heated[-1])
        info = dataclasses.replace(info, evidence=(infos,))  # for `retune`
        if self.tuning:
            cold = self.reference.coordinates(target.space, self.read(target, new))
            info = dataclasses.replace(info, evidence=(infos, 1 - swaps.acceptance_probability.mean(-1), cold))
        return new, info

    def start(self, target: Target, value: PyTree) -> Rungs:
        values = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(self.betas), *x.shape)), value)
        chains = jax.tree.leaves(value)[0].shape[-1]
        never = jnp.zeros((len(self.betas), chains), bool)
        return Rungs(values, never, never, jnp.zeros(chains, jnp.int32))

    def restart(self, target: Target, value: PyTree, old: Rungs) -> Rungs:
        return dataclasses.replace(old, values=jax.tree.map(lambda x, cold: x.at[-1].set(cold), old.values, value))

    def read(self, target: Target, state: Rungs) -> PyTree:
        return jax.tree.map(lambda x: x[-1], state.values)

    def bind(self, setting: Setting) -> Self:
        setting.need_density("parallel_tempering")
        kernel = bind_copies(self.kernel, dataclasses.replace(setting, nested=True), len(self.betas), self.bound)
        betas = jnp.asarray(self.betas, setting.space.dtype)
        return self._with(kernel=kernel, betas=betas, reference=self.reference.bind(setting), bound=True)

    @property
    def size(self) -> int:
        return len(self.betas)

    def begin_tuning(self, num_chains: int) -> Self:
        return super().begin_tuning(num_chains)._with(tuning=True)

    def update(self, info: Info, phase: Phase) -> Self:
        infos, rejection, cold = info.evidence
        tuned = self.each_copy(lambda kernel, own: kernel.update(own, phase), infos)
        # Move each rung a little towards an equal share of the total rejection rate.
        barrier = jnp.cumulative_sum(rejection + 1e-3, include_initial=True)
        goal = barrier + 0.2 * (jnp.linspace(0, barrier[-1], len(barrier)) - barrier)
        betas = jnp.interp(goal, barrier, self.betas).astype(self.betas.dtype).at[0].set(0).at[-1].set(1)
        betas, reference = where(phase.searching, (betas, self.reference.around(cold)), (self.betas, self.reference))
        return tuned._with(betas=betas, reference=reference)

    def freeze(self) -> Self:
        return super().freeze()._with(tuning=False)

    def traits(self) -> Traits:
        """A round trip takes a few steps for each rung."""
        inner = self.kernel.traits()
        steps = max(inner.mixing_steps, 6 * len(self.betas))
        return dataclasses.replace(
            inner, mixing_steps=steps, tunes=True, compares_densities=True, cost=lambda: 2 * inner.cost()
        )
