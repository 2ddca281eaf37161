"""Gibbs sampling inside one array, an entry at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import platform
from jaxmc.core.errors import whole_number
from jaxmc.core.space import Space
from jaxmc.core.target import Cached, Target
from jaxmc.core.tiles import Room, Tiling
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, Setting, Targets, Values, as_leafless, check_kernel
from jaxmc.kernels.combinator import Faults, innermost, move, uses_gradient
from jaxmc.kernels.conditional import Conditional
from jaxmc.kernels.info import Info
from jaxmc.kernels.local import Cache, bind_local
from jaxmc.kernels.slice import EllipticalSlice
from jaxmc.kernels.stacked import Stacked, bind_copies, own_copies
from jaxmc.kernels.sweep_audit import audit_sweep
from jaxmc.random.noise import Noise
from jaxmc.tuning.schedule import Phase

_FEW_TILES = 4  # up to which a sweep is written out for an accelerator, where a loop's counter and totals are launches

# From (entry, its kernel, the sweep so far): the entry's new value in each array, a tally to add up, and a report.
Visit = Callable[[jax.Array, Kernel, "Swept"], tuple[Values, Any, Any]]


class Swept(NamedTuple):
    """One array, or a coupled pair, part of the way through a sweep."""

    arrays: Values
    caches: Values
    totals: Any  # of the tallies: flags are joined by "or". They have an axis for the entries that move at once.


def coordinatewise(
    kernel: Kernel, *, local: Callable[..., Any] | None = None, entry_ndim: int = 0, cache: Cache | None = None
) -> Kernel:
    """Update x_1, ..., x_n in turn by `kernel`, which is tuned for each, in a loop that compiles once.

    A conditional is `fn(position, index, *args)`, where `x[index]` is the entry. Any other kernel evaluates the whole
    log-density for each entry, unless it has `local`.

    Args:
        local: `local(position, index, value, *args)` gives the terms of the log-density that involve the entry, with it
            set to `value`. It is checked against the joint.
        entry_ndim: the trailing axes that belong to an entry. With 1 each row is one, such as a particle.
        cache: from `jaxmc.cache`.

    >>> chain = lambda s: 0.3 * jnp.sum(s[1:] * s[:-1])
    >>> run = jaxmc.sample(key, chain, jnp.ones(5, jnp.int8), jaxmc.coordinatewise(jaxmc.enumeration([-1, 1])))
    >>> run.draws.shape, run.draws.dtype
    ((1024, 100, 5), dtype('int8'))
    """
    if not (cache is None or isinstance(cache, Cache)):
        raise TypeError(f"cache must come from jaxmc.cache(build, update), not be a {type(cache).__name__}.")
    return Coordinatewise(
        check_kernel(kernel, "The argument of coordinatewise"),
        None if local is None else as_leafless(local, "local"),
        cache,
        whole_number("entry_ndim", entry_ndim, 0),
    )


@pytree
class Coordinatewise(Stacked):
    kernel: Kernel
    local: Any
    cache: Cache | None
    entry_ndim: int = static()
    shape: tuple[int, ...] | None = static(default=None)  # of the sites, once bound
    where: str = static(default="")  # its name in messages

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    def bind(self, setting: Setting) -> Self:
        space, who = setting.space, type(self).__name__.lower()
        if not isinstance(space.layout.numbered(), int) or len(space.layout.shapes[0]) <= self.entry_ndim:
            raise ValueError(
                f"{who} updates one array, of more than {self.entry_ndim} axes, but {setting.name} has "
                f"{space.layout.example()}. Give it a gibbs block."
            )
        shape = space.layout.shapes[0]
        bound = self._with(shape=shape[: len(shape) - self.entry_ndim], where=setting.name)
        position, index = setting.given[0], jax.eval_shape(bound.index, np.int32(0))
        entry = bound.entry_space(space, np.int32(0))
        if _ties_entries(entry):
            raise ValueError(
                f"The constraint on '{space.layout.names[0]}' ties its entries, so {who} cannot move one. Make each "
                "row an entry, by entry_ndim or by the shape of colors."
            )
        indexed = any(isinstance(part, Conditional | EllipticalSlice) for part in innermost(self.kernel))
        if len(setting.given) > 1 and (indexed or self.local is not None or self.cache is not None):
            raise ValueError("A sweep within a sweep has no index: give the outer one any conditional, local or cache.")
        cache = None if self.cache is None else self.cache.bind(setting, index, entry.layout.example())
        given = position if cache is None else Cached(position, cache.build.output), index
        inner = dataclasses.replace(
            setting, space=entry, given=given, nested=True, has_density=setting.has_density or self.local is not None
        )
        bound = bound._with(
            kernel=bind_copies(self.kernel, inner, bound.size, self.shape is not None),
            local=None if self.local is None else bind_local(self.local, inner),
            cache=cache,
        )
        if not space.is_periodic or jnp.ndim(space.leaf_periods[0]) <= self.entry_ndim:
            return bound
        return bound.each_copy(  # since each entry has a period of its own
            lambda copy, entry: copy.bind(dataclasses.replace(inner, space=bound.entry_space(space, entry))),
            jnp.arange(bound.size, dtype=jnp.int32),
        )

    def index(self, entry: Any) -> Any:
        assert self.shape is not None
        return entry if len(self.shape) == 1 else jnp.unravel_index(entry, self.shape)

    def entry_space(self, space: Space, entry: Any) -> Space:
        shape = space.layout.shapes[0]

        def pick(bound: Any) -> Any:
            return jnp.broadcast_to(bound, shape)[self.index(entry)] if jnp.ndim(bound) > self.entry_ndim else bound

        layout = dataclasses.replace(space.layout, shapes=(shape[len(shape) - self.entry_ndim :],))
        return Space(jax.tree.map(pick, space.constraints), layout)

    def build_cache(self, target: Target, array: jax.Array) -> PyTree:
        return None if self.cache is None else self.cache.build.over_chains(target.embed(array, target.context))

    def entry_target(self, target: Target, array: jax.Array, entry: jax.Array, cache: PyTree = None) -> Target:
        def local(position: PyTree, index: Any, value: jax.Array) -> jax.Array:
            return self.local.over_chains(position, index, value, shared=(1,))

        cache = self.build_cache(target, array) if cache is None else cache
        space = self.entry_space(target.space, entry)
        return target.at(space, array, self.index(entry), cache, None if self.local is None else local, self.tapes)

    @property
    def tapes(self) -> int | None:
        """How many gradients of `local` fit in memory together, if that is a limit."""
        if self.local is None or not uses_gradient(self.kernel):
            return None
        return Tiling.of(1, self.local.tape, 1, Room.of(self.local)).tapes

    def moves_classes(self, target: Target) -> bool:
        return False

    def groups(self, target: Target, num_chains: int) -> np.ndarray:
        """The entries in the order of their turns. With a second axis, those of a row are moved at once."""
        return np.arange(self.size, dtype=np.int32)

    def sweep(self, visit: Visit, targets: Targets, arrays: Values) -> tuple[Swept, Any]:
        """A `visit` to every entry. Their reports are on a leading axis, and their totals have none."""
        groups = self.groups(targets[0], arrays[0].shape[-1])
        places = np.unique(groups, return_index=True)[1]  # of each entry's first mention
        counted = np.isin(np.arange(groups.size), places).reshape(groups.shape)

        @jax.jit  # so that it is traced once
        def visit_all(entries: jax.Array, swept: Swept) -> tuple[Values, Any, Any]:
            def one(entry: jax.Array) -> tuple[Values, Any, Any]:
                return visit(entry, self.copy(entry), swept)

            return (jax.vmap(one) if entries.ndim else one)(entries)

        def turn(swept: Swept, item: tuple[jax.Array, jax.Array]) -> tuple[Swept, Any]:
            entries, counts = item
            (new, tally, report), index, caches = visit_all(entries, swept), self.index(entries), swept.caches
            if self.cache is not None:
                caches = tuple(
                    self.cache.update.over_chains(cache, target.embed(array, target.context), index, x, shared=(2,))
                    for cache, target, array, x in zip(caches, targets, swept.arrays, new, strict=True)
                )
            arrays = tuple(array.at[index].set(x) for array, x in zip(swept.arrays, new, strict=True))
            totals = jax.tree.map(lambda t, x: t + jnp.where(counts[..., None], x, False), swept.totals, tally)
            return Swept(arrays, caches, totals), report

        start = Swept(arrays, tuple(map(self.build_cache, targets, arrays)), None)
        start = start._replace(totals=jax.tree.map(jnp.zeros_like, visit_all.eval_shape(groups[0], start)[1]))
        unroll = groups.ndim == 2 and len(groups) <= _FEW_TILES and platform() != "cpu"
        swept, reports = jax.lax.scan(turn, start, (groups, counted), unroll=unroll)
        if groups.ndim == 1:
            return swept, reports
        totals = jax.tree.map(lambda x: x.any(0) if x.dtype == bool else x.sum(0), swept.totals)
        return swept._replace(totals=totals), jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[places], reports)

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        tunes = bool(own_copies(self.kernel)[0])

        def visit(entry: jax.Array, kernel: Kernel, swept: Swept) -> tuple[Values, Info, Info | None]:
            each = zip(targets, swept.arrays, swept.caches, strict=True)
            inner = tuple(self.entry_target(target, array, entry, cache) for target, array, cache in each)
            new, info = move(kernel, noise.at(entry), inner, tuple(x[self.index(entry)] for x in swept.arrays))
            return new, _tally(info), info if tunes else None

        (values, _, total), infos = self.sweep(visit, targets, values)
        return values, Info(
            total.acceptance_probability / self.size, total.accepted / self.size, total.events, (), infos
        )

    def audit(self, noise: Noise, target: Target, value: PyTree) -> Faults:
        return audit_sweep(self, noise, target, value)

    def update(self, info: Info, phase: Phase) -> Self:
        return self.each_copy(lambda kernel, own: kernel.update(own, phase), info.evidence)


def _ties_entries(entry: Space) -> bool:
    """A constraint acts on trailing axes, so it ties nothing if an entry has enough of them."""
    try:
        return not entry.free_shapes
    except ValueError:
        return True


def _tally(info: Info) -> Info:
    """What a sweep adds up of an entry's `Info`."""
    events: dict[str, jax.Array] = {}
    for name, flags in info.all_events():
        if name != "_skipped":
            events[name] = events.get(name, False) | flags
    return Info(info.acceptance_probability, info.accepted.astype(jnp.float32), events)
