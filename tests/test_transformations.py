"""JAX's transformations compose in every order of two, over every estimator."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from tests.helpers import key, normal, quietly

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

WIDE, walk = dist.Normal(1.0, 2.0), jaxmc.random_walk(2.0)
AT = np.array([0.5, 1.0], np.float32)


def tilted(m):
    """N(m, 1), whose log Z is m^2 / 2 and a constant."""
    return lambda x: normal(x) + m * x


def chains(m):
    starts = jaxmc.per_chain(jax.lax.stop_gradient(m) + np.random.default_rng(0).normal(size=2048).astype(np.float32))
    return quietly(jaxmc.sample, key(), tilted(m), starts, walk, num_draws=40, thin=8, num_warmup=0)


def half_square(result):
    return result.expectation(lambda x: x**2 / 2).value


def particles(m):
    return jaxmc.smc(key(), lambda x: tilted(m)(x) - WIDE.log_prob(x), WIDE, kernel=jaxmc.metropolis_hastings(WIDE))


def log_z(m):
    return (m**2 + np.log(2 * np.pi)) / 2


ESTIMATORS = {  # each with its exact value. All have the derivatives of m^2 / 2.
    "sample": (lambda m: half_square(chains(m)), lambda m: (m**2 + 1) / 2),
    "log_normalizer_change": (lambda m: chains(m).log_normalizer_change, lambda m: 0),
    "importance_sample": (
        lambda m: half_square(jaxmc.importance_sample(key(), tilted(m), WIDE, 40_000)),
        lambda m: (m**2 + 1) / 2,
    ),
    "rejection_sample": (lambda m: jaxmc.rejection_sample(key(), tilted(m), WIDE, 20_000).log_normalizer.value, log_z),
    "smc": (lambda m: particles(m).log_normalizer.value, log_z),
    "integrate": (lambda m: jaxmc.integrate(key(), lambda x: x, 0.0, m, 1024).value, lambda m: m**2 / 2),
}


def elementwise(transform):
    """For a function that maps each entry on its own: the transformed function of that kind."""

    def total(f):
        return lambda m: f(m).sum()

    def diagonal(matrix, m):
        return matrix.reshape(m.size, m.size).sum(1).reshape(m.shape)

    return {
        "jit": jax.jit,
        "vmap": jax.vmap,
        "scan": lambda f: lambda m: jax.lax.map(f, m),
        "grad": lambda f: jax.grad(total(f)),
        "jacfwd": lambda f: jax.jacfwd(total(f)),
        "hessian": lambda f: lambda m: diagonal(jax.hessian(total(f))(m), m),
    }[transform]


ORDER = {"jit": 0, "vmap": 0, "scan": 0, "grad": 1, "jacfwd": 1, "hessian": 2}


def cases():
    """All 216 take minutes. Without `-m exhaustive`, each pair up to second order runs on one estimator, one way."""
    for (i, outer), (j, inner), (k, name) in itertools.product(*map(enumerate, (ORDER, ORDER, ESTIMATORS))):
        usual = (i + j) % len(ESTIMATORS) == k and ORDER[outer] + ORDER[inner] <= 2 and i <= j
        usual |= (outer, inner) == ("grad", "vmap")
        yield pytest.param(outer, inner, name, marks=[] if usual else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("outer", "inner", "name"), list(cases()))
def test_two_transformations_give_the_exact_answer(outer, inner, name, unoptimised):
    axes, order = sum(each in ("vmap", "scan") for each in (outer, inner)), ORDER[outer] + ORDER[inner]
    m = jnp.asarray([AT[1], AT, AT[None]][axes])
    found = elementwise(outer)(elementwise(inner)(ESTIMATORS[name][0]))(m)
    exact = [ESTIMATORS[name][1](m), m, 1, 0, 0][order]
    assert found.shape == m.shape
    np.testing.assert_allclose(found, exact, atol=[0.06, 0.08, 0.15, 0.3, 0.8][order])  # about 4 standard errors
