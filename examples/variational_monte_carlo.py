"""Variational Monte Carlo for helium: sampling, tuning and the energy's gradient in one jitted step.

For the trial function exp(-alpha (r1 + r2)), the energy is alpha^2 - 27 alpha / 8: at best -2.8477, at alpha = 27/16.
"""

import jax
import jax.numpy as jnp

import jaxmc


def log_psi(x, alpha):  # x holds the places of the two electrons
    return -alpha * jnp.linalg.norm(x, axis=1).sum()


def logdensity(x, alpha):
    return 2 * log_psi(x, alpha)


def local_energy(x, alpha):
    """H psi / psi, in hartrees."""
    slope, curvature = jax.grad(log_psi)(x, alpha), jax.hessian(log_psi)(x, alpha)
    kinetic = -(jnp.einsum("ijij", curvature) + jnp.sum(slope**2)) / 2
    return kinetic - jnp.sum(2 / jnp.linalg.norm(x, axis=1)) + 1 / jnp.linalg.norm(x[0] - x[1])


@jax.jit
def step(key, alpha, kernel, state, rate):
    state, info = kernel.step(key, logdensity, state, args=(alpha,), num_steps=20)

    def energy(trial):  # H is Hermitian, so only the density's dependence on alpha counts
        estimate = jaxmc.average(lambda x: local_energy(x, alpha), logdensity, state.position, args=(trial,))
        return estimate.value, estimate

    slope, estimate = jax.grad(energy, has_aux=True)(alpha)
    return alpha - rate * slope, kernel.retune(info), state, estimate


def main():
    first, second, *keys = jax.random.split(jax.random.key(0), 62)
    alpha, kernel = jnp.float32(1), jaxmc.random_walk()
    state = kernel.init(first, logdensity, jaxmc.per_chain(jax.random.normal(second, (4096, 2, 3))), args=(alpha,))
    for i, key in enumerate(keys):
        alpha, kernel, state, energy = step(key, alpha, kernel, state, 0.3 / (1 + i / 5))
    print("alpha", alpha, "exact", 27 / 16)
    print("energy", energy, "exact", -((27 / 16) ** 2))
    return alpha, energy


if __name__ == "__main__":
    main()
