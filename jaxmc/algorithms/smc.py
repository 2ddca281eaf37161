"""Sequential Monte Carlo from the prior to the posterior, by adaptive tempering."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced
from jaxmc.algorithms.edges import exceeds_floats, find_start
from jaxmc.algorithms.islands import ISLANDS, are_balanced, islands_of, resample
from jaxmc.algorithms.missed_modes import Weighted, include_missed_modes
from jaxmc.constraints import Periodic
from jaxmc.convergence.monitor import Monitored
from jaxmc.core.derivatives import influence, stopped
from jaxmc.core.errors import happened, whole_number
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model, trace_density
from jaxmc.core.traced import as_args
from jaxmc.core.tree import PyTree, nan_where, pytree, take_chains, where
from jaxmc.distributions.law import Law
from jaxmc.independent.problem import COARSE, Problem, as_draws, as_packs
from jaxmc.independent.weighted import WeightedDraws
from jaxmc.kernels.adaptive import Warmup
from jaxmc.kernels.base import Kernel, Setting, check_kernel, continuous_leaves
from jaxmc.kernels.combinator import innermost
from jaxmc.kernels.faults import audit
from jaxmc.kernels.hmc import hmc
from jaxmc.kernels.reference import Reference
from jaxmc.random.noise import Noise, seed
from jaxmc.tuning.schedule import Phase

_MAX_STAGES, _MAX_MOVES, _TRIAL_MOVES = 1000, 200, 24
_KEPT = 0.6  # the effective share of the particles that each rise in temperature keeps
_MEMORY = 0.25  # the correlation with their resampled selves at which particles have moved enough

_IMBALANCED = (
    "A few islands of particles dominate it, or they missed a mode that is hard to weigh: raise num_particles, or try "
    "another kernel."
)
_BEYOND = (
    "The posterior has mass that floats cannot hold, too near a bound, zero or infinity: use a prior with less mass "
    "there, or write the model in the variable's logarithm or logit."
)
_OUT_OF_RANGE = (
    "The prior draws outside the range of constraints.periodic. Give that the range of the prior, such as "
    "periodic(-pi, pi) for a von Mises."
)
_PILED = (
    "The prior's draws pile up where floats end: give each such variable a leaf of its own with a constraint, or if "
    "other leaves are integers, write the model in its logarithm or logit."
)


@standard_numerics()
def smc(
    key: jax.Array,
    log_likelihood: Callable[..., Any],
    prior: Any,
    *,
    num_particles: int = 4096,
    kernel: Kernel = hmc(),
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
) -> WeightedDraws:
    """Carry draws from `prior` through prior * likelihood^b, b rising from 0 to 1 (Del Moral, Doucet and Jasra 2006).

    Each stage reweights, resamples, and moves by `kernel`, which is tuned as it goes, until the particles have
    forgotten their parents. They live on 16 islands that never exchange any, whose spread gives the error bars. A
    search then looks for modes that they missed. The result's `log_normalizer` is the log-evidence. If the prior
    has mass beyond what floats hold, as Gamma(0.001, 0.001) has, the particles start from a stand-in for it.

    >>> result = jaxmc.smc(key, lambda x: dist.Normal(x, 1.0).log_prob(2.0), dist.Normal(0.0, 1.0))
    >>> bool(abs(result.log_normalizer.value - dist.Normal(0.0, 2**0.5).log_prob(2.0)) < 0.1)
    True
    """
    given = args
    count, args, law = (
        whole_number("num_particles", num_particles, 4 * ISLANDS),
        as_args(args),
        Law.fixed(prior, "prior"),
    )
    space = make_space(law.layout.example(), constraints)
    trace_density(log_likelihood, law.layout.example(), args, "log_likelihood")
    continuous = continuous_leaves(check_kernel(kernel, "kernel"), space.layout.numbered())
    if not all(jnp.issubdtype(space.layout.dtypes[i], jnp.floating) for i in continuous):
        raise TypeError(
            "The prior gives integers, but the kernel moves continuously. Pass kernel= with enumeration or metropolis."
        )
    space, reference, piled = find_start(law, space, continuous, count)
    model = Model.of(lambda x, *args: law.log_prob_of_one(x) + log_likelihood(x, *args), space, args)
    kernel = kernel.bind(Setting.of(model, args, count, nested=True))
    (problem, kernel), key_bits = stopped((Problem(model, reference), kernel)), seed(key)
    outside = space.is_periodic and _leaves_range(problem, key_bits, count)
    if happened(outside):
        raise ValueError(_OUT_OF_RANGE)
    particles, result, broken, coarse, beyond = _run(problem, kernel, key_bits, count)
    if happened(coarse):
        raise ValueError(COARSE)
    if happened(broken):
        raise ValueError(
            f"SMC could not reach the posterior in {_MAX_STAGES} stages, or found no prior draw with a finite "
            "likelihood. Check the log-likelihood for NaN and +inf, and that the prior covers its support."
        )
    wrong = audit(problem.model, kernel, particles, key_bits)
    packs, log_weights, reliable = include_missed_modes(problem, particles, result, key_bits)
    rounded = as_draws(model, packs, log_weights, broken).rounded(model.density, (log_likelihood, prior), given)
    broken, reliable = broken | rounded | outside | wrong, reliable & ~(rounded | outside | wrong)
    source = as_draws(model, packs, log_weights, broken, islands_of(count))
    causes = {_BEYOND: beyond, _PILED: piled, _IMBALANCED: ~reliable}
    possible = [advice for advice, flag in causes.items() if is_traced(flag) or flag]
    advice = " Or: ".join(possible) if is_traced(reliable) else next(iter(possible), _IMBALANCED)
    return WeightedDraws(reliable & ~beyond & jnp.logical_not(piled), source, influence(model), advice)


@compiled(quick=True, static=(2,))
def _leaves_range(problem: Problem, key_bits: jax.Array, count: int) -> jax.Array:
    """Whether over 1% of the prior's draws lie outside the range of some periodic entry, and so would be cut off."""
    space, draws = problem.model.space, problem.law.draw(Noise.of(key_bits, count)["prior"])[0]
    pairs = zip(space.constraints, jax.tree.leaves(draws), strict=True)
    return jnp.stack([c.contains(x).mean(-1).min() < 0.99 for c, x in pairs if isinstance(c, Periodic)]).any()


@pytree
class _Stage:
    number: jax.Array
    beta: jax.Array
    kernel: Kernel
    particles: PyTree
    log_evidence: jax.Array  # of each island


@compiled(static=(3,))
def _run(problem: Problem, kernel: Kernel, key_bits: jax.Array, count: int) -> Any:
    noise, islands, space = Noise.of(key_bits, count), islands_of(count), problem.model.space
    continuous = continuous_leaves(kernel, space.layout.numbered())
    monitored = Monitored(space, continuous)

    def move(stage: _Stage) -> tuple[Kernel, PyTree]:
        """The first stage only tunes the kernel, on copies of the prior draws."""
        target, trial = (
            problem.model.target().towards(Reference(problem.law).heat(space, stage.beta)),
            stage.number == 0,
        )
        before = _standardized(monitored.rows(stage.particles, jnp.zeros(count))[:-1])

        def step(carry: Any) -> Any:
            turn, kernel, state, _ = carry
            now = noise["move"].at(stage.number).at(turn)
            moved, info = kernel.advance(now, target, state)
            if any(isinstance(part, Warmup) and part.stands_in for part in innermost(kernel)):  # so it only learns
                moved, _ = kernel.freeze().advance(now["frozen"], target, state)
            state = moved
            after = _standardized(monitored.rows(kernel.read(target, state), jnp.zeros(count))[:-1])
            memory = jnp.nan_to_num(jnp.mean(before * after, -1)).max()
            phase = Phase(turn + stage.number, jnp.array(False), jnp.array(True), jnp.arange(count))
            return turn + 1, kernel.update(info, phase), state, memory

        def going(carry: Any) -> jax.Array:
            return jnp.where(
                trial, carry[0] < _TRIAL_MOVES, (carry[0] < 3) | ((carry[3] > _MEMORY) & (carry[0] < _MAX_MOVES))
            )

        carry = jnp.int32(0), stage.kernel, stage.kernel.start(target, stage.particles), jnp.ones((), before.dtype)
        _, kernel, state, _ = jax.lax.while_loop(going, step, carry)
        return kernel, where(trial, stage.particles, kernel.read(target, state))

    def advance(carry: tuple[_Stage, jax.Array]) -> tuple[_Stage, jax.Array]:
        stage = carry[0]
        kernel, particles = move(stage)
        log_likelihood = problem.log_ratio(particles)[0]
        rise = _next_rise(log_likelihood, 1 - stage.beta)
        log_mean, parents = resample(
            noise["resample"].at(stage.number),
            islands,
            jnp.where(log_likelihood > -jnp.inf, rise * log_likelihood, -jnp.inf),
        )
        beta = jnp.where(rise >= 1 - stage.beta, 1, stage.beta + rise)
        new = _Stage(stage.number + 1, beta, kernel, take_chains(particles, parents), stage.log_evidence + log_mean)
        return new, stage.beta >= 1

    particles, sound = problem.law.draw(noise["prior"])
    dtype = jax.eval_shape(problem.log_ratio, particles)[0].dtype
    first = _Stage(jnp.int32(0), jnp.zeros((), dtype), kernel.begin_tuning(count), particles, jnp.zeros(ISLANDS, dtype))

    def going(carry: tuple[_Stage, jax.Array]) -> jax.Array:
        return ~carry[1] & (carry[0].number < _MAX_STAGES) & jnp.isfinite(carry[0].log_evidence.max())

    last, done = jax.lax.while_loop(going, advance, (first, jnp.array(False)))
    coarse = problem.coarse(last.particles, last.log_evidence[islands.members])
    broken = ~done | coarse | ~sound.all() | ~jnp.isfinite(last.log_evidence.max())
    reliable = ~broken & are_balanced(last.log_evidence[islands.members])
    results = as_packs(problem.model, last.particles), last.log_evidence[islands.members][:, None]
    beyond = exceeds_floats(problem, last.particles, continuous)
    return last.particles, Weighted(*nan_where(broken, results), reliable), broken, coarse, beyond


def _standardized(rows: jax.Array) -> jax.Array:
    return (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True)


def _next_rise(log_likelihood: jax.Array, room: jax.Array) -> jax.Array:
    """By bisection on its logarithm."""
    offsets = log_likelihood - log_likelihood.max()
    wanted = _KEPT * jnp.sum(offsets > -jnp.inf)

    def gentle(log_rise: jax.Array) -> jax.Array:
        weights = jnp.exp(jnp.exp(log_rise) * offsets)
        return weights.sum() ** 2 >= wanted * jnp.sum(weights**2)

    def halve(turn: jax.Array, low: jax.Array) -> jax.Array:
        middle = low + (40 * 0.5**turn).astype(low.dtype)
        return jnp.where(gentle(middle), middle, low)

    return jnp.minimum(jnp.exp(jax.lax.fori_loop(0, 14, halve, jnp.full_like(room, math.log(1e-34)))), room)
