"""How much work to give an accelerator at once."""

from typing import Any

import jax

from jaxmc._backend.tracers import platform

# Elements: about 15 for each thread of an H100, and as floats a third of its cache. Beyond that a launch costs little
# beside its work, so joining more turns of a loop would only take memory.
FULL_LAUNCH = 2**22
_TERMS = 16  # of a series. XLA cuts a much longer one into several kernels, and stores its terms between them.


def terms_per_turn() -> int:
    """The `unroll` of a loop that sums a series. On an accelerator each turn is a launch or more."""
    return 1 if platform() == "cpu" else _TERMS


def copies_at_once(tree: Any, num_chains: int, tile: int | None) -> int:
    """How many copies of `tree` make a full launch, and have no more chains in all than a `tile`. It may be none."""
    elements = sum(leaf.size for leaf in jax.tree.leaves(tree))
    return min(FULL_LAUNCH // max(elements, 1), (tile or FULL_LAUNCH) // num_chains)


def largest_divisor(count: int, limit: int) -> int | None:
    """A `batch_size` for `lax.map` that leaves no remainder to compile apart, or None for one at a time."""
    return next((size for size in range(min(limit, count), 1, -1) if count % size == 0), None)
