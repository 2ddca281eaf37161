"""The checks of support and symmetry, made on exact draws of what the chains would settle to."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from jax import random

import jaxmc
from jaxmc import conditional, constraints, coordinatewise, enumeration, gibbs, metropolis, metropolis_hastings, mixture
from jaxmc import distributions as dist
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.kernels.base import Setting
from jaxmc.kernels.faults import audit
from tests.helpers import key, normal, short

RNG = np.random.default_rng(0)
TABLE = jnp.array([0.3, -0.2, 0.1, 0.4])


def reals(*shape):
    return RNG.normal(size=(64, *shape)).astype(np.float32)


def between(low, high, *shape):
    return RNG.uniform(low, high, (64, *shape)).astype(np.float32)


def gammas(*shape):
    return RNG.gamma(3, size=(64, *shape)).astype(np.float32)


def among(values, *shape):
    return jnp.asarray(RNG.choice(values, (64, *shape)))


def only(allowed, logdensity=0.0):
    return jnp.where(jnp.all(allowed), logdensity, -jnp.inf)


def gamma(x):
    return jnp.sum(2 * jnp.log(x) - x)


def ring(s):
    return 0.3 * jnp.sum(s * jnp.roll(s, 1))


def flat(x):
    return 0.0


def checked(logdensity, kernel, draws, supports=None, seed=0):
    model = Model.of(logdensity, make_space(jax.tree.map(lambda x: x[0], draws), supports), ())
    return audit(model, kernel.bind(Setting.of(model, (), 64)), draws, np.uint32([seed, 1]), settled=True)


def every_run(table, *names):
    """The cases of a table, of which only those named are in every run."""
    assert set(names) <= set(table)
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in names)) for name in table]


def categorical(count):
    return conditional(lambda *_: dist.Categorical(logits=TABLE[:count]))


def uniform(low, high):
    return metropolis_hastings(dist.Uniform(low, high))


def label(k):
    return TABLE[k].sum()


SHORT = {  # the message, and the arguments of `checked`
    "enumeration": ("enumeration never gives 'x' the value 3,", label, enumeration(range(3)), among(3)),
    "the first label": ("value 0,", label, enumeration([1, 2, 3]), among([1, 2, 3])),
    "a label between": ("value 2,", label, enumeration([0, 1, 3]), among([0, 1])),
    "two labels of three": ("value 2,", lambda k: TABLE[:3][k], enumeration([0, 1]), among(2)),
    "counts": ("value 6,", dist.Poisson(3.0).log_prob, enumeration(range(6)), among(6)),
    "a declared end": ("value 3,", lambda k: only((k >= 0) & (k < 4)), enumeration(range(3)), among(3)),
    "whole floats": ("value 3,", lambda k: label(k.astype(int)), enumeration(range(3)), among([0.0, 1.0, 2.0])),
    "a tempered sweep in a block": (
        r"conditional never gives 'k\[.\]' the value 3,",
        lambda p: label(p["k"]) + normal(p["x"]),
        jaxmc.parallel_tempering(gibbs({"k": coordinatewise(categorical(3)), "x": jaxmc.random_walk()})),
        {"k": among(3, 2), "x": reals()},
    ),
    "chromatic": ("value 3,", label, jaxmc.chromatic(categorical(3), np.eye(2, dtype=int)), among(3, 2, 2)),
    "many labels": (
        "value 3,",
        label,
        conditional(lambda k: nd.Categorical(logits=jnp.tile(TABLE[:3], (99, 1)))),
        among(3, 99),
    ),
    "a discrete proposal": ("value 3,", label, metropolis_hastings(dist.Categorical(logits=jnp.zeros(3))), among(3)),
    "uniform": (
        "proposal never gives 'x' the value 2.*constraints=",
        lambda x: only(x < 3, jnp.log(x)),
        uniform(0.0, 2.0),
        between(1, 2),
    ),
    "a tail": ("value [2-5]", lambda x: -x, uniform(0.0, 2.0), between(0, 2)),
    "one entry": (
        r"'x\[1\]'",
        normal,
        metropolis_hastings(nd.Uniform(-9.0, jnp.array([9.0, 1.0, 9.0]))),
        between(-1, 1, 3),
    ),
    "scaling": ("value -", normal, metropolis_hastings(lambda x: dist.Gamma(4.0, 4.0 / x)), abs(reals())),
    "truncation": (
        "value -",
        normal,
        conditional(lambda x: dist.TruncatedNormal(0.0, 1.0, 0.0, jnp.inf)),
        abs(reals()),
    ),
    "two that are short": ("value [2-4]", normal, mixture([uniform(-9.0, 0.0), uniform(-1.0, 2.0)]), between(-1, 1)),
}


@pytest.mark.parametrize("name", every_run(SHORT, "two labels of three", "a tempered sweep in a block", "uniform"))
def test_a_support_that_is_short_is_refused(name):
    with pytest.raises(ValueError, match=SHORT[name][0]):
        checked(*SHORT[name][1:])


def by_step(k):
    return jax.lax.scan(lambda total, x: (total + x * TABLE[k] - 0.1 * k, None), 0.0, jnp.ones(2))[0]


COVERED = {
    "labels from 1": (lambda k: label(k - 1) - 0.1 * k, enumeration(range(1, 5)), among([1, 2, 3, 4])),
    "labels": (label, categorical(4), among(4)),
    "labels in a loop": (by_step, enumeration(range(4)), among(4)),
    "a table of integers": (lambda k: normal(jnp.array([1, 0, 2])[k] - k), enumeration(range(3)), among(3)),
    "spins": (ring, coordinatewise(enumeration([-1, 1])), among([-1, 1], 4)),
    "spins as floats": (
        lambda s: normal(s - 0.2),
        conditional(lambda s: dist.Bernoulli(logits=0.4, values=(-1, 1))),
        among([-1.0, 1.0]),
    ),
    "three spins": (normal, enumeration([-1, 0, 1]), among([-1, 0, 1])),
    "an indicator": (lambda z: jnp.log(0.4 * z + 0.6 * (1 - z)), enumeration([0, 1]), among(2)),
    "an indicator that overflows": (lambda z: z - jnp.exp(0.5 * z), enumeration([0, 1]), among(2)),
    "levels": (lambda k: normal(k - 1.5), enumeration(range(3)), among(3)),
    "a grid": (dist.Poisson(4.0).log_prob, enumeration([1, 2, 3, 10, 30]), among([1, 2, 3])),
    "a change point": (lambda k: 0.1 * jnp.sum(jnp.arange(8) < k), enumeration(range(8)), among(8)),
    "negligible counts": (dist.Poisson(3.0).log_prob, enumeration(range(15)), among(6)),
    "a growing formula": (lambda x: -x, conditional(lambda x: dist.Exponential()), gammas() / 3),
    "a logarithm": (gamma, conditional(lambda x: dist.Gamma(jnp.full(3, 3.0))), gammas(3)),
    "a scale": (
        lambda s: jax.scipy.stats.norm.logpdf(1.0, 0, s) + normal(s),
        metropolis_hastings(nd.HalfCauchy()),
        gammas() / 3,
    ),
    "an angle": (lambda x: 20 * jnp.cos(x), uniform(0.0, 2 * np.pi), between(0, 0.3)),
    "a constraint": (normal, metropolis_hastings(dist.Exponential()), abs(reals()), constraints.positive),
    "a closed bound": (lambda x: only(x >= 0, normal(x)), metropolis_hastings(nd.LogNormal()), abs(reals())),
    "negligible tails": (normal, uniform(-4.0, 4.0), reals()),
    "a simplex": (
        lambda w: 1e4 * jnp.log(w).sum(),
        conditional(lambda w: nd.Dirichlet(jnp.full(3, 1e4 + 1))),
        RNG.dirichlet(np.full(3, 1e4), 64).astype(np.float32),
    ),
    "a window": (normal, metropolis_hastings(lambda x: dist.Uniform(x - 1, x + 2)), reals()),
    "neighbours": (
        label,
        metropolis_hastings(lambda k: dist.Categorical(logits=jnp.log(abs(jnp.arange(4) - k) < 2))),
        among(4),
    ),
    "a walk too": (normal, mixture([uniform(0.0, 1.0), jaxmc.random_walk()]), reals()),
    "two halves": (normal, mixture([uniform(-9.0, 0.5), uniform(0.0, 9.0)]), reals()),
}


@pytest.mark.parametrize(
    "name", every_run(COVERED, "labels from 1", "a change point", "a growing formula", "two halves")
)
def test_a_support_that_is_meant_is_not(name):
    assert not checked(*COVERED[name])


def walk(key, x, size=1.0):
    return x + size * random.normal(key, x.shape)


def scale(key, x):
    return x * jnp.exp(random.normal(key, x.shape))


def swap(key, x):
    pair = random.randint(key, (2,), 0, len(x))
    return x.at[pair].set(x[pair[::-1]])


def reflect(key, x):
    return 1 - abs(walk(key, x, 0.3) % 2 - 1)


def rotate(key, x):
    c, s = (f(random.normal(key)) for f in (jnp.cos, jnp.sin))
    return jnp.array([[c, -s], [s, c]]) @ x


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def either(first, second):
    return lambda key, x: jnp.where(random.bernoulli(random.fold_in(key, 1)), first(key, x), second(key, x))


def hop(key, k, chance=0.5):
    return k + 2 * random.bernoulli(key, chance, k.shape) - 1


def jointly(chance):
    return lambda key, p: {"k": hop(key, p["k"], chance), "x": reflect(random.fold_in(key, 1), p["x"])}


ASYMMETRIC = {
    "a factor": (gamma, metropolis(scale), gammas()),
    "a small factor": (gamma, metropolis(lambda key, x: x * jnp.exp(0.2 * random.normal(key))), gammas()),
    "many factors": (gamma, metropolis(lambda key, x: x * jnp.exp(0.2 * random.normal(key, x.shape))), gammas(30)),
    "a drift": (normal, metropolis(lambda key, x: walk(key, x) + 0.1), reals()),
    "a drift in many dimensions": (normal, metropolis(lambda key, x: walk(key, 0.9 * x, 0.4)), reals(100)),
    "a drift round a circle": (
        jnp.cos,
        metropolis(lambda key, x: (walk(key, x) + 0.3) % (2 * np.pi)),
        between(0, 6.28),
    ),
    "a varying step": (normal, metropolis(lambda key, x: walk(key, x, 0.5 + 0.3 * abs(x))), reals()),
    "clipping": (normal, metropolis(lambda key, x: jnp.maximum(walk(key, x), 0)), abs(reals())),
    "clipping a vector": (flat, metropolis(lambda key, x: jnp.clip(walk(key, x, 0.2), 0, 1)), between(0, 1, 5)),
    "a fresh normal": (normal, metropolis(lambda key, x: 2 * random.normal(key)), reals()),
    "a reciprocal": (gamma, metropolis(lambda key, x: 1 / x), gammas()),
    "a biased hop": (normal, metropolis(lambda key, k: hop(key, k, 0.55)), among(3)),
    "a clipped hop": (flat, metropolis(lambda key, k: jnp.clip(k + random.randint(key, (), -2, 3), 0, 5)), among(6)),
    "a biased coin": (flat, metropolis(lambda key, z: random.bernoulli(key, 0.4)), among([False, True])),
    "a biased hop with a walk": (lambda p: 0.0, metropolis(jointly(0.7)), {"k": among(5), "x": between(0, 1)}),
    "in a sweep in a block": (
        lambda p: gamma(p["s"]) + normal(p["x"]),
        gibbs({"s": coordinatewise(metropolis(scale)), "x": jaxmc.random_walk()}),
        {"s": gammas(3), "x": reals()},
    ),
}


@pytest.mark.parametrize("name", every_run(ASYMMETRIC, "a biased hop", "in a sweep in a block"))
def test_an_asymmetric_move_is_refused(name):
    with pytest.raises(ValueError, match=r"metropolis (for the block 's' )?is not symmetric.*metropolis_hastings"):
        checked(*ASYMMETRIC[name])


SYMMETRIC = {
    "a walk": (gamma, metropolis(walk), gammas(3)),
    "heavy tails": (normal, metropolis(lambda key, x: x + random.cauchy(key, x.shape)), reals(2)),
    "far from zero": (lambda x: normal(x - 1e5), metropolis(lambda key, x: walk(key, x, 0.1)), 1e5 + reals()),
    "a mirror": (normal, metropolis(lambda key, x: 1000.1 - x), reals()),
    "a mirror or a walk": (normal, metropolis(either(walk, lambda key, x: -x)), reals(2)),
    "a flip": (
        ring,
        metropolis(lambda key, s: s.at[random.randint(key, (), 0, 6)].multiply(-1)),
        among([-1.0, 1.0], 6),
    ),
    "a swap": (ring, metropolis(swap), np.argsort(reals(6)).astype(np.int32)),
    "a swap or a reflection": (flat, metropolis(either(swap, reflect)), between(0, 1, 20)),
    "reflection": (flat, metropolis(reflect), between(0, 1, 3)),
    "many reflections": (normal, metropolis(lambda key, x: abs(walk(key, x, 0.3))), abs(reals(60))),
    "wrapping": (jnp.cos, metropolis(lambda key, x: walk(key, x) % (2 * np.pi)), between(0, 6.28)),
    "a rotation": (normal, metropolis(rotate), reals(2)),
    "a sphere": (jnp.sum, metropolis(lambda key, x: unit(walk(key, x, 0.5))), unit(reals(3) + np.float32([0, 0, 4]))),
    "fresh weights": (
        flat,
        metropolis(lambda key, w: random.dirichlet(key, jnp.ones(3))),
        np.float32(RNG.dirichlet(np.ones(3), 64)),
    ),
    "a fresh direction": (jnp.sum, metropolis(lambda key, x: unit(random.normal(key, (3,)))), unit(reals(3) + 1)),
    "sorting": (normal, metropolis(lambda key, x: jnp.sort(walk(key, x))), np.sort(reals(3))),
    "a shear": (normal, metropolis(lambda key, x: x.at[0].add(jnp.exp(x[1]) * random.normal(key))), reals(2)),
    "a fresh draw": (normal, metropolis(lambda key, x: random.uniform(key, x.shape)), between(0, 1, 2)),
    "a grid": (normal, metropolis(lambda key, x: 0.1 * random.randint(key, (), 0, 11)), 0.1 * among(11)),
    "clipped outside the support": (gamma, metropolis(lambda key, x: jnp.maximum(walk(key, x, 3), 0)), gammas()),
    "a hop that holds at the ends": (flat, metropolis(lambda key, k: jnp.clip(hop(key, k), 0, 3)), among(4)),
    "a hop with a walk": (lambda p: 0.0, metropolis(jointly(0.5)), {"k": among(5), "x": between(0, 1)}),
    "a fresh key": (
        lambda p: normal(p["x"]) + random.normal(p["key"]),
        metropolis(lambda key, p: {"x": walk(key, p["x"]), "key": random.fold_in(key, 1)}),
        {"x": reals(), "key": random.split(key(), 64)},
    ),
}


@pytest.mark.parametrize("name", every_run(SYMMETRIC, "reflection", "a sphere"))
def test_a_symmetric_move_is_not(name):
    assert not any(checked(*SYMMETRIC[name], seed=seed) for seed in range(5))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("logdensity", "kernel", "start"), [(gamma, metropolis(scale), 1.0), (label, categorical(3), 0)]
)
def test_a_broken_promise_raises_from_sample_and_under_jit_voids_the_run(logdensity, kernel, start):
    with pytest.raises(ValueError, match=r"not symmetric|never gives"):
        short(key(), logdensity, start, kernel, num_chains=64)
    assert "broken" in jax.jit(lambda: short(key(), logdensity, start, kernel, num_chains=64))().problems
