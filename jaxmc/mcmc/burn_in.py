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


@pytree
class BurnIn:
    """The round under way. Once `over`, the segment's origin is the length of the whole burn-in."""

    segment: Segment
    over: Any
    capped: Finding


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
        over = ~again | (spent + length > cap)
        return chains, BurnIn(_round(plan, spent, length), over, Finding.of(again & over, spent, verdict.row))

    if exact is not None:
        first = BurnIn(Segment.of(BURN_IN, 0, 0, 1, exact, 1), exact == 0, Finding.of(False))
    else:
        length = 4 if plan.num_groups else 64  # split R-hat needs longer chains than nested R-hat does
        segment = _round(plan, 0, length if limit is None else namespace(limit).minimum(length, limit))
        first = BurnIn(segment, np.False_, Finding.of(False))
    chains, burn = driver.burn_in(one_round, chains, first)
    steps = tuned + burn.segment.origin
    past = Past(steps, burn.segment.length // 2 * (~burn.capped.found & (exact is None)))
    return chains, past, CHECKS.run(BurnInEnd(burn.capped.found, steps, burn.capped.row))


def _round(plan: Plan, origin: Any, length: Any) -> Segment:
    draws = namespace(length).minimum(length, 16 if plan.num_groups else 256)
    return Segment.of(BURN_IN, origin, 0, draws, length // draws, 1)
