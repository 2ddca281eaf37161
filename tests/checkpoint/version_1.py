"""The calls behind version-1.zip, whose files jaxmc 0.4.0 wrote. Neither may change.

Each call was interrupted three times, and its file copied: in the tuning, in the burn-in and part of the way through
the draws. The copies are named `<call>/<stage>`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.extend import Kernel, accept, pytree
from tests.helpers import key, normal, quietly

STAGES = "tuning", "burn-in", "sampling"
SUPPORTS = {"b": constraints.positive}
START = {"a": np.zeros(2, np.float32), "b": 1.0}


def normal_gamma(p, shape):
    return shape * jnp.log(p["b"]) - p["b"] * (1 + jnp.sum(p["a"] ** 2) / 2)


def with_spins(p, shape):
    return normal_gamma(p, shape) + 0.3 * jnp.sum(p["s"] * jnp.roll(p["s"], 1)) + normal(p["c"]) + normal(p["k"] - 1)


@pytree
class Shuffle(Kernel):
    """A user's kernel that tunes. Inside `coordinatewise`, 0.4.0 left it untuned."""

    width: float = 2.1

    def advance(self, noise, target, x):
        new = x + self.width * noise["step"].normal(x.shape[:-1])
        height = target.logdensity(new)
        return accept(noise, x, new, height, height - target.logdensity(x))

    def begin_tuning(self, num_chains):
        return dataclasses.replace(self, width=jnp.float32(self.width))

    def update(self, info, phase):
        return dataclasses.replace(self, width=self.width * jnp.exp(info.acceptance_probability.mean() - 0.44))


exact_b = jaxmc.conditional(lambda p, shape: dist.Gamma(shape + 1.0, 1 + jnp.sum(p["a"] ** 2) / 2))
spin = jaxmc.conditional(
    lambda p, i, _: dist.Bernoulli(logits=0.6 * (p["s"][i - 1] + p["s"][(i + 1) % 4]), values=(-1, 1))
)
hop = jaxmc.metropolis(lambda key, k, _: jax.random.randint(key, (), 0, 3))
blocks = {
    "a": jaxmc.coordinatewise(jaxmc.slice_sampler()),
    "b": exact_b,
    "c": jaxmc.mala(),
    "k": jaxmc.mixture([jaxmc.enumeration(range(3)), hop]),
    "s": jaxmc.chromatic(spin, [0, 1, 0, 1]),
}
scan = jaxmc.gibbs(
    {
        "a": jaxmc.elliptical_slice(lambda p, _: dist.Normal(jnp.zeros(2), p["b"] ** -0.5)),
        "b": jaxmc.metropolis_hastings(lambda b, _: dist.Gamma(4.0, 4.0 / b)),
    },
    "random",
)
CALLS = {  # log-density, init, kernel, further options
    "nuts": (normal_gamma, START, jaxmc.nuts(), {}),
    "ensemble": (normal_gamma, START, jaxmc.ensemble(0.3), {"num_chains": 128}),
    "gibbs": (with_spins, START | {"c": 0.0, "k": 0, "s": np.ones(4, np.int8)}, jaxmc.gibbs(blocks), {}),
    "tempering": (normal_gamma, START, jaxmc.parallel_tempering(jaxmc.hmc(), num_rungs=3), {}),
    "moments": (normal_gamma, START, scan, {"record": jaxmc.moments(), "num_chains": 8, "num_draws": 300}),
    "own": (normal_gamma, START, jaxmc.gibbs({"a": jaxmc.coordinatewise(Shuffle()), "b": Shuffle()}), {}),
}


def sample(name, path):
    *call, options = CALLS[name]
    options = {"args": (4,), "constraints": SUPPORTS, "num_chains": 64, "num_draws": 24, "thin": 2} | options
    return quietly(jaxmc.sample, key(), *call, checkpoint=path, **options)
