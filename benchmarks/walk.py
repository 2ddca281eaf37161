"""Random-walk Metropolis beside BlackJAX: the same scale, chains, steps and stored draws."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks.measure import header, installed, key, raced, row
from benchmarks.posteriors import eight_schools

rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 24)).astype(np.float32)
Y = (rng.random(1000) < 1 / (1 + np.exp(-X @ rng.normal(0, 0.3, 24)))).astype(np.float32)


def normal(x):
    return -0.5 * jnp.sum(x**2)


def schools(x, logdensity=eight_schools().logdensity):
    return logdensity({"mu": x[0], "tau": jnp.exp(x[1]), "z": x[2:]}) + x[1]


def logistic(beta):
    logits = X @ beta
    return jnp.sum(Y * logits - jnp.logaddexp(0, logits)) + normal(beta)


CASES = [  # name, target, dimension, scale, chains, steps
    ("normal, d = 2", normal, 2, 1.7, 4096, 1000),
    ("normal, d = 10", normal, 10, 0.75, 4096, 1000),
    ("eight schools", schools, 10, 0.75, 4096, 1000),
    ("normal, d = 100", normal, 100, 0.24, 4096, 200),
    ("logistic, 1,000 x 24", logistic, 24, 0.03, 4096, 100),
    *(("normal, d = 10", normal, 10, 0.75, chains, 20_000) for chains in (1, 4, 64)),
]


def ours(key, starts, target, scale, steps, thin):
    kernel, init = jaxmc.random_walk(scale), jaxmc.per_chain(starts)
    run = jaxmc.sample(key, target, init, kernel, num_warmup=0, num_draws=steps // thin, thin=thin)
    return run.draws, run.converged  # or else jit would drop the checks


def under_vmap(init, step, steps, thin):
    """A peer's one-chain functions, as its documentation runs them."""

    def sweep(state, key):
        return jax.vmap(step)(jax.random.split(key, len(state[0])), state), None

    def draw(state, key):
        state = sweep(state, key)[0] if thin == 1 else jax.lax.scan(sweep, state, jax.random.split(key, thin))[0]
        return state, state[0]

    return jax.jit(lambda key, x: jax.lax.scan(draw, jax.vmap(init)(x), jax.random.split(key, steps // thin))[1])


def main(options):
    if not installed("blackjax"):
        return
    import blackjax

    times = "jaxmc, ns a step", "Under jit", "BlackJAX"
    header("Target", "Chains", "Kept", *times, "Ratio", "Under jit", "Compile, s", "BlackJAX's")
    for name, target, size, scale, chains, steps in CASES:
        starts, peer = jnp.zeros((chains, size)), blackjax.normal_random_walk(target, jnp.full(size, scale))
        for thin in (1, 10):
            theirs = under_vmap(peer.init, lambda key, state, peer=peer: peer.step(key, state)[0], steps, thin)
            direct = functools.partial(ours, target=target, scale=scale, steps=steps, thin=thin)
            jitted = jax.jit(direct)
            calls = (lambda fn=fn: fn(key(), starts) for fn in (direct, jitted, theirs))
            (a, first_a), (j, _), (b, first_b) = (outcome[:2] for outcome in raced(*calls, repeats=5))
            unit, kept = 1e9 / chains / steps, "all" if thin == 1 else "1 in 10"
            row(name, chains, kept, a * unit, j * unit, b * unit, b / a, b / j, first_a, first_b)
