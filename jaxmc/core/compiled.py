"""`jit` for the library's own programs: tuned for the CPU where that is allowed, and with a bounded cache."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmc.core.errors import is_traced

F = TypeVar("F", bound=Callable[..., Any])

_HOT: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 13):  # a library call for each small sum costs more than it saves
    _HOT["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_BRIEF: dict[str, Any] = _HOT | {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):  # the older emitters, gone since, compile twice as fast
    _BRIEF["xla_cpu_use_fusion_emitters"] = False
_TINY = _BRIEF | {"xla_backend_optimization_level": 0}
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def staging() -> bool:
    """Whether the caller is inside `jit`, `scan` or the like, where even constants give traced results."""
    return get_opaque_trace_state() != _UNTRACED and is_traced(jax.device_put(np.int32(0)))


def platform(tree: Any = None) -> str:
    """Where a computation on `tree` runs."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def compiled(
    *,
    brief: bool | Callable[..., bool] = False,
    work: Callable[..., int] | None = None,
    static: tuple[int, ...] = (),
    donate: tuple[int, ...] = (),
) -> Callable[[F], F]:
    """Compile a function of pytrees. A `brief` one runs so little that compiling it quickly matters more.

    If `work(*args)`, the number of values that it touches, is small, it is not optimised at all.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def call(*args: Any) -> Any:
            # Only an outermost jit may have compiler options.
            tuned = not is_traced(args) and not staging() and platform(args) == "cpu"
            quick = brief(*args) if callable(brief) else brief
            level = _HOT if not quick else _TINY if work is not None and work(*args) <= 2**19 else _BRIEF
            options = tuple(level.items()) if tuned else ()
            return _jitted(fn, jax.tree.structure(args), options, static, donate if tuned else ())(*args)

        return call  # type: ignore[return-value]

    return decorate


@functools.lru_cache(maxsize=128)
def _jitted(fn: Any, structure: Any, options: Any, static: tuple[int, ...], donate: tuple[int, ...]) -> Any:
    """One `jit` for each `structure`, of a fresh function, so that evicting it frees its executables.

    A loop over targets that differ in a Python number would otherwise exhaust the process's memory maps.
    """
    fresh = functools.wraps(fn)(lambda *args: fn(*args))
    return jax.jit(fresh, static_argnums=static, donate_argnums=donate, compiler_options=dict(options) or None)
