"""Burn-in: rounds of doubling length, until one passes the checks that the draws will have to pass."""

from typing import Any

import numpy as np

from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import BurnInEnd, Past
from jaxmc.convergence.findings import Finding, Findings
from jaxmc.core.tree import namespace, pytree
from jaxmc.mcmc.driver import Driver
from jaxmc.mcmc.job import Plan
from jaxmc.mcmc.loop import BURN_IN, Chains, Segment
from jaxmc.mcmc.verdict import judge

_MAX_EVALUATIONS, _MIN_CAP = 2**15, 256  # the default cap: evaluations by each chain, but no fewer than so many steps
# Burn-in has stalled if a round four times as long left this share of the disagreement. Chains that are merely slow
# leave a quarter to a half. The round must be long enough for a crossing between modes to show, if one can happen at a
# useful rate: so many steps of all chains together, and so many of each.
_STALLED, _PATIENCE, _MIN_PATIENCE = 0.9, 2**17, 64


@pytree
class BurnIn:
    """The round under way. Once `over`, the segment's origin is the length of the whole burn-in."""

    segment: Segment
    over: Any
    capped: Finding
    stalled: Any
    disagreements: Any  # of the last two rounds, the older first


def burn_in(
    driver: Driver, chains: Chains, tuned: Any, num_warmup: int | None, max_warmup: int | None
) -> tuple[Chains, Past, Findings]:
    """The chains after burn-in, the length of the warm-up, and what it has to report, after `tuned` steps."""
    plan = driver.job.plan
    exact, limit = (None if steps is None else steps - tuned for steps in (num_warmup, max_warmup))

    def one_round(chains: Chains, burn: BurnIn) -> tuple[Chains, BurnIn]:
        chains = driver.discard(chains, burn)
        verdict, _ = judge(driver.job, driver.kernel, chains, burn.segment, Past(tuned + burn.segment.origin, 0))
        xp, spent, length = (
            namespace(burn, verdict, limit),
            burn.segment.origin + burn.segment.length,
            2 * burn.segment.length,
        )
        cap = xp.maximum(_MAX_EVALUATIONS / verdict.cost, _MIN_CAP).astype(np.int32) if limit is None else limit
        again = verdict.unsettled & ~verdict.hopeless & (exact is None)
        patient = burn.segment.length < max(_PATIENCE // plan.padded_chains, _MIN_PATIENCE)
        stalled = again & ~patient & (limit is None) & (verdict.disagreement > _STALLED * burn.disagreements[0])
        over = ~again | stalled | (spent + length > cap)
        latest = xp.where(verdict.disagreement > 0, verdict.disagreement, xp.inf)
        recent = xp.stack([burn.disagreements[1], latest]).astype(np.float32)
        return chains, BurnIn(
            _round(plan, spent, length), over, Finding.of(again & over, spent, verdict.row), stalled, recent
        )

    fresh = Finding.of(False), np.False_, np.full(2, np.inf, np.float32)
    if exact is not None:
        first = BurnIn(Segment.of(BURN_IN, 0, 0, 1, exact, 1), exact == 0, *fresh)
    else:
        length = 4 if plan.num_groups else 64  # split R-hat needs longer chains than nested R-hat does
        segment = _round(plan, 0, length if limit is None else namespace(limit).minimum(length, limit))
        first = BurnIn(segment, np.False_, *fresh)
    chains, burn = driver.burn_in(one_round, chains, first)
    steps = tuned + burn.segment.origin
    past = Past(steps, burn.segment.length // 2 * (~burn.capped.found & (exact is None)))
    return chains, past, CHECKS.run(BurnInEnd(burn.capped.found, steps, burn.capped.row, burn.stalled))


def _round(plan: Plan, origin: Any, length: Any) -> Segment:
    """A long round is seen more often, or a chain that is by chance in the same mode each time would pass for stuck."""
    xp = namespace(length)
    draws = xp.minimum(length, xp.clip(length // 8, 16, 256) if plan.num_groups else 256)
    return Segment.of(BURN_IN, origin, 0, draws, length // draws, 1)
