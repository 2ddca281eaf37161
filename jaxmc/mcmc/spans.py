"""Loops over a span of steps, whose length is either data or known while compiling.

An accelerator's host launches a loop of known length without looking back. At each turn of any other it has to wait
for the device, which takes longer than a cheap step does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import platform

_BATCH = 8  # steps for each wait. Those that are left over wait one by one, so more would slow short rounds of burn-in.

type Piece[T] = Callable[[Any, Span, Any, T], T]


class OpenSpan(NamedTuple):
    """The steps from `start` to `stop`, which are data, so that one program serves every length."""

    start: Any
    stop: Any

    def each_step[T](self, body: Callable[[Any, T], T], carry: T) -> T:
        start = self.start
        if platform() != "cpu":

            def batch(i: Any, carry: T) -> T:
                return KnownSpan(self.start + i * _BATCH, _BATCH).each_step(body, carry)

            count = quotient(self.stop - start, _BATCH)
            start, carry = start + count * _BATCH, jax.lax.fori_loop(jnp.int32(0), count, batch, carry)
        return jax.lax.fori_loop(start, self.stop, body, carry)

    def each_piece[T](self, unit: Any, body: Piece[T], carry: T) -> T:
        """Cut the span at the multiples of `unit`, and call `body(index, piece, whole, carry)` on each piece.

        A piece is `whole` if it ends at such a multiple.
        """

        def piece(loop: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            start, carry = loop
            index = quotient(start, unit)
            stop = jnp.minimum((index + 1) * unit, self.stop)
            return stop, body(index, OpenSpan(start, stop), stop == (index + 1) * unit, carry)

        return jax.lax.while_loop(lambda loop: loop[0] < self.stop, piece, (self.start, carry))[1]


class KnownSpan(NamedTuple):
    """The `length` steps from `start`, in loops of known length. One that passes a multiple of a unit begins at one."""

    start: Any
    length: int
    unroll: int = 1  # the steps in one turn of a loop

    def each_step[T](self, body: Callable[[Any, T], T], carry: T) -> T:
        return _repeat(self.length, lambda i, carry: body(self.start + i, carry), carry, self.unroll)

    def each_piece[T](self, unit: int, body: Piece[T], carry: T) -> T:
        first, (count, rest) = quotient(self.start, unit), divmod(self.length, unit)
        if not count:
            return body(first, self, self.start + rest == (first + 1) * unit, carry)

        def piece(i: Any, carry: T) -> T:
            return body(first + i, KnownSpan(self.start + i * unit, unit, self.unroll), True, carry)

        carry = _repeat(count, piece, carry, max(self.unroll // unit, 1))
        return body(first + count, KnownSpan(self.start + count * unit, rest), False, carry) if rest else carry


type Span = OpenSpan | KnownSpan


def quotient(a: Any, b: Any) -> jax.Array:
    """Of numbers that are not negative, in one operation where `//` takes several."""
    return jax.lax.div(jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32))


def _repeat[T](count: int, body: Callable[[Any, T], T], carry: T, unroll: int) -> T:
    return jax.lax.fori_loop(np.int32(0), np.int32(count), body, carry, unroll=min(unroll, count))
