"""An energy-based model trained by maximum likelihood, with persistent chains inside one jitted step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmc

data = np.random.default_rng(0).multivariate_normal([1, -1], [[1, 0.6], [0.6, 1]], 2000)
optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 400))


def logdensity(x, params):
    return -0.5 * jnp.sum((params["root"] @ (x - params["centre"])) ** 2)


@jax.jit
def step(key, params, state, chains):
    def loss(params):
        starts, kernel = jaxmc.per_chain(chains), jaxmc.mala(0.7)
        run = jaxmc.sample(key, logdensity, starts, kernel, args=(params,), num_warmup=0, num_draws=1, thin=10)
        fit = jax.vmap(logdensity, (0, None))(data, params).mean()
        return run.log_normalizer_change - fit, run.last_position

    gradient, chains = jax.grad(loss, has_aux=True)(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state, chains


def main():
    params = {"centre": jnp.zeros(2), "root": jnp.eye(2)}
    state, chains = optimizer.init(params), jnp.zeros((1024, 2))
    for key in jax.random.split(jax.random.key(0), 400):
        params, state, chains = step(key, params, state, chains)
    covariance = np.linalg.inv(params["root"].T @ params["root"])
    print("centre", params["centre"], "data", data.mean(0))
    print("covariance", covariance.ravel(), "data", np.cov(data.T).ravel())
    return params["centre"], covariance


if __name__ == "__main__":
    main()
