"""The point in the warm-up at which a hierarchy is looked for, and the pilots start again in coordinates without it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.latents import Latents, Usage
from jaxmc.core.target import Model
from jaxmc.core.tree import namespace
from jaxmc.kernels.adaptive import Adaptive, Point
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.warmup import Pilots, rows
from jaxmc.tuning.hierarchy import MAX_SIZE, Spread, find_latents
from jaxmc.tuning.metric import misfit
from jaxmc.tuning.schedule import Schedule

# The least factor by which the pilots' forces on the scales must shrink. They need only not grow by much, since the
# gain may lie in a neck that no pilot saw. But following the sums over rows makes a step over five times as dear.
_GAIN, _GAIN_WITH_ROWS = 0.7, 4.0
NOT_DIFFERENTIABLE = ValueError, TypeError, NotImplementedError
_CORRELATED = 0.5  # a correlation, or a share of variance, that a diagonal metric copes with
_BATCH = 64  # points at which the gradient is evaluated at once


def may_standardize(job: Job, kernel: Kernel, times: Any) -> bool:
    """Whether to look at all, going by what is known while tracing."""
    if not (isinstance(kernel, Adaptive) and kernel.standardizes) or kernel.latents or "metric" in kernel.fixed:
        return False
    return int(latest(times)) > 0 and 1 < kernel.dimension <= MAX_SIZE and job.model.may_have_scale


def can_examine(job: Job, pilots: Pilots) -> bool:
    """Whether JAX can differentiate the log-density twice."""
    try:
        jax.eval_shape(lambda x: jax.grad(lambda x: _gradient(job.model, x, True).sum())(x), pilots.state.coordinates)
    except NOT_DIFFERENTIABLE:
        return False
    return True


def latest(times: Any) -> np.int32:
    """The step at which to look if the search has not ended by then, which leaves as long for another."""
    return np.int32(times[1] // 2)


def examine(job: Job, x: jax.Array) -> tuple[Latents, Any]:
    """The latents that are worth standardising, given the pilots' coordinates, and the pilots in the new ones."""
    model, traced = job.model, is_traced((job, x))

    def gradient(points: Any, rows: bool) -> Any:
        return _in_batches(model, points, rows or not model.has_rows)

    x = x if traced else np.asarray(x)
    with np.errstate(all="ignore"):
        plain = gradient(x, True)
        spread = Spread.of(x, plain, gradient)
        roughness = spread.sd / spread.half_width
        latents, scales = find_latents(gradient, spread, model.has_rows, roughness > _GAIN_WITH_ROWS)
        if not traced and not latents.found.depth:
            return latents, None
        latents, point = _calibrate(model, latents if traced else latents.settled(), x)
        xp = namespace(x)
        before, after = (
            xp.sum(xp.where(scales, xp.abs(xp.asarray(g)).mean(-1) * spread.sd, 0) ** 2)
            for g in (plain, point.gradient)
        )
        pays = before > xp.where(latents.found.rows, _GAIN_WITH_ROWS, _GAIN) ** 2 * after
        independent = np.False_ if traced else _nearly_independent(*to_host((latents, point)))
        found = Usage(xp.where(pays, latents.found.depth, 0), latents.found.rows, independent)
        return dataclasses.replace(latents, found=found, known=None), point


def _nearly_independent(latents: Latents, point: Point) -> Any:
    """Whether no correlation is left that is worth a dense metric. A skewed parent is judged by its values alone."""
    parents = latents.levels.parents.any(0)
    correlations = np.triu(np.atleast_2d(np.corrcoef(point.coordinates[parents])), 1)
    others = misfit(point.coordinates, point.gradient)[~parents]
    return (np.abs(correlations) < _CORRELATED).all() & (others < _CORRELATED).all()


def _in_batches(model: Model, points: Any, rows: bool) -> Any:
    """The gradient at any number of points, from one compiled program."""
    xp, (size, count) = namespace(points), points.shape
    batches = xp.pad(points, [(0, 0), (0, -count % _BATCH)], "edge").reshape(size, -1, _BATCH).swapaxes(0, 1)
    if xp is np:
        results: Any = np.stack([_gradient(model, batch, rows) for batch in batches])
    else:
        results = jax.lax.map(lambda batch: _gradient(model, batch, rows), batches)
    return results.swapaxes(0, 1).reshape(size, -1)[:, :count]


@compiled(quick=True, static=(2,), tiny=lambda model, *_: model.width <= 256)
def _gradient(model: Model, points: jax.Array, rows: bool) -> jax.Array:
    return model.target().in_tiles(lambda target, x: target.bare_gradient(x, rows), points)


@compiled(quick=True, tiny=lambda model, *_: model.width <= 2**12)
def _calibrate(model: Model, latents: Latents, x: jax.Array) -> tuple[Latents, Point]:
    """Take the secants at the centre off the levels' constants, and put the pilots in the new coordinates."""
    target = model.target()
    rows = latents.follows_rows(target)

    def calibrated(level: Any) -> Any:
        slope, force = (y[:, 0] for y in latents.secant(target, level, latents.centre[:, None], rows))
        return dataclasses.replace(level, precision=level.precision - slope, gradient=level.gradient - force)

    latents = dataclasses.replace(latents, levels=jax.lax.map(calibrated, latents.levels))
    z = latents.standardize(target, x)
    return latents, Point(z, *latents.evaluate(target, z, True))


@compiled(quick=True, tiny=lambda *_: True)
def start_again(job: Job, kernel: Adaptive, state: Point, schedule: Schedule, times: Any) -> Pilots:
    """Pilots in `state`, with the untuned `kernel`, which has the latents, and a new search ahead."""
    state = state if kernel.uses_gradient else dataclasses.replace(state, gradient=None)
    return Pilots(kernel.begin_tuning(job.plan.num_pilots), state, schedule.again(rows(job, kernel, state), *times))
