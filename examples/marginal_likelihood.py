"""Maximum marginal likelihood for a hierarchical model, with Optax: effect ~ N(mu, tau), y ~ N(effect, 1)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmc
from jaxmc import distributions as dist

y = np.random.default_rng(0).normal(3, np.hypot(2, 1), 20)
optimizer = optax.adam(optax.cosine_decay_schedule(0.3, 100), b1=0.5)


def joint(effects, params):
    prior = dist.Normal(params["mu"], jnp.exp(params["log_tau"]))
    return jnp.sum(prior.log_prob(effects) + dist.Normal(effects, 1.0).log_prob(y))


@jax.jit
def step(key, params, state):
    def loss(params):  # its value is 0, and its gradient is that of the negative log marginal likelihood
        return -jaxmc.sample(
            key, joint, jnp.zeros(20), args=(params,), num_chains=64, num_draws=10
        ).log_normalizer_change

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def main():
    params = {"mu": jnp.zeros(()), "log_tau": jnp.zeros(())}
    state = optimizer.init(params)
    for key in jax.random.split(jax.random.key(0), 100):
        params, state = step(key, params, state)
    print(f"mu {params['mu']:.3f} (exact {y.mean():.3f})")
    print(f"tau {jnp.exp(params['log_tau']):.3f} (exact {np.sqrt(y.var() - 1):.3f})")
    return params


if __name__ == "__main__":
    main()
