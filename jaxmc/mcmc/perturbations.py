"""Evidence from the log-density at altered copies of a run's draws, for faults that the chains themselves do not show.

Outside a trace, each is compiled only if the draws give cause.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.constraints import Bounded
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Mirrored, Shifted
from jaxmc.convergence.findings import Findings
from jaxmc.core.devices import on_accelerator, to_host
from jaxmc.core.layout import spans, stack_rows
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree, chains_last, count_chains, namespace, take_chains
from jaxmc.mcmc.job import Job

_CHAINS = 64  # whose median or range is taken
_FAR = 1000  # apart, at which chains may have drifted. Angles that merely diffuse take a million steps to get there.
_LEVER = 30  # times less, and more, than their spread by which they are then shifted
_POSITIONS = 1024  # that are mirrored
_ENTRIES = 4  # of each leaf, those nearest to a bound
_LEAST_EFFECTIVE = 200  # draws, which few chains have if they pass split R-hat
_STEPS = (0.0, 0.01, -0.01, 0.5, -0.5)  # as shares of an entry's size plus 1


def may_perturb(job: Job) -> bool:
    """Whether there is a log-density, and it is safe to evaluate where no chain has been."""
    density = job.model.density
    return density is not None and not density.program.may_raise and not density.program.has_open_loop


def look_for_drift(job: Job, last: PyTree) -> Findings:
    """In the unconstrained leaves of the `last` positions. Without `record`, other checks see any, but not why."""
    space = job.model.space
    leaves = tuple(i for i in _floats(space) if space.constraints[i] is None)
    if not leaves or (job.record is None and is_traced(last)):
        return {}
    if not is_traced(last) and not (_spread(_host_rows(last, leaves, _CHAINS)) > _FAR).any():
        return {}
    return _shift(job, last, leaves)


@compiled(quick=True, static=(2,), tiny=lambda job, *_: job.is_tiny(4 * _CHAINS))
def _shift(job: Job, last: PyTree, leaves: tuple[int, ...]) -> Findings:
    value = take_chains(chains_last(last), slice(_CHAINS))
    x = _rows(value, leaves)
    spread = _spread(x)
    far, z = jnp.where(spread > _FAR, spread, 0)[:, None], np.random.default_rng(0).normal(size=x.shape).astype(x.dtype)
    points = x + jnp.stack([0 * z, jnp.sign(far * z) * jnp.spacing(x), far * z / _LEVER, far * z * _LEVER])
    heights = jax.lax.map(lambda x: job.model.target().logdensity(_with_rows(value, leaves, x)), points)
    return CHECKS.run(Shifted(heights, spread.max(), _owners(job.model.space, leaves)[spread.argmax()]))


def _spread(x: Any) -> Any:
    xp = namespace(x)
    return xp.sort(abs(x - xp.roll(x, 1, -1)), -1)[:, x.shape[1] // 2]


def look_across_seams(job: Job, last: PyTree, packs: Any) -> Findings:
    """For leaves in an interval. If the chains are few, their stored draws stand in for the `last` positions."""
    space, chains = job.model.space, job.plan.num_chains
    leaves = tuple(
        i for i, c in enumerate(space.constraints) if isinstance(c, Bounded) and len(jax.tree.leaves(c)) == 2
    )
    if not leaves:
        return {}
    if chains < _LEAST_EFFECTIVE and job.keeps_positions:
        packs = packs if is_traced(packs) or on_accelerator(packs) else to_host(packs)
        count = chains * packs[0].shape[1]
        spread = np.divmod(np.arange(0, count, math.ceil(count / _POSITIONS)), packs[0].shape[1])
        last, chains = space.layout.unpack([pack[spread] for pack in packs]), min(_LEAST_EFFECTIVE, count)
    if not is_traced((last, space)):
        places = _places(to_host(space), _host_rows(last, leaves, _POSITIONS), leaves)
        if not (_crowding(places) > 0).any():
            return {}
    return _mirror(job, last, leaves, min(chains, _POSITIONS))


@compiled(quick=True, static=(2, 3), tiny=lambda job, *_: job.is_tiny(_ENTRIES * _POSITIONS))
def _mirror(job: Job, positions: PyTree, leaves: tuple[int, ...], effective: int) -> Findings:
    space, value = job.model.space, take_chains(chains_last(positions), slice(_POSITIONS))
    x, (lower, upper) = _rows(value, leaves), _bounds(space, leaves)
    places = _places(space, x, leaves)
    crowding, parts = _crowding(places), spans(space.layout.shapes[i] for i in leaves)
    chosen = jnp.concatenate([part.start + jnp.argsort(-crowding[part])[:_ENTRIES] for part in parts])

    def height(row: jax.Array) -> jax.Array:
        mirrored = jnp.where(jnp.arange(len(x))[:, None] == row, lower + (upper - x), x)
        return job.model.target().logdensity(_with_rows(value, leaves, mirrored))

    heights = jax.lax.map(height, jnp.append(-1, chosen))
    log_ratios = jnp.where(crowding[chosen, None] > 0, heights[1:] - heights[0], -jnp.inf)
    usual = places[chosen] * jnp.sign(places[chosen].mean(-1, keepdims=True)) > 0
    return CHECKS.run(Mirrored(log_ratios, usual, effective, _owners(space, leaves)[chosen]))


def _bounds(space: Space, leaves: Sequence[int]) -> list[Any]:
    """The lower and the upper, each as a column."""
    xp, constraints = namespace(space), [(space.constraints[i], space.layout.shapes[i]) for i in leaves]
    return [
        xp.concatenate([xp.full(shape, getattr(c, end), space.dtype).ravel() for c, shape in constraints])[:, None]
        for end in ("lower", "upper")
    ]


def _places(space: Space, x: Any, leaves: Sequence[int]) -> Any:
    """From -1 at the lower bound to 1 at the upper."""
    lower, upper = _bounds(space, leaves)
    return 2 * (x - lower) / (upper - lower) - 1


def _crowding(places: Any) -> Any:
    """How far each row lies towards one bound, or 0 unless nine tenths are in that half and some are near its end."""
    return abs(places.mean(-1)) * ((abs((places > 0).mean(-1) - 0.5) > 0.4) & (abs(places).max(-1) > 0.9))


def excuse_padding(job: Job, last: PyTree, findings: Findings) -> Findings:
    """Entries that never moved are no fault if they have no bearing on what is recorded."""
    finding = findings.get("constant")
    if finding is None or job.record is None or not (is_traced(finding) or finding.found):
        return {}
    matters = _constants_matter(job, last)
    return {
        "constant": dataclasses.replace(
            finding, found=finding.found & (matters if is_traced(matters) else to_host(matters))
        )
    }


@compiled(quick=True, tiny=lambda job, *_: job.is_tiny(len(_STEPS) * _CHAINS))
def _constants_matter(job: Job, last: PyTree) -> jax.Array:
    """Whether altering them alters what is recorded, or the log-density by amounts that depend on the other entries."""
    space, value = job.model.space, chains_last(last)
    leaves = [
        i for i in _floats(space) if i in job.plan.rejecting and getattr(space.constraints[i], "elementwise", True)
    ]
    x = _rows(value, leaves)
    same, value = (x == x[:, :1]).all(-1, keepdims=True), take_chains(value, slice(_CHAINS))
    x, factors = x[:, : count_chains(value)], np.random.default_rng(0).uniform(0.5, 1, same.shape).astype(x.dtype)

    def altered(step: jax.Array) -> tuple[jax.Array, Any]:
        position = _with_rows(value, leaves, jnp.where(same, x + step * factors * (1 + abs(x)), x))
        return job.model.target().logdensity(position), job.layout.pack(job.output(position))

    heights, packs = jax.lax.map(altered, jnp.array(_STEPS, x.dtype))
    possible = jnp.isfinite(heights)
    heights = jnp.where(possible, heights, 0)
    rounding = 16 * jnp.finfo(heights.dtype).eps * (abs(heights).max(-1) + abs(heights[0]).max())
    interacts = possible.any(-1) & (~possible.all(-1) | (jnp.ptp(heights - heights[0], -1) > rounding))
    return interacts.any() | jnp.array([(pack != pack[0]).any() for pack in packs]).any()


def _floats(space: Space) -> list[int]:
    pairs = enumerate(zip(space.layout.dtypes, space.layout.shapes, strict=True))
    return [i for i, (dtype, shape) in pairs if jnp.issubdtype(dtype, jnp.floating) and 0 not in shape]


def _rows(value: PyTree, leaves: Sequence[int]) -> jax.Array:
    """The entries of those leaves, as an `(entry, chain)` matrix."""
    return stack_rows([jax.tree.leaves(value)[i] for i in leaves])


def _host_rows(positions: PyTree, leaves: Sequence[int], count: int) -> np.ndarray:
    """`_rows` in NumPy, of the first `count` of some positions that have their chains first."""
    arrays = [jax.tree.leaves(positions)[i] for i in leaves]
    arrays = [x[:count] for x in (arrays if on_accelerator(arrays) else to_host(arrays))]
    return np.concatenate([x.reshape(len(x), -1).T for x in to_host(arrays)])


def _with_rows(value: PyTree, leaves: Sequence[int], rows: jax.Array) -> PyTree:
    arrays, structure = jax.tree.flatten(value)
    for i, span in zip(leaves, spans([arrays[i].shape[:-1] for i in leaves]), strict=True):
        arrays[i] = rows[span].reshape(arrays[i].shape).astype(arrays[i].dtype)
    return structure.unflatten(arrays)


def _owners(space: Space, leaves: Sequence[int]) -> jax.Array:
    """The leaf of each of the `_rows`."""
    return jnp.asarray(np.repeat(leaves, [math.prod(space.layout.shapes[i]) for i in leaves]))
