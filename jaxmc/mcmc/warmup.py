"""The first stages of a run: a few pilot chains find the target and tune the kernel, and are then cloned."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import platform
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Tuning
from jaxmc.convergence.findings import Findings
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.circle import unwrap
from jaxmc.core.groups import MAX_GROUPS
from jaxmc.core.layout import stack_rows
from jaxmc.core.tree import PyTree, pytree, take_chains, while_loop
from jaxmc.kernels.adaptive import Point, with_inverses
from jaxmc.kernels.base import Kernel, Traits
from jaxmc.kernels.combinator import log_volume
from jaxmc.kernels.hmc_warmup import HMCWarmup
from jaxmc.kernels.info import Info
from jaxmc.kernels.jumping import may_jump
from jaxmc.mcmc.init import EXACT, RADIUS, Starts, complaint, narrowing, near
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.sharding import shard
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Schedule

_MAX_TUNING = 50  # times the steps in which the kernel mixes
_PATIENCE = 200  # steps, after which pilots that stay in a low mode are left to the survey of the modes
# The start is on a peak if three quarters of the pilots lie this far below it, plus the square of the dimension. At
# zero a hierarchy is on a lesser one, from which pilots would fall into its neck. They are then drawn in until
# they lie this far below, plus the dimension.
_ON_PEAK = 10
_LEAST_REACH = 1e-30
_APART = 7  # gaps, or 3 sd. A pilot that is so much further from the rest than is usual may be in another mode.


@pytree
class Pilots:
    kernel: Kernel
    state: Any
    schedule: Schedule | None  # None without a warm-up, when every chain is a pilot


class Weighed(NamedTuple):
    """What takes the pilots' place after a search for modes."""

    kernel: Any  # frozen, and `Jumping`
    state: Any
    steps: Any  # of tuning
    too_many: Any  # whether modes that matter had to be left out

    def settled(self) -> "Weighed":
        """Outside a trace: with only the modes that are in use, and for one mode without the jumps."""
        return self._replace(kernel=self.kernel.trimmed())


class Clones(NamedTuple):
    """What the pilots hand on."""

    kernel: Kernel  # frozen
    state: Any  # of every chain
    calibration: Any  # of the monitor
    findings: Findings


def timetable(traits: Traits, num_warmup: int | None, max_warmup: int | None) -> np.ndarray | None:
    """The first window, the longest search and the refinement. Of a given warm-up, a third is left for the clones."""
    if num_warmup == 0:
        return None
    longest, limit = _MAX_TUNING * traits.mixing_steps, num_warmup or max_warmup
    budget = longest if limit is None else min(2 * limit // 3, longest)
    window = max(min(traits.mixing_steps, budget // 4), 1)
    refinement = min(3 * window // 2, budget // 2) if traits.tunes else 0
    return np.array([window, budget - refinement, refinement], np.int32)


class Started(NamedTuple):
    pilots: Pilots
    value: PyTree
    usable: jax.Array
    flat: jax.Array  # whether the gradient is zero everywhere, though the log-density is not constant
    reach: jax.Array  # to try next, or 0 if this one suits the target
    log_mass: jax.Array  # of the box in which they were dispersed, or -inf if that is unknown


def start(
    job: Job, kernel: Kernel, starts: Starts, key_bits: jax.Array, times: Any, traced: bool
) -> tuple[Pilots, PyTree, Any, Any]:
    """The pilots, positions to check the kernel at, the log-mass around the start, and whether the start is bad.

    Outside a trace, a bad start raises. If the start is on a peak, the pilots are drawn in until they are on it too.
    """

    def attempt(last: Any) -> Started:
        return _start(job, kernel, starts, key_bits, times, last.reach)

    first = Started(None, None, None, None, np.float32(1), None)  # type: ignore[arg-type]
    if traced and starts.dispersed:  # so that the loop below holds the only attempt
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, first))._replace(reach=first.reach)
    else:
        first = attempt(first)
    last = while_loop(lambda last: last.reach > 0, attempt, first, traced) if starts.dispersed else first
    if traced:
        return last.pilots, last.value, last.log_mass, ~last.usable.all() | last.flat
    if not np.asarray(first.usable).all():
        raise ValueError(complaint(kernel, job.model.target(), first.value, first.usable))
    if last.flat:
        raise ValueError(
            f"The log-density varies, but its gradient is zero at every start, so {type(kernel).__name__} cannot use "
            "it. Use jaxmc.random_walk() or jaxmc.slice_sampler()."
        )
    return last.pilots, first.value, last.log_mass, np.False_


def _start_is_tiny(job: Job, kernel: Kernel, starts: Starts, key_bits: jax.Array, times: Any, reach: Any) -> bool:
    """Unoptimised, the model takes some 20 times as long, which beside a warm-up is little."""
    brief = times is not None and job.is_costly and job.model.cost * job.plan.num_pilots < 0.01
    return brief or job.is_tiny(4 * job.plan.num_pilots)


@compiled(
    quick=lambda job, *_: job.model.width * job.plan.num_pilots < 2**21,
    tiny=_start_is_tiny,
)
def _start(job: Job, kernel: Kernel, starts: Starts, key_bits: jax.Array, times: Any, reach: Any) -> Started:
    target, count = job.model.target(), job.plan.num_pilots
    state, value, usable = starts.place(Noise.of(key_bits, count)["start"], kernel, target, reach)
    flat, following, log_mass = jnp.array(False), jnp.float32(0), jnp.float32(-jnp.inf)
    if getattr(state, "gradient", None) is not None:
        scattered = jnp.mean(jnp.diff(jnp.sort(state.coordinates[0])) > 0) > 0.5  # and so not each on a mode
        flat = jnp.all(state.gradient == 0) & (jnp.ptp(state.logdensity) > 0) & scattered
    if times is None:
        return Started(Pilots(kernel, state, None), value, usable, flat, following, log_mass)
    schedule = Schedule.start(rows(job, kernel, state), *times)
    if starts.dispersed and count > EXACT:
        inner, size = near(count) & (np.arange(count) != EXACT), job.model.space.dimension
        drops = (schedule.heights[EXACT] - schedule.heights[inner]) / (_ON_PEAK + jnp.where(reach < 1, size, size**2))
        on_peak = (jnp.mean(drops > 1) > 0.75) & usable.all() & (reach > _LEAST_REACH)
        # Near a peak the drop goes as the square of the distance. The limit stops short of a steeper one's top.
        following = jnp.where(on_peak, reach * jnp.clip(jax.lax.rsqrt(drops.max()), 1 / 32, 1 / 4), 0).astype("float32")
        if (point := _as_point(job, kernel, state)) is not None:
            mean = jax.nn.logsumexp(point.logdensity[inner]) - np.log(inner.sum())
            log_mass = (mean + size * jnp.log(2 * RADIUS * reach) + jnp.log(narrowing(job.model.space)).sum()).astype(
                "float32"
            )
        schedule = dataclasses.replace(schedule, origin=schedule.earlier[:, EXACT])
        if (
            may_jump(kernel) and job.model.may_have_scale
        ):  # a scout, which a neck does no harm, will start there instead
            state = take_chains(state, jnp.arange(count).at[EXACT].add(jnp.where(on_peak | (reach < 1), 0, -1)))
    return Started(Pilots(kernel.begin_tuning(count), state, schedule), value, usable, flat, following, log_mass)


def _as_point(job: Job, kernel: Kernel, state: Any) -> Point | None:
    """Unconstrained coordinates and their log-density, if the whole position is continuous and has one."""
    target, space = job.model.target(), job.model.space
    if isinstance(state, Point):
        return state
    if len(job.plan.continuous) < len(space.constraints) or target.joint is None:
        return None
    free = space.unconstrain(kernel.read(target, state))
    return Point(free, kernel.height(target, state) + space.constrain(free)[1])


def rows(job: Job, kernel: Kernel, state: Any, centre: jax.Array | None = None) -> jax.Array:
    """What the pilots are compared by: their coordinates, as the kernel has them, and their log-densities.

    Angles are unwrapped as by `Monitored.rows`.
    """
    target = job.model.target()
    height = kernel.height(target, state)
    if isinstance(state, Point):
        return unwrap(stack_rows([state.coordinates, height]), job.monitored_position.periods, centre)
    return job.monitored_position.rows(kernel.read(target, state), height, centre)


def _tuning_is_tiny(job: Job, pilots: Pilots, *_: Any) -> bool:
    """Then compiling it unoptimised saves about twenty times what running it so loses."""
    small = job.model.width <= 16 and isinstance(pilots.kernel, HMCWarmup)  # which takes the fewest steps
    return small and job.is_tiny(32 * job.plan.num_pilots)


@compiled(quick=lambda job, *_: job.model.width * job.plan.num_pilots < 2**15, tiny=_tuning_is_tiny)
def tune(job: Job, pilots: Pilots, key_bits: jax.Array, until: jax.Array, refine: jax.Array) -> Pilots:
    """Go on with the schedule up to the step `until`, and past the end of its search only to `refine`."""
    target, noise = job.model.target(), Noise.of(key_bits, job.plan.num_pilots)

    def step(pilots: Any) -> Pilots:
        now = noise["tune"].at(pilots.schedule.step)
        state, info = pilots.kernel.advance(now, target, pilots.state)
        return learn(job, pilots, state, info, lambda: picks(job, now))

    pilots = with_inverses(pilots, platform() != "cpu")
    with jax.named_scope("tuning"):
        pilots = jax.lax.while_loop(lambda p: p.schedule.goes_on(until, refine), step, pilots)
    return with_inverses(pilots, False)


def picks(job: Job, noise: Noise) -> jax.Array:
    """For each pilot, the one among the better half that is to replace it if it is lost."""
    return noise["cull"].integers(job.plan.num_pilots // 2)


def learn(job: Job, pilots: Any, state: Any, info: Info, picks: Callable[[], jax.Array]) -> Pilots:
    """The `pilots` after a step to `state`. For the warm-up of `hmc`, it works in NumPy too."""
    kernel, schedule = pilots.kernel, pilots.schedule
    least_spread = np.append(~job.monitored_position.floating[:-1], 0.1).astype(np.float32)  # 1 for integers
    patient = (schedule.step < _PATIENCE) | (getattr(state, "gradient", None) is None)

    def measure() -> tuple[jax.Array, jax.Array | None]:
        return rows(job, kernel, state, schedule.centre), log_volume(kernel)

    after, phase = schedule.count_step(picks, measure, least_spread, patient)
    parents = take_chains(state, phase.parents) if hasattr(kernel, "log_volume") else state
    return Pilots(kernel.update(info, phase), parents, after)


@compiled(quick=True, tiny=lambda job, *_: job.is_slight(job.plan.padded_chains))
def clone(job: Job, pilots: Pilots, weighed: Weighed | None, start_mass: Any) -> Clones:
    """Freeze the kernel, and make the chains out of the pilots."""
    plan, target, kernel, state = job.plan, job.model.target(), pilots.kernel, pilots.state
    findings = {}
    if pilots.schedule is not None:
        discards, lead, too_many = pilots.schedule.discards, None, None
        if (volume := log_volume(kernel)) is not None:
            lead = discards.log_mass - jnp.mean(kernel.height(target, state) + volume)
        kernel = kernel.freeze()
        if weighed is not None:
            kernel, state, _, too_many = weighed
        findings = CHECKS.run(Tuning(discards.count, lead, start_mass, _as_point(job, kernel, state), too_many))
    calibration = Monitor.calibrate(job.rows(kernel, take_chains(state, slice(128))))
    kept = _to_clone(job, kernel, state)
    if plan.num_groups or plan.num_pilots != plan.padded_chains:
        state = take_chains(state, kept[jnp.arange(plan.padded_chains) % len(kept)])
    kernel, calibration, findings = shard((kernel, calibration, findings), plan.mesh, None)
    return Clones(kernel, shard(state, plan.mesh), calibration, findings)


def _to_clone(job: Job, kernel: Kernel, state: Any) -> jax.Array:
    """A pilot for each group, or else for each chain. Where that leaves out many, the modes of those are kept too."""
    plan = job.plan
    count = plan.num_groups or plan.padded_chains
    if not plan.own_starts and count < min(plan.num_pilots, MAX_GROUPS):  # a few chains
        return jnp.arange(count).at[:4].set(_far_apart(rows(job, kernel, state), min(count, 4)))
    if not plan.own_starts and plan.num_pilots > max(count, kernel.traits().num_pilots):  # an accelerator's many pilots
        return _covering(rows(job, kernel, state), count)
    return jnp.arange(count)


def _far_apart(rows: jax.Array, count: int) -> jax.Array:
    """Pilots, each the furthest from those before it, so that a few chains keep every mode that the pilots found."""
    rows, chosen, nearest = _in_gaps(rows), [jnp.int32(0)], jnp.inf
    for _ in range(count - 1):
        nearest = jnp.minimum(nearest, jnp.sum((rows - rows[:, chosen[-1], None]) ** 2, 0))
        chosen.append(jnp.argmax(nearest).astype(jnp.int32))
    return jnp.stack(chosen)


def _covering(rows: jax.Array, count: int) -> jax.Array:
    """The first `count` pilots, of which the last four give way to any others that are far from them all."""
    rows, first = _in_gaps(rows), count - 4

    def distances(pilots: jax.Array) -> jax.Array:
        return jnp.abs(rows[..., None] - rows[:, None, pilots]).max(0).min(-1)

    def choose(nearest: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
        pilot = jnp.where(nearest.max() > bar, nearest.argmax(), own).astype(own.dtype)
        return jnp.minimum(nearest, distances(pilot[None])), pilot

    nearest = distances(jnp.arange(first))
    bar = jnp.median(nearest[first:]) + _APART
    return jnp.append(jnp.arange(first), jax.lax.scan(choose, nearest, jnp.arange(first, count))[1])


def _in_gaps(rows: jax.Array) -> jax.Array:
    """Each row in units of a usual gap between two pilots of one mode, which for a normal is 0.45 sd."""
    gaps = jnp.sort(jnp.abs(rows - jnp.roll(rows, 1, -1)), -1)[:, rows.shape[1] // 4, None]
    return jnp.where(gaps > 0, rows / gaps, rows)
