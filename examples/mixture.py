"""A mixture of two unit normals with latent labels: weights ~ Dirichlet(1, 1), means ~ N(0, 10).

The labels can switch, so the run records, and is judged on, the means in order.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import distributions as dist


def simulate(size):
    rng = np.random.default_rng(0)
    return rng.normal(np.where(rng.random(size) < 0.3, -2.0, 2.0))


def logdensity(p, y):
    fit = jnp.log(p["weights"])[p["labels"]] - 0.5 * (y - p["means"][p["labels"]]) ** 2
    return fit.sum() - 0.5 * jnp.sum((p["means"] / 10) ** 2)


def labels(p, y):
    (a, b), odds = p["means"], p["weights"][1] / p["weights"][0]
    return dist.Bernoulli(logits=jnp.log(odds) + (b - a) * (y - (a + b) / 2))


def by_label(p, values):
    second = jnp.sum(p["labels"] * values)
    return jnp.stack([values.sum() - second, second])


def means(p, y):
    precision = by_label(p, jnp.ones_like(y)) + 1 / 10**2
    return dist.Normal(by_label(p, y) / precision, precision**-0.5)


kernel = jaxmc.gibbs(
    {
        "labels": jaxmc.conditional(labels),
        "means": jaxmc.conditional(means),
        "weights": jaxmc.conditional(lambda p, y: dist.Dirichlet(1 + by_label(p, jnp.ones_like(y)))),
    }
)


def sample(key, y, **options):
    init = {"labels": jnp.zeros(len(y), jnp.int8), "means": jnp.array([-1.0, 1.0]), "weights": jnp.full(2, 0.5)}

    def record(p):
        return {"low": p["means"].min(), "high": p["means"].max()}

    return jaxmc.sample(key, logdensity, init, kernel, args=(y,), record=record, **options)


def main(size=200, **options):
    run = sample(jax.random.key(0), simulate(size), **options)
    print(run.summary())
    return run


if __name__ == "__main__":
    main()
