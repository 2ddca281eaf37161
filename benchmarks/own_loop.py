"""Many chains in the user's own loop: stepping beside `sample`, and contrastive divergence beside hand-written code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks.measure import header, key, raced, row
from benchmarks.walk import logistic, normal
from jaxmc import distributions as dist

CHAINS = 64, 1024
UPDATES = 50  # of the parameters, in each timing
RATE = 0.01
rng = np.random.default_rng(0)


def spin(s, i):
    return dist.Bernoulli(logits=0.8 * (s[i - 1] + s[(i + 1) % 64]), values=(-1, 1))


STEPPING = [  # name, kernel, target, start, steps
    ("random walk, d = 10", jaxmc.random_walk(0.75), normal, np.zeros(10, np.float32), 2000),
    ("MALA, d = 100", jaxmc.mala(0.7), normal, np.zeros(100, np.float32), 500),
    ("HMC, logistic 1,000 x 24", jaxmc.hmc(0.04, 4), logistic, np.zeros(24, np.float32), 20),
    ("Gibbs, 64 spins", jaxmc.chromatic(jaxmc.conditional(spin), np.arange(64) % 2), None, np.ones(64, np.int8), 500),
]


def stepping(kernel, target, start, steps, chains):
    """`sample` keeping one draw; one call of `step`; a call for each step in a `scan`; and the first two directly."""
    starts = jaxmc.per_chain(jnp.broadcast_to(start, (chains, *start.shape)))
    state = kernel.init(key(), target, starts)

    def sampled(key, starts):
        return jaxmc.sample(key, target, starts, kernel, num_warmup=0, num_draws=1, thin=steps).draws

    def at_once(key, state):
        return kernel.step(key, target, state, num_steps=steps)[0].position

    def scanned(key, state):
        def step(state, key):
            return kernel.step(key, target, state)[0], None

        return jax.lax.scan(step, state, jax.random.split(key, steps))[0].position

    calls = (jax.jit(sampled), starts), (jax.jit(at_once), state), (jax.jit(scanned), state)
    return [functools.partial(fn, key(), x) for fn, x in (*calls, (sampled, starts), (at_once, state))]


def descend(params, slope):
    return jax.tree.map(lambda x, g: x - RATE * g, params, slope)


def mean_over(logdensity, positions, params):
    return jax.vmap(logdensity, (0, None))(positions, params).mean()


class Machine:
    """A restricted Boltzmann machine, by block Gibbs."""

    name, visible, hidden, steps = "RBM, 64 x 32, 5 sweeps", 64, 32, 5

    def __init__(self):
        weights = jnp.asarray(rng.normal(0, 0.1, (self.visible, self.hidden)), jnp.float32)
        self.params = {"w": weights, "a": jnp.zeros(self.visible), "b": jnp.zeros(self.hidden)}
        self.data = jnp.asarray(rng.random((64, self.visible)) < 0.3, jnp.float32)
        self.kernel = jaxmc.gibbs(
            {
                "h": jaxmc.conditional(lambda x, p: dist.Bernoulli(logits=x["v"] @ p["w"] + p["b"])),
                "v": jaxmc.conditional(lambda x, p: dist.Bernoulli(logits=p["w"] @ x["h"] + p["a"])),
            }
        )

    def starts(self, chains):
        return {"v": jnp.zeros((chains, self.visible)), "h": jnp.zeros((chains, self.hidden))}

    def joint(self, x, p):
        return x["v"] @ p["w"] @ x["h"] + x["v"] @ p["a"] + x["h"] @ p["b"]

    def observed(self, x):
        return x["v"]

    def marginal(self, v, p):
        return v @ p["a"] + jax.nn.softplus(v @ p["w"] + p["b"]).sum()

    def by_hand(self, key, x, p):
        def sweep(x, key):
            first, second = jax.random.split(key)
            h = jax.random.bernoulli(first, jax.nn.sigmoid(x["v"] @ p["w"] + p["b"])).astype(jnp.float32)
            v = jax.random.bernoulli(second, jax.nn.sigmoid(h @ p["w"].T + p["a"])).astype(jnp.float32)
            return {"v": v, "h": h}, None

        return jax.lax.scan(sweep, x, jax.random.split(key, self.steps))[0]


class Network:
    """An energy that is a small neural network, by MALA."""

    name, size, width, steps, step_size = "MLP energy, 8 x 32, 10 MALA steps", 8, 32, 10, 0.8

    def __init__(self):
        weights = jnp.asarray(rng.normal(0, 0.3, (self.size, self.width)), jnp.float32)
        self.params = {"w": weights, "b": jnp.zeros(self.width), "out": jnp.full(self.width, 0.1, jnp.float32)}
        self.data = jnp.asarray(rng.normal(0.3, 1, (64, self.size)), jnp.float32)
        self.kernel = jaxmc.mala(self.step_size)

    def starts(self, chains):
        return jnp.zeros((chains, self.size))

    def joint(self, x, p):
        return jnp.tanh(x @ p["w"] + p["b"]) @ p["out"] - x @ x / 2

    marginal = joint

    def observed(self, x):
        return x

    def by_hand(self, key, x, p):
        evaluate, h = jax.vmap(jax.value_and_grad(lambda x: self.joint(x, p))), self.step_size

        def step(old, key):
            (x, height, slope), (first, second) = old, jax.random.split(key)
            z = jax.random.normal(first, x.shape)
            y = x + h**2 / 2 * slope + h * z
            new = y, *evaluate(y)
            back = z + h / 2 * (slope + new[2])
            taken = jnp.log(jax.random.uniform(second, height.shape)) < new[1] - height + (z**2 - back**2).sum(1) / 2
            return jax.tree.map(lambda a, b: jnp.where(taken.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old), None

        return jax.lax.scan(step, (x, *evaluate(x)), jax.random.split(key, self.steps))[0][0]


def training(model, chains):
    """Persistent contrastive divergence by hand and by jaxmc, each update jitted; and by jaxmc with no `jit`."""

    def theirs(key, params, x):
        x = model.by_hand(key, x, params)

        def loss(p):
            return mean_over(model.marginal, model.observed(x), p) - mean_over(model.marginal, model.data, p)

        return descend(params, jax.grad(loss)(params)), x

    def ours(key, params, state):
        state, _ = model.kernel.step(key, model.joint, state, args=(params,), num_steps=model.steps)

        def loss(p):
            x = model.observed(state.position)
            negative = jaxmc.average(lambda x: model.marginal(x, p), model.marginal, x, args=(params,))
            return negative.value - mean_over(model.marginal, model.data, p)

        return descend(params, jax.grad(loss)(params)), state

    def train(update, chains):
        params = model.params
        for each in keys:
            params, chains = update(each, params, chains)
        return params

    keys, starts = list(jax.random.split(key(), UPDATES)), model.starts(chains)
    state = model.kernel.init(key(), model.joint, jaxmc.per_chain(starts), args=(model.params,))
    return [functools.partial(train, *x) for x in ((jax.jit(theirs), starts), (jax.jit(ours), state), (ours, state))]


def main(options):
    ratios = "One call", "A call a step, in scan"
    header("Kernel", "Chains", "sample under jit, ns a step", *ratios, "sample, direct", "One call, direct")
    for name, kernel, target, start, steps in STEPPING:
        for chains in CHAINS:
            times = [x[0] * 1e9 / chains / steps for x in raced(*stepping(kernel, target, start, steps, chains))]
            row(name, chains, *times)
    header("Model", "Chains", "By hand, us an update", "jaxmc", "Ratio", "jaxmc with no jit")
    for model in Machine(), Network():
        for chains in CHAINS:
            theirs, ours, direct = (x[0] * 1e6 / UPDATES for x in raced(*training(model, chains)))
            row(model.name, chains, theirs, ours, theirs / ours, direct)
