"""Evaluating a wide function a tile of chains at a time, to stay in cache and to bound memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import PyTree, count_chains


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`size` chains at a time on each of `shards` devices. With no size, all at once."""

    size: int | None = None
    shards: int = 1

    @staticmethod
    def of(width: int, dimension: int, platform: str, shards: int = 1) -> "Tiling":
        """For a function that makes arrays of `width` elements from a position of `dimension`."""
        if width <= max(2 * dimension, 32):
            return Tiling(None, shards)
        # A CPU wants its arrays in cache, though no fewer than 128 chains if memory allows. A GPU wants few launches.
        size = max(2**17 // width, min(128, 2**24 // width)) if platform == "cpu" else 2**28 // width
        return Tiling(power_of_two(size), shards)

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
