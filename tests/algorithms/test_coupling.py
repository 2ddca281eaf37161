import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import distributions as dist
from tests.helpers import assert_covers, key, normal
from tests.kernels.zoo import CONTINUOUS, DISCRETE, ZOO, scaling


def test_the_bound_lies_above_the_true_distance_and_close_to_it():
    rho, start = 0.9, 10.0  # this proposal is always accepted, so step t is N(start rho^t, 1 - rho^2t)
    kernel = jaxmc.metropolis_hastings(lambda x: dist.Normal(rho * x, (1 - rho**2) ** 0.5))
    pairs = jaxmc.couple(key(), normal, start, kernel, num_pairs=8192, f=lambda x: [x, x**2])
    decay, grid = rho ** np.arange(1, 150)[:, None], np.linspace(-8, 15, 5000)
    laws = stats.norm(start * decay, np.sqrt(1 - decay**2)).pdf(grid)
    true = np.abs(laws - stats.norm.pdf(grid)).sum(1) * (grid[1] - grid[0]) / 2
    assert np.all(pairs.tv_bound[1:150] >= true - 4.5 * np.sqrt(true / 8192))
    needed = 1 + np.argmax(true <= 0.01)
    assert needed <= pairs.burn_in <= 3 * needed
    assert_covers(pairs.estimate, [0, 1], 0.02)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ZOO["gibbs of conditionals"],
        (jaxmc.gibbs({"a": jaxmc.random_walk(0.7), "b": scaling}, "random"), CONTINUOUS),
        (ZOO["enumeration"][0], DISCRETE),
    ],
    ids=["conditionals", "walk and proposal", "enumeration"],
)
def test_estimates_from_a_far_start_are_unbiased_even_with_a_short_lag(kernel, problem):
    options = {"constraints": problem.constraints, "f": problem.statistic, "num_pairs": 8192}
    for lag in (None, 3):
        pairs = jaxmc.couple(key(), problem.logdensity, problem.far, kernel, lag=lag, **options)
        assert pairs.num_unmet == 0
        assert_covers(pairs.estimate, problem.truth, np.inf if lag else 0.05)


def test_pairs_that_never_meet_are_reported():
    with pytest.warns(jaxmc.SamplingWarning, match="did not meet"):
        pairs = jaxmc.couple(key(), lambda x: normal(jnp.abs(x) - 50), 0.0, jaxmc.random_walk(1.0), max_steps=300)
    assert pairs.num_unmet > 100 and pairs.burn_in == -1
    assert np.isnan(pairs.tv_bound).all() and np.isnan(pairs.estimate.value)


def test_a_kernel_with_no_coupling_is_refused():
    with pytest.raises(TypeError, match="no coupling"):
        jaxmc.couple(key(), normal, 0.0, jaxmc.hmc())


def test_a_kernel_that_never_moves_has_not_met_and_a_wrong_conditional_is_refused():
    with pytest.warns(jaxmc.SamplingWarning, match="1024 of 1024 pairs"):
        jaxmc.couple(key(), lambda x: normal(jnp.abs(x) - 50), 0.0, jaxmc.random_walk(1e9), max_steps=300)
    with pytest.raises(ValueError, match="does not match"):
        jaxmc.couple(key(), normal, 0.0, jaxmc.conditional(lambda x: dist.Normal(0.0, 2.0)))
