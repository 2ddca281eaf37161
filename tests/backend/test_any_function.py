"""Whatever works under `jit(vmap(...))` works in jaxmc, with the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc.core.traced import trace
from tests.backend.targets import TARGETS
from tests.helpers import key, normal

pytestmark = pytest.mark.core
POINTS = np.random.default_rng(1).normal(size=(3, 40)).astype(np.float32)


@pytest.mark.parametrize("name", TARGETS)
def test_values_and_gradients_equal_those_of_vmap(name, unoptimised):
    def with_gradient(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).sum())(x)))(POINTS)

    ours, plain = trace(TARGETS[name], POINTS[:, 0]).over_chains, jax.vmap(TARGETS[name], -1)
    for a, b in zip(with_gradient(ours), with_gradient(plain), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", TARGETS)
def test_a_second_trace_is_the_same_program(name):
    first, second = (trace(TARGETS[name], POINTS[:, 0]).program for _ in range(2))
    assert first == second


@pytest.mark.as_users
@pytest.mark.parametrize("name", TARGETS)
def test_a_default_sample_matches_importance_sampling_by_vmap(name):
    def logdensity(x):
        return normal(x) + TARGETS[name](x)

    found = jaxmc.sample(key(), logdensity, jnp.zeros(3)).expectation()
    x = np.random.default_rng(0).normal(0, 1.5, (100_000, 3)).astype(np.float32)
    weights = np.exp(np.asarray(jax.jit(jax.vmap(logdensity))(x), float) + np.sum(x**2, 1) / 4.5)
    mean = np.average(x, 0, weights)
    stderr = np.linalg.norm(weights[:, None] * (x - mean), axis=0) / weights.sum()
    assert found.reliable and np.all(np.abs(found.value - mean) < 4.5 * np.hypot(stderr, found.stderr))
