"""`jit` for the library's own programs: tuned for the CPU where that is allowed, and with a bounded cache."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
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
_SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_latest: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # a program's first call is slow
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


def apart(fn: Callable[..., jax.Array], sizes: tuple[Any, ...], *args: Any) -> jax.Array:
    """`fn(*sizes, *args)`, in a loop of its own on a CPU, and fused with what reads it anywhere else.

    A core overlaps the iterations of a short loop, but a long chain of dependent operations leaves it mostly idle.
    """
    return _apart(fn, sizes, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apart(fn: Callable[..., jax.Array], sizes: tuple[Any, ...], *args: Any) -> jax.Array:
    call = jax.jit(functools.partial(fn, *sizes))
    return jax.lax.platform_dependent(
        *args, cpu=lambda *args: set_xla_metadata(call(*args), inlineable="false"), default=call
    )


def for_threads(fn: Callable[..., Any], args: tuple[Any, ...], donate: tuple[int, ...], serial: bool) -> Any:
    """`fn`, compiled now for the CPU and inputs like `args`, since another thread has not this one's JAX settings.

    A `serial` program leaves the other cores alone.
    """
    options = tuple((_HOT | _SERIAL if serial else _HOT).items())
    jitted, x64 = _jitted(fn, jax.tree.structure(args), options, (), donate), jax.config.jax_enable_x64
    traced, (jaxpr, program) = jitted.trace(*args), _latest.get(jitted, (None, None))
    if traced.jaxpr is not jaxpr:
        program = traced.lower().compile()
        _latest[jitted] = traced.jaxpr, program

    def call(*args: Any) -> Any:
        with jax.enable_x64(x64):
            return program(*args)

    return call


@functools.lru_cache(maxsize=128)
def _jitted(fn: Any, structure: Any, options: Any, static: tuple[int, ...], donate: tuple[int, ...]) -> Any:
    """One `jit` for each `structure`, of a fresh function, so that evicting it frees its executables.

    A loop over targets that differ in a Python number would otherwise exhaust the process's memory maps.
    """
    fresh = functools.wraps(fn)(lambda *args: fn(*args))
    return jax.jit(fresh, static_argnums=static, donate_argnums=donate, compiler_options=dict(options) or None)
