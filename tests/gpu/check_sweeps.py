"""The steps of the kernels that need no gradient, compiled for an H100: their waits, launches and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from jaxmc import distributions as dist
from jaxmc._backend.switch import as_on_gpu
from tests.gpu.h100 import compile_for_h100

CHAINS, STEPS, DRAWS, SIDE = 4096, 10, 200, 16
SPINS, BOARD = np.ones((SIDE, SIDE), np.int8), np.indices((SIDE, SIDE)).sum(0) % 2


def normal(x):
    return -0.5 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x))


def field(s, index):
    i, j = index
    return 0.3 * (s[i - 1, j] + s[(i + 1) % SIDE, j] + s[i, j - 1] + s[i, (j + 1) % SIDE])


def ising(s):
    return 0.3 * jnp.sum(s * (jnp.roll(s, 1, 0) + jnp.roll(s, 1, 1)))


def local(s, index, value):
    return value * field(s, index)


def pair(first, second, start, **options):
    blocks = {"x": jaxmc.conditional(lambda p: first(p["y"])), "y": jaxmc.conditional(lambda p: second(p["x"]))}
    return None, {"x": np.full(5, start), "y": np.full(5, start)}, jaxmc.gibbs(blocks, **options)


def near(x):
    return dist.Normal(0.6 * x, 0.8)


def category(size):
    return lambda k: dist.Categorical(logits=-0.1 * (k[:, None] - jnp.arange(size)) ** 2)


def swap(key, x):
    i, j = jax.random.randint(key, (2,), 0, len(x))
    return x.at[i].set(x[j]).at[j].set(x[i])


WALK = jaxmc.metropolis(lambda key, x: x + jax.random.normal(key, x.shape))
FLIP = jaxmc.metropolis(lambda key, s: -s)
HEAT_BATH = jaxmc.conditional(lambda s, i: dist.Bernoulli(logits=2 * field(s, i), values=(-1, 1)))
BETAS = np.linspace(1, 0.2, 8)

CASES = {
    "metropolis": (normal, np.zeros(10), WALK),
    "swaps": (lambda x: -jnp.abs(jnp.diff(x)).sum() / 9, np.arange(30), jaxmc.metropolis(swap)),
    "hastings": (normal, np.ones(10), jaxmc.metropolis_hastings(lambda x: dist.Gamma(4.0, 4.0 / x))),
    "normal": pair(near, near, 0.0),
    "random_scan": pair(near, near, 0.0, scan="random"),
    "categorical": pair(category(4), category(40), 0),
    "counts": pair(lambda k: dist.Poisson(1.0 + k), lambda k: dist.Binomial(k, logits=0.0), 0),
    "pumps": (pump_failures.logdensity, {"rates": np.ones(10), "beta": 1.0}, pump_failures.kernel),
    "enumeration": (lambda k: -0.01 * k**2, 0, jaxmc.enumeration(range(101))),
    "coordinatewise": (ising, SPINS, jaxmc.coordinatewise(HEAT_BATH)),
    "coordinatewise_joint": (ising, SPINS, jaxmc.coordinatewise(jaxmc.enumeration([-1, 1]))),
    "chromatic": (ising, SPINS, jaxmc.chromatic(HEAT_BATH, BOARD)),
    "chromatic_flips": (ising, SPINS, jaxmc.chromatic(FLIP, BOARD, local=local)),
    "chromatic_enumeration": (ising, SPINS, jaxmc.chromatic(jaxmc.enumeration([-1, 1]), BOARD, local=local)),
    "mixture": (normal, np.zeros(10), jaxmc.mixture([jaxmc.random_walk(), WALK])),
    "ensemble": (normal, np.zeros(10), jaxmc.ensemble()),
    "tempering": (normal, np.zeros(10), jaxmc.parallel_tempering(jaxmc.random_walk())),
    "tempered_sweep": (ising, SPINS, jaxmc.parallel_tempering(jaxmc.chromatic(HEAT_BATH, BOARD), betas=BETAS)),
}
# The most in a step: about a quarter over what JAX 0.12.2 gives.
LAUNCHES = {
    "metropolis": 10,
    "swaps": 16,
    "hastings": 15,
    "normal": 16,
    "random_scan": 15,
    "categorical": 24,
    "counts": 65,
    "pumps": 22,
    "enumeration": 22,
    "coordinatewise": 7 * SIDE**2,
    "coordinatewise_joint": 11 * SIDE**2,
    "chromatic": 18,
    "chromatic_flips": 20,
    "chromatic_enumeration": 26,
    "mixture": 16,
    "ensemble": 28,
    "tempering": 20,
    "tempered_sweep": 65,
}


def own_loop(logdensity, start, kernel, chains=CHAINS):
    """The program of `kernel.step`, and its loop over steps."""

    def init(key):
        starts = jax.tree.map(lambda x: jnp.broadcast_to(x, (chains, *np.shape(x))), start)
        return kernel.init(key, logdensity, jaxmc.per_chain(starts))

    key = jax.random.key(0)
    with as_on_gpu():
        state = jax.eval_shape(init, key)
    program = compile_for_h100(lambda key, state: kernel.step(key, logdensity, state, num_steps=STEPS), key, state)
    (loop,) = (x for x in program.root.inside if x.turns == STEPS)
    return program, loop


def draws_loops(logdensity, start, kernel):
    """The loops in which `sample` takes its draws, under `jit`."""

    def run(key):
        run = jaxmc.sample(key, logdensity, start, kernel, num_chains=CHAINS, num_draws=DRAWS)
        return run.draws, run.converged

    return compile_for_h100(run, jax.random.key(0)).root.loops("draws")


@pytest.mark.parametrize("name", CASES)
def test_the_users_own_loop_never_waits(name):
    program, loop = own_loop(*CASES[name])
    print(f"{loop.launches / STEPS:.1f} launches a step")
    assert program.root.waits == 0
    assert loop.launches <= STEPS * LAUNCHES[name]


@pytest.mark.parametrize(
    "name", ["metropolis", "hastings", "normal", "pumps", "counts", "chromatic", "chromatic_flips", "tempering"]
)
def test_the_draws_never_wait(name):
    loops = draws_loops(*CASES[name])
    print(f"{min(loop.launches for loop in loops) / DRAWS:.1f} launches a step")
    assert loops and not any(loop.waits for loop in loops)
    assert min(loop.launches for loop in loops) <= DRAWS * LAUNCHES[name]  # any others have jumps between modes


def test_a_polya_gamma_draw_waits_twice():
    """Once for the sum of gammas, and once for any jumps beyond the usual number."""
    _, loop = own_loop(*pair(lambda y: dist.PolyaGamma(1 + y**2, y), near, 1.0))
    assert loop.waits <= 2 * STEPS


def test_the_attempts_at_a_large_draw_are_not_all_stored():
    size, chains = 100, 2**18
    program, _ = own_loop(None, np.ones(size), jaxmc.conditional(lambda x: dist.Gamma(3 + x, x)), chains)
    assert program.memory < 8 * (4 * size * chains)
