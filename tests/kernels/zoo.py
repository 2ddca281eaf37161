"""Every kernel, each on a target that can be drawn from exactly."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.kernels.jumping import JumpingHamiltonian
from jaxmc.kernels.metropolis import NearConditional
from jaxmc.tuning.modes import Modes


@dataclasses.dataclass
class Problem:
    logdensity: Callable
    exact: Callable  # (NumPy generator, count) -> positions
    far: object
    statistic: Callable
    truth: object
    constraints: object = None


def normal_gamma(p):
    return 4 * jnp.log(p["b"]) - p["b"] * (1 + jnp.sum(p["a"] ** 2) / 2)


def draw_normal_gamma(rng, count):
    b = rng.gamma(4, size=count)
    return {"a": (rng.normal(size=(count, 2)) / np.sqrt(b)[:, None]).astype(np.float32), "b": b.astype(np.float32)}


CONTINUOUS = Problem(
    normal_gamma,
    draw_normal_gamma,
    {"a": np.array([8.0, -5.0]), "b": 30.0},
    lambda p: jnp.stack([p["b"], p["a"][0], p["b"] * p["a"][1] ** 2]),
    np.array([4, 0, 1]),
    {"b": constraints.positive},
)


def ring(s):
    return 0.5 * jnp.sum(s * jnp.roll(s, 1)) + 0.2 * jnp.sum(s)


def spin(s, i):
    return dist.Bernoulli(logits=s[i - 1] + s[(i + 1) % 4] + 0.4, values=(-1, 1))


SPINS = np.array(list(itertools.product([-1, 1], repeat=4)), np.int8)
CHANCES = special.softmax(0.5 * (SPINS * np.roll(SPINS, 1, 1)).sum(1) + 0.2 * SPINS.sum(1))
DISCRETE = Problem(ring, lambda rng, count: rng.choice(SPINS, count, p=CHANCES), SPINS[0], lambda s: s, CHANCES @ SPINS)


def flip(key, s):
    return s.at[jax.random.randint(key, (), 0, 4)].multiply(-1)


exact_a = jaxmc.conditional(lambda p: dist.Normal(jnp.zeros(2), p["b"] ** -0.5))
exact_b = jaxmc.conditional(lambda p: dist.Gamma(5.0, 1 + jnp.sum(p["a"] ** 2) / 2))
near_b = NearConditional(jax.tree_util.Partial(lambda p: dist.Gamma(3.5, 0.8 + jnp.sum(p["a"] ** 2) / 3)))
scaling = jaxmc.metropolis_hastings(lambda b: dist.Gamma(4.0, 4.0 / b))
ellipse = jaxmc.elliptical_slice(lambda p: dist.Normal(jnp.full(2, 0.3), 2 * p["b"] ** -0.5))


def stretch(key, b):
    log_factor = 0.7 * jax.random.normal(key)
    return b * jnp.exp(log_factor), log_factor


def springs(x):
    """Three points in a plane, each tied to the origin, and their sum too."""
    return -(jnp.sum(x**2) + jnp.sum(x.sum(0) ** 2)) / 2


def draw_springs(rng, count):
    return rng.multivariate_normal(np.zeros(3), np.eye(3) - 1 / 4, (count, 2)).mT.astype(np.float32)


ROWS = Problem(springs, draw_springs, np.full((3, 2), 9.0), lambda x: x[0] @ x.T, np.array([1.5, -0.5, -0.5]))
rows = jaxmc.coordinatewise(
    jaxmc.mala(),
    local=lambda x, i, row, cache: -(jnp.sum(row**2) + jnp.sum((cache - x[i] + row) ** 2)) / 2,
    entry_ndim=1,
    cache=jaxmc.cache(lambda x: x.sum(0), lambda total, x, i, row: total - x[i] + row),
)

# Overlapping fits that suit the target badly, which must cost only speed.
FACTORS = np.array([[[1, 0, 0], [0.5, 0.4, 0], [0, -0.2, 0.3]], np.diag([0.3, 0.8, 0.9])], np.float32)
POOR_FITS = Modes(
    np.float32([[0.4, 0, 1], [-0.3, 0.2, 1.5]]), FACTORS, np.linalg.inv(FACTORS), np.float32([0, -1]), None
)

ZOO = {
    "random_walk": (jaxmc.random_walk(), CONTINUOUS),
    "hmc": (jaxmc.hmc(), CONTINUOUS),
    "mala": (jaxmc.mala(target_acceptance=0.8), CONTINUOUS),
    "nuts": (jaxmc.nuts(), CONTINUOUS),
    "jumping": (JumpingHamiltonian(jaxmc.hmc(), POOR_FITS, np.float32([1, 0.7])), CONTINUOUS),
    "slice_sampler": (jaxmc.slice_sampler(), CONTINUOUS),
    "ensemble": (jaxmc.ensemble(0.5), CONTINUOUS),
    "gibbs of conditionals": (jaxmc.gibbs({"b": exact_b, "a": exact_a}), CONTINUOUS),
    "random scan of hmc and metropolis_hastings": (
        jaxmc.gibbs({"a": jaxmc.hmc(), "b": scaling}, scan="random"),
        CONTINUOUS,
    ),
    "elliptical_slice": (jaxmc.gibbs({"a": ellipse, ("b",): jaxmc.random_walk()}), CONTINUOUS),
    "coordinatewise walk, and a near conditional": (
        jaxmc.gibbs({"a": jaxmc.coordinatewise(jaxmc.random_walk()), "b": near_b}),
        CONTINUOUS,
    ),
    "parallel_tempering": (
        jaxmc.parallel_tempering(jaxmc.gibbs({"a": exact_a, "b": jaxmc.random_walk()}), num_rungs=6),
        CONTINUOUS,
    ),
    "tempering over given betas": (
        jaxmc.parallel_tempering(jaxmc.chromatic(jaxmc.conditional(spin), [0, 1, 0, 1]), betas=[1, 0.5, 0.1]),
        DISCRETE,
    ),
    "mixture with metropolis": (
        jaxmc.mixture(
            [jaxmc.metropolis(flip), jaxmc.metropolis_hastings(dist.Bernoulli(logits=jnp.ones(4), values=(-1, 1)))],
            [3, 1],
        ),
        DISCRETE,
    ),
    "enumeration": (jaxmc.coordinatewise(jaxmc.enumeration([-1, 1])), DISCRETE),
    "rows with a cache": (rows, ROWS),
    "local terms, and a move with its own ratio": (
        jaxmc.gibbs(
            {
                "a": jaxmc.chromatic(jaxmc.random_walk(), [0, 0], local=lambda p, i, a: -p["b"] * a**2 / 2),
                "b": jaxmc.metropolis(stretch, symmetric=False),
            }
        ),
        CONTINUOUS,
    ),
    "chromatic": (jaxmc.chromatic(jaxmc.conditional(spin), [0, 1, 0, 1]), DISCRETE),
}
