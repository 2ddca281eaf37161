"""Evaluating a wide function a tile of chains at a time, to stay in cache and to bound memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc._backend.tracers import platform
from jaxmc.core.devices import accelerator_memory
from jaxmc.core.tree import PyTree, count_chains

ASSUMED_MEMORY = 60 * 10**9  # of an accelerator that does not say: JAX's usual three quarters of an H100's
_STATE_BYTES = 64  # for each entry of a position: about what a kernel with gradients holds anyway
SECOND_ORDER = 4  # tapes that a derivative of a gradient keeps: that of each pass, and their cotangents
_LEAST_TILE = 128  # chains, if memory allows: fewer would not repay reading the data


@dataclasses.dataclass(frozen=True)
class Room:
    """How large a device likes the arrays of one pass over many points to be, and how large they may be."""

    enough: int  # elements: a CPU's stay in cache, and an accelerator's take much longer than their launch
    most: int  # elements of one array, of which a function has several at a time
    tape: int  # bytes that reverse mode may keep
    is_cpu: bool

    @staticmethod
    def on(platform: str, memory: float | None) -> "Room":
        if platform == "cpu":  # for each thread
            return Room(2**17, 2**24, 2**29, True)
        memory = int(memory or ASSUMED_MEMORY)
        return Room(memory // 2**11, memory // 2**8, memory // 6, False)

    @staticmethod
    def of(inputs: PyTree) -> "Room":
        """Where a computation on `inputs` runs."""
        where = platform(inputs)
        return Room.on(where, None if where == "cpu" else accelerator_memory(inputs))

    def points(self, width: int) -> int:
        """That are enough for one pass, if each makes arrays of `width` elements."""
        return power_of_two(max(self.enough // width, min(_LEAST_TILE, self.most // width)))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`size` chains at a time on each of `shards` devices. With no size, all at once."""

    size: int | None = None
    shards: int = 1
    tapes: int | None = None  # how many chains' tapes of reverse mode fit in memory together, if that is a limit

    @staticmethod
    def of(width: int, tape: int, dimension: int, room: Room, shards: int = 1) -> "Tiling":
        """For a function of a position of `dimension` that makes arrays of `width` elements, and a `tape` of bytes."""
        # One that takes little more than the chains' states do is not worth dividing.
        tapes = power_of_two(room.tape // tape) if tape > _STATE_BYTES * max(dimension, 16) else None
        if width <= max(2 * dimension, 32):
            return Tiling(None, shards, tapes)
        # A step is many launches, so an accelerator takes as many chains as it can.
        return Tiling(room.points(width) if room.is_cpu else power_of_two(room.most // width), shards, tapes)

    def differentiated(self, tapes_each: int = 1) -> "Tiling":
        """For reverse mode, which keeps `tapes_each` tapes for a chain."""
        if self.tapes is None:
            return self
        size = max(self.tapes // tapes_each, 1)
        return Tiling(min(size, self.size or size), self.shards, self.tapes)

    def map(self, fn: Callable[..., Any], *trees: PyTree) -> Any:
        """`fn(*trees)`, for a function that treats each chain on its own."""
        chains = count_chains(trees)
        shards = self.shards if chains % self.shards == 0 else 1
        local = chains // shards
        if self.size is None or local <= self.size:
            return fn(*trees)
        tiles = -(-local // self.size)
        size = -(-local // tiles)

        def split(leaf: jax.Array) -> jax.Array:
            shape = leaf.shape[:-1]
            leaf = leaf.reshape(*shape, shards, local)
            if tiles * size > local:
                leaf = jnp.concatenate(
                    [leaf, jnp.broadcast_to(leaf[..., -1:], (*shape, shards, tiles * size - local))], -1
                )
            return jnp.moveaxis(leaf.reshape(*shape, shards, tiles, size), -2, 0).reshape(tiles, *shape, shards * size)

        def join(leaf: jax.Array) -> jax.Array:
            shape = leaf.shape[1:-1]
            leaf = jnp.moveaxis(leaf.reshape(tiles, *shape, shards, size), 0, -2)
            return leaf.reshape(*shape, shards, tiles * size)[..., :local].reshape(*shape, chains)

        return jax.tree.map(join, jax.lax.map(lambda tile: fn(*tile), jax.tree.map(split, trees)))


def power_of_two(limit: int) -> int:
    """The largest that is not over `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1
