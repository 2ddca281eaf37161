"""The Threefry block ciphers of Salmon et al. (2011), with their full 20 rounds.

They are unrolled here so that XLA vectorises them; JAX's own CPU lowering is a loop.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = {
    2: ((13,), (15,), (26,), (6,), (17,), (29,), (16,), (24,)),
    4: ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)),
}


@jax.jit
def threefry(key: Sequence[jax.Array], counter: Sequence[jax.Array]) -> list[jax.Array]:
    """Encrypt a `counter` of two or four words under a `key` of as many."""
    size, parity = len(key), _PARITY
    for word in key:
        parity = lax.bitwise_xor(parity, word)
    keys = [*key, parity]

    def keyed(x: Sequence[jax.Array], turn: int) -> list[jax.Array]:
        added = [keys[(turn + i) % (size + 1)] for i in range(size)]
        return list(map(lax.add, x, [*added[:-1], lax.add(added[-1], np.uint32(turn))]))

    x = keyed(counter, 0)
    for turn in range(20):
        for i, bits in zip(range(0, size, 2), _ROTATIONS[size][turn % 8], strict=True):
            x[i] = lax.add(x[i], x[i + 1])
            high, low = (
                lax.shift_left(x[i + 1], np.uint32(bits)),
                lax.shift_right_logical(x[i + 1], np.uint32(32 - bits)),
            )
            x[i + 1] = lax.bitwise_xor(lax.bitwise_or(high, low), x[i])
        x[1], x[-1] = x[-1], x[1]
        if turn % 4 == 3:
            x = keyed(x, turn // 4 + 1)
    return x
