"""Every sampler and estimator beside its natural peer: called directly, under jit and under vmap, in both precisions.

A kernel and its peer take the same steps from the same starts, with no warm-up, and keep every draw. Where no library
has the method, the peer is the loop that one would write by hand.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks.measure import header, installed, key, raced, row
from benchmarks.walk import under_vmap
from jaxmc import distributions as dist

KEYS = 3  # under vmap


@dataclasses.dataclass
class Input:
    """A Poisson regression with standard normal priors. Its posterior has sds of about a half."""

    size: int
    rows: int
    chains: int
    steps: int
    points: int  # for the estimators

    def __post_init__(self):
        rng = np.random.default_rng(self.rows)
        self.x = rng.normal(size=(self.rows, self.size)) * (3 / self.rows) ** 0.5
        self.y = rng.poisson(np.exp(self.x @ rng.normal(0, 0.5, self.size))).astype(float)
        self.starts = rng.normal(0, 0.5, (self.chains, self.size))
        self.step = 1.1 / self.size**0.5  # of a random walk

    def likelihood(self, b):
        return jnp.sum(self.y * (eta := self.x @ b) - jnp.exp(eta) + 1)

    def logdensity(self, b):
        return self.likelihood(b) - jnp.sum(b**2) / 2

    @property
    def prior(self):
        return dist.Normal(jnp.zeros(self.size), 1.0)

    def ours(self, kernel):
        def run(key):
            init = jaxmc.per_chain(self.starts)
            run = jaxmc.sample(key, self.logdensity, init, kernel, num_warmup=0, num_draws=self.steps)
            return run.draws, run.converged

        return run

    def theirs(self, peer):
        return self.by_hand(lambda key, state: peer.step(key, state)[0], peer.init)

    def by_hand(self, step, init=None):
        loop = under_vmap(init or (lambda x: (x, self.logdensity(x))), step, self.steps, 1)
        return lambda key: loop(key, self.starts)


def metropolis(key, state, proposal, logdensity, beta=1.0):
    new = proposal, logdensity(proposal)
    accepted = jnp.log(jax.random.uniform(key)) < beta * (new[1] - state[1])
    return jax.tree.map(functools.partial(jnp.where, accepted), new, state)


def kernels(p):
    import blackjax
    from numpyro.infer import AIES

    ones, betas, f = jnp.ones(p.size), jnp.array([1, 0.7, 0.5, 0.35]), p.logdensity

    def move(key, x):
        return x + p.step * jax.random.normal(key, x.shape)

    def sweep(key, state):
        def one(state, inputs):
            i, (first, second) = inputs
            return metropolis(first, state, state[0].at[i].add(jax.random.normal(second)), f), None

        return jax.lax.scan(one, state, (jnp.arange(p.size), jax.random.split(key, (p.size, 2))))[0]

    def tempered(key, state):
        first, second, third, fourth = jax.random.split(key, 4)
        step = jax.vmap(lambda key, state, proposal, beta: metropolis(key, state, proposal, f, beta))
        x, heights = step(jax.random.split(first, 4), state[1], move(second, state[1][0]), betas)
        other = jnp.where(jax.random.bernoulli(third), jnp.array([1, 0, 3, 2]), jnp.array([0, 2, 1, 3]))
        u = jax.random.uniform(fourth, (4,))[jnp.minimum(other, jnp.arange(4))]
        other = jnp.where(jnp.log(u) < (betas - betas[other]) * (heights[other] - heights), other, jnp.arange(4))
        return x[other[0]], (x[other], heights[other])

    def ensemble(key):
        kernel = AIES(potential_fn=lambda x: -f(x))
        state = kernel.init(jax.random.split(key, p.chains), 0, jnp.asarray(p.starts), (), {})
        return jax.lax.scan(lambda s, _: (s := kernel.sample(s, (), {}), s.z), state, length=p.steps)[1]

    walk, rmh = jaxmc.random_walk(p.step), p.theirs(blackjax.rmh(f, move))
    return {
        "random_walk": (walk, p.theirs(blackjax.normal_random_walk(f, p.step * ones))),
        "metropolis": (jaxmc.metropolis(move), rmh),
        "metropolis_hastings": (jaxmc.metropolis_hastings(lambda x: dist.Normal(x, p.step)), rmh),
        "mala": (jaxmc.mala(0.3), p.theirs(blackjax.mala(f, 0.3**2 / 2))),
        "hmc": (jaxmc.hmc(0.2, 4), p.theirs(blackjax.hmc(f, 0.2, ones, 4))),
        "nuts": (jaxmc.nuts(0.3), p.theirs(blackjax.nuts(f, 0.3, ones))),
        "slice_sampler": (jaxmc.slice_sampler(), p.theirs(blackjax.slice_sampling(f))),
        "elliptical_slice": (
            jaxmc.elliptical_slice(p.prior),
            p.theirs(blackjax.elliptical_slice(p.likelihood, mean=0 * ones, cov=ones)),
        ),
        "ensemble": (jaxmc.ensemble(), ensemble),
        "coordinatewise": (jaxmc.coordinatewise(jaxmc.random_walk(1.0)), p.by_hand(sweep)),
        "parallel_tempering": (
            jaxmc.parallel_tempering(walk, betas=betas),
            p.by_hand(tempered, lambda x: (x, (jnp.tile(x, (4, 1)), jnp.full(4, f(x))))),
        ),
    }


def estimators(p):
    """The peers give a mean and its standard error, and check nothing."""
    low, high, f = -jnp.ones(p.size), jnp.ones(p.size), p.logdensity

    def mean(values):
        return values.mean(0), values.std(0) / len(values) ** 0.5

    def weighted(key):
        x = jax.random.normal(key, (p.points, p.size))
        return mean(p.points * jax.nn.softmax(jax.vmap(p.likelihood)(x))[:, None] * x)

    def over_box(g):
        return lambda key: mean(jax.vmap(g)(jax.random.uniform(key, (p.points, p.size), minval=-1)) * 2.0**p.size)

    def integrand(x):
        return jnp.exp(f(x) / p.size)

    def inside(x):
        return f(x) > f(0 * x) - p.size / 2

    def accepted(key, count=p.points // 4):
        """From the prior, to the prior times a likelihood that is tempered until about half is accepted."""

        def more(carry):
            turn, done, draws = carry
            first, second = jax.random.split(jax.random.fold_in(key, turn))
            x = jax.random.normal(first, (count // 2, p.size))
            kept = jnp.log(jax.random.uniform(second, (len(x),))) < jax.vmap(squeezed)(x)
            places = jnp.where(kept, done + jnp.cumsum(kept) - 1, count)
            return turn + 1, done + kept.sum(), draws.at[places].set(x, mode="drop")

        return jax.lax.while_loop(lambda carry: carry[1] < count, more, (0, 0, jnp.zeros((count, p.size))))[2]

    def squeezed(x):
        return jax.nn.log_sigmoid(p.likelihood(x) - p.likelihood(0 * x) + p.size)

    def results(estimate):
        return estimate.value, estimate.stderr, estimate.reliable

    def rejection(key):
        def target(x):
            return p.prior.log_prob(x).sum() + squeezed(x)

        return jaxmc.rejection_sample(key, target, p.prior, p.points // 4, log_bound=0.0).draws

    return {
        "importance_sample": (
            lambda key: results(jaxmc.importance_sample(key, f, p.prior, p.points).expectation()),
            weighted,
        ),
        "rejection_sample": (rejection, accepted),
        "integrate": (
            lambda key: results(jaxmc.integrate(key, integrand, low, high, p.points, method="plain")),
            over_box(integrand),
        ),
        "volume": (lambda key: results(jaxmc.volume(key, inside, low, high, p.points)), over_box(inside)),
    }


def ratios(ours, theirs):
    """The peer is always under `jit`."""
    keys = jax.random.split(key(), KEYS)
    one = (functools.partial(fn, key()) for fn in (ours, jax.jit(ours), jax.jit(theirs)))
    many = (functools.partial(jax.jit(jax.vmap(fn)), keys) for fn in (ours, theirs))
    direct, jitted, peer, mapped, mapped_peer = (outcome[0] for outcome in raced(*one, *many, repeats=2))
    return " / ".join(f"{ratio:.2g}" for ratio in (peer / direct, peer / jitted, mapped_peer / mapped))


def main(options):
    if not (installed("blackjax") and installed("numpyro")):
        return
    inputs = Input(3, 40, 16, 1000, 10**4), Input(12, 3000, 256, 20, 2**16)

    def pairs(p):
        return {name: (p.ours(kernel), peer) for name, (kernel, peer) in kernels(p).items()} | estimators(p)

    header("Ratio: directly / jit / vmap", "Small, float32", "Large, float32", "Small, float64", "Large, float64")
    for name in pairs(inputs[0]):
        cells = []
        for double in (False, True):
            with jax.enable_x64(double):
                cells += [ratios(*pairs(p)[name]) for p in inputs]
        row(name, *cells)
        jax.clear_caches()
