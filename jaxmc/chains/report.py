"""The health report behind `converged`: each finding as data, and as a sentence that says what to do."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.tree import namespace, pytree

_MODES = (
    "If the target has separated modes, use jaxmc.parallel_tempering(kernel) or jaxmc.smc. If it mixes slowly, "
    "reparametrise, or raise num_warmup. If it is improper, give every leaf a prior."
)
_FUNNEL = "Reparametrise: write a hierarchy non-centred, and declare bounds with constraints=."

PROBLEMS = {
    "broken": (
        "The run is void: a chain could not start, or a conditional was invalid or wrong. Call sample outside jit for "
        "the cause."
    ),
    "not_finite": "{where} is not finite in some draws. Check the log-density, and what is recorded.",
    "precision": (
        "The log-density is about {value:.2g}, where its float type has too little precision for an accept test. "
        "Subtract a constant inside each term, or use float64 (jax_enable_x64)."
    ),
    "resolution": (
        "{where} varies by only a few steps of its float type's precision. Subtract its centre, or use float64."
    ),
    "edge": (
        "{where} reached the limit of its float type in {value:.0f} chains. The density may be improper or ignore that "
        "leaf: give it a prior. If its mass really is that close to a bound, use float64."
    ),
    "infinite": (
        "The log-density was +inf at {value:.2%} of proposals. It overflows, or is improper: compute it in log space."
    ),
    "divergences": (
        "{value:.2%} of trajectories diverged, so regions of high curvature are being missed. From mala, try hmc. "
    )
    + _FUNNEL,
    "curvature": "{value:.2%} of trajectories diverged even at quarter steps, so a narrow region is being missed. "
    + _FUNNEL,
    "step_size": "The step size collapsed, so trajectories end before they get anywhere. " + _FUNNEL,
    "stuck": (
        "{value:.0f} chains are stuck: they accepted no move. Check their starts, and let a warm-up tune the kernel, "
        "or widen the proposal's tails."
    ),
    "constant": (
        "Some entry of {where} has one value in every chain: it never moved. Check that the proposal changes it, and "
        "is accepted."
    ),
    "groups": "Groups of chains disagree on {where}: nested R-hat is {value:.3f}. " + _MODES,
    "chains": "Chains disagree on {where}: split R-hat is {value:.3f}. Raise num_draws or thin. " + _MODES,
    "too_short": (
        "Chains that share no start need 20 draws to be judged, so R-hat is NaN. Raise num_draws, or use 64 chains or "
        "more with a warm-up."
    ),
    "new_args": "The target has changed, and it takes 20 draws to see whether the chains have followed it.",
    "drift": (
        "The chains are still drifting: {where} moved by {value:.2g} standard deviations. Raise num_warmup, and check "
        "that the density is proper."
    ),
    "tails": (
        "{value:.1%} of the draws lie far out in a heavy tail of {where}, where chains linger. Sample a transform of "
        "it with lighter tails."
    ),
    "discarded": (
        "The warm-up discarded chains from a region that may hold mass (log-mass {value:+.1f} against what was kept). "
        "Use jaxmc.parallel_tempering(kernel) or jaxmc.smc."
    ),
    "round_trips": (
        "Tempering makes too few round trips: {value:.0%} of the draws have never been at the hottest rung, so modes "
        "may have the wrong weights. Raise num_rungs, allow a longer warm-up, or give prior=."
    ),
    "burn_in": "Burn-in reached its cap of {value:.0f} steps before the chains agreed on {where}. " + _MODES,
}

NOTES = {
    "nan": (
        "{value:.0f} proposals had a NaN log-density, and were rejected. Declaring the support with constraints= "
        "avoids them."
    ),
    "wall": "{value:.0f} trajectories left the support or overflowed, and were rejected.",
    "divergent": "{value:.0f} trajectories diverged, and were rejected.",
    "trips": "Tempering made {value:.2g} round trips in each chain.",
    "replaced": "The warm-up replaced {value:.0f} lost pilot chains.",
}


@pytree
class Finding:
    found: jax.Array
    value: jax.Array
    row: jax.Array

    @staticmethod
    def of(found: Any, value: Any = 0, row: Any = 0) -> "Finding":
        xp = namespace(found, value, row)
        value = xp.where(found, value, xp.nan_to_num(value))  # a sound run holds no NaN for `jax.debug_nans` to find
        return Finding(xp.asarray(found, bool), xp.asarray(value, "float32"), xp.asarray(row, "int32"))


Findings = dict[str, Finding]


def any_found(findings: Findings, names: Any = PROBLEMS) -> jax.Array:
    return namespace(findings).array([finding.found for name, finding in findings.items() if name in names], bool).any()


def sentences(findings: Findings, table: dict[str, str], label: Callable[[str, int], str]) -> dict[str, str]:
    """What was found of `table`. `label(name, row)` says where."""
    found = {name: findings[name] for name in table if name in findings and findings[name].found}
    texts = {name: table[name].format(value=float(f.value), where=label(name, int(f.row))) for name, f in found.items()}
    return {name: text[0].upper() + text[1:] for name, text in texts.items()}
