"""Logistic regression by Gibbs sampling with Polya-Gamma latents, beside the exact answer.

y ~ Bernoulli(logits = X beta), beta ~ Normal(0, 2^2 I). Given omega ~ PolyaGamma(1, X beta), the likelihood is Gaussian
in beta (Polson, Scott and Windle 2013). For successes out of n trials, the count is n and kappa is y - n / 2.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import distributions as dist

N, PRIOR_SD = 40, 2.0
rng = np.random.default_rng(0)
X = np.stack([np.ones(N), rng.normal(size=N)], 1)
y = rng.logistic(size=N) < X @ [-0.5, 1.5]
kappa = y - 0.5


def logdensity(p):
    """The joint of beta and omega, against which the conditionals are checked."""
    logits = X @ p["beta"]
    prior = dist.Normal(0.0, PRIOR_SD).log_prob(p["beta"]).sum() + dist.PolyaGamma(1.0).log_prob(p["omega"]).sum()
    return prior + jnp.sum(kappa * logits - p["omega"] * logits**2 / 2)


def omega(p):
    return dist.PolyaGamma(1.0, X @ p["beta"])


def beta(p):
    precision = X.T @ (p["omega"][:, None] * X) + jnp.eye(2) / PRIOR_SD**2
    return dist.MultivariateNormal(jnp.linalg.solve(precision, X.T @ kappa), precision=precision)


kernel = jaxmc.gibbs({"omega": jaxmc.conditional(omega), "beta": jaxmc.conditional(beta)})


def exact():
    """The mean of beta, by quadrature over a grid."""
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 161)] * 2), -1).reshape(-1, 2)
    logits = grid @ X.T
    logs = logits @ y - np.logaddexp(0, logits).sum(1) - np.sum(grid**2, 1) / (2 * PRIOR_SD**2)
    return np.average(grid, 0, np.exp(logs - logs.max()))


def main():
    run = jaxmc.sample(jax.random.key(0), logdensity, {"omega": jnp.ones(N), "beta": jnp.zeros(2)}, kernel)
    mean = run.expectation(lambda p: p["beta"])
    print(f"Mean of beta: {mean.value} +- {mean.stderr}\nExact:        {exact()}")
    return mean


if __name__ == "__main__":
    main()
