"""The switch that turns off everything in this package that exists for speed."""

import os
from typing import Any

import jax

# Part of `jit`'s cache key, so that neither path is ever handed the other's programs.
_PLAIN = jax.make_user_context(default_value=os.environ.get("JAXMC_PLAIN") == "1")


def plain() -> Any:
    """A context with plain `vmap` and `jit` alone, as under JAXMC_PLAIN=1. Results differ only by rounding."""
    return _PLAIN(True)


def is_plain() -> bool:
    return _PLAIN.value
