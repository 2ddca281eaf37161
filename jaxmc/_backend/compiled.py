"""`jit` for the library's own programs: with a bounded cache, and with compiler options where a CPU allows them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.switch import is_plain
from jaxmc._backend.tracers import is_traced, platform, staging

Options = tuple[tuple[str, Any], ...]

FAST_CODE: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ < (0, 13):  # a library call for each small sum costs more than it saves
    FAST_CODE["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
QUICK_COMPILATION: dict[str, Any] = {"xla_backend_optimization_level": 1}
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def compiled[**P, R](**settings: Any) -> "Callable[[Callable[P, R]], Compiled[P, R]]":
    """A decorator that makes a function `Compiled`."""
    return lambda fn: Compiled(fn, **settings)


@dataclasses.dataclass(frozen=True)
class Compiled[**P, R]:
    """A function of pytrees, which takes its arguments by position.

    Attributes:
        quick: whether it runs so little that compiling it quickly matters more; or a function of the arguments.
        tiny: a function of the arguments that says whether it runs so little as to need no optimising at all.
        static, donate: as `static_argnums` and `donate_argnums` of `jit`.
        one_core: whether XLA should leave the other cores alone.
    """

    fn: Callable[P, R]
    quick: bool | Callable[..., bool] = False
    tiny: Callable[..., bool] = lambda *_: False
    static: tuple[int, ...] = ()
    donate: tuple[int, ...] = ()
    one_core: bool = False

    @standard_numerics()
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        assert not kwargs
        return self.jitted(*args)(*args)

    def jitted(self, *args: Any) -> Any:
        """The `jax.jit` that a call with these arguments would use."""
        leaves, structure = jax.tree.flatten(args)
        key = structure, *(args[i] for i in self.static)
        # Only an outermost jit may have compiler options.
        inner = is_traced(leaves) or staging()
        if inner or is_plain():
            return _jitted(self.fn, key, (), self.static, ())
        if platform(leaves) != "cpu":
            return _jitted(self.fn, key, (), self.static, self.donate)
        quick = self.quick(*args) if callable(self.quick) else self.quick
        options = FAST_CODE | (QUICK_COMPILATION if quick else {}) | (_ONE_CORE if self.one_core else {})
        options |= _UNOPTIMISED if self.tiny(*args) else {}
        return _jitted(self.fn, key, tuple(filter(_is_accepted, options.items())), self.static, self.donate)


@functools.cache
def _is_accepted(option: tuple[str, Any]) -> bool:
    """Whether this version of XLA knows the option. Those that it does not are left out."""
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.lru_cache(maxsize=128)
def _jitted(fn: Any, key: Any, options: Options, static: tuple[int, ...], donate: tuple[int, ...]) -> Any:
    """One `jit` for each `key`, of a fresh function, so that evicting it frees its executables.

    A loop over targets that differ in a Python number would otherwise exhaust the process's memory maps.
    """

    @functools.wraps(fn)
    def fresh(*args: Any) -> Any:
        return fn(*args)

    return jax.jit(fresh, static_argnums=static, donate_argnums=donate, compiler_options=dict(options) or None)
