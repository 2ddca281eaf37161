"""Switches for tests: one turns off all that exists for speed, and one takes an accelerator's path on any device."""

import os
from typing import Any

import jax

# Part of `jit`'s cache key, so that neither path is ever handed the other's programs.
_PLAIN = jax.make_user_context(default_value=os.environ.get("JAXMC_PLAIN") == "1")
_AS_ON_GPU = jax.make_user_context(default_value=False)


def plain() -> Any:
    """A context with plain `vmap` and `jit` alone, as under JAXMC_PLAIN=1. Results differ only by rounding."""
    return _PLAIN(True)


def is_plain() -> bool:
    return _PLAIN.value


def as_on_gpu() -> Any:
    """A context in which jaxmc chooses its loops, tiles and drivers as it would for a GPU."""
    return _AS_ON_GPU(True)


def is_as_on_gpu() -> bool:
    return _AS_ON_GPU.value
