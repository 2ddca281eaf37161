"""Tests of whether chains agree, with each other and with their own past.

Each gives a number for every score and row, which is over 1 where a difference is both larger than chance, at a
rate of false alarms of `ALPHA` over all rows, and large enough to matter.
"""

import dataclasses
import math
import statistics
from typing import Any

import jax
import numpy as np

from jaxmc._backend.top_k import top_k
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.groups import Groups
from jaxmc.core.tree import namespace
from jaxmc.diagnostics import scale_reduction

ALPHA = 5e-4  # for each of two tests, so that one sound run in a thousand fails
_GROUPS_MATTER = 1e-3  # a share of the variance: the groups' means are then 0.03 sd apart
_DRIFT_MATTERS = 0.02  # standard deviations between the halves
MIN_SPLIT_DRAWS = 20  # draws, for chains to be compared by split R-hat


@dataclasses.dataclass(frozen=True)
class Variances:
    """What the tests share of a `monitor`, worked out once."""

    monitor: Monitor
    change: jax.Array  # of each chain's mean, from the first half to the second
    offsets: jax.Array  # of each chain's mean from that of all
    within: jax.Array  # the mean of the chains' squares about their halves' means
    variance: jax.Array  # over all chains and draws

    @staticmethod
    def of(monitor: Monitor) -> "Variances":
        seen, change, within = monitor.counts.sum(), monitor.means[1] - monitor.means[0], monitor.squares.mean(-1)
        late = monitor.counts[1] / seen
        offsets = late * change + monitor.means[0]
        offsets -= offsets[..., :1].copy()  # exactly zero for a constant
        offsets -= offsets.mean(-1, keepdims=True)
        variance = _mean_square(offsets) + late * (1 - late) * _mean_square(change) + within / seen
        return Variances(monitor, change, offsets, within, variance)


def between_groups(variances: Variances, groups: Groups) -> jax.Array:
    """For groups that shared a start: whether their means differ more than their chains' do.

    The share of the chain means' variance that lies between groups is compared with its law under random regrouping,
    by three moments, so that a rare value in a few chains raises no alarm.
    """
    offsets, n, k = variances.offsets, groups.num_chains, groups.count
    xp, total = namespace(offsets), _mean_square(offsets) * n / (n - 1)
    between = xp.sum(groups.sum(offsets) ** 2 / groups.sizes.astype(offsets.dtype), -1) / (k - 1)
    within = xp.maximum((n - 1) * total - (k - 1) * between, 0) / (n - k)
    scaled = offsets / xp.sqrt(total)[..., None]
    skew = math.sqrt(8 / (k - 1)) + math.sqrt(2 * k) / n * xp.mean(scaled**2 * scaled, -1) ** 2
    sd = math.sqrt(2 * (n - k) / ((k - 1) * (n + 1)))
    surprise = xp.maximum(between / total / (1 + sd * _quantile(_z(variances), skew)), between / within / 20)
    share = (between - within) * k / n / variances.variance
    return _both(surprise, share / _GROUPS_MATTER)


def nested_rhat(variances: Variances, groups: Groups, series: Any) -> jax.Array:
    """Of one series, by its index among all scores and rows."""
    monitor, seen = variances.monitor, variances.monitor.counts.sum()
    offsets, change, squares = (
        x.reshape(-1, groups.num_chains)[series] for x in (variances.offsets, variances.change, monitor.squares)
    )
    within = squares / seen + monitor.counts.prod() * (change / seen) ** 2
    return scale_reduction.nested_rhat(offsets, within, groups.members)


def between_halves(variances: Variances) -> tuple[jax.Array, jax.Array]:
    """For chains with starts of their own: split R-hat, against a limit that allows for their number and length."""
    counts, change = variances.monitor.counts, variances.change
    xp, freedom, length = namespace(change), 2 * change.shape[-1] - 1, counts.sum() / 2
    within = variances.within / (2 * length - 2)
    midpoints = (0.5 - counts[1] / counts.sum()) * change + variances.offsets
    between = (_mean_square(midpoints) - midpoints.mean(-1) ** 2 + _mean_square(change) / 4) * (1 + 1 / freedom)
    luck = 1 + math.sqrt(2 / freedom) * _quantile(_z(variances), math.sqrt(8 / freedom))
    # Long chains must hold 25 effective draws in each half, and short ones 10.
    limit = xp.minimum(xp.clip(5 / length, 0.04, 0.1) * min(luck, 3), 0.2) + 1 / length
    return xp.nan_to_num(between / within / limit), scale_reduction.split_rhat(between, within, length)


def drift(variances: Variances, groups: Groups) -> tuple[jax.Array, jax.Array]:
    """Whether the second half differs from the first in all groups alike, and by how many standard deviations."""
    xp, change, freedom = namespace(variances.change), groups.mean(variances.change), groups.count - 1
    size = xp.abs(change.mean(-1)) / xp.sqrt(variances.variance)
    if freedom < 7:
        return xp.zeros_like(size), size
    critical = math.sqrt(
        freedom * math.expm1(_z(variances, 2) ** 2 * (freedom - 1.5) / (freedom - 1) ** 2)
    )  # Student's t
    t = xp.abs(change.mean(-1)) / xp.sqrt(change.var(-1) / freedom)
    return xp.where(variances.monitor.counts[1] > 0, _both(t / critical, size / _DRIFT_MATTERS), 0), size


def between_runs(first: Variances, second: Variances) -> jax.Array:
    """For two runs of independent chains, seen through one calibration: whether their means differ."""
    xp, means, errors = namespace(first.offsets), [], 0
    for run in (first, second):
        monitor = run.monitor
        means.append((monitor.means[0] + monitor.counts[1] / monitor.counts.sum() * run.change).mean(-1))
        errors += _mean_square(run.offsets) / (run.offsets.shape[-1] - 1)
    gap, spread = xp.abs(means[0] - means[1]), xp.maximum(first.variance, second.variance)
    return _both(gap / xp.sqrt(errors) / _z(first, 2), gap / xp.sqrt(spread) / _DRIFT_MATTERS)


def lingering(monitor: Monitor) -> jax.Array:
    """For each row, the share of draws over 15 standard deviations out, if that is a tail in which chains linger.

    It is a tail, and no far mode, if the way there is occupied too. Chains linger if a visit is a tenth of the run. It
    is heavy, and not the exponential tail of a log, if the share is over 1%, or some chain spends half the run twice as
    far out.
    """
    (near, far), seen = monitor.beyond.mean(-1), monitor.counts.sum()
    slow = (seen >= 16) & (_mean_square(monitor.beyond[1]) - far**2 > far * (1 + seen / 10))
    heavy = namespace(monitor).maximum(monitor.means[0][1], monitor.means[1][1]).max(-1) > math.log1p(30)
    return far / seen * (slow & (heavy | (far > 0.01 * seen)) & (near > 1.5 * far))


def crossing_time(variances: Variances, one_in: int) -> jax.Array:
    """For each row, the time that the outermost chains would take to wander back to the centre, in segments.

    Those are `one_in` so many on either side, by their means. It is their squared distance over their own variance.
    """
    monitor, offsets, xp = variances.monitor, variances.offsets[0], namespace(variances.offsets)
    seen, count = monitor.counts.sum(), max(offsets.shape[-1] // one_in, 4)
    within = monitor.squares[0] / seen + monitor.counts.prod() * (variances.change[0] / seen) ** 2

    def time(distance: jax.Array) -> jax.Array:
        outermost = np.argpartition(distance, count - 1, -1)[:, :count] if xp is np else top_k(-distance, count)[1]
        squares, spread = (xp.take_along_axis(x, outermost, -1).sum(-1) for x in (distance**2, within))
        return xp.nan_to_num(squares / spread)

    return xp.maximum(time(offsets), time(-offsets))


def telling_row(variances: Variances, trouble: jax.Array) -> jax.Array:
    """The row, other than the log-density, in which the chains with much `trouble` stand out most from the rest."""
    xp = namespace(variances.offsets, trouble)
    lead = xp.sum(variances.offsets[0, :-1] * (trouble - trouble.mean()), -1) / xp.sqrt(variances.variance[0, :-1])
    return xp.argmax(xp.nan_to_num(xp.abs(lead)))


def _mean_square(x: jax.Array) -> jax.Array:
    """NumPy's product makes no array of squares."""
    return np.vecdot(x, x) / x.shape[-1] if isinstance(x, np.ndarray) else (x**2).mean(-1)


def _both(surprise: jax.Array, size: jax.Array) -> jax.Array:
    """The size, where it is no accident. A constant row gives 0."""
    xp = namespace(size)
    return xp.where(surprise > 1, xp.nan_to_num(size), 0)


def _z(variances: Variances, sides: int = 1) -> float:
    return -statistics.NormalDist().inv_cdf(ALPHA / (sides * variances.variance.size))


def _quantile(z: float, skew: Any) -> Any:
    """The standardised gamma quantile that matches the normal's `z`, by Wilson and Hilferty's cube."""
    skew = namespace(skew).minimum(skew, 2 * z)
    return 2 / skew * ((1 - skew**2 / 36 + z * skew / 6) ** 3 - 1)
