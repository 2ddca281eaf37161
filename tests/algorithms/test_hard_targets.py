import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc
from jaxmc import distributions as dist
from tests.helpers import assert_covers, coverage, key, normal, quietly


def modes(x):
    return jnp.logaddexp(jnp.log(0.25 / 0.3**4) + normal((x + 4) / 0.3), jnp.log(0.75 / 0.6**4) + normal((x - 4) / 0.6))


@pytest.mark.exhaustive
def test_tempering_finds_and_weights_a_mode_where_no_chain_started():
    run = jaxmc.sample(key(), modes, jnp.full(4, -4.0), jaxmc.parallel_tempering(jaxmc.hmc()))
    assert abs(run.expectation(lambda x: x[0] > 0).value - 0.75) < 0.03


@pytest.mark.usefixtures("no_search_for_modes")
def test_tempering_the_likelihood_alone_and_reporting_too_few_round_trips():
    prior = dist.Normal(1.0, 3.0)
    kernel = jaxmc.parallel_tempering(jaxmc.random_walk(), num_rungs=6, prior=prior)

    def sample(**options):
        return jaxmc.sample(key(), lambda x: prior.log_prob(x) + normal((jnp.abs(x) - 5) / 0.1), 5.0, kernel, **options)

    assert_covers(sample().expectation(lambda x: x > 0), 1 / (1 + np.exp(-20 / 18.02)), 0.01)
    assert "round_trips" in quietly(sample, num_warmup=3, num_draws=8).problems


X = np.random.default_rng(0).normal(size=(30, 4))
Y = X @ [1, -2, 0, 3] + np.random.default_rng(1).normal(size=30)


def test_rungs_swap_with_the_exact_probability():
    kernel = jaxmc.parallel_tempering(jaxmc.metropolis(lambda key, x: x), num_rungs=2, prior=dist.Normal(0.0, 3.0))
    run = quietly(jaxmc.sample, key(), normal, 0.0, kernel, num_chains=40_000, num_warmup=0, num_draws=1)
    hot, cold, state = 2.0, 0.5, run.state
    state = dataclasses.replace(state, values=jnp.tile(jnp.array([[hot], [cold]]), 40_000), parity=0 * state.parity)
    swapped = quietly(jaxmc.resume, dataclasses.replace(run, state=state), 1).last_position == hot
    assert stats.binomtest(int(swapped.sum()), 40_000, np.exp((cold**2 - hot**2) * 4 / 9)).pvalue > 1e-4


@pytest.mark.as_users
@pytest.mark.usefixtures("no_search_for_modes")
def test_smc_gets_the_evidence_with_error_bars_that_cover():
    def smc(key, **options):
        return jaxmc.smc(
            key, lambda beta: dist.Normal(X @ beta, 1.0).log_prob(Y).sum(), dist.Normal(jnp.zeros(4), 5.0), **options
        )

    exact = stats.multivariate_normal(np.zeros(30), 25 * X @ X.T + np.eye(30)).logpdf(Y)
    result = smc(key())
    assert abs(result.log_normalizer.value - exact) < 0.1
    assert_covers(result.expectation(), np.linalg.solve(X.T @ X + np.eye(4) / 25, X.T @ Y), 0.01)
    estimates = jax.tree.map(lambda *x: np.stack(x), *(smc(key(i)).log_normalizer for i in range(100)))
    assert 0.87 <= coverage(estimates, exact) < 1


@pytest.mark.usefixtures("no_search_for_modes")
@pytest.mark.exhaustive
def test_smc_weights_separated_modes_with_a_gradient_free_move():
    prior = dist.Normal(jnp.zeros(4), 6.0)
    result = jaxmc.smc(
        key(), lambda x: modes(x) - prior.log_prob(x).sum(), prior, kernel=jaxmc.random_walk(), num_particles=10_000
    )
    assert_covers(result.expectation(lambda x: x[0] > 0), 0.75, 0.04)


def needle(x, centre, width):
    return jnp.logaddexp(dist.Normal(-3.0, 1.0).log_prob(x).sum(), dist.Normal(centre, width).log_prob(x).sum())


def needle_masses(centre, width):
    return np.array(
        [stats.norm(0, (25 + s**2) ** 0.5).logpdf(c).sum() for c, s in ((0 * centre - 3, 1), (centre, width))]
    )


@pytest.mark.parametrize("centre", [[3, 3, 3], [4, -1, 2], pytest.param([3] * 6, marks=pytest.mark.exhaustive)])
def test_smc_includes_a_mode_that_has_no_mass_when_hot(centre):
    centre, width = np.float32(centre), 0.1
    prior, masses = dist.Normal(jnp.zeros(len(centre)), 5.0), needle_masses(centre, width)
    for number in range(6):
        result = jaxmc.smc(key(number), needle, prior, args=(centre, width))
        inside = result.expectation(lambda x: jnp.abs(x - centre).max() < 6 * width)
        assert_covers(inside, special.softmax(masses)[1], 0.25)
        assert_covers(result.log_normalizer, special.logsumexp(masses), 0.3)


@pytest.mark.parametrize("size", [3, pytest.param(6, marks=pytest.mark.exhaustive)])
def test_tempering_jumps_to_a_mode_that_has_no_mass_when_hot(size):
    centre, kernel = np.full(size, 3, np.float32), jaxmc.parallel_tempering(jaxmc.hmc(), num_rungs=8)
    run = jaxmc.sample(key(), lambda x: needle(x, centre, 1 / 30) + normal(x / 5), -centre, kernel, num_chains=256)
    assert_covers(run.expectation(lambda x: x[0] > 2), special.softmax(needle_masses(centre, 1 / 30))[1], 0.01)
    assert len(run.summary().modes) == 2


def test_smc_refuses_a_likelihood_that_is_nowhere_finite():
    with pytest.raises(ValueError, match="finite likelihood"):
        jaxmc.smc(key(), lambda x: jnp.log(x - 100), dist.Normal(), kernel=jaxmc.metropolis(lambda key, x: -x))


@pytest.mark.exhaustive
def test_the_error_bars_of_an_ensemble_come_from_independent_ensembles():
    runs = [quietly(jaxmc.sample, key(i), normal, jnp.zeros(2), jaxmc.ensemble(), num_chains=512) for i in range(120)]
    estimates = jax.tree.map(lambda *x: np.stack(x), *(run.expectation(lambda x: x @ x) for run in runs))
    assert estimates.replicates.shape == (120, 16) and 0.87 <= coverage(estimates, 2) < 1
    assert sum(not run.converged for run in runs) <= 2


@pytest.mark.parametrize("kernel", [jaxmc.nuts(), jaxmc.ensemble()], ids=["nuts", "ensemble"])
@pytest.mark.usefixtures("no_search_for_modes")
def test_smc_moves_by_the_kernel_asked_for_and_not_by_its_warm_up(kernel, monkeypatch):
    def smc(y):
        return jaxmc.smc(key(), lambda x: normal(x - y), dist.Normal(jnp.zeros(2), 3.0), kernel=kernel)

    result = smc(2.0)
    assert_covers(result.expectation(), np.full(2, 1.8), 0.03)
    assert_covers(result.log_normalizer, -np.log(10) - 0.4, 0.05)
    monkeypatch.setattr(type(kernel), "advance", lambda self, noise, target, state: (state, None))
    assert len(np.unique(smc(2.5).draws[:, 0])) < 2000 < 4000 < len(np.unique(result.draws[:, 0]))
