"""Models whose every evaluation calls LAPACK, two batches of which can wait for each other for ever."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.helpers import key, normal

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

pytestmark = pytest.mark.as_users


@pytest.mark.exhaustive
def test_a_latent_gaussian_process():
    x = np.linspace(-5, 5, 30, dtype=np.float32)
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(x)))

    def latent(p):
        covariance = jnp.exp(-((x[:, None] - x) ** 2) / (2 * p["rho"] ** 2)) + 1e-4 * jnp.eye(30)
        return p["alpha"] * jnp.linalg.cholesky(covariance) @ p["z"]

    def target(p):
        prior = dist.InverseGamma(5.0, 8.0).log_prob(p["rho"]) + normal(p["alpha"] / 2) + normal(p["z"])
        return prior + jnp.sum(y * latent(p) - jnp.exp(latent(p)))

    init = {"rho": 1.0, "alpha": 1.0, "z": jnp.zeros(30)}
    supports = {"rho": constraints.positive, "alpha": constraints.positive}
    run = jaxmc.sample(key(), target, init, constraints=supports, num_chains=256, num_draws=20)
    assert np.corrcoef(run.expectation(latent).value, np.sin(x))[0, 1] > 0.85


def test_a_multivariate_normal_with_an_lkj_prior():
    truth = 0.5 + 0.5 * np.eye(5)
    y = np.random.default_rng(0).multivariate_normal(np.zeros(5), truth, 300).astype(np.float32)

    def target(factor):
        log_diagonal = jnp.log(jnp.diagonal(factor))
        whitened = jax.scipy.linalg.solve_triangular(factor, y.T, lower=True)
        return log_diagonal @ (6.0 - np.arange(5)) + normal(whitened) - 300 * log_diagonal.sum()

    run = jaxmc.sample(key(), target, jnp.eye(5), constraints=constraints.corr_cholesky, num_chains=256, num_draws=20)
    np.testing.assert_allclose(run.expectation(lambda factor: factor @ factor.T).value, np.corrcoef(y.T), atol=0.08)


@pytest.mark.exhaustive
def test_independent_factorisations_in_one_program_under_jit_and_vmap():
    def target(x):
        matrices = (jnp.eye(30) * (1 + y**2) + 0.1 for y in x)
        return normal(x) + sum(1e-4 * jnp.linalg.cholesky(matrix)[-1, -1] for matrix in matrices)

    def spread(key):
        return jaxmc.sample(key, target, jnp.zeros(4), num_chains=64, num_draws=40).draws.std()

    np.testing.assert_allclose(jax.jit(jax.vmap(spread))(jax.random.split(key(), 4)), 1, atol=0.05)


def test_the_gradient_of_an_expectation_under_log_determinants():
    def mean(m):  # each determinant is exp(m x), which tilts the normal by m
        def target(x):
            return normal(x) + sum(jnp.linalg.slogdet(jnp.eye(30) * jnp.exp(m * y / 30))[1] for y in x)

        run = jaxmc.sample(key(), target, jnp.zeros(2), jaxmc.random_walk(), num_chains=256, num_draws=60)
        return run.expectation(jnp.mean).value

    assert jax.grad(mean)(0.5) == pytest.approx(1, abs=0.12)
