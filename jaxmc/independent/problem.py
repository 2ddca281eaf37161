"""A target and a proposal for it, as accept-reject and importance sampling both take them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.averages import Draws
from jaxmc.core.derivatives import stopped
from jaxmc.core.groups import Groups
from jaxmc.core.positions import make_space
from jaxmc.core.support import NUM_DRAWS, TINY, Lines, Uncovered, can_probe, probe, weigh
from jaxmc.core.target import Model
from jaxmc.core.traced import as_args
from jaxmc.core.tree import PyTree, all_per_chain, chains_last, is_float, pytree
from jaxmc.distributions.law import Law
from jaxmc.probing import by_weight

REPLICATES = 64
COARSE = "The log-density is too large for its precision. Subtract a constant inside each term, or use float64."
PILED = (
    "Many of the proposal's draws were rounded to the least or the greatest value that a float holds, so they do not "
    "follow its density. Use a less extreme one, or sample the logarithm."
)


@pytree
class Problem:
    model: Model
    law: Law

    @staticmethod
    def of(logdensity: Any, proposal: Any, args: Any, constraints: PyTree) -> "Problem":
        if not callable(logdensity):
            raise TypeError(f"logdensity must be a function of one position, not {type(logdensity).__name__}.")
        law = Law.fixed(proposal, "proposal")
        still = stopped(law)

        def covered(x: PyTree, *args: Any) -> Any:
            """A proposal's support bounds the target too, and a derivative must know if it moves."""
            return logdensity(x, *args) + jnp.where(
                law.log_prob_of_one(x) - still.log_prob_of_one(x) == -jnp.inf, -jnp.inf, 0
            )

        density = covered if is_traced(law) else logdensity
        return Problem(Model.of(density, make_space(law.layout.example(), constraints), as_args(args)), law)

    def log_ratio(self, points: PyTree) -> tuple[jax.Array, jax.Array]:
        """log target - log proposal, which is -inf if either is -inf or NaN, and how much of it may be rounding."""
        target, proposal = self.model.target().logdensity(points), self.law.log_prob(points)
        usable = (target > -jnp.inf) & jnp.isfinite(proposal)
        rounding = 4 * jnp.finfo(target.dtype).eps * (1 + jnp.abs(target) + jnp.abs(proposal))
        return jnp.where(usable, target - proposal, -jnp.inf), jnp.where(jnp.isfinite(rounding), rounding, 0)

    def uncovered(self, packs: tuple[jax.Array, ...], log_weights: Any = None) -> tuple[Uncovered | None, PyTree]:
        """What the target has outside the proposal's support, if that has an outside, and the draws that show it."""
        lines, draws = _probe(self, packs, log_weights) if self.law.may_have_edge else (None, None)
        return weigh(lines), draws

    def coarse(self, points: PyTree, log_weights: jax.Array) -> jax.Array:
        """Whether, at the draw of most weight, the log-density's floats are too far apart to weigh by."""
        best = jax.tree.map(lambda x: x[..., jnp.argmax(log_weights), None], points)
        return self.log_ratio(best)[1][0] > 0.5


@compiled(quick=True, tiny=lambda problem, *_: problem.model.width <= TINY)
def _probe(problem: Problem, packs: tuple[jax.Array, ...], log_weights: Any) -> tuple[Lines | None, PyTree]:
    law = problem.law
    picks = jnp.arange(NUM_DRAWS) % len(packs[0]) if log_weights is None else by_weight(log_weights, NUM_DRAWS)
    draws = chains_last(law.layout.unpack([pack[picks, 0] for pack in packs]))
    discrete = {i: law.is_discrete or not is_float(x) for i, x in enumerate(jax.tree.leaves(draws)) if can_probe(x)}
    return probe(
        problem.model.target(), draws, lambda old: lambda new, _: law.log_prob(new) > -jnp.inf, discrete
    ), draws


def is_piled(points: PyTree, weights: jax.Array) -> jax.Array:
    """Whether draws at the ends of the floats, or just under 1, have more of the weight than its error bar."""

    def at_end(x: jax.Array) -> jax.Array:
        size, limits = jnp.abs(x), jnp.finfo(x.dtype)
        return ((size > 0) & (size < 64 * limits.tiny)) | (size > limits.max / 256) | (x == 1 - limits.epsneg)

    rows = [~all_per_chain(~at_end(x)) for x in jax.tree.leaves(points) if is_float(x)]
    return jnp.sum(weights * (sum(rows) > 0)) > jnp.linalg.norm(weights)


def as_draws(
    model: Model, packs: tuple[jax.Array, ...], log_weights: Any, broken: jax.Array, groups: Groups | None = None
) -> Draws:
    """From `(draw, 1, entry)` packs of draws that are independent, or independent between `groups`."""
    count = len(packs[0])
    return Draws(
        packs, log_weights, model, broken, model.space.layout, groups or Groups(count, min(count, REPLICATES)), 1
    )


def as_packs(model: Model, points: PyTree) -> tuple[jax.Array, ...]:
    return tuple(pack.T[:, None] for pack in model.space.layout.pack(points))
