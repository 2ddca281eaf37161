"""The two R-hat statistics, from the means and variances of chains. They work on NumPy and JAX arrays alike."""

from typing import Any

import numpy as np

from jaxmc.core.tree import namespace


def split_rhat(between: Any, within: Any, length: Any) -> Any:
    """From the variance `between` the means of half chains, and the mean variance `within` those of that `length`."""
    return (1 - 1 / length + between / within) ** 0.5


def nested_rhat(means: Any, variances: Any, groups: np.ndarray) -> Any:
    """Of Margossian et al. (2024), from each chain's mean, variance and group."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A row of chains for each group, filled up with one that counts as zero. A GPU's scatter would sum in no set order.
    table = np.full((len(sizes), sizes.max()), len(groups), np.int32)
    table[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(groups, kind="stable")

    def total(values: Any) -> Any:
        return namespace(values).pad(values, (0, 1))[table].sum(1)

    centres = total(means) / sizes
    within = total((means - centres[groups]) ** 2) / np.maximum(sizes - 1, 1) + total(variances) / sizes
    return (1 + centres.var(ddof=1) / within.mean()) ** 0.5
