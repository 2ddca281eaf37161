"""`jit` for the library's own programs: tuned for the CPU where that is allowed, and with a bounded cache."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmc.core.errors import is_traced
from jaxmc.core.lapack import without_blocking
from jaxmc.core.settings import standard_numerics

P = ParamSpec("P")
R = TypeVar("R")

TINY_WORK = 2**19  # values, which even unoptimised code gets through in a few milliseconds
_HOT: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 13):  # a library call for each small sum costs more than it saves
    _HOT["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_BRIEF: dict[str, Any] = _HOT | {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):  # its older emitters compile twice as fast, and best in few pieces
    _BRIEF |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
_TINY = _BRIEF | {"xla_backend_optimization_level": 0}
_SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_foreseen: "weakref.WeakSet[Any]" = weakref.WeakSet()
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


@contextlib.contextmanager
def compilers() -> Iterator[concurrent.futures.Executor]:
    """A pool for `Compiled.ahead`. Meanwhile no garbage is collected: tracing makes many objects, but few cycles."""
    collecting = gc.isenabled()
    try:
        if collecting:
            gc.disable()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            yield pool
    finally:
        if collecting:
            gc.enable()


def compiled(**settings: Any) -> "Callable[[Callable[P, R]], Compiled[P, R]]":
    return lambda fn: Compiled(fn, **settings)


@dataclasses.dataclass(frozen=True)
class Compiled(Generic[P, R]):
    """A function of pytrees. A `brief` one runs so little that compiling it quickly matters more.

    If `work(*args)`, the number of values that it touches, is within `TINY_WORK` too, it is not optimised at all. A
    `serial` one leaves the other cores alone.
    """

    fn: Callable[P, R]
    brief: bool | Callable[..., bool] = False
    work: Callable[..., float] | None = None
    static: tuple[int, ...] = ()
    donate: tuple[int, ...] = ()
    serial: bool = False

    @standard_numerics()
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        assert not kwargs
        return self._jit(args)(*args)

    def is_new(self, *args: Any) -> bool:
        """Whether arguments of this structure have yet to be seen `ahead`."""
        return self._jit(args) not in _foreseen

    def ahead(self, pool: concurrent.futures.Executor, *args: Any) -> R:
        """The shapes of the results for arguments of these shapes. `pool` compiles, so that a call need not."""
        _foreseen.add(jitted := self._jit(args))
        traced = jitted.trace(*args)
        pool.submit(traced.lower().compile)
        return traced.out_info

    def pinned(self, *args: Any) -> Callable[..., R]:
        """Compiled for arguments like these under this thread's JAX settings, which other threads do not have."""
        program, x64 = self._jit(args).trace(*args).lower().compile(), jax.config.jax_enable_x64

        def call(*args: Any) -> R:
            with jax.enable_x64(x64):
                return program(*args)

        return call

    def _jit(self, args: tuple[Any, ...]) -> Any:
        structure = jax.tree.structure(args), *(args[i] for i in self.static)
        if is_traced(args) or staging() or platform(args) != "cpu":  # only an outermost jit may have compiler options
            return _jitted(self.fn, structure, (), self.static, ())
        brief = self.brief(*args) if callable(self.brief) else self.brief
        level = _HOT if not brief else _TINY if self.work is not None and self.work(*args) <= TINY_WORK else _BRIEF
        options = level | _SERIAL if self.serial else level
        return _jitted(self.fn, structure, tuple(options.items()), self.static, self.donate)


@functools.lru_cache(maxsize=128)
def _jitted(fn: Any, structure: Any, options: Any, static: tuple[int, ...], donate: tuple[int, ...]) -> Any:
    """One `jit` for each `structure`, of a fresh function, so that evicting it frees its executables.

    A loop over targets that differ in a Python number would otherwise exhaust the process's memory maps.
    """

    @functools.wraps(fn)
    def fresh(*args: Any) -> Any:
        def with_static(*traced: Any) -> Any:
            return fn(*(args[i] if i in static else x for i, x in enumerate(traced)))

        return without_blocking(with_static, *(None if i in static else x for i, x in enumerate(args)))

    return jax.jit(fresh, static_argnums=static, donate_argnums=donate, compiler_options=dict(options) or None)
