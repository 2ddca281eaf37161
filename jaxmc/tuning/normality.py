"""Telling whether the pilots fill a target that is all but normal, as a posterior from much data is. It uses NumPy."""

from typing import Any

import numpy as np

from jaxmc.tuning.metric import Metric

# The most sd of log(target / normal) over the pilots, for the root of each dimension, and in all. The first is about
# that of a t with 25 degrees of freedom. At the second, 72% of proposals from the normal are accepted.
_MISFIT_EACH, _MISFIT = 0.05, 0.5
# One direction must not use up all of that. This is the most by which its whitened gradient may differ from the
# normal's, as a root mean square. A t with 10 degrees of freedom has about as much.
_MISFIT_ALONE = 0.25
_OFF_CENTRE = 4.5  # standard errors of the pilots' mean. A wall leaves the gradients alone, but moves that.
_SPREAD = 1.5  # the most by which the pilots' variance may differ from the normal's


def normal_centre(point: Any, metric: Metric) -> np.ndarray | None:
    """The mean of the normal whose covariance is the `metric`, if that fits the pilots at `point`.

    For a normal, x + Cov gradient is the mean at every x.
    """
    x, size = point.coordinates, metric.dimension
    with np.errstate(all="ignore"):
        force = metric.force(point.gradient)
        centre = (x + metric.displace(force)).mean(-1, np.float64).astype(x.dtype)
        z = metric.whiten(x - centre[:, None])
        squares = (z**2).sum(0)
        misfit = np.std(point.logdensity.astype(np.float64) + squares / 2)
    if not (misfit < min(_MISFIT_EACH * size**0.5, _MISFIT) and 1 / _SPREAD < squares.mean() / size < _SPREAD):
        return None
    root = len(squares) ** 0.5
    one_sided, bent = abs(z.mean(-1)).max() > _OFF_CENTRE / root, np.linalg.norm(force + z, 2) > _MISFIT_ALONE * root
    return None if one_sided or bent else centre
