"""JAX's settings while jaxmc's own code runs, which hold for this thread and for that time only."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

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
    """A decorator. An argument whose `_x64` is a bool, as a run's and a PyMC model's is, sets `jax_enable_x64`.

    Where that is off, JAX warns at each use of a 64-bit array, so a caller there gets NumPy's, except inside a run.
    """

    def for_caller(x: Any) -> Any:
        wide = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.dtype in (np.float64, np.int64)
        return np.asarray(x) if wide else x

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        wishes = (getattr(x, "_x64", None) for x in (*args, *kwargs.values()))
        if next((wish for wish in wishes if isinstance(wish, bool)), None) in (None, now := jax.config.jax_enable_x64):
            return fn(*args, **kwargs)
        with jax.enable_x64(not now):
            result = fn(*args, **kwargs)
        return result if now or hasattr(result, "_x64") else jax.tree.map(for_caller, result)

    return wrapped


def callers_promotion() -> contextlib.AbstractContextManager[None]:
    """Inside `standard_numerics`, the rules of promotion that held outside it, for the user's own log-density."""
    return contextlib.nullcontext() if (rules := _callers.get()) is None else _promotion(*rules)


@contextlib.contextmanager
def _promotion(ranks: str, dtypes: str) -> Iterator[None]:
    with jax.numpy_rank_promotion(ranks), jax.numpy_dtype_promotion(dtypes):
        yield
