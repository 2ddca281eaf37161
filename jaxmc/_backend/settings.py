"""Suspending JAX's debugging checks while jaxmc's own code runs."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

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


def callers_promotion() -> contextlib.AbstractContextManager[None]:
    """Inside `standard_numerics`, the rules of promotion that held outside it, for the user's own log-density."""
    return contextlib.nullcontext() if (rules := _callers.get()) is None else _promotion(*rules)


@contextlib.contextmanager
def _promotion(ranks: str, dtypes: str) -> Iterator[None]:
    with jax.numpy_rank_promotion(ranks), jax.numpy_dtype_promotion(dtypes):
        yield
