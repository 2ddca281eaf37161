"""When burn-in ends: rounds of doubling length, until one passes the tests that the draws will have to pass."""

from typing import Any

import numpy as np

from jaxmc.chains.job import Plan
from jaxmc.chains.report import Finding
from jaxmc.chains.stretch import BURN_IN, Clock
from jaxmc.chains.verdict import Verdict
from jaxmc.core.tree import namespace, pytree

WORK = 2**15  # the default cap, in evaluations of the log-density by each chain


@pytree
class BurnIn:
    """The round under way. Once `over`, the clock's origin is the length of the whole burn-in."""

    clock: Clock
    over: Any
    capped: Finding

    @staticmethod
    def start(plan: Plan, exact: Any, limit: Any) -> "BurnIn":
        """Of `exact` steps if that is given, and otherwise of at most `limit`, or if that is None of `WORK`."""
        nothing = Finding(np.False_, np.float32(0), np.int32(0))
        if exact is not None:
            return BurnIn(Clock.of(BURN_IN, 0, 0, 1, exact, 1), exact == 0, nothing)
        xp = namespace(limit)
        length = 4 if plan.starts else 64
        return BurnIn(_round(plan, 0, length if limit is None else xp.minimum(length, limit), xp), np.False_, nothing)

    def after(self, plan: Plan, verdict: Verdict, exact: Any, limit: Any) -> "BurnIn":
        xp = namespace(self, verdict, limit)
        spent, length = self.clock.origin + self.clock.length, 2 * self.clock.length
        if limit is None:
            limit = xp.maximum(WORK / verdict.cost, 256).astype(np.int32)
        again = verdict.unsettled & ~verdict.hopeless & (exact is None)
        over = ~again | (spent + length > limit)
        capped = Finding(again & over, spent.astype(np.float32), verdict.row)
        return BurnIn(_round(plan, spent, length, xp), over, capped)


def _round(plan: Plan, origin: Any, length: Any, xp: Any) -> Clock:
    draws = xp.minimum(length, 16 if plan.starts else 256)
    return Clock.of(BURN_IN, origin, 0, draws, length // draws, 1)
