"""Accept-reject sampling of a wavy density, under an envelope that is found for you."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmc
from jaxmc import distributions as dist

proposal = dist.StudentT(5.0)


def logdensity(x):
    return -(x**2) / 2 + jnp.log(1.2 + jnp.sin(4 * x))


def main():
    result = jaxmc.rejection_sample(jax.random.key(0), logdensity, proposal, 100_000)
    print(f"acceptance {result.acceptance_rate:.3f}, log normaliser {result.log_normalizer}")

    def envelope(x):
        return np.exp(result.log_bound + proposal.log_prob(x))

    rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 400)
    x = rng.standard_t(5, 2000)
    height = rng.random(2000) * envelope(x)
    kept = height < np.exp(logdensity(x))
    _, ax = plt.subplots(layout="constrained")
    ax.scatter(x[kept], height[kept], s=4, label="accepted")
    ax.scatter(x[~kept], height[~kept], s=4, color="lightgrey", label="rejected")
    ax.plot(grid, np.exp(logdensity(grid)), label="target")
    ax.plot(grid, envelope(grid), label="envelope")
    ax.set(xlim=(-4, 4))
    ax.legend()
    plt.savefig("envelope.png")
    return result


if __name__ == "__main__":
    main()
