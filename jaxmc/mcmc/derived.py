"""A function's values at every stored draw, such as deterministic sites or pointwise log-likelihoods."""

import math
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.machine import memory_bytes
from jaxmc._backend.thread_pool import aligned_empty
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import stopped
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout
from jaxmc.core.tiles import Room, Tiling
from jaxmc.core.traced import Traced
from jaxmc.core.tree import chains_last

_COPIES = 3  # of the result, which whatever reads it may need
_LEAST_WIDTH = 8  # numbers that are worked out for each draw, however small it is

Packs = tuple[Any, ...]


def fits(size: int) -> bool:
    """Whether a result of so many bytes is allowed."""
    return _COPIES * size <= memory_bytes()


def at_draws(f: Traced, layout: Layout, packs: Packs, what: str, remedy: str) -> Packs:
    """The `(chain, draw, entry)` packs of `f`'s output, a tile of draws at a time. Outside a trace they are NumPy's."""
    f, shape, sizes = stopped(f), packs[0].shape[:2], Layout.of(f.output).pack_sizes
    count = math.prod(shape)
    tile = min(Room.of(packs).points(max(f.width, layout.size, sum(sizes.values()), _LEAST_WIDTH)), count)
    if is_traced((f, packs)):
        return _all_tiles(f, packs, layout, tile)
    needed = count * sum(dtype.itemsize * size for dtype, size in sizes.items())
    if not fits(needed):
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.1f} GB ({count:,} draws of {sum(sizes.values()):,} values), over a "
            f"third of the {memory_bytes() / 1e9:,.1f} GB of memory. {remedy}"
        )
    results = [aligned_empty((count, size), dtype) for dtype, size in sizes.items()]
    with jax.core.eval_context():
        for start in range(0, count, tile):
            start = min(start, count - tile)  # so that the last is as long as the others
            for result, new in zip(results, to_host(_one_tile(f, packs, np.int32(start), layout, tile)), strict=True):
                result[start : start + tile] = new
    return tuple(result.reshape(*shape, -1) for result in results)


def _evaluate(f: Traced, layout: Layout, rows: list[jax.Array]) -> Packs:
    """From `(draw, entry)` packs to `(entry, draw)` ones."""
    return Layout.of(f.output).pack(f.over_chains(chains_last(layout.unpack(rows))))


@compiled(quick=True, static=(3, 4))
def _one_tile(f: Traced, packs: Packs, start: Any, layout: Layout, tile: int) -> Packs:
    rows = [jax.lax.dynamic_slice_in_dim(jax.lax.collapse(pack, 0, 2), start, tile) for pack in packs]
    return tuple(pack.T for pack in _evaluate(f, layout, rows))


@compiled(static=(2, 3))
def _all_tiles(f: Traced, packs: Packs, layout: Layout, tile: int) -> Packs:
    columns = [jax.lax.collapse(pack, 0, 2).T for pack in packs]
    results = Tiling(tile).map(lambda *columns: _evaluate(f, layout, [x.T for x in columns]), *columns)
    return tuple(x.T.reshape(*packs[0].shape[:2], -1) for x in results)
