"""Telling whether the pilots fill a target that is all but normal, as a posterior from much data is. It uses NumPy."""

from typing import Any

import numpy as np

from jaxmc.tuning.metric import Metric

# The most sd of log(target / normal) over the pilots, for the root of each dimension, and in all. The first is about
# that of a t with 25 degrees of freedom. At the second, 72% of proposals from the normal are accepted.
_MISFIT_EACH, _MISFIT = 0.05, 0.5
_SPREAD = 1.5  # the most by which the pilots' variance may differ from the normal's


def normal_centre(point: Any, metric: Metric) -> np.ndarray | None:
    """The mean of the normal whose covariance is the `metric`, if that fits the pilots at `point`.

    For a normal, x + Cov gradient is the mean at every x.
    """
    x, size = point.coordinates, metric.dimension
    with np.errstate(all="ignore"):
        centre = (x + metric.displace(metric.force(point.gradient))).mean(-1, np.float64).astype(x.dtype)
        squares = (metric.whiten(x - centre[:, None]) ** 2).sum(0)
        misfit = np.std(point.logdensity.astype(np.float64) + squares / 2)
    fits = misfit < min(_MISFIT_EACH * size**0.5, _MISFIT) and 1 / _SPREAD < squares.mean() / size < _SPREAD
    return centre if fits else None
