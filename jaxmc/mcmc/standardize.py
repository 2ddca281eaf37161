"""The point in the warm-up at which a hierarchy is looked for, and the pilots start again in coordinates without it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.circle import unwrap
from jaxmc.core.devices import to_host
from jaxmc.core.latents import Latents, Level, Usage
from jaxmc.core.target import Model
from jaxmc.core.tree import namespace
from jaxmc.kernels.adaptive import Adaptive, Point
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc import warmup
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.scouts import bare
from jaxmc.mcmc.warmup import Pilots
from jaxmc.tuning.hierarchy import MAX_SIZE, Spread, find_latents
from jaxmc.tuning.metric import misfit
from jaxmc.tuning.schedule import Schedule

# The most that the pilots' force on the scales may be, as a share of what it was. Following the data makes a step over
# five times as dear. If the latents are Gaussian, the gain may lie in a neck that no pilot saw.
_MAX_FORCE, _MAX_FORCE_WITH_DATA, _MAX_FORCE_IF_GAUSSIAN = 0.8, 0.25, 1.15
_GAUSSIAN = 0.2  # the most mean `misfit` that counts as such, where the priors are not `normal`
_FEW = 3  # latents. So few that are not normal are more often a bent posterior, for which the fit is unsafe.
_STALE = 4  # sds by which the pilots' median of a parent has moved since the fit, at which it is made again
_CORRELATED = 0.5  # a correlation, or a share of variance, that a diagonal metric copes with
_BATCH = 64  # points at which the gradient is evaluated at once


def may_standardize(job: Job, kernel: Kernel, times: Any, traced: bool) -> bool:
    """Whether to look at all, going by what is known while tracing."""
    if not (isinstance(kernel, Adaptive) and kernel.standardizes) or kernel.latents or "metric" in kernel.fixed:
        return False
    if not (latest(times) > 0 and 1 < kernel.dimension <= MAX_SIZE and job.model.may_have_scale):
        return False
    # That takes a long trace, so a direct call that is known to have gradients asks only once it has found latents.
    return (kernel.uses_gradient and not traced) or _has_second_derivative(job.model)


def _has_second_derivative(model: Model) -> bool:
    inputs = model, jax.ShapeDtypeStruct((model.space.dimension, _BATCH), model.space.dtype)
    try:
        _second_derivative.jitted(*inputs).eval_shape(*inputs)
    except (ValueError, TypeError, NotImplementedError):  # the ways in which JAX refuses a derivative
        return False
    return True


def latest(times: Any) -> np.int32:
    """The step at which to look if the search has not ended by then, which leaves as long for another."""
    return np.int32(times[1] // 2)


def is_stale(latents: Latents, pilots: Any, times: Any) -> Any:
    """Whether the pilots have searched their way far from where the `latents` were fitted, with time to fit again."""
    inputs = latents, pilots.state.own, pilots.schedule, bare(pilots.kernel).periods
    latents, x, schedule, periods = inputs if is_traced(inputs) else to_host(inputs)
    x = unwrap(x, periods, latents.centre)
    moved = abs(namespace(x).median(x, -1) - latents.centre) > _STALE * latents.sd
    return (
        (moved & latents.levels.parents).any()
        & (schedule.step == schedule.search_end)
        & (schedule.step < latest(times))
    )


def examine(model: Model, x: jax.Array) -> tuple[Latents, Any]:
    """The latents that are worth standardising, given the pilots' coordinates, and their `Point` in the new ones."""
    traced = is_traced((model, x))

    def gradient(points: Any, data: bool) -> Any:
        return _in_batches(model, points, data or not model.has_data)

    x, space = (x, model.space) if traced else to_host((x, model.space))
    x = unwrap(x, periods := space.periods)
    with np.errstate(all="ignore"):
        plain = gradient(x, True)
        spread = Spread.of(x, plain, gradient)
        rough = spread.half_width < _MAX_FORCE_WITH_DATA * spread.sd  # or else forces cannot shrink so much
        latents, scales, normal = find_latents(
            gradient, spread, model.has_data, rough, periods is None or periods == np.inf
        )
        if not traced and not (latents.found.depth and _has_second_derivative(model)):
            return Latents.none(len(x), x.dtype), None
        latents, point = _calibrate(model, latents if traced else latents.settled(), x)
        xp = namespace(x)
        pays = _pays(latents, scales, normal, (x, plain), (xp.asarray(point.coordinates), xp.asarray(point.gradient)))
        diagonal = np.False_ if traced else _is_uncorrelated(*to_host((latents, point)))
        found = Usage(xp.where(pays, latents.found.depth, 0), latents.found.data, diagonal)
        return dataclasses.replace(latents, found=found, known=None), point


@compiled(quick=True, tiny=lambda *_: True)
def start_again(job: Job, kernel: Adaptive, latents: Latents, state: Point, schedule: Schedule, times: Any) -> Pilots:
    """Pilots in `state`, with the untuned `kernel` and the `latents`, and a new search ahead."""
    kernel = kernel._with(latents=latents)
    state = state if kernel.uses_gradient else dataclasses.replace(state, gradient=None)
    schedule = schedule.again(warmup.rows(job, kernel, state), *times)
    return Pilots(kernel.begin_tuning(job.plan.num_pilots), state, schedule)


def _pays(latents: Latents, scales: Any, normal: Any, old: tuple[Any, Any], new: tuple[Any, Any]) -> Any:
    """Whether the pilots' `new` coordinates and gradients look easier than the `old`."""
    xp = namespace(old)
    members, sd = xp.asarray(latents.members), xp.asarray(latents.sd)
    before, after = (xp.sum(xp.where(scales, (g**2).mean(-1) * sd**2, 0)) ** 0.5 for _, g in (old, new))
    was, now = (xp.sum(xp.where(members, misfit(*pair), 0)) / members.sum() for pair in (old, new))
    limit = xp.where(normal | (now < _GAUSSIAN), _MAX_FORCE_IF_GAUSSIAN, _MAX_FORCE)
    plausible = (now < was) & (normal | (members.sum() > _FEW))
    return plausible & (after < xp.where(xp.asarray(latents.found.data), _MAX_FORCE_WITH_DATA, limit) * before)


def _is_uncorrelated(latents: Latents, point: Point) -> Any:
    """Whether no correlation is left that is worth a dense metric. A parent may be skewed, so only its values count."""
    parents = latents.levels.parents.any(0)
    correlations = np.triu(np.atleast_2d(np.corrcoef(point.coordinates[parents])), 1)
    others = misfit(point.coordinates, point.gradient)[~parents]
    return (np.abs(correlations) < _CORRELATED).all() & (others < _CORRELATED).all()


def _in_batches(model: Model, points: Any, data: bool) -> Any:
    """The gradient at any number of points, from one compiled program."""
    xp, (size, count) = namespace(points), points.shape
    batches = xp.pad(points, [(0, 0), (0, -count % _BATCH)], "edge").reshape(size, -1, _BATCH).swapaxes(0, 1)
    if xp is np:
        results: Any = np.stack([_gradient(model, batch, data) for batch in batches])
    else:
        results = jax.lax.map(lambda batch: _gradient(model, batch, data), batches)
    return results.swapaxes(0, 1).reshape(size, -1)[:, :count]


@compiled(quick=True, static=(2,), tiny=lambda model, *_: model.width <= 256)
def _gradient(model: Model, points: jax.Array, data: bool) -> jax.Array:
    return model.target().in_tiles(lambda target, x: target.bare_gradient(x, data), points)


@compiled()
def _second_derivative(model: Model, points: Any) -> jax.Array:
    """It is only ever traced."""
    return jax.grad(lambda x: jnp.sum(_gradient(model, x, True)))(points)


@compiled(quick=True, tiny=lambda model, *_: model.width <= 2**12)
def _calibrate(model: Model, latents: Latents, x: jax.Array) -> tuple[Latents, Point]:
    """Take the secants at the centre off the levels' constants, and put the pilots in the new coordinates."""
    target = model.target()

    def calibrated(level: Level) -> Level:
        slope, force = latents.secant(target, level, latents.centre[:, None], latents.follows_data(target))
        return dataclasses.replace(
            level, precision=level.precision - slope[:, 0], gradient=level.gradient - force[:, 0]
        )

    latents = dataclasses.replace(latents, levels=jax.lax.map(calibrated, latents.levels))
    z = latents.standardize(target, x)
    return latents, Point(z, *latents.evaluate(target, z, True))
