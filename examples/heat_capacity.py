"""The heat capacity of a 4 x 4 Ising torus, as a derivative of its mean energy, with an error bar."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import distributions as dist

CRITICAL = float(np.log(1 + np.sqrt(2)) / 2)


def energy(spins):
    return -jnp.mean(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def spin(s, index, beta):
    i, j = index
    return dist.Bernoulli(logits=2 * beta * (s[i - 1, j] + s[i - 3, j] + s[i, j - 1] + s[i, j - 3]), values=(-1, 1))


def mean_energy(beta):
    kernel = jaxmc.chromatic(jaxmc.conditional(spin), np.indices((4, 4)).sum(0) % 2)
    start = jnp.ones((4, 4), jnp.int8)
    run = jaxmc.sample(jax.random.key(0), lambda s, beta: -beta * s.size * energy(s), start, kernel, args=(beta,))
    return run.expectation(energy)


def main():
    slope = jaxmc.gradient(mean_energy)(CRITICAL)
    print(f"heat capacity per site: {-(CRITICAL**2) * slope.value:.4f} +- {CRITICAL**2 * slope.stderr:.4f}")
    return slope


if __name__ == "__main__":
    main()
