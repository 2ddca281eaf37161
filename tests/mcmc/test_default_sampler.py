"""The default call on awkward posteriors with known answers: right, or else not converged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from benchmarks.posteriors import EIGHT_SCHOOLS, eight_schools
from jaxmc import constraints
from tests.helpers import assert_covers, key, normal, quietly, short


def assert_right(draws, mean, sd, tolerance=0.05):
    draws = np.asarray(draws, float)
    assert (
        np.abs((draws.mean((0, 1)) - mean) / sd).max() < 0.06 and np.abs(draws.std((0, 1)) / sd - 1).max() < tolerance
    )


def gaussian(x, mean, whitener):
    return normal(whitener @ (x - mean))


@pytest.mark.parametrize("chains", [4, 16_384])
def test_wild_scales_strong_correlation_and_a_far_start(chains):
    sd, mean = np.array([1e-4, 1e4, 1, 1]), np.array([0.5, -3e4, 300, 300])
    correlation = np.eye(4)
    correlation[2, 3] = correlation[3, 2] = 0.9999
    whitener = np.linalg.inv(np.linalg.cholesky(correlation)) / sd
    run = jaxmc.sample(
        key(), gaussian, jnp.zeros(4), args=(mean, whitener), num_chains=chains, num_draws=max(40_000 // chains, 5)
    )
    assert_right(run.draws, mean, sd)


@pytest.mark.parametrize("kernel", [jaxmc.hmc(), jaxmc.ensemble()], ids=["hmc", "ensemble"])
def test_a_raw_polynomial_regression(kernel):
    rng = np.random.default_rng(0)
    x = np.vander(rng.uniform(20, 70, 150), 3)
    y = x @ [-3, 400, 9000] + rng.normal(0, 2000, 150)
    fit, squares = np.linalg.lstsq(x, y)[:2]

    def target(p):
        return normal((y - x @ p["beta"]) / p["sigma"]) - 151 * jnp.log(p["sigma"])

    for number in range(5):
        run = jaxmc.sample(
            key(number),
            target,
            {"beta": jnp.zeros(3), "sigma": 1.0},
            kernel,
            constraints={"sigma": constraints.positive},
        )
        assert_right(run.draws["beta"], fit, np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * squares / 145))


@pytest.mark.as_users
def test_eight_schools_matches_quadrature():
    tau = np.linspace(0, 200, 200_001)[:, None]
    y, variance = EIGHT_SCHOOLS["y"], EIGHT_SCHOOLS["sigma"] ** 2 + tau**2
    precision, pull = (1 / variance).sum(1) + 1 / 25, (y / variance).sum(1)
    logs = -0.5 * (np.log(variance) + y**2 / variance).sum(1) + 0.5 * (pull**2 / precision - np.log(precision))
    weights = np.exp(logs) / (25 + tau[:, 0] ** 2)
    truth = [np.average(pull / precision, weights=weights), np.average(tau[:, 0], weights=weights)]
    schools = eight_schools()
    for number in range(5):
        run = jaxmc.sample(key(number), schools.logdensity, schools.init, constraints=schools.constraints)
        assert_covers(run.expectation(lambda p: [p["mu"], p["tau"]]), truth, 0.03)


def test_constrained_leaves_have_their_known_marginals():
    def target(p):
        lkj = jnp.sum(jnp.array([0, 3, 2]) * jnp.log(jnp.diagonal(p["factor"])))  # LKJ(2)
        return lkj + jnp.log(p["weights"]) @ jnp.array([-0.5, 1, 4]) + normal(p["cuts"])

    init = {"factor": jnp.eye(3), "weights": jnp.ones(3) / 3, "cuts": jnp.array([0.0, 1.0])}
    supports = {"factor": constraints.corr_cholesky, "weights": constraints.simplex, "cuts": constraints.ordered}
    run = jaxmc.sample(key(), target, init, constraints=supports)
    estimate = run.expectation(lambda p: [(p["factor"][1] @ p["factor"][2]) ** 2, p["weights"], p["cuts"][1]])
    assert_covers(estimate, [1 / 6, np.array([0.5, 2, 5]) / 7.5, np.pi**-0.5], 0.01)


def test_a_banana():
    """One run's sd has a Monte Carlo error of 1.5%, with heavy tails, so 5% is asked of each pair of runs."""

    def banana(x):
        return normal(x[0] / 10) + normal(x[1] - 0.03 * (x[0] ** 2 - 100))

    for number in range(3):
        runs = [jaxmc.sample(key(2 * number + i), banana, jnp.zeros(2)) for i in (0, 1)]
        assert_right(np.concatenate([run.draws for run in runs]), 0, np.array([10, 19**0.5]))


@pytest.mark.exhaustive
def test_a_thousand_dimensions():
    sd = np.geomspace(1e-3, 1e3, 1000).astype(np.float32)
    assert_right(jaxmc.sample(key(), lambda x: normal(x / sd), jnp.zeros(1000), num_chains=256).draws, 0, sd)


def test_walls_and_pilots_that_overflow_do_no_harm():
    def target(x):
        return (
            jnp.where((x[0] > 0) & (x[0] < 50), 0, -jnp.inf)
            + 30 * x[1]
            - jnp.exp(30 * x[1])
            + 2 * jnp.log(x[2])
            - x[2] / 2
            + jnp.log(x[2]) * 5
        )

    run = jaxmc.sample(key(), target, jnp.ones(3))
    assert_right(
        run.draws,
        [25, -np.euler_gamma / 30, 16],
        np.array([50 / 12**0.5, np.pi / 6**0.5 / 30, stats.gamma(8, 0, 2).std()]),
    )


TRAPS = {
    "Cauchy": (lambda x: -jnp.log1p(x**2), 0.0, "heavy tail"),
    "offset": (lambda x: normal(x) + 3e7, 0.0, "precision.*float64"),
    "an ignored leaf": (lambda p: normal(p["x"]), {"x": 0.0, "unused": 0.0}, "'unused'"),
}


@pytest.mark.as_users
@pytest.mark.parametrize("name", TRAPS)
def test_what_it_cannot_get_right_it_says_is_not(name):
    target, init, advice = TRAPS[name]
    for number in range(4):
        with pytest.warns(jaxmc.SamplingWarning, match=advice):
            assert not jaxmc.sample(key(number), target, init).converged


def test_an_improper_density_is_not_converged():
    run = quietly(
        jaxmc.sample, key(), lambda x: -jnp.log(x), 1.0, jaxmc.random_walk(), constraints=constraints.positive
    )
    assert "improper" in run.problems["edge"]


def test_one_stuck_chain_is_counted_and_identical_draws_never_pass():
    starts = np.append(np.random.default_rng(0).normal(size=999), 100)
    options = {"num_chains": 1000, "num_draws": 400}

    def sample(scale):
        return short(
            key(),
            lambda x: jnp.where(x == 100, 0, normal(x)),
            jaxmc.per_chain(starts),
            jaxmc.random_walk(scale),
            **options,
        )

    assert sample(2.0).problems["stuck"].startswith("1 chains")
    assert sample(1e30).problems["stuck"].startswith("1000 chains")


def test_explicit_settings_are_honoured_and_a_tiny_step_is_reported():
    run = quietly(
        jaxmc.sample,
        key(),
        normal,
        jnp.zeros(2),
        jaxmc.hmc(1e-4, trajectory_length=2.0, scale=[1, 3]),
        num_chains=64,
        num_warmup=30,
    )
    assert (run.kernel.step_size, run.kernel.trajectory_length) == (np.float32(1e-4), 2)
    assert run.kernel.metric.factor.tolist() == [1, 3] and "step_size" in run.problems


@pytest.mark.exhaustive
def test_a_low_mode_that_is_wide_in_only_some_directions_survives_the_warm_up():
    narrow, wide = np.full(10, 0.001, np.float32), np.repeat([1, 0.001], 5).astype(np.float32)

    def target(x):
        return jnp.logaddexp(
            normal((x + 20) / narrow) - np.log(narrow).sum(), normal((x - 20) / wide) - np.log(wide).sum()
        )

    def init(key):
        z = jax.random.normal(key, (11,))
        return jnp.where(z[10] > 0, narrow * z[:10] - 20, wide * z[:10] + 20)

    assert_covers(jaxmc.sample(key(), target, init, jaxmc.mala()).expectation(lambda x: x[0] > 0), 0.5, 0.01)


def test_a_few_chains_keep_both_modes_that_the_pilots_found():
    for number in range(20):
        options = {"num_chains": 4, "num_draws": 200, "max_warmup": 300}
        assert not quietly(
            jaxmc.sample, key(number), lambda x: normal(jnp.abs(x) - 20), 0.0, jaxmc.random_walk(), **options
        ).converged


def test_a_float_that_never_moves_is_named():
    kernel = jaxmc.metropolis(lambda key, p: p | {"a": p["a"] + jax.random.normal(key)})
    assert "'b'" in short(key(), lambda p: normal(p["a"]), {"a": 0.0, "b": 3.0}, kernel).problems["constant"]
