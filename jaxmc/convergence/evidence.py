"""What the checks look at. The arrays are NumPy's or JAX's, except in `LastDraw`, where they are always JAX's."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.convergence.monitor import Monitor
from jaxmc.convergence.statistics import Variances, telling_row
from jaxmc.core.groups import Groups
from jaxmc.core.space import Space
from jaxmc.core.tree import PyTree
from jaxmc.kernels.info import Info


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The end of tuning. What does not apply to the kernel is None."""

    replaced: Any  # how many pilots were
    log_mass_lead: Any  # their best log-mass, over that of the rest
    start_mass: Any  # the log-mass of a box around the start
    pilots: Any  # their unconstrained coordinates and log-densities
    too_many_modes: Any


@dataclasses.dataclass(frozen=True)
class BurnInEnd:
    capped: Any  # whether it ended with the chains unsettled
    steps: Any
    row: Any  # the least settled
    stalled: Any  # whether it did so because longer rounds had stopped helping


@dataclasses.dataclass(frozen=True)
class Resumption:
    changed: Any  # whether the target has, with no verdict on the chains since
    num_draws: int


class Yield(NamedTuple):
    """The least bulk ESS of the draws, and the `min_ess` that was asked for."""

    ess: Any
    wanted: float


class Past(NamedTuple):
    """What came before a segment, in steps."""

    age: Any  # of the chains, tuning included
    watched: Any  # the length of the round of burn-in that passed the checks, or 0 if there was none


@dataclasses.dataclass(frozen=True)
class Mixing:
    """The monitor at the end of a segment."""

    monitor: Monitor
    shared_starts: Groups | None  # the chains that are clones of one pilot
    independent: Groups
    floating: np.ndarray | None  # which rows are floats, if any leaf moves continuously
    latent: Any  # which rows the kernel moves in standard units

    @functools.cached_property
    def variances(self) -> Variances:
        return Variances.of(self.monitor)


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The monitor of all rungs of a tempered run."""

    mixing: Mixing
    rungs_matter: bool  # whether they are results, and not only a way between modes


@dataclasses.dataclass(frozen=True)
class Events:
    """Each chain's totals over `steps` transitions."""

    counts: Info
    steps: Any
    mixing: Mixing
    past: Past
    burning_in: Any
    alike: Any  # whether all chains ended in one state, unless that would show it to be certain
    mode_weights: Any  # as the warm-up estimated them, if the chains jump

    @functools.cached_property
    def by_chain(self) -> dict[str, Any]:
        """The count of each event, over all the parts of the kernel."""
        totals: dict[str, Any] = {}
        for name, count in self.counts.all_events():
            totals[name] = totals.get(name, 0) + count.astype(np.float32)
        return totals

    @property
    def num_chains(self) -> int:
        return self.counts.accepted.shape[-1]

    @property
    def transitions(self) -> Any:
        return self.steps.astype(np.float32) * self.num_chains

    @property
    def walled(self) -> Any:
        """Whether walls block so many moves that many steps are shortened. A random walk shortens for nothing else."""
        return (self.rate("_shortened") > 0.1) & (self.rate("_wall") > 0.01 if "_wall" in self.by_chain else True)

    def total(self, name: str) -> Any:
        return self.by_chain[name].sum() if name in self.by_chain else np.float32(0)

    def blame(self, found: Any, trouble: Any) -> Any:
        """The row that goes with the `trouble` of each chain. Outside a trace, it is sought only if `found`."""
        return 0 if found is np.False_ else telling_row(self.mixing.variances, trouble.astype(np.float32))

    def rate(self, name: str) -> Any:
        return self.total(name) / self.transitions


@dataclasses.dataclass(frozen=True)
class LastDraw:
    """Where the chains ended, and their log-densities if the kernel compares those."""

    space: Space
    value: PyTree
    logdensity: jax.Array | None
    continuous: tuple[int, ...]  # leaves that move continuously
    rejecting: tuple[int, ...]  # leaves whose kernel may leave them where they are
    headroom: jax.Array | None  # of each coordinate, as `Latents.headroom` gives it

    @functools.cached_property
    def free(self) -> tuple[Space, jax.Array]:
        """The space of the continuous leaves, and their unconstrained coordinates."""
        part = self.space.part(list(self.continuous))
        return part.space, part.space.unconstrain(part.get(self.value))


@dataclasses.dataclass(frozen=True)
class Returns:
    """How many of some chains were back at their start after each step, in some entries, leaves, or all of them."""

    counts: jax.Array  # (step, part)
    leaves: np.ndarray  # that each part belongs to
    always_accepted: jax.Array


@dataclasses.dataclass(frozen=True)
class Shifted:
    """Some chains' log-densities, with the entries in which the chains are far apart shifted at random."""

    heights: jax.Array  # (4, chain): unshifted, by one float, by far less than their spread, and by far more
    spread: jax.Array  # the greatest, between the chains
    leaf: jax.Array  # that has it


@dataclasses.dataclass(frozen=True)
class Mirrored:
    """`(entry, draw)` arrays, for entries that crowd one end of their interval, each reflected in its middle."""

    log_ratios: jax.Array  # of the density there to that at the draw
    usual: jax.Array  # whether the draw is in the crowded half
    effective: int  # the number of independent draws that these are worth
    leaves: jax.Array
