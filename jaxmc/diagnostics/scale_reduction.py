"""The two R-hat statistics, from the means and variances of chains. They work on NumPy and JAX arrays alike."""

from typing import Any

import jax
import numpy as np

from jaxmc.core.tree import namespace


def split_rhat(between: Any, within: Any, length: Any) -> Any:
    """From the variance `between` the means of half chains, and the mean variance `within` those of that `length`."""
    return (1 - 1 / length + between / within) ** 0.5


def nested_rhat(means: Any, variances: Any, groups: np.ndarray) -> Any:
    """Of Margossian et al. (2024), from each chain's mean, variance and group."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)

    def total(values: Any) -> Any:
        return (
            np.bincount(groups, values) if namespace(values) is np else jax.ops.segment_sum(values, groups, len(sizes))
        )

    centres = total(means) / sizes
    within = total((means - centres[groups]) ** 2) / np.maximum(sizes - 1, 1) + total(variances) / sizes
    return (1 + centres.var(ddof=1) / within.mean()) ** 0.5
