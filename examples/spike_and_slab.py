"""Which predictors matter: y ~ N(X (included * effects), 1), included ~ Bernoulli(0.2), effects ~ N(0, 1)."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import distributions as dist


def simulate(size):
    """The data's sufficient statistics."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 8))
    y = x @ [1.0, -0.7, 0.25, 0, 0, 0, 0, 0] + rng.normal(size=size)
    return x.T @ x, x.T @ y


def logdensity(p, gram, cross):
    active = p["included"] * p["effects"]
    prior = p["included"].sum() * jnp.log(0.2 / 0.8) - 0.5 * jnp.sum(p["effects"] ** 2)
    return prior + active @ (cross - 0.5 * gram @ active)


def effect(p, j, gram, cross):
    others = (p["included"] * p["effects"]).at[j].set(0)
    precision = 1 + p["included"][j] * gram[j, j]
    return dist.Normal(p["included"][j] * (cross[j] - gram[j] @ others) / precision, precision**-0.5)


kernel = jaxmc.gibbs(
    {
        "included": jaxmc.coordinatewise(jaxmc.enumeration([False, True])),
        "effects": jaxmc.coordinatewise(jaxmc.conditional(effect)),
    }
)


def main(size=100, **options):
    init = {"included": jnp.ones(8, bool), "effects": jnp.zeros(8)}
    run = jaxmc.sample(jax.random.key(0), logdensity, init, kernel, args=simulate(size), **options)
    inclusion = run.expectation(lambda p: p["included"])
    print("Inclusion probabilities:", inclusion)
    return inclusion


if __name__ == "__main__":
    main()
