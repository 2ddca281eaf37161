"""Driving many chains in a `scan` of your own. Tuning, burn-in and diagnostics are then yours too."""

import jax
import jax.numpy as jnp

import jaxmc


def logdensity(x):
    return -0.5 * jnp.sum((x / 100) ** 2)


def tune(carry, key):
    kernel, state = carry
    state, info = kernel.step(key, logdensity, state, num_steps=5)
    return (kernel.retune(info), state), None


@jax.jit
def run(key):
    start, tuning, drawing = jax.random.split(key, 3)
    kernel = jaxmc.random_walk()
    state = kernel.init(start, logdensity, jaxmc.per_chain(jnp.zeros((64, 2))))
    (kernel, state), _ = jax.lax.scan(tune, (kernel, state), jax.random.split(tuning, 50))

    def draw(state, key):
        state, info = kernel.step(key, logdensity, state)
        return state, (state.position, info.accepted)

    draws, accepted = jax.lax.scan(draw, state, jax.random.split(drawing, 1000))[1]
    return draws.swapaxes(0, 1), accepted.mean()


def main():
    draws, acceptance = run(jax.random.key(0))
    print("acceptance", acceptance, "sd", draws.std((0, 1)), "R-hat", jaxmc.diagnostics.rhat(draws))
    return draws


if __name__ == "__main__":
    main()
