"""Driving a kernel in a `scan` and a `vmap` of your own. Burn-in and diagnostics are then yours too."""

import jax
import jax.numpy as jnp

import jaxmc

kernel = jaxmc.random_walk(1.5)


def logdensity(x):
    return -0.5 * jnp.sum(x**2)


def chain(key):
    def step(state, key):
        state, info = kernel.step(key, logdensity, state)
        return state, (state.position, info.accepted)

    first, rest = jax.random.split(key)
    return jax.lax.scan(step, kernel.init(first, logdensity, jnp.zeros(2)), jax.random.split(rest, 1000))[1]


def main():
    draws, accepted = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 64))
    draws = draws[:, 200:]
    print("acceptance", accepted.mean(), "sd", draws.std((0, 1)), "R-hat", jaxmc.diagnostics.rhat(draws))
    return draws


if __name__ == "__main__":
    main()
