"""An energy-based model trained by persistent contrastive divergence, in one jitted step."""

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
def step(key, params, moments, kernel, chains):
    chains, info = kernel.step(key, logdensity, chains, args=(params,), num_steps=10)

    def loss(trial):  # the model's mean of the log-density has the gradient of log Z, if the model is held fixed
        model = jaxmc.average(lambda x: logdensity(x, trial), logdensity, chains.position, args=(params,))
        return model.value - jax.vmap(logdensity, (0, None))(data, trial).mean()

    updates, moments = optimizer.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments, kernel.retune(info), chains


def main():
    first, *keys = jax.random.split(jax.random.key(0), 401)
    params, kernel = {"centre": jnp.zeros(2), "root": jnp.eye(2)}, jaxmc.mala()
    moments = optimizer.init(params)
    chains = kernel.init(first, logdensity, jaxmc.per_chain(jnp.zeros((1024, 2))), args=(params,))
    for key in keys:
        params, moments, kernel, chains = step(key, params, moments, kernel, chains)
    covariance = np.linalg.inv(params["root"].T @ params["root"])
    print("centre", params["centre"], "data", data.mean(0))
    print("covariance", covariance.ravel(), "data", np.cov(data.T).ravel())
    return params["centre"], covariance


if __name__ == "__main__":
    main()
