"""Whatever works under `jit(vmap(...))` works in jaxmc, with the same values."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc.core.traced import trace
from tests.backend.targets import TARGETS
from tests.helpers import assert_covers, cases, key, normal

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
@pytest.mark.parametrize(
    "name",
    cases(
        TARGETS,
        [
            "with_diffrax",
            "with_flax",
            "decompositions",
            "sorts_and_gathers",
            "special_functions",
            "linear_algebra",
            "loops_and_branches",
            "implicit",
            "fft",
            "references",
            "tables",
            "keys",
        ],
    ),
)
def test_a_default_sample_matches_importance_sampling_by_vmap(name):
    def logdensity(x):
        return normal(x) + TARGETS[name](x)

    found = jaxmc.sample(key(), logdensity, jnp.zeros(3)).expectation()
    x = np.random.default_rng(0).normal(0, 1.5, (100_000, 3)).astype(np.float32)
    weights = np.exp(np.asarray(jax.jit(jax.vmap(logdensity))(x), float) + np.sum(x**2, 1) / 4.5)
    mean = np.average(x, 0, weights)
    stderr = np.linalg.norm(weights[:, None] * (x - mean), axis=0) / weights.sum()
    assert found.reliable and np.all(np.abs(found.value - mean) < 4.5 * np.hypot(stderr, found.stderr))


def test_an_adaptive_solver_that_raises_on_absurd_parameters_is_never_given_any():
    times = np.linspace(0.5, 5, 10, dtype=np.float32)
    y = 2 * np.exp(-0.7 * times) + np.random.default_rng(0).normal(0, 0.05, 10)
    options = {"saveat": diffrax.SaveAt(ts=times), "stepsize_controller": diffrax.PIDController(1e-4, 1e-6)}

    def logdensity(k):
        path = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: -k * y), diffrax.Tsit5(), 0, 5, 0.1, 2.0, k, **options
        )
        return normal((path.ys - y) / 0.05) - k

    grid = np.linspace(0.4, 1, 601)
    weights = np.exp(-200 * np.sum((2 * np.exp(-grid[:, None] * times) - y) ** 2, 1) - grid)
    run = jaxmc.sample(key(), logdensity, 1.0, constraints=jaxmc.constraints.positive, num_chains=64)
    assert_covers(run.expectation(), np.average(grid, weights=weights), 0.001)
