"""Mass at the edges of what floats hold: within rounding of a bound, or too near zero or infinity.

A Gamma(0.001, 0.001) has nine tenths of its mass there. Its draws pile up on one value, so they do not follow its
density, and `smc` must start from another distribution. A posterior with mass there cannot be represented at all.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc import constraints
from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import stopped
from jaxmc.core.layout import spans, stack_rows
from jaxmc.core.space import Constraint, Space
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, is_float, pytree, where
from jaxmc.distributions.law import Law
from jaxmc.independent.problem import Problem
from jaxmc.random.noise import Noise

_NEGLIGIBLE = 0.5  # over the root of the number of particles: a share of the mass that is within the error bars
_EDGE = 0.8  # a power of the least float, 5e-31 in float32: samplers stop near that float, and then scale their draws
_SPAN = 10  # scales of a logistic across the range of the prior's draws, which then holds 99% of it
_SIMPLEX_SCALE = 3  # at which a thousand logistics span half of the logarithms that float32 holds
_PROBES = 256  # particles, which is enough for the order of magnitude of a mass
_LEAST_DECAY = 1e-4  # of a log-density for each unit of a coordinate: about what its rounding can show
_SURVEY_KEY = np.zeros(2, np.uint32)  # fixed, so that which way a run goes depends only on its prior


@pytree
class Reference(Law):
    """The prior, or if its draws pile up, independent logistics in unconstrained space that span them."""

    space: Space
    replaced: jax.Array
    piled: jax.Array  # `(end, entry)`: whether the prior's draws reach the lower and the upper edge
    loc: jax.Array
    scale: jax.Array

    def draw(self, noise: Noise, given: PyTree = None, index: tuple[Any, ...] = ()) -> tuple[PyTree, jax.Array]:
        drawn, sound = Law.draw(self, noise)
        logistic = jax.scipy.special.logit(noise["reference"].uniform(self.loc.shape[:1], self.loc.dtype))
        spread = self.space.constrain(self.loc + self.scale * logistic)[0]
        return where(self.replaced, spread, drawn), sound | self.replaced

    def log_prob(self, value: PyTree, given: PyTree = None, index: tuple[Any, ...] = ()) -> jax.Array:
        free = self.space.unconstrain(value)
        terms = jax.scipy.stats.logistic.logpdf(free, self.loc, self.scale)
        spread = terms.sum(0) - self.space.constrain(free)[1]
        return jnp.where(self.replaced, jnp.where(spread < jnp.inf, spread, -jnp.inf), Law.log_prob(self, value))


class Start(NamedTuple):
    space: Space
    law: Law
    unresolved: Any  # whether the draws of `law` still pile up


def find_start(prior: Law, space: Space, continuous: tuple[int, ...], count: int) -> Start:
    """What to temper from. The moves must span many orders of magnitude, so a missing constraint is filled in.

    That changes the program, so it takes a prior whose values are known while tracing.
    """
    with jax.ensure_compile_time_eval():
        draws, piles = _survey(*stopped((prior, space)), continuous, count)
        known = not is_traced(piles)
        if known and not piles.any:
            return Start(space, prior, False)
        if known:
            found = map(_inferred, space.constraints, jax.tree.leaves(draws), piles.leaves)
            space = dataclasses.replace(space, constraints=tuple(found))
    if not all(map(is_float, jax.tree.leaves(draws))) or not any(map(_has_edges, space.constraints)):
        return Start(space, prior, piles.any)
    fitted, unresolved = _fit(stopped(space), draws, piles)
    return Start(space, Reference(**vars(prior), space=space, **fitted), unresolved)


def exceeds_floats(problem: Problem, particles: PyTree, continuous: tuple[int, ...]) -> jax.Array:
    """Whether the posterior, of which these are `particles`, has more than a negligible mass beyond the edges."""
    found = _Piles.of(problem.model.space, particles, continuous).any
    if not isinstance(problem.law, Reference):
        return found
    count = jax.tree.leaves(particles)[0].shape[-1]
    probes = jax.tree.map(lambda leaf: leaf[..., :: max(count // _PROBES, 1)], particles)
    return found | (_mass_beyond(problem.model.target(), probes, problem.law.piled) > _NEGLIGIBLE / count**0.5)


class _Piles(NamedTuple):
    leaves: list[jax.Array]  # for each leaf `(end, *shape)`: whether an entry has draws at its lower and upper edge
    any: jax.Array  # whether more than a negligible share of the draws has some entry at an edge

    @staticmethod
    def of(space: Space, draws: PyTree, continuous: tuple[int, ...]) -> "_Piles":
        pairs = enumerate(zip(space.constraints, jax.tree.leaves(draws), strict=True))
        masks = [_at_edges(constraint, leaf, i in continuous) for i, (constraint, leaf) in pairs]
        hit = stack_rows(masks).any(0)
        return _Piles([mask.any(-1) for mask in masks], hit.sum() > _NEGLIGIBLE * len(hit) ** 0.5)


@compiled(static=(2, 3), quick=True)
def _survey(prior: Law, space: Space, continuous: tuple[int, ...], count: int) -> tuple[PyTree, _Piles]:
    draws = prior.draw(Noise.of(jnp.asarray(_SURVEY_KEY), count))[0]
    return draws, _Piles.of(space, draws, continuous)


def _has_edges(constraint: Constraint | None) -> bool:
    return isinstance(constraint, constraints.Bounded | constraints.Simplex)


def _bounds(constraint: Constraint | None, leaf: jax.Array) -> jax.Array:
    """`(end, *leaf.shape)`. An entry with no constraint is taken to end at 0 or 1 if none of its draws are past it."""
    if isinstance(constraint, constraints.Bounded):
        pairs = (constraint.lower, -jnp.inf), (constraint.upper, jnp.inf)
        lower, upper = (jnp.asarray(open if bound is None else bound, leaf.dtype)[..., None] for bound, open in pairs)
    elif isinstance(constraint, constraints.Simplex):
        lower, upper = 0, jnp.inf
    else:
        lower = jnp.where((leaf < 0).any(-1, keepdims=True), -jnp.inf, 0)
        upper = jnp.where((leaf > 1).any(-1, keepdims=True), jnp.inf, (leaf > 0).any(-1, keepdims=True))
    return jnp.stack(jnp.broadcast_arrays(lower, upper, leaf)[:2]).astype(leaf.dtype)


def _edges(bounds: jax.Array) -> jax.Array:
    """The values between which floats resolve a density."""
    limits = jnp.finfo(bounds.dtype)
    least = float(limits.tiny) ** _EDGE
    gap = jnp.maximum(least, limits.eps * jnp.abs(bounds))
    return jnp.where(jnp.isinf(bounds), jnp.sign(bounds) / least, bounds + jnp.stack([gap[0], -gap[1]]))


def _at_edges(constraint: Constraint | None, leaf: jax.Array, continuous: bool) -> jax.Array:
    if not is_float(leaf) or not (constraint is None or _has_edges(constraint)):
        return jnp.zeros((2, *leaf.shape), bool)
    bounds = _bounds(constraint, leaf)
    low, high = _edges(bounds)
    inside = (leaf >= bounds[0]) & (leaf <= bounds[1])
    if constraint is None and not continuous:  # it may be discrete, and 0 or 1 a value like any other
        inside &= (leaf != 0) & (leaf != 1)
    return inside & jnp.stack([leaf <= low, leaf >= high])


def _inferred(declared: Constraint | None, leaf: jax.Array, piled: jax.Array) -> Constraint | None:
    """The constraint that all of a leaf's draws keep to."""
    if declared is not None or not is_float(leaf) or (leaf := np.asarray(leaf)).min() < 0:
        return declared
    if leaf.ndim > 1 and leaf.shape[-2] > 1 and np.allclose(leaf.sum(-2), 1, atol=1e-4):
        return constraints.simplex
    if not np.any(piled):
        return None
    return constraints.interval(0, 1) if np.any(piled[1]) and leaf.max() <= 1 else constraints.positive


@compiled(quick=True)
def _fit(space: Space, draws: PyTree, piles: _Piles) -> tuple[dict[str, jax.Array], jax.Array]:
    """The fields that a `Reference` adds, and whether draws pile up in a prior that logistics cannot stand in for."""
    locs, scales, unresolved = [], [], jnp.array(False)
    for constraint, leaf, piled in zip(space.constraints, jax.tree.leaves(draws), piles.leaves, strict=True):
        discrete = (leaf == leaf.round()).all() & ~piled.any()
        unresolved |= piles.any & (discrete if _has_edges(constraint) else discrete | piled.any())
        if _has_edges(constraint):
            leaf = jnp.clip(leaf, *_edges(_bounds(constraint, leaf)))
        free = leaf if constraint is None else constraint.unconstrain(leaf)
        low, high = (f(free, -1, keepdims=True) for f in (jnp.nanmin, jnp.nanmax))
        if isinstance(constraint, constraints.Simplex):  # where each coordinate mixes all the entries
            high = jnp.full_like(high, _SIMPLEX_SCALE * _SPAN / 2)
            low = -high
        elif _has_edges(constraint):  # all the draws may be at one edge
            low, high = (
                jnp.where(piled.any(0)[..., None], f(x, 0), x) for f, x in ((jnp.minimum, low), (jnp.maximum, high))
            )
        locs.append((low + high) / 2)
        scales.append(jnp.where(high > low, (high - low) / _SPAN, 1))
    piled = jnp.concatenate([leaf.reshape(2, -1) for leaf in piles.leaves], 1)
    loc, scale = (stack_rows(rows).astype(space.dtype) for rows in (locs, scales))
    return {"replaced": piles.any & ~unresolved, "piled": piled, "loc": loc, "scale": scale}, unresolved


def _mass_beyond(target: Target, particles: PyTree, piled: jax.Array) -> jax.Array:
    """The posterior's mass beyond the `piled` edges over that within, roughly.

    An entry of each particle is moved to its edge. The density there is taken to decay exponentially outwards in
    unconstrained space, and is compared with that of the particles, taken for normal along the way.
    """
    space, (leaves, structure) = target.space, jax.tree.flatten(particles)
    edges = [_edges(_bounds(constraint, leaf)) for constraint, leaf in zip(space.constraints, leaves, strict=True)]
    shapes, free = space.layout.shapes, space.unconstrain(particles)
    numbers = [
        np.arange(span.start, span.stop).reshape(shape) for span, shape in zip(spans(shapes), shapes, strict=True)
    ]
    here = target.free_logdensity(free)

    def beyond(index: jax.Array) -> jax.Array:
        end, entry = jnp.divmod(index, piled.shape[1])
        parts = zip(numbers, edges, leaves, strict=True)
        moved = [jnp.where(number[..., None] == entry, edge[end], leaf) for number, edge, leaf in parts]
        outer = space.unconstrain(structure.unflatten(moved))
        distance = jnp.linalg.norm(free - outer, axis=0)
        at_edge, within = jax.lax.map(target.free_logdensity, jnp.stack([outer, outer + (free - outer) / distance]))
        masses = jnp.exp(at_edge - here) / jnp.maximum(within - at_edge, _LEAST_DECAY)
        return jnp.nan_to_num(masses).mean() / ((2 * jnp.pi) ** 0.5 * distance.std())

    def add(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index = state[0].argmax()
        return state[0].at[index].set(False), state[1] + beyond(index).astype(here.dtype)

    return jax.lax.while_loop(lambda state: state[0].any(), add, (piled.ravel(), jnp.zeros((), here.dtype)))[1]
