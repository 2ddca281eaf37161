"""A Lennard-Jones fluid in a periodic box, one particle at a time.

The known answer is Rugh's: at equilibrium, the mean squared force over the mean Laplacian of the energy is the
temperature.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

COUNT, DENSITY, TEMPERATURE = 27, 0.3, 2.0
BOX = (COUNT / DENSITY) ** (1 / 3)


def energy_of(x, i, place):
    """Of particle i at `place`, with the nearest image of every other. It goes smoothly to zero at half the box."""
    gaps = x - place
    squares = jnp.sum((gaps - BOX * jnp.round(gaps / BOX)) ** 2, -1)
    squares = jnp.where(jnp.arange(COUNT) == i, BOX**2, squares)
    return jnp.sum(4 * (squares**-6 - squares**-3) * jnp.maximum(1 - 4 * squares / BOX**2, 0) ** 2)


def logdensity(x):
    return -jnp.sum(jax.vmap(energy_of, (None, 0, 0))(x, jnp.arange(COUNT), x)) / 2 / TEMPERATURE


def local(x, i, place):
    return -energy_of(x, i, place) / TEMPERATURE


def thermometer(x):
    force, curvature = (derivative(energy_of, 2)(x, 0, x[0]) for derivative in (jax.grad, jax.hessian))
    return jnp.stack([force @ force, jnp.trace(curvature)])


def main():
    start = np.indices((3, 3, 3)).reshape(3, -1).T * BOX / 3 + 0.5
    kernel = jaxmc.coordinatewise(jaxmc.random_walk(), local=local, entry_ndim=1)
    box = jaxmc.constraints.periodic(0, BOX)
    run = jaxmc.sample(jax.random.key(0), logdensity, start, kernel, constraints=box, num_chains=128)
    squared_force, laplacian = run.expectation(thermometer).value
    print("energy of a particle", run.expectation(lambda x: energy_of(x, 0, x[0]) / 2))
    print(f"temperature {squared_force / laplacian:.3f}, set to {TEMPERATURE}")
    return squared_force / laplacian


if __name__ == "__main__":
    main()
