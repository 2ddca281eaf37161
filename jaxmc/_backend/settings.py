"""Suspending JAX's debugging checks while jaxmc's own code runs."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_numerics() -> Iterator[None]:
    """For this thread, and also as a decorator. Samplers make NaNs, and mix ranks and dtypes, on purpose."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
