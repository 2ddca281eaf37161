"""How the host driver advances the chains on an accelerator: in chunks whose draws are loops of known length.

Each length is a program of its own, and two programs may round differently. So where a chunk ends follows from the
step's operations, and never from a clock.
"""

import dataclasses

import jax
import numpy as np

from jaxmc._backend.work import OPEN_TURNS
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc import loop
from jaxmc.mcmc.draw_buffer import HostDraws
from jaxmc.mcmc.job import Job
from jaxmc.mcmc.loop import Chains, Segment
from jaxmc.mcmc.storage import DrawBuffer

_CHUNK = 0.5  # seconds, by a guess that may be some times out


@dataclasses.dataclass
class FixedChunks:
    job: Job
    kernel: Kernel
    key_bits: jax.Array
    buffer: DrawBuffer | None
    most_steps: int

    @staticmethod
    def of(job: Job, kernel: Kernel, key_bits: jax.Array, chains: Chains, buffer: DrawBuffer | None) -> "FixedChunks":
        seconds = loop.step_work(job, kernel, chains).seconds * max(float(kernel.traits().cost()) / OPEN_TURNS, 1)
        return FixedChunks(job, kernel, key_bits, buffer, max(int(_CHUNK / seconds), 1))

    def stop(self, segment: Segment, draws: HostDraws | None) -> int:
        """The step at which the next chunk ends. One whose `draws` go to the host must fit the buffer."""
        if draws is None or self.buffer is None:
            return segment.next_stop(self.most_steps)
        return segment.next_stop(min(self.most_steps, self.buffer.capacity * int(segment.thin)))

    def advance(self, chains: Chains, segment: Segment, until: int, draws: HostDraws | None) -> Chains:
        if segment.stream == loop.BURN_IN:
            return loop.discard(self.job, self.kernel, chains, self.key_bits, segment, np.int32(until))
        steps, thin, stride = until - int(segment.step), int(segment.thin), int(segment.stride)
        chains, self.buffer = loop.advance_by(
            self.job, self.kernel, chains, self.buffer, self.key_bits, segment, steps, thin, stride
        )
        if draws is not None and self.buffer is not None:
            for start, stop in draws.spans(segment, until, self.buffer):
                draws.put(self.buffer, start // thin, stop // thin, slice(None))
        return chains
