"""Non-reversible parallel tempering, with a ladder that tunes itself or is given."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.launches import copies_at_once, largest_divisor
from jaxmc._backend.tracers import is_traced, platform
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, count_chains, is_inexact, pytree, static, where
from jaxmc.kernels.accept import accept
from jaxmc.kernels.base import Kernel, Setting, Traits, check_kernel
from jaxmc.kernels.combinator import move, uses_gradient
from jaxmc.kernels.info import Info
from jaxmc.kernels.proposals import as_source
from jaxmc.kernels.reference import Reference
from jaxmc.kernels.stacked import Stacked, bind_copies, own_copies
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase

_NUM_RUNGS = 16
_DISPERSAL = 24  # steps: within the first window of the pilots' search
_OVERHEATING = 4  # a barrier that would take a whole run to cross, of height 10, then takes a dozen steps


def parallel_tempering(
    kernel: Kernel, *, num_rungs: int | None = None, betas: Any = None, prior: Any = None, keep_rungs: bool = False
) -> Kernel:
    """Run `kernel` on reference^(1 - b) * target^b for several b, with even-odd swaps (Syed et al. 2022).

    Each rung's kernel is tuned. The draws are those at b = 1, and `run.rungs` has the results of all.

    Args:
        num_rungs: of a ladder from 1 to 0, by default 16. The warm-up spaces them so that all swaps are rejected
            equally often. The reference is a wide Gaussian about the pilots.
        betas: a ladder of your own, which decreases from 1. The reference is flat.
        prior: a distribution of the position, to be the reference, so that only the likelihood is tempered. The
            target is still the full joint.
        keep_rungs: whether to keep the draws of every rung, for `run.rungs.expectation`.

    >>> modes = lambda x: jnp.logaddexp(-8 * (x + 4) ** 2, -8 * (x - 4) ** 2)
    >>> run = jaxmc.sample(key, modes, 4.0, jaxmc.parallel_tempering(jaxmc.random_walk()), num_chains=256)
    >>> round(float(run.expectation(lambda x: x > 0).value), 1), run.rungs.swap_rates.shape
    (0.5, (15,))
    """
    kernel, keep_rungs = check_kernel(kernel, "The argument of parallel_tempering"), bool(keep_rungs)
    prior = None if prior is None else as_source(prior, "prior")
    if betas is None:
        count = _NUM_RUNGS if num_rungs is None else whole_number("num_rungs", num_rungs, 2)
        betas = np.append(0, np.geomspace(1, 1e-3, count - 1)[::-1])
        return ParallelTempering(kernel, betas, Reference(prior), keep_rungs)
    betas = jnp.asarray(betas) if is_traced(betas) else np.array(betas)
    if betas.ndim != 1 or len(betas) < 2 or betas.dtype.kind not in "fiu" or happened(~_is_ladder(betas[::-1])):
        raise ValueError(
            f"betas must be two or more numbers that decrease from 1 and are not negative, not {betas}. They multiply "
            "the log-density, so for temperatures T, rising from the target's, give T[0] / T."
        )
    if num_rungs not in (None, len(betas)):
        raise ValueError(f"There are {len(betas)} betas, but num_rungs is {num_rungs}. Leave num_rungs out.")
    return FixedTempering(kernel, betas[::-1], Reference(prior, flat=prior is None), keep_rungs)


def _is_ladder(betas: Any) -> Any:
    """Of betas that are hottest first. The last may have been rounded."""
    return (betas[0] >= 0) & (betas[1:] > betas[:-1]).all() & (abs(betas[-1] - 1) <= 1e-6)


def log_swap_ratios(betas: jax.Array, excess: jax.Array) -> jax.Array:
    return jnp.diff(betas)[:, None] * (excess[:-1] - excess[1:])


def each_rung(fn: Callable[..., Any], tile: int | None, values: PyTree, *stacked: Any) -> Any:
    """`fn(value, *item)`. A CPU takes the rungs in turn, and an accelerator as many as make a `tile` of chains."""
    size, limit = len(jax.tree.leaves(values)[0]), 1
    if platform() != "cpu":
        limit = copies_at_once(jax.tree.map(lambda x: x[0], values), count_chains(values), tile)
    return jax.lax.map(lambda item: fn(*item), (values, *stacked), batch_size=largest_divisor(size, limit))


@pytree
class Rungs:
    """With rungs on the first axis, hottest first."""

    values: PyTree
    rising: jax.Array  # whether each value has been at the hottest rung since it was last at the coldest
    heated: jax.Array  # and whether it has since tuning ended: if not, it still stands for the start
    parity: jax.Array
    excess: jax.Array  # each value's log-density, less that of the reference

    @property
    def hot(self) -> PyTree:
        """The values of all rungs but the coldest."""
        return jax.tree.map(lambda x: x[:-1], self.values)

    def with_cold(self, value: PyTree) -> "Rungs":
        """Its `excess` is stale until the next step, which does not read it."""
        return dataclasses.replace(self, values=jax.tree.map(lambda x, cold: x.at[-1].set(cold), self.values, value))


@pytree
class ParallelTempering(Stacked):
    kernel: Kernel
    betas: Any
    reference: Reference
    keep_rungs: bool = static(default=False)
    tuning: bool = static(default=False)
    bound: bool = static(default=False)

    @property
    def rungs_matter(self) -> bool:
        """Whether the hot rungs are results, which must converge, and not only a way between modes."""
        return self.keep_rungs

    def move(self, noise: Noise, targets: Any, values: Any) -> Any:
        raise TypeError(
            "parallel_tempering must be the outermost kernel, and has no coupling: its hot rungs belong to the whole "
            "position. Write parallel_tempering(gibbs(...))."
        )

    def advance(self, noise: Noise, target: Target, state: Rungs) -> tuple[Rungs, Info]:
        copies, rebuild = own_copies(self.kernel)
        rung = jnp.arange(len(self.betas))

        def explore(value: PyTree, i: jax.Array, copy: Any) -> Any:
            own = target.towards(self.reference.heat(target.space, self.betas[i]))
            (value,), info = move(rebuild(copy), noise["explore"].at(i), (own,), (value,))
            return value, info, self._excess(target, value)

        tiling = target.tiling.differentiated() if uses_gradient(self.kernel) else target.tiling
        values, infos, excess = each_rung(explore, tiling.size, state.values, rung, copies)
        log_ratio = log_swap_ratios(self.betas, excess)
        swaps = jax.vmap(lambda i, r: accept(noise["swap"].at(i), (), (), jnp.zeros_like(r), r)[1])(
            rung[:-1], log_ratio
        )
        swapped = swaps.accepted & (rung[:-1, None] % 2 == state.parity)

        def exchange(x: jax.Array) -> jax.Array:
            mask = swapped.reshape(len(swapped), *[1] * (x.ndim - 2), -1)
            up = jnp.concatenate([jnp.where(mask, x[1:], x[:-1]), x[-1:]])
            return jnp.concatenate([up[:1], jnp.where(mask, x[:-1], up[1:])])

        values, rising, heated, excess = jax.tree.map(exchange, (values, state.rising, state.heated, excess))
        hottest, coldest = rung[:, None] == 0, rung[:, None] == self.size - 1
        marks = (rising | hottest) & ~coldest, jnp.where(hottest, not self.tuning, heated)
        new, info = Rungs(values, *marks, 1 - state.parity, excess), jax.tree.map(lambda x: x[-1], infos)
        doubts = {name: flag | info.events.get(name, False) for name, flag in self._doubts(infos, heated).items()}
        info = info.with_events(_round_trip=rising[-1], **doubts)
        info = dataclasses.replace(info, evidence=(infos,))  # for `retune`
        if self.tuning:
            cold = self.reference.coordinates(target.space, self.read(target, new))
            info = dataclasses.replace(info, evidence=(infos, 1 - swaps.acceptance_probability.mean(-1), cold))
        return new, info

    def _excess(self, target: Target, value: PyTree) -> jax.Array:
        return target.logdensity(value) - self.reference.logdensity(target.space, value)

    def _doubts(self, infos: Info, heated: jax.Array) -> dict[str, Any]:
        """The events that show the ladder to be failing."""
        return {"_never_hot": ~heated[-1]}

    def start(self, target: Target, value: PyTree) -> Rungs:
        cold = value, jnp.nan_to_num(self._excess(target, value))
        values, excess = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.size, *x.shape)), cold)
        never = jnp.zeros(excess.shape, bool)
        return Rungs(values, never, never, jnp.zeros(excess.shape[-1], jnp.int32), excess)

    def restart(self, target: Target, value: PyTree, old: Rungs) -> Rungs:
        new = old.with_cold(value)
        excess = each_rung(lambda value: self._excess(target, value), target.tiling.size, new.values)
        return dataclasses.replace(new, excess=jnp.nan_to_num(excess))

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


@pytree
class FixedTempering(ParallelTempering):
    """With the user's betas, whose hottest rung need not mix, and whose swaps may be rare.

    Round trips then prove nothing, and sound runs can lack them. So the warm-up disperses the pilots instead: it
    overheats the hottest rung for a while, and half the pilots copy it to every rung. If the ladder cannot bring
    chains from different modes together, they go on to disagree.
    """

    age: Any = None  # while tuning, the steps that the search has taken

    @property
    def rungs_matter(self) -> bool:
        return True

    def advance(self, noise: Noise, target: Target, state: Rungs) -> tuple[Rungs, Info]:
        if not self.tuning:
            return super().advance(noise, target, state)
        discrete = not any(map(is_inexact, jax.tree.leaves(state.values)))
        heat = jnp.where(self.age < _DISPERSAL, 0 if discrete else 1 / _OVERHEATING, 1).astype(self.betas.dtype)
        state, info = ParallelTempering.advance(self._with(betas=self.betas.at[0].mul(heat)), noise, target, state)
        copying = (self.age == _DISPERSAL - 1) & (np.arange(noise.num_chains) % 2 == 1) & jnp.isfinite(state.excess[0])
        values, excess = jax.tree.map(lambda x: jnp.where(copying, x[:1], x), (state.values, state.excess))
        return dataclasses.replace(state, values=values, excess=excess), info

    def _doubts(self, infos: Info, heated: jax.Array) -> dict[str, Any]:
        return {"_hot_invalid": infos.invalid()[:-1].any(0), "invalid": ~_is_ladder(self.betas)}

    def begin_tuning(self, num_chains: int) -> Self:
        return super().begin_tuning(num_chains)._with(age=jnp.int32(0))

    def update(self, info: Info, phase: Phase) -> Self:
        age = jnp.where(phase.searching, self.age + 1, _DISPERSAL)
        return super().update(info, phase)._with(betas=self.betas, age=age)

    def freeze(self) -> Self:
        return super().freeze()._with(age=None)
