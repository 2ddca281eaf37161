"""The Ising model on a torus, by chequerboard Gibbs sampling, below, at and above its critical point."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmc
from jaxmc import distributions as dist

CRITICAL = float(np.log(1 + np.sqrt(2)) / 2)


def energy(spins):
    """For each site."""
    return -jnp.mean(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def logdensity(spins, beta):
    return -beta * spins.size * energy(spins)


def spin(s, index, beta):
    (i, j), n = index, len(s)
    field = s[i - 1, j] + s[(i + 1) % n, j] + s[i, j - 1] + s[i, (j + 1) % n]
    return dist.Bernoulli(logits=2 * beta * field, values=(-1, 1))


def kernel(side):
    return jaxmc.chromatic(jaxmc.conditional(spin), np.indices((side, side)).sum(0) % 2)


def main(side=32):
    _, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    start, estimates = jnp.ones((side, side), jnp.int8), []
    for ax, beta in zip(axes, (0.3, CRITICAL, 0.5), strict=True):
        run = jaxmc.sample(
            jax.random.key(0), logdensity, start, kernel(side), args=(beta,), record=energy, num_chains=256, thin=10
        )
        estimates.append(run.expectation())
        print(f"beta {beta:.4f}: energy per site {estimates[-1]}")
        ax.imshow(run.last_position[0], cmap="grey", vmin=-1, vmax=1)
        ax.set(title=f"beta = {beta:.2f}", xticks=[], yticks=[])
    plt.savefig("ising.png")
    return estimates


if __name__ == "__main__":
    main()
