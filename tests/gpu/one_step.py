"""One step of a kernel, alone, for tests that look at its program."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.extend import Noise
from jaxmc.kernels.base import Setting


def one_step(kernel, logdensity, size, num_chains, constraints=None):
    """A function that takes the step, and its arguments."""
    model = Model.of(logdensity, make_space(jnp.zeros(size), constraints), ())
    starts = np.random.default_rng(0).normal(size=(size, num_chains)).astype(model.space.dtype)

    def advance(kernel, state, key_bits):
        return kernel.advance(Noise.of(key_bits, num_chains, jnp.uint32(0)), model.target(), state)

    kernel = kernel.bind(Setting.of(model, (), num_chains))
    return advance, kernel, jax.jit(lambda x: kernel.start(model.target(), x))(starts), np.array([1, 2], np.uint32)
