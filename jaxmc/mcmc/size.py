"""How large a run is: the chains that a default call gets, and drawing on until there are enough effective draws."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.evidence import Yield
from jaxmc.convergence.findings import Findings
from jaxmc.core.devices import to_host
from jaxmc.core.target import Model
from jaxmc.core.tiles import power_of_two
from jaxmc.core.tree import namespace
from jaxmc.diagnostics.mixing import Series, each_series
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.hmc import HMC

CHAINS, DRAWS, ESS = 1024, 100, 1000  # the defaults
_LEAST_CHAINS = 64  # which make 16 groups of 4, the fewest that every check works with
# Seconds for one gradient of all the chains, at which a CPU draws in about a second, and so in a small part of the time
# that it compiles for. An accelerator's factor is a guess, from an H100's arithmetic beside two cores'.
_BUDGET, _ACCELERATOR = 2.5e-3, 256
_MARGIN, _MOST_GROWTH = 1.15, 4  # of the draws, in one extension. An ESS is itself uncertain by about a tenth.
# Chains have stalled if this many draws have under so many times the ESS of their first quarter.
_PATIENCE, _STALLED = 1600, 1.5
_AMPLE = 3  # times the default ESS, by the chains' means, at which an entry's ranks are not worth sorting


def default_chains(kernel: Kernel, model: Model, num_draws: int, platform: str) -> int:
    """Fewer for a costly model, if its kernel makes nearly independent draws. Others need them all."""
    if not isinstance(kernel, HMC):
        return CHAINS
    affordable = _BUDGET * (1 if platform == "cpu" else _ACCELERATOR) / model.cost
    return min(max(power_of_two(int(affordable)), _LEAST_CHAINS) * power_of_two(DRAWS // num_draws), CHAINS)


@dataclasses.dataclass
class Goal:
    """The bulk ESS that every entry of the draws is to have. One that the user did not ask for fails no run."""

    ess: float
    asked: bool
    most_draws: int
    num_chains: int
    _last: tuple[int, Any] = 0, 0.0  # the draws, and their ESS

    @staticmethod
    def of(min_ess: float | None, by_default: bool, num_chains: int, most_draws: int) -> "Goal | None":
        """A size that is wholly `by_default`, and smaller than usual, may grow back to the usual number of draws."""
        if min_ess is not None:
            return Goal(min_ess, True, most_draws, num_chains)
        if by_default and num_chains < CHAINS:
            return Goal(ESS, False, min(most_draws, DRAWS * CHAINS // num_chains), num_chains)
        return None

    def give_up(self) -> None:
        self.most_draws = 0

    def draws_needed(self, packs: Any) -> int:
        """As many as the `(chain, draw, entry)` packs have, if those are enough or more would not help."""
        count, ess = self._measure(packs)
        stalled = self.ess > ess and count >= _PATIENCE and ess < _STALLED * self._least_ess(packs, count // 4)
        if ess >= self.ess or stalled:
            return count
        growth = min(_MARGIN * self.ess / ess, _MOST_GROWTH) if ess else _MOST_GROWTH
        return max(min(math.ceil(count * growth / 10) * 10, self.most_draws), count)

    def findings(self, packs: Any) -> Findings:
        return CHECKS.run(Yield(self._measure(packs)[1], self.ess)) if self.asked else {}

    def _measure(self, packs: Any) -> tuple[int, Any]:
        if self._last[0] != packs[0].shape[1]:
            self._last = packs[0].shape[1], self._least_ess(packs, None)
        return self._last

    def _least_ess(self, packs: Any, count: int | None) -> Any:
        """Of the first `count` draws."""
        least = [self._least(pack[: self.num_chains, :count]) for pack in packs]
        return namespace(least).asarray(least).min()

    def _least(self, draws: Any) -> Any:
        """An entry that is constant has no need of draws. Any other that has no ESS counts as having none."""
        draws = draws if is_traced(draws) else to_host(draws)
        xp, varies, entries = namespace(draws), (draws != draws[:1, :1]).any((0, 1)), None
        if not self.asked:
            with np.errstate(all="ignore"):
                above = (draws > np.median(draws[:, -1], 0)).mean(1, np.float32)
                ample = len(above) * above.mean(0) * (1 - above.mean(0)) > _AMPLE * self.ess * above.var(0)
            entries = np.flatnonzero(varies & ~ample)
        ess = xp.nan_to_num(each_series(Series.ess_bulk, draws, entries))
        return xp.min(ess, where=varies if entries is None else True, initial=np.inf)
