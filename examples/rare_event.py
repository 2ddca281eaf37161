"""P(Z > 5) for a standard normal, which plain sampling would see three times in ten million draws."""

import math

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxmc
from jaxmc import distributions as dist

EXACT = math.erfc(5 / math.sqrt(2)) / 2


def main():
    result = jaxmc.importance_sample(jax.random.key(0), dist.Normal().log_prob, dist.Normal(5.0), 100_000)
    chance = result.expectation(lambda x: x > 5, self_normalize=False)
    print(chance, f"exact {EXACT:.4g}")

    x, bins = np.asarray(result.draws), np.linspace(2, 8, 61)
    _, ax = plt.subplots(layout="constrained")
    ax.hist(x, bins, density=True, color="lightgrey", label="draws")
    ax.hist(x, bins, density=True, weights=np.exp(result.log_weights) * (x > 5), alpha=0.7, label="their contribution")
    ax.legend()
    plt.savefig("rare_event.png")
    return chance


if __name__ == "__main__":
    main()
