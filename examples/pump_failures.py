"""Failure rates of ten pumps by Gibbs sampling, in 4,096 chains, beside the exact answer.

failures ~ Poisson(rate * hours), rate ~ Gamma(1.802, beta), beta ~ Gamma(0.01, 1).
The data are from Gaver and O'Muircheartaigh (1987).
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import distributions as dist

failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22.0])
hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])  # in thousands
ALPHA = 1.802


def logdensity(p):
    prior = dist.Gamma(0.01, 1.0).log_prob(p["beta"]) + dist.Gamma(ALPHA, p["beta"]).log_prob(p["rates"]).sum()
    return prior + jnp.sum(failures * jnp.log(p["rates"]) - p["rates"] * hours)


kernel = jaxmc.gibbs(
    {
        "rates": jaxmc.conditional(lambda p: dist.Gamma(ALPHA + failures, p["beta"] + hours)),
        "beta": jaxmc.conditional(lambda p: dist.Gamma(0.01 + 10 * ALPHA, 1 + p["rates"].sum())),
    }
)


def init(key):
    draws = dist.Exponential(1.0).sample(key, 11)
    return {"rates": draws[:10], "beta": draws[10]}


def exact():
    """The mean and sd of beta. The rates integrate out, which leaves one dimension for quadrature."""
    beta = np.linspace(0.01, 15, 20_000)
    logs = (10 * ALPHA - 0.99) * np.log(beta) - beta - np.log(beta[:, None] + hours) @ (ALPHA + failures)
    weights = np.exp(logs - logs.max())
    mean = np.average(beta, weights=weights)
    return mean, np.sqrt(np.average((beta - mean) ** 2, weights=weights))


def main():
    run = jaxmc.sample(jax.random.key(0), logdensity, init, kernel, num_chains=4096)
    print(run.summary())
    print("\nExact for beta: mean {:.4f}, sd {:.4f}".format(*exact()))
    return run


if __name__ == "__main__":
    main()
