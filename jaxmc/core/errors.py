"""How trouble reaches the user: data under a trace, and an error or a warning outside one."""

import inspect
import operator
import warnings
from typing import Any

import jax
import numpy as np

from jaxmc._backend.tracers import is_traced


class SamplingWarning(UserWarning):
    """A result was returned, but it should not be trusted. The message says why, and what to do.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", jaxmc.SamplingWarning)  # make such results fatal
    """


def happened(flag: Any) -> bool:
    """Whether `flag` is known to be true. Under `jit` or `vmap` nothing is known."""
    return not is_traced(flag) and bool(np.asarray(flag).any())


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxmc":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SamplingWarning, stacklevel=level)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int, for a setting that fixes a shape or a loop's length."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_traced(value):
        raise TypeError(f"{name} fixes a shape, so it must be a Python int: under jit, make it a static argument.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def check_positive(name: str, value: Any) -> None:
    """Refuse a setting that is known not to be positive and finite."""
    for leaf in jax.tree.leaves(value):
        if not is_traced(leaf) and not np.all(np.isfinite(leaf) & (np.asarray(leaf) > 0)):
            raise ValueError(f"{name} must be positive and finite, not {value!r}.")
