"""Arithmetic on `(row, chain)` values of which some rows are periodic.

`periods` has an entry for each row, which is infinite for a row that lies on a line. If all do it is None, and then
these functions cost nothing. They work in NumPy too.
"""

import math
from typing import Any

from jaxmc.core.tree import namespace


def shortest(offsets: Any, periods: Any) -> Any:
    """The minimum image of each offset: the shorter way round."""
    if periods is None:
        return offsets
    xp, periods = namespace(offsets, periods), periods[:, None].astype(offsets.dtype)
    return offsets - _finite(periods) * xp.round(offsets / periods)


def is_shortest(offsets: Any, periods: Any) -> Any:
    """Which chains' offsets are their own minimum images. A proposal that keeps to those can be reversed."""
    return True if periods is None else ~(2 * abs(offsets) > periods[:, None]).any(0)


def circular_mean(x: Any, periods: Any) -> Any:
    """The direction of each row's mean unit vector, within half a period of its first chain."""
    xp, periods = namespace(x, periods), periods.astype(x.dtype)
    angles = (x - x[:, :1]) * (2 * math.pi / periods[:, None])
    return x[:, 0] + xp.arctan2(xp.sin(angles).sum(-1), xp.cos(angles).sum(-1)) * _finite(periods) / (2 * math.pi)


def unwrap(x: Any, periods: Any, centre: Any = None) -> Any:
    """The images of `x` that are nearest to each row's `centre`, so that statistics on a line apply to them.

    By default that is the circular mean.
    """
    if periods is None:
        return x
    xp = namespace(x, periods, centre)
    centre = circular_mean(x, periods) if centre is None else centre
    periods = periods[:, None].astype(x.dtype)
    turns = xp.where(periods < math.inf, xp.round((x - centre[:, None].astype(x.dtype)) / periods), 0)
    return x - _finite(periods) * turns


def _finite(periods: Any) -> Any:
    return namespace(periods).where(periods < math.inf, periods, 0)
