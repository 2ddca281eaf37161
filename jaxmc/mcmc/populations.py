"""Pilots for each summit that the scouts found, and the kernel that jumps between the modes in which they settle."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.circle import shortest, unwrap
from jaxmc.core.tree import take_chains, where
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.jumping import JumpingHamiltonian
from jaxmc.mcmc import warmup
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.survey import Survey
from jaxmc.mcmc.warmup import Pilots, Weighed
from jaxmc.tuning.modes import MAX_MODES, NEGLIGIBLE, Modes
from jaxmc.tuning.schedule import Schedule
from jaxmc.tuning.summits import MAX_SUMMITS, height_gap

_KEPT = 64  # pilots of each mode
_CAUTION = 0.03  # on the first steps of a mode's pilots, whose metric may still span the gap to another
_MAX_IN_VAIN = 6  # summits are tried from the highest down, so after so many the rest are given up
_MAX_SEARCH = 400  # steps, by pilots that start in their mode
_SLIGHT, _DEAR = 1e-3, 10  # a mode of less weight is left out if its steps cost so many times the heaviest's


class Population(NamedTuple):
    """What is kept of one mode's pilots."""

    mode: Modes
    kernel: Any  # without the metric and the latents
    state: Any
    centre: jax.Array  # and scale, of each monitored row
    scale: jax.Array
    steps: jax.Array


class Populations(NamedTuple):
    survey: Survey  # whose summits are no longer `wanted` once they have had their pilots
    stacked: Population
    count: jax.Array
    in_vain: jax.Array  # the latest summits in a row that led to no new mode that matters
    on_spike: jax.Array  # whether the pilots that were sent last are on a spike

    @property
    def modes(self) -> Modes:
        return dataclasses.replace(self.stacked.mode, count=self.count)


@compiled(quick=True, tiny=lambda *_: True)
def begin(job: Job, pilots: Pilots, survey: Survey) -> Populations:
    like = jax.eval_shape(_population, job, pilots)
    stacked = jax.tree.map(lambda x: jnp.zeros((MAX_SUMMITS + 1, *x.shape), x.dtype), like)
    return Populations(survey, stacked, jnp.int32(0), jnp.int32(0), jnp.array(False))


@compiled(quick=True, tiny=lambda job, *_: job.model.space.dimension <= 64)
def add(job: Job, found: Populations, pilots: Any, first: Any, times: Any) -> tuple[Populations, Pilots, jax.Array]:
    """`found` with the mode of these tuned `pilots`, if it is new; the next pilots; and whether to tune those.

    The `first` pilots count only if they are in one mode.
    """
    new, old = _population(job, pilots), found.stacked
    known = found.modes.in_use & jax.vmap(_are_alike, (0, None))(old, new)
    counts = jnp.where(first, found.survey.whole, ~known.any())
    stacked = jax.tree.map(lambda all, one: all.at[found.count].set(one), old, new)
    heavy = new.mode.log_masses > jnp.max(old.mode.log_masses, where=found.modes.in_use, initial=-jnp.inf) - NEGLIGIBLE
    useful, survey = first | (counts & heavy), found.survey
    survey = survey._replace(
        stray=survey.stray & (first | ~_covers(new, survey.pilots)),
        wanted=survey.wanted & ~(survey.spike & found.on_spike & ~useful),  # a target with one neck has many
    )
    following, state, on_spike = _next_pilots(survey)
    found = Populations(survey, stacked, found.count + counts, jnp.where(useful, 0, found.in_vain + 1), on_spike)
    room = (found.modes.heaviest()[2] <= MAX_MODES) & (found.count < MAX_SUMMITS) & (found.in_vain < _MAX_IN_VAIN)
    kernel = pilots.kernel.freeze()
    kernel = kernel._with(step_size=kernel.step_size * _CAUTION)
    window, search, refinement = times
    schedule = Schedule.start(warmup.rows(job, kernel, state), window, jnp.minimum(search, _MAX_SEARCH), refinement)
    pilots = Pilots(kernel.begin_tuning(job.plan.num_pilots), state, schedule)
    return found._replace(survey=where(room, following, survey)), pilots, survey.unfinished & room


def _are_alike(old: Population, new: Population) -> jax.Array:
    """Whether two populations are in one mode: at one height, and with means about an sd apart or less.

    Chance puts means further apart the more dimensions there are. So the squared distance is estimated without that
    bias, as a product of two halves' gaps, and is allowed four of its standard errors.
    """
    size, offsets = len(new.mode.centres), shortest(old.state.coordinates - new.state.coordinates, new.mode.periods)
    first, second = (new.mode.standard(half).mean(-1) for half in (offsets[:, ::2], offsets[:, 1::2]))
    level = jnp.abs(old.centre[-1] - new.centre[-1]) < 1 + size**0.5 / 2
    return level & (jnp.sum(first * second) < 1.5 + 16 * size**0.5 / _KEPT)


def _covers(population: Population, points: Point) -> jax.Array:
    """Which `points` could be members of the population. Those are not looked into any further, so it must be strict.

    In many dimensions, a far mode hardly adds to a point's distance from the centre. But it shows in single
    coordinates, or in where the gradient says that the centre is.
    """
    mode = population.mode
    own = unwrap(population.state.coordinates, mode.periods, mode.centres)

    def measures(point: Point) -> jax.Array:
        x = unwrap(point.coordinates, mode.periods, mode.centres)
        z = mode.standard(x - mode.centres[:, None])
        misses = z + mode.metric().force(point.gradient)
        entries = (x - own.mean(-1, keepdims=True)) / own.std(-1, keepdims=True)
        return jnp.stack([jnp.sum(z**2, 0), jnp.sum(misses**2, 0), jnp.max(entries**2, 0)])

    return jnp.all(measures(points) < 1.5 * measures(population.state).max(-1, keepdims=True) + 6, 0)


def _next_pilots(survey: Survey) -> tuple[Survey, Point, jax.Array]:
    """The survey without the next place to try, pilots there, and whether it is a spike.

    First come summits that pilots climbed to, then strays, and then the other summits, each from the highest down. The
    new pilots are copies of the old, or if there are none they start on the summit.
    """
    summits, pilots, number = survey.summits.point, survey.pilots, jnp.arange(len(survey.labels))
    visited = survey.wanted & (jnp.arange(MAX_SUMMITS)[:, None] == survey.labels).any(-1)
    eligible = jnp.where(visited.any() | survey.stray.any(), visited, survey.wanted)
    summit = jnp.argmax(jnp.where(eligible, summits.logdensity, -jnp.inf))
    stray = jnp.argmax(jnp.where(survey.stray, pilots.logdensity, -jnp.inf))
    members = jnp.where(eligible.any(), survey.labels == summit, number == stray)
    copies = take_chains(pilots, jnp.argsort(~members)[number % jnp.maximum(members.sum(), 1)])
    state = where(members.any(), copies, take_chains(summits, summit + 0 * number))
    rest = survey._replace(
        wanted=survey.wanted & ~(eligible & (jnp.arange(MAX_SUMMITS) == summit)),
        stray=survey.stray & (eligible.any() | ~members),
    )
    return rest, state, eligible.any() & survey.spike[summit]


@compiled(quick=True, tiny=lambda job, *_: job.model.space.dimension <= 64)
def weigh(job: Job, found: Populations, first: Any, times: Any) -> Weighed:
    """The pilots are shared equally between the modes that matter, so that only jumps can make their groups agree.

    Any strays stay where they are, for the checks to judge.
    """
    costs, fits = jax.vmap(lambda kernel: jnp.float32(kernel.traits().cost()))(found.stacked.kernel), found.modes
    dear = (fits.weights < _SLIGHT) & (costs > _DEAR * costs[fits.weights.argmax()])
    modes, order, total = dataclasses.replace(fits, log_masses=jnp.where(dear, -jnp.inf, fits.log_masses)).heaviest()
    kept: Any = jax.tree.map(lambda x: x[order], found.stacked)
    # All chains take equally many steps, as many as the hardest mode needs.
    hardest = jnp.argmax(costs[order])
    kernel = jax.tree.map(lambda x: x[hardest], kept.kernel)
    kernel = kernel._with(metric=modes.metric(hardest), latents=first.kernel.freeze().latents)
    number = jnp.arange(job.plan.num_pilots)
    state = jax.tree.map(lambda x: jnp.moveaxis(x[number % modes.count, ..., number % _KEPT], 0, -1), kept.state)
    unchanged = found.survey.whole & (total == 1) & (order[0] == 0)
    steps = first.schedule.step + jnp.where(unchanged, 0, kept.steps.max())
    scale = jnp.minimum(kept.scale, kept.scale[0])
    differ = (jnp.abs(kept.centre - kept.centre[0]) > scale) | (jnp.maximum(kept.scale, kept.scale[0]) > 3 * scale)
    return Weighed(
        JumpingHamiltonian(kernel, modes, kept.kernel.step_size / kernel.step_size),
        where(unchanged | (found.survey.stray & (total <= MAX_MODES)), first.state, state),
        jnp.minimum(steps, times[1] + times[2]),
        (total > MAX_MODES) & differ[:, :-1].any(),
    )


def _population(job: Job, pilots: Any) -> Population:
    kernel, state = pilots.kernel.freeze(), take_chains(pilots.state, slice(_KEPT))
    # The few that started across a valley, and lie below a gap, give way to others.
    heights = jnp.sort(state.logdensity)[: _KEPT // 4]
    bar = jnp.max(heights[1:], where=jnp.diff(heights) > height_gap(kernel.dimension), initial=-jnp.inf)
    sound = state.logdensity >= bar
    state = take_chains(state, jnp.argsort(~sound)[jnp.arange(_KEPT) % sound.sum()])
    mode, bare = Modes.fit(state, kernel.metric, kernel.periods), kernel._with(metric=None, latents=None)
    return Population(mode, bare, state, *Monitor.calibrate(job.rows(kernel, state)), pilots.schedule.step)
