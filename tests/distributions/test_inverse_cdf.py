import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxmc import distributions as dist
from tests.distributions.test_families import LEVELS, assert_follows
from tests.helpers import key

INF = np.inf


def family(x, power, rate, centre, width, df):
    """One traced function for many shapes, so that they share a compilation."""
    return (
        jax.scipy.special.xlogy(power, jnp.abs(x))
        - rate * x
        - (df + 1) / 2 * jnp.log1p(((x - centre) / width) ** 2 / jnp.abs(df))
    )


CASES = {
    "a narrow peak at 500": ((0.0, 0.0, 500.0, 0.1, 50.0), -INF, INF, stats.t(50, 500, 0.1)),
    "Cauchy tails": ((0.0, 0.0, 0.0, 1.0, 1.0), -INF, INF, stats.cauchy()),
    "a pole at an end": ((-0.5, 1.0, 0.0, 1.0, -1.0), 0.0, INF, stats.gamma(0.5)),
    "a finite range": ((2.0, 0.0, 0.0, 1.0, -1.0), 0.0, 1.0, stats.beta(3, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_finds_the_mass_and_states_its_accuracy(name):
    args, lower, upper, oracle = CASES[name]
    table = dist.InverseCDF(family, lower, upper, args=args)
    assert_follows(table.sample(key(), 10**6), oracle)
    points = oracle.ppf(LEVELS).astype(np.float32)
    assert np.abs(table.cdf(points) - oracle.cdf(points)).max() <= 3 * table.error < 1e-3
    np.testing.assert_allclose(oracle.cdf(table.quantile(LEVELS)), LEVELS, atol=3e-4)
    np.testing.assert_allclose(table.log_prob(points), oracle.logpdf(points), atol=2e-3)


def two_modes(x, centre, width):
    return jnp.logaddexp(-(x**2), jnp.log(3 / width) - ((x - centre) / width) ** 2)


def test_a_second_mode_is_found_even_if_the_first_knots_see_only_its_tail():
    for centre, width in [(110.0, 1.0), (22.0, 0.002), (60.0, 0.002), (100.0, 0.002)]:
        assert abs(dist.InverseCDF(two_modes, -INF, INF, args=(centre, width)).cdf(10.0) - 0.25) < 1e-3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((-1.0, 1.0, 0.0, 1.0, -1.0), "no finite integral"),
        ((0.0, 0.0, 0.0, 1.0, -1.0), "no finite integral"),
        ((0.0, 0.0, 1e6, 0.01, 50.0), "cannot resolve"),
        ((np.nan,) * 5, "no mass"),
    ],
)
def test_refuses_what_it_cannot_resolve(args, message):
    with pytest.raises(ValueError, match=message):
        dist.InverseCDF(family, 0.0, INF, args=args)


def test_implicit_derivatives_in_a_parameter_and_a_bound():
    def statistics(rate, bound):
        draws = dist.InverseCDF(lambda x: -rate * x, 0.0, INF).sample(key(), 100_000)
        return draws.mean() + dist.InverseCDF(jnp.log, 0.0, bound).quantile(0.25)

    slopes = jax.jit(jax.grad(statistics, (0, 1)))(2.0, 3.0)
    np.testing.assert_allclose(slopes, [-0.25, 0.5], atol=4.5 * 0.25 / 100_000**0.5)


def test_a_second_derivative():
    found = jax.jit(jax.hessian(lambda m: dist.InverseCDF(lambda x: -((x - m) ** 2) / 2, -INF, INF).cdf(1.0)))(0.3)
    assert abs(found + 0.7 * stats.norm.pdf(0.7)) < 1e-3
