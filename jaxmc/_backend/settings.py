"""JAX's settings while jaxmc's own code runs, which hold for this thread and for that time only."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmc._backend.tracers import is_traced, staging

_callers: contextvars.ContextVar[tuple[str, str] | None] = contextvars.ContextVar("promotion", default=None)


@contextlib.contextmanager
def standard_numerics() -> Iterator[None]:
    """For this thread, and also as a decorator. Samplers make NaNs, and mix ranks and dtypes, on purpose."""
    token = _callers.set(_callers.get() or (jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion))
    try:
        with jax.debug_nans(False), jax.debug_infs(False), _promotion("allow", "standard"):
            yield
    finally:
        _callers.reset(token)


def in_own_precision[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """A decorator. An argument whose `_x64` is a bool, as a run's and a PyMC model's is, sets `jax_enable_x64`."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        wishes = [wish for x in (*args, *kwargs.values()) if isinstance(wish := getattr(x, "_x64", None), bool)]
        if not wishes or wishes[0] == jax.config.jax_enable_x64:
            return fn(*args, **kwargs)
        if wishes[0] and staging():
            raise TypeError("This model is in float64. Put `with jax.enable_x64(True):` around the call to jit.")
        with jax.enable_x64(wishes[0]):
            result = fn(*args, **kwargs)
        return _without_wide_arrays(result) if wishes[0] else result

    return wrapped


def _without_wide_arrays(result: Any) -> Any:
    """Without x64, JAX warns at each use of a 64-bit array, so they become NumPy's. A run's stores stay as they are."""

    def leaf(x: Any) -> Any:
        wide = isinstance(x, jax.Array) and not is_traced(x) and x.dtype in (np.float64, np.int64)
        return np.asarray(x) if wide else x

    if hasattr(result, "last_position"):
        return dataclasses.replace(result, last_position=jax.tree.map(leaf, result.last_position))
    return jax.tree.map(leaf, result)


def callers_promotion() -> contextlib.AbstractContextManager[None]:
    """Inside `standard_numerics`, the rules of promotion that held outside it, for the user's own log-density."""
    return contextlib.nullcontext() if (rules := _callers.get()) is None else _promotion(*rules)


@contextlib.contextmanager
def _promotion(ranks: str, dtypes: str) -> Iterator[None]:
    with jax.numpy_rank_promotion(ranks), jax.numpy_dtype_promotion(dtypes):
        yield
