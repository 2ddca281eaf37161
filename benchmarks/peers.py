"""BlackJAX's and NumPyro's samplers, each as a function of nothing that returns `(chain, draw, ...)` draws."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from benchmarks.measure import key
from benchmarks.posteriors import FRACTION
from jaxmc import constraints

MAPS = [  # a constraint; from unconstrained values to the value and the terms of its log-Jacobian; and back
    (constraints.positive, lambda u: (jnp.exp(u), u), jnp.log),
    (FRACTION, lambda u: (jax.nn.sigmoid(u), jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)), jax.scipy.special.logit),
    (
        constraints.ordered,
        lambda u: (jnp.cumsum(jnp.append(u[0], jnp.exp(u[1:]))), u[1:]),
        lambda x: jnp.append(x[0], jnp.log(jnp.diff(x))),
    ),
]


class Flat:
    """A posterior over one unconstrained vector, as a peer's user would write it, with the starts that jaxmc uses."""

    def __init__(self, posterior):
        self.posterior = posterior
        self.maps = {name: pair for name, c in posterior.constraints.items() for known, *pair in MAPS if known is c}
        self.unravel = ravel_pytree(posterior.init)[1]
        self.centre = self.unconstrain(posterior.init)

    def unconstrain(self, position):
        return ravel_pytree(position | {name: back(position[name]) for name, (_, back) in self.maps.items()})[0]

    def constrain(self, x):
        position, log_jacobian = self.unravel(x), 0
        for name, (forth, _) in self.maps.items():
            position[name], terms = forth(position[name])
            log_jacobian += terms.sum()
        return position, log_jacobian

    def logdensity(self, x):
        position, log_jacobian = self.constrain(x)
        return self.posterior.logdensity(position) + log_jacobian

    def starts(self, chains):
        return self.centre + jax.random.uniform(key(1), (chains, len(self.centre)), minval=-2, maxval=2)

    def positions(self, draws):
        return jax.vmap(jax.vmap(self.constrain))(jnp.asarray(draws))[0]


def blackjax_nuts(flat, chains, draws, metric, warmup=500):
    """Chains in turn on each device, which on a CPU is faster than `vmap`."""
    import blackjax

    def chain(inputs):
        (first, rest), x = jax.random.split(inputs[0]), inputs[1]
        if metric == "low-rank":
            adaptation = blackjax.window_adaptation_low_rank(blackjax.nuts, flat.logdensity, max_rank=min(len(x), 10))
        else:
            adaptation = blackjax.window_adaptation(blackjax.nuts, flat.logdensity, metric == "diagonal")
        (state, parameters), _ = adaptation.run(first, x, warmup)
        kernel = blackjax.nuts(flat.logdensity, **parameters)

        def step(state, key):
            state = kernel.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(rest, draws))[1]

    devices = min(jax.local_device_count(), chains)
    run = jax.pmap(lambda keys, x: jax.lax.map(chain, (keys, x)))
    inputs = (
        jax.random.split(key(), (devices, chains // devices)),
        flat.starts(chains).reshape(devices, chains // devices, -1),
    )
    return lambda: jax.device_get(run(*inputs)).reshape(chains, draws, -1)


def blackjax_chees(flat, chains, draws, warmup, metric):
    """A population that adapts on its own on each device. Trajectories are capped, or a lost run would take minutes."""
    import blackjax
    import optax

    devices = jax.local_device_count()
    count, estimation = chains // devices, None if metric == "identity" else metric

    @jax.pmap
    def run(key, x):
        first, rest = jax.random.split(key)
        adaptation = blackjax.chees_adaptation(
            flat.logdensity, count, mass_matrix_estimation=estimation, max_leapfrog_steps=64
        )
        (states, parameters), _ = adaptation.run(first, x, 0.1, optax.adam(0.025, b1=0, b2=0.95), warmup)
        parameters["integration_steps_params"] = (jnp.minimum(parameters["integration_steps_params"][0], 64),)
        kernel = blackjax.dynamic_hmc(flat.logdensity, **parameters)

        def step(states, key):
            states = jax.vmap(kernel.step)(jax.random.split(key, count), states)[0]
            return states, states.position

        return jax.lax.scan(step, states, jax.random.split(rest, draws))[1].swapaxes(0, 1)

    inputs = jax.random.split(key(), devices), flat.starts(chains).reshape(devices, count, -1)
    return lambda: jax.device_get(run(*inputs)).reshape(chains, draws, -1)


def numpyro_run(kernel, chains, warmup, draws, starts=None, method="devices"):
    """The whole of `MCMC.run` under one compilation, so that a second call measures sampling alone."""
    from numpyro.infer import MCMC

    def run(key, x, count=1):
        mcmc = MCMC(
            kernel,
            num_warmup=warmup,
            num_samples=draws,
            num_chains=count,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(key, init_params=x)
        return mcmc.get_samples(group_by_chain=count > 1)

    if method == "vectorized":
        together = jax.jit(lambda key, x: run(key, x, chains))
        return lambda: together(key(), starts)
    shape = jax.local_device_count(), chains // jax.local_device_count()
    spread = jax.pmap(lambda keys, x: jax.lax.map(lambda pair: run(*pair), (keys, x)))
    inputs = jax.random.split(key(), shape), None if starts is None else starts.reshape(*shape, -1)
    return lambda: jax.tree.map(lambda x: x.reshape(chains, *x.shape[2:]), jax.device_get(spread(*inputs)))


def numpyro_nuts(flat, chains, draws, metric, warmup=500, method="devices"):
    """In float32, its warm-up of a dense metric fails for some keys, so callers try a diagonal one too."""
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=lambda x: -flat.logdensity(x), dense_mass=metric == "dense")
    return numpyro_run(kernel, chains, warmup, draws, flat.starts(chains), method)
