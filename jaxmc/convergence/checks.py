"""Every check behind `run.converged`, each beside the message that says what to do about it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.convergence import statistics
from jaxmc.convergence.evidence import (
    BurnInEnd,
    Events,
    Ladder,
    LastDraw,
    Mirrored,
    Mixing,
    Resumption,
    Returns,
    Shifted,
    Tuning,
    Yield,
)
from jaxmc.convergence.findings import Checks, Finding, Kind
from jaxmc.core.layout import stack_rows
from jaxmc.core.space import Space
from jaxmc.core.tree import all_per_chain, count_chains, either, is_float, namespace
from jaxmc.tuning.modes import MAX_MODES

CHECKS = Checks()
check = CHECKS.add

_LABELS = (
    "If labels can switch, as a mixture's do, declare constraints.ordered, or use record= to keep what they share."
)
_MODES = (
    "If the target has separated modes, use {for_modes}. "
    f"{_LABELS} If it mixes slowly, reparametrise, or raise num_warmup. "
    "If it is improper, give every leaf a prior, and declare angles by constraints.periodic."
)
_WEIGHT_ERROR = 0.025  # the most that the standard error of a mode's weight may be, going by the jumps into it
# The most that a tail's crossing time may exceed the chains' age. A Gaussian's is about 50 autocorrelation times. In
# trials, necks and bananas that were cut short had 17 to 1,000, and targets that came out right under 8.
MAX_LAG = 14


@check(
    Events,
    "The run is void: a chain could not start, or a conditional was invalid or wrong. Call sample outside jit for the "
    "cause.",
    Kind.HOPELESS,
)
def broken(events: Events) -> Finding:
    """`sample` adds what it finds at the starts, and by auditing the kernel."""
    return Finding.of(events.total("invalid") > 0)


# Floating point


@check(Mixing, "{where} is not finite in some draws. Check the log-density, and what is recorded.", Kind.HOPELESS)
def not_finite(mixing: Mixing) -> Finding:
    xp = namespace(mixing.monitor)
    finite = xp.isfinite(mixing.variances.offsets[..., 0]).all(0)  # which is measured from the mean of all chains
    return Finding.of(~finite.all(), row=xp.argmin(finite))


@check(
    LastDraw,
    "The log-density is about {value:.2g}, where its float type has too little precision for an accept test. Subtract "
    "a constant inside each term, or use float64 (jax_enable_x64).",
)
def precision(last: LastDraw) -> Finding | None:
    if last.logdensity is None:
        return None
    size = jnp.abs(last.logdensity).mean()
    return Finding.of(size * jnp.finfo(last.logdensity.dtype).eps > 0.125, size)


@check(
    LastDraw,
    "{where} varies by only a few steps of its float type's precision, everywhere or in the neck of a hierarchy. "
    "Subtract its centre, or use float64 (jax_enable_x64).",
    counts="coordinate",
)
def resolution(last: LastDraw) -> Finding | None:
    if not last.continuous or count_chains(last.value) < 16:
        return None
    space, free = last.free
    spread = jnp.abs(free - free[:, :1]).mean(-1)
    coarse = (spread > 0) & (spread < 2 * jnp.finfo(space.dtype).eps * jnp.abs(free[:, 0]))
    if last.headroom is not None:  # so many chains near the end of a neck that much mass may lie beyond it
        coarse |= (last.headroom < 8).mean(-1) > 0.03
    return Finding.of(coarse.any(), row=coarse.argmax())


@check(
    LastDraw,
    "{where} reached the limit of its float type in {value:.0f} chains. The density may be improper or ignore that "
    "leaf: give it a prior. If its mass really is that close to a bound, use float64.",
    Kind.HOPELESS,
    counts="coordinate",
)
def edge(last: LastDraw) -> Finding | None:
    if not last.continuous:
        return None
    space, free = last.free
    beyond = ~(jnp.abs(free) < jnp.finfo(space.dtype).max ** 0.4)
    if any(constraint is not None for constraint in space.constraints):
        beyond |= _near_bound(space, free)
    count = beyond.sum(-1)
    return Finding.of(count.max() > 0.003 * free.shape[-1], count.max(), count.argmax())


@check(
    Shifted,
    "{where} has drifted off, to about {value:.1g}, where its floats lose their precision. If it holds angles, or "
    "places in a periodic box, declare it by constraints.periodic(low, high). If not, give it a prior, or use float64.",
    counts="leaf",
)
def unwrapped(shifted: Shifted) -> Finding:
    """Chains that are far apart have drifted if the last digits matter, or if the log-density changes no more over a
    long way than over a short one, as a periodic one does. Even a Cauchy's goes on falling.
    """
    heights = shifted.heights
    rounding = 8 * jnp.finfo(heights.dtype).eps * jnp.abs(heights[0]).mean()
    digits, near, far = jnp.sort(jnp.abs(heights[1:] - heights[0]), -1)[:, heights.shape[1] // 2] - rounding
    found = ((digits > 0.05) & (digits < jnp.inf)) | ((near > 0.02) & (far < 2 * near))
    return Finding.of(found, shifted.spread, shifted.leaf)


def _near_bound(space: Space, free: jax.Array) -> jax.Array:
    """The coordinates of leaves that three more units either way would round out of their constraint."""
    units = [
        np.full((*free_shape, 1), 1 if constraint is None else constraint.outward(shape), free.dtype)
        for constraint, shape, free_shape in zip(space.constraints, space.layout.shapes, space.free_shapes, strict=True)
    ]
    shifted = [jax.tree.leaves(space.constrain(free + shift * stack_rows(units))[0]) for shift in (-3, 3)]
    rows = []
    for i, (constraint, shape) in enumerate(zip(space.constraints, space.free_shapes, strict=True)):
        inside = jnp.ones((*shape, free.shape[-1]), bool)
        if constraint is not None:
            for leaves in shifted:
                held = constraint.contains(leaves[i])
                inside &= held if constraint.elementwise else all_per_chain(held)
        rows.append(~inside.reshape(-1, free.shape[-1]))
    return jnp.concatenate(rows)


@check(
    Events,
    "The log-density was +inf at {value:.2%} of proposals. It overflows, or is improper: compute it in log space.",
)
def infinite(events: Events) -> Finding:
    """A few are allowed for among trajectories that have blown up, which end at absurd values."""
    limit = 1e-4 + namespace(events.counts).minimum(events.rate("divergent") / 4, 1e-3)
    return Finding.of(events.rate("infinite") > limit, events.rate("infinite"))


# Hamiltonian trajectories


@check(
    Events,
    "{value:.2%} of trajectories diverged, mostly in one part of the range of {where}, so regions of high curvature "
    "are being missed. {remedy}",
)
def divergences(events: Events) -> Finding | None:
    """Divergences at the full step are mostly harmless where shorter steps are taken too: other checks judge those."""
    if "divergent" not in events.by_chain:
        return None
    limit = namespace(events.counts).where(events.total("_quartered") + events.total("_shortened") > 0, 0.2, 1e-3)
    found = events.rate("divergent") > limit
    return Finding.of(found, events.rate("divergent"), events.blame(found, events.by_chain["divergent"]))


@check(
    Events,
    "{value:.0%} of trajectories fail where the density is highest, at one end of the range of {where}. That is the "
    "neck of a funnel, and the chains do not reach its end. {remedy}",
)
def neck(events: Events) -> Finding | None:
    """A steep tail makes large energy errors from anywhere. A neck makes them from points of high log-density.

    In trials, unexplored necks made them 13 to 300 times as often there as elsewhere, and sound targets under 8.
    """
    if (counts := events.by_chain.get("_rough_when_high")) is None:
        return None
    count, high = counts.sum(), events.total("_high")
    elsewhere = (events.total("_rough") - count) / (events.transitions - high + 1)
    found = count > 10 + high * namespace(counts).maximum(8 * elsewhere, 0.02)
    return Finding.of(found, count / (high + 1), events.blame(found, counts))


@check(
    Events,
    "{value:.2%} of trajectories diverged even at quarter steps, so a narrow region of {where} is being missed. "
    "{remedy}",
)
def curvature(events: Events) -> Finding | None:
    """Any chain may make a large energy error in passing. Errors that cluster in the same chains come from a region
    which is hard to leave, and so to enter.
    """
    if (failures := events.by_chain.get("_rough_when_quartered")) is None:
        return None
    rate = failures.sum() / namespace(failures).maximum(events.total("_quartered"), 2000)
    clustered = (failures.var() > 1.3 * failures.mean()) | (len(failures) < 256)
    found = (rate > 0.03) | ((rate > 1e-3) & clustered)
    return Finding.of(found, rate, events.blame(found, failures))


@check(Events, "The step size collapsed, so trajectories end before they get anywhere. {remedy}")
def step_size(events: Events) -> Finding:
    return Finding.of(events.rate("_truncated") > 0.5)


# Chains that do not move


@check(
    Events, "{value:.0f} chains are stuck: they accepted no move, and differ most from the rest in {where}. {remedy}"
)
def stuck(events: Events) -> Finding:
    """A chain is stuck if it accepted nothing where the others' rate promised plenty, or if nothing ever moved.

    Where even the shortest steps are blocked, a few may be in the very tip of a corner, which holds that much mass.
    """
    counts, chains, xp = events.counts, events.num_chains, namespace(events.counts)
    flags = (counts.accepted.sum() == 0) & (events.transitions >= 200) & xp.ones(chains, bool)
    for _, part in counts.innermost():
        flags |= (part.accepted == 0) & (part.accepted.mean() >= 20)
    found = flags.sum() > chains / xp.where(events.walled, 256, 2048)
    return Finding.of(found, flags.sum(), events.blame(found, flags))


@check(
    LastDraw,
    "Some entry of {where} has one value in every chain: it never moved. {remedy}",
    counts="leaf",
)
def constant(last: LastDraw) -> Finding | None:
    leaves, constraints, chains = jax.tree.leaves(last.value), last.space.constraints, count_chains(last.value)
    moving = [i for i in last.rejecting if is_float(leaves[i]) and getattr(constraints[i], "elementwise", True)]
    if not moving or chains == 1:
        return None
    rows = stack_rows([leaves[i] for i in moving])
    same, owners = jnp.all(rows == rows[:, :1], -1), np.repeat(moving, [leaves[i].size // chains for i in moving])
    return Finding.of(same.any(), row=jnp.asarray(owners)[same.argmax()])


@check(
    Events,
    "No chain ever left its start, and nothing shows that no other state is possible. Update variables that "
    "constrain each other in one block, propose other moves, or give init as a function of a key.",
)
def frozen(events: Events) -> Finding | None:
    if events.alike is None:
        return None
    return Finding.of(events.alike & (events.mixing.variances.variance == 0).all())


@check(
    Returns,
    "The chains are periodic: {where} comes back to a value only at multiples of {value:.0f} steps, so they never "
    "forget their start. Let the move sometimes change nothing, and check that it can reach every state.",
    counts="leaf",
)
def periodic(returns: Returns) -> Finding:
    """Returns must keep to the beat. A kernel that seldom rejects does so for a while, so then they must also last."""
    counts, periods = returns.counts, np.arange(2, len(returns.counts) // 2 + 1)
    lags = np.arange(1, len(counts) + 1)
    off_beat = jnp.sum((lags % periods[:, None] != 0)[..., None] * counts, 1)
    telling = jnp.where(returns.always_accepted, counts.sum(0), counts[len(counts) // 2 :].sum(0))
    period = jnp.max(jnp.where((off_beat == 0) & (telling >= 16), periods[:, None], 0), 0)
    return Finding.of(period.max() > 0, period.max(), jnp.asarray(returns.leaves)[period.argmax()])


# Agreement between chains, and over time


def _worst(excess: jax.Array, value: Any) -> Finding:
    """Of a statistic's `excess` over its limit in each score and row. `value(series)` is what to report."""
    series = namespace(excess).argmax(excess)
    return Finding.of(excess.max() > 1, value(series), series % excess.shape[1])


@check(Mixing, "Groups of chains disagree on {where}: nested R-hat is {value:.3f}. " + _MODES, Kind.UNSETTLED)
def groups(mixing: Mixing) -> Finding | None:
    if (shared := mixing.shared_starts) is None:
        return None
    excess = statistics.between_groups(mixing.variances, shared)
    return _worst(excess, lambda series: statistics.nested_rhat(mixing.variances, shared, series))


@check(
    Mixing,
    "Chains disagree on {where}: split R-hat is {value:.3f}. Raise num_draws or thin. " + _MODES,
    Kind.UNSETTLED,
)
def chains(mixing: Mixing) -> Finding | None:
    if mixing.shared_starts is not None:
        return None
    excess, rhat = statistics.between_halves(mixing.variances)
    excess = namespace(excess).where(mixing.monitor.counts.sum() < statistics.MIN_SPLIT_DRAWS, 0, excess)
    return _worst(excess, lambda series: rhat.ravel()[series])


@check(
    Mixing,
    "Chains that share no start need 20 draws to be judged, so R-hat is NaN. Raise num_draws, or use 64 chains or more "
    "with a warm-up.",
)
def too_short(mixing: Mixing) -> Finding | None:
    if mixing.shared_starts is not None:
        return None
    return Finding.of(mixing.monitor.counts.sum() < statistics.MIN_SPLIT_DRAWS)


@check(
    Yield,
    "The least bulk ESS is {value:.0f}, short of min_ess. Under jit or vmap no more draws can be made, so raise "
    "num_draws. A direct call stops if the chains do not mix, or if more draws would not fit in memory: use thin=.",
)
def min_ess(draws: Yield) -> Finding:
    return Finding.of(draws.ess < draws.wanted, draws.ess)


@check(Resumption, "The target has changed, and it takes 20 draws to see whether the chains have followed it.")
def new_args(resumption: Resumption) -> Finding:
    return Finding.of(resumption.changed & (resumption.num_draws < statistics.MIN_SPLIT_DRAWS))


@check(
    Mixing,
    "The chains are still drifting: {where} moved by {value:.2g} standard deviations. Raise num_warmup, and check that "
    "the density is proper.",
    Kind.UNSETTLED,
)
def drift(mixing: Mixing) -> Finding:
    excess, size = statistics.drift(mixing.variances, mixing.independent)
    return _worst(excess, lambda series: size.ravel()[series])


@check(
    Mixing,
    "{value:.1%} of the draws lie far out in a heavy tail of {where}, where chains linger. Sample a transform of it "
    "with lighter tails.",
)
def tails(mixing: Mixing) -> Finding | None:
    """A funnel's latents have heavy tails, which chains that move them in standard units get through."""
    if mixing.floating is None:
        return None
    far = statistics.lingering(mixing.monitor) * (mixing.floating & ~mixing.latent)
    return Finding.of(far.max() > 0.003, far.max(), far.argmax())


@check(
    Events,
    "The chains that are furthest out in {where} hardly move, so that tail is not explored. Raise num_warmup. {remedy}",
    Kind.UNSETTLED,
)
def slow_tail(events: Events) -> Finding | None:
    """Where a tail is slower than the run is long, the chains' reach is set by their age, and not by the target.

    The tail is 1 chain in 128. Between walls it is 1 in 16, since the slow tip of a corner reaches no further.
    """
    mixing, xp = events.mixing, namespace(events.counts)
    if mixing.floating is None or events.num_chains < 64:
        return None
    times = either(events.walled, lambda walled: statistics.crossing_time(mixing.variances, 16 if walled else 128))
    # A longer round of burn-in has seen what this segment could only extrapolate.
    telling = (mixing.monitor.counts.sum() >= 4) & (events.past.watched < events.steps)
    lag = xp.where(mixing.floating & telling, times / (events.past.age / events.steps + 1), 0)
    limit = xp.where(events.burning_in, MAX_LAG / 2, MAX_LAG)  # so that the draws do not fail by a hair
    return Finding.of(lag.max() > limit, lag.max(), lag.argmax())


# The warm-up, and modes


@check(
    Tuning,
    "The warm-up discarded chains from a region that may hold mass (log-mass {value:+.1f} against what was kept). Use "
    "jaxmc.parallel_tempering(kernel) or jaxmc.smc.",
)
def discarded(tuning: Tuning) -> Finding | None:
    return None if tuning.log_mass_lead is None else Finding.of(tuning.log_mass_lead > -5, tuning.log_mass_lead)


@check(
    Tuning,
    "The chains left init for a region with far less mass (log-mass {value:+.1f} against it). Check that the kernel "
    "suits the target's scale there, or use jaxmc.hmc().",
)
def below_start(tuning: Tuning) -> Finding | None:
    """A region's log-mass is its mean log-density plus its entropy, and no law has more entropy than a normal."""
    if (pilots := tuning.pilots) is None:
        return None
    x = pilots.coordinates
    entropy = jnp.log(jnp.maximum(x.std(-1), jnp.finfo(x.dtype).eps * jnp.abs(x[:, 0]))).sum() + 1.42 * len(x)
    lead = pilots.logdensity.max() + entropy - tuning.start_mass
    return Finding.of(lead < -10, lead)


@check(
    Mirrored,
    "The chains keep to one end of the interval of {where}, but about {value:.0%} of the mass or more is at the other. "
    "If the two ends are one point, as an angle's are, declare it by constraints.periodic(low, high). Otherwise use "
    "{for_modes}.",
    counts="leaf",
)
def seam(mirrored: Mirrored) -> Finding:
    """Reflection is a symmetric move, so the share of draws for which it would be accepted is at most that of the mass
    which it leads to. A count of 12 is missed by chance once in 160,000 times.
    """
    chance = jnp.exp(jnp.minimum(jnp.nan_to_num(mirrored.log_ratios, nan=-jnp.inf), 0))
    flow, seen = jnp.where(mirrored.usual, chance, 0).mean(-1), 1 - mirrored.usual.mean(-1, dtype=chance.dtype)
    worst = jnp.argmax(flow - 3 * seen)
    found = (flow - 3 * seen)[worst] * mirrored.effective > 12
    return Finding.of(found, flow[worst] / (1 + flow[worst]), mirrored.leaves[worst])


@check(
    Tuning,
    f"The warm-up found more than {MAX_MODES} modes, and the chains visit only that many. {_LABELS} "
    "Otherwise use jaxmc.parallel_tempering(kernel) or jaxmc.smc.",
    Kind.OTHER,
)
def many_modes(tuning: Tuning) -> Finding | None:
    return None if tuning.too_many_modes is None else Finding.of(tuning.too_many_modes)


@check(
    Events,
    "The chains jumped into one of the modes only {value:.0f} times, too few to back its weight. Raise num_draws, or "
    f"use jaxmc.parallel_tempering(kernel) or jaxmc.smc. {_LABELS}",
)
def jumps(events: Events) -> Finding | None:
    """After n visits to a mode of weight w, the variance of its share of the time is at most 2 (w (1 - w))^2 / n."""
    if events.mode_weights is None:
        return None
    xp, entries = namespace(events.counts), events.by_chain["_entered"].sum(-1)
    seen = events.by_chain["_in_mode"].sum(-1) / events.transitions
    spread = xp.maximum(*(w * (1 - w) for w in (seen, events.mode_weights)))
    excess = 2 * (spread / _WEIGHT_ERROR) ** 2 / (entries + 0.5)
    return Finding.of(excess.max() > 1, entries[excess.argmax()])


@check(
    Events,
    "Tempering makes too few round trips: {value:.0%} of the draws have never been at the hottest rung, so modes may "
    "have the wrong weights. Raise num_rungs, allow a longer warm-up, or give prior=.",
    Kind.UNSETTLED,
)
def round_trips(events: Events) -> Finding:
    return Finding.of(events.rate("_never_hot") > 0.02, events.rate("_never_hot"))


def _unsettled_rungs(mixing: Mixing) -> Finding:
    """Its value is the R-hat of chains that disagree, and otherwise 1."""
    xp, apart, row = namespace(mixing.monitor), groups(mixing) or chains(mixing), 0
    findings = drift(mixing), apart, not_finite(mixing)
    for finding in findings:
        row = xp.where(finding.found, finding.row, row)
    return Finding.of(
        xp.stack([finding.found for finding in findings]).any(), xp.where(apart.found, apart.value, 1), row
    )


@check(
    Ladder,
    "The ladder has not converged: chains drift or disagree on {where}. If the hottest rung cannot cross between "
    "modes, add smaller betas, and if swaps are rare, put them closer. If it is improper, drop it, or give prior=. "
    "Otherwise raise num_warmup, or num_draws.",
    Kind.UNSETTLED,
    counts="rung",
)
def rungs(ladder: Ladder) -> Finding | None:
    return _unsettled_rungs(ladder.mixing) if ladder.rungs_matter else None


@check(
    Events,
    "A hot rung had no valid draw: the power of a conditional is improper at that beta. Drop the smallest betas, or "
    "give prior=.",
    Kind.HOPELESS,
)
def improper_rung(events: Events) -> Finding | None:
    return Finding.of(events.total("_hot_invalid") > 0) if "_hot_invalid" in events.by_chain else None


@check(BurnInEnd, "Burn-in reached its cap of {value:.0f} steps before the chains agreed on {where}. " + _MODES)
def burn_in(end: BurnInEnd) -> Finding:
    return Finding.of(end.capped & ~end.stalled, end.steps, end.row)


@check(
    BurnInEnd,
    "Burn-in ended after {value:.0f} steps, since more had stopped helping: the chains stay apart in {where}, as they "
    "do in separated modes. Give max_warmup to go on regardless. " + _MODES,
)
def stalled(end: BurnInEnd) -> Finding:
    return Finding.of(end.stalled, end.steps, end.row)


# Notes, which fail nothing


@check(
    Events,
    "{value:.0f} proposals had a NaN log-density, and were rejected. Declaring the support with constraints= avoids "
    "them.",
    Kind.NOTE,
)
def nan(events: Events) -> Finding:
    return Finding.of(events.total("nan") > 0, events.total("nan"))


@check(Events, "{value:.0f} trajectories left the support or overflowed, and were rejected.", Kind.NOTE)
def wall(events: Events) -> Finding:
    return Finding.of(events.total("_wall") > 0, events.total("_wall"))


@check(Events, "{value:.0f} trajectories diverged, and were rejected.", Kind.NOTE)
def divergent(events: Events) -> Finding:
    return Finding.of(events.total("divergent") > 0, events.total("divergent"))


@check(Events, "Tempering made {value:.2g} round trips in each chain.", Kind.NOTE)
def trips(events: Events) -> Finding:
    return Finding.of("_round_trip" in events.by_chain, events.total("_round_trip") / events.num_chains)


@check(Ladder, "Chains drift or disagree on {where}, so run.rungs is unreliable.", Kind.NOTE, counts="rung")
def hot_rungs(ladder: Ladder) -> Finding | None:
    return None if ladder.rungs_matter else _unsettled_rungs(ladder.mixing)


@check(Events, "Too few jumps back the modes' weights: ignore them. What is recorded is judged by itself.", Kind.NOTE)
def unweighed(events: Events) -> None:
    """The verdict puts what `jumps` found here, if only what is recorded matters."""


@check(Tuning, "The warm-up replaced {value:.0f} lost pilot chains.", Kind.NOTE)
def replaced(tuning: Tuning) -> Finding:
    return Finding.of(tuning.replaced > 0, tuning.replaced)
