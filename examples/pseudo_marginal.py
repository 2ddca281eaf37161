"""Pseudo-marginal Metropolis-Hastings (Andrieu and Roberts 2009): exact, with only an estimate of the likelihood.

The estimate's random key is part of the position, so a chain keeps its estimate until it accepts a move. Here
y ~ N(z, 1) with z ~ N(0, scale), which also has a closed form to compare with.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmc

y = np.array([1.3, -2.1, 0.4, 2.8, -0.7, 1.9], np.float32)
PARTICLES = 16


def logdensity(p):
    """The prior of the scale is exponential."""
    z = p["scale"] * jax.random.normal(p["key"], (PARTICLES, len(y)))
    return jnp.sum(jax.nn.logsumexp(norm.logpdf(y, z), 0)) - p["scale"]


def move(key, p):
    """A random factor is not symmetric: the Jacobian is the factor itself."""
    step, fresh = jax.random.split(key)
    log_factor = 0.8 * jax.random.normal(step)
    return {"scale": p["scale"] * jnp.exp(log_factor), "key": fresh}, log_factor


def main():
    start, kernel = {"scale": 1.0, "key": jax.random.key(1)}, jaxmc.metropolis(move, symmetric=False)
    run = jaxmc.sample(jax.random.key(0), logdensity, start, kernel, record=lambda p: p["scale"], thin=3)
    grid = np.linspace(0, 20, 2001)[:, None] + 0.005
    weights = np.exp(-np.sum(y**2 / (1 + grid**2) + np.log(1 + grid**2), 1) / 2 - grid[:, 0])
    estimate, exact = run.expectation(), weights @ grid[:, 0] / weights.sum()
    print(f"posterior mean of the scale {estimate}, exactly {exact:.4f}")
    return estimate, exact


if __name__ == "__main__":
    main()
