"""A straight line through data on their raw scale, by random-walk Metropolis-Hastings."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc import constraints

rng = np.random.default_rng(0)
x = rng.normal(170, 10, 200)
y = -80 + 0.9 * x + rng.normal(0, 8, 200)


def logdensity(p, x, y):
    residuals = y - p["intercept"] - p["slope"] * x
    return -0.5 * jnp.sum((residuals / p["sigma"]) ** 2) - (len(y) + 1) * jnp.log(p["sigma"])


def main():
    run = jaxmc.sample(
        jax.random.key(0),
        logdensity,
        {"intercept": 0.0, "slope": 0.0, "sigma": 1.0},
        jaxmc.random_walk(),
        args=(x, y),
        constraints={"sigma": constraints.positive},
    )
    print(run.summary())
    print("Least squares: slope {:.4f}, intercept {:.2f}".format(*np.polyfit(x, y, 1)))
    return run


if __name__ == "__main__":
    main()
