"""How much a posterior mean depends on the prior: 3 successes in 10 trials, under Beta(a, b)."""

import jax
import jax.numpy as jnp

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist


def posterior_mean(prior):
    def logdensity(p):
        return dist.Beta(*prior).log_prob(p) + 3 * jnp.log(p) + 7 * jnp.log1p(-p)

    return jaxmc.sample(jax.random.key(0), logdensity, 0.5, constraints=constraints.interval(0, 1)).expectation()


def main():
    sensitivity = jaxmc.gradient(posterior_mean)(jnp.array([2.0, 2.0]))
    print(sensitivity, f"exact {9 / 14**2:.5f} {-5 / 14**2:.5f}")
    return sensitivity


if __name__ == "__main__":
    main()
