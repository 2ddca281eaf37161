"""Tests of whether chains agree, with each other and with their own past.

Each gives a number for every score and row, which is over 1 where a difference is both larger than chance, at a
rate of false alarms of `ALPHA` over all rows, and large enough to matter.
"""

import math
import statistics
from typing import Any

import jax

from jaxmc.chains.watch import Monitor
from jaxmc.core.groups import Groups
from jaxmc.core.tree import namespace

ALPHA = 5e-4
LEAST_SPLIT = 20  # draws, for chains to be compared by split R-hat


def between_groups(monitor: Monitor, groups: Groups) -> tuple[jax.Array, jax.Array]:
    """For groups that shared a start: whether their means differ more than their chains' do, and nested R-hat.

    The share of the chain means' variance that lies between groups is compared with its law under random regrouping,
    by three moments, so that a rare value in a few chains raises no alarm.
    """
    xp, n, k = namespace(monitor), groups.num_chains, groups.count
    offsets = _centred(monitor.chain_means)
    total = xp.sum(offsets**2, -1) / (n - 1)
    between = xp.sum(groups.sum(offsets) ** 2 / groups.sizes.astype(offsets.dtype), -1) / (k - 1)
    within = xp.maximum((n - 1) * total - (k - 1) * between, 0) / (n - k)
    scaled = offsets / xp.sqrt(total)[..., None]
    skew = math.sqrt(8 / (k - 1)) + math.sqrt(2 * k) / n * xp.mean(scaled**2 * scaled, -1) ** 2
    spread = math.sqrt(2 * (n - k) / ((k - 1) * (n + 1)))
    surprise = xp.maximum(between / total / (1 + spread * _quantile(_z(monitor), skew)), between / within / 20)
    share = (between - within) * k / n / _variance(monitor)
    return _both(surprise, share / 1e-3), xp.sqrt(1 + between * k / n / (_variance(monitor) - between * k / n))


def between_halves(monitor: Monitor) -> tuple[jax.Array, jax.Array]:
    """For chains with starts of their own: split R-hat, against a limit that allows for their number and length."""
    xp, chains, length = namespace(monitor), monitor.squares.shape[-1], monitor.counts.sum() / 2
    within = monitor.squares.mean(-1) / (2 * length - 2)
    between = xp.var(xp.stack(monitor.means), (0, -1), ddof=1)
    freedom = 2 * chains - 1
    luck = 1 + math.sqrt(2 / freedom) * _quantile(_z(monitor), math.sqrt(8 / freedom))
    # Long chains must hold 25 effective draws in each half, and short ones 10.
    limit = xp.minimum(xp.clip(5 / length, 0.04, 0.1) * min(luck, 3), 0.2) + 1 / length
    return xp.nan_to_num(between / within / limit), xp.sqrt(1 - 1 / length + between / within)


def drift(monitor: Monitor, groups: Groups) -> tuple[jax.Array, jax.Array]:
    """Whether the second half differs from the first in all groups alike, and by how many standard deviations."""
    xp, change, freedom = namespace(monitor), groups.mean(monitor.means[1] - monitor.means[0]), groups.count - 1
    size = xp.abs(change.mean(-1)) / xp.sqrt(_variance(monitor))
    if freedom < 7:
        return xp.zeros_like(size), size
    critical = math.sqrt(
        freedom * math.expm1(_z(monitor, 2) ** 2 * (freedom - 1.5) / (freedom - 1) ** 2)
    )  # Student's t
    t = xp.abs(change.mean(-1)) / xp.sqrt(change.var(-1) / freedom)
    return xp.where(monitor.counts[1] > 0, _both(t / critical, size / 0.02), 0), size


def lingering(monitor: Monitor) -> jax.Array:
    """For each row, the share of draws over 15 standard deviations out, if that is a tail in which chains linger.

    It is a tail, and no far mode, if the way there is occupied too. Chains linger if a visit is a tenth of the run.
    """
    (near, far), seen = monitor.beyond.mean(-1), monitor.counts.sum()
    slow = (seen >= 16) & (monitor.beyond[1].var(-1) > far * (1 + seen / 10))
    return far / seen * (slow & (near > 1.5 * far))


def _centred(x: jax.Array) -> jax.Array:
    x = x - x[..., :1]  # exactly zero for a constant
    return x - x.mean(-1, keepdims=True)


def _variance(monitor: Monitor) -> jax.Array:
    """Over all chains and draws."""
    share = monitor.counts[1] / monitor.counts.sum()
    halves = share * (1 - share) * (monitor.means[1] - monitor.means[0]) ** 2
    return (_centred(monitor.chain_means) ** 2 + halves + monitor.squares / monitor.counts.sum()).mean(-1)


def _both(surprise: jax.Array, size: jax.Array) -> jax.Array:
    """The size, where it is no accident. A constant row gives 0."""
    xp = namespace(size)
    return xp.where(surprise > 1, xp.nan_to_num(size), 0)


def _z(monitor: Monitor, sides: int = 1) -> float:
    return -statistics.NormalDist().inv_cdf(ALPHA / (sides * 2 * len(monitor.centre)))


def _quantile(z: float, skew: Any) -> Any:
    """The standardised gamma quantile that matches the normal's `z`, by Wilson and Hilferty's cube."""
    skew = namespace(skew).minimum(skew, 2 * z)
    return 2 / skew * ((1 - skew**2 / 36 + z * skew / 6) ** 3 - 1)
