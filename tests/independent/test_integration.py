import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import qmc

import jaxmc
from jaxmc import distributions as dist
from jaxmc.independent.points import _reverse, _reversed_directions
from tests.helpers import assert_covers, coverage, key

INF = np.inf


@pytest.mark.parametrize(
    "method",
    ["auto", "plain", "sobol", pytest.param("vegas", marks=pytest.mark.exhaustive), dist.Normal(jnp.ones(3), 1.0)],
    ids=str,
)
def test_error_bars_cover(method):
    def estimate(key):
        return jaxmc.integrate(
            key, lambda x: jnp.exp(-x @ x), np.array([0, -1, 0]), np.array([1, 2, INF]), 10_000, method=method
        )

    found = jax.jit(jax.vmap(estimate))(jax.random.split(key(), 400))
    erf = jax.scipy.special.erf
    assert 0.89 <= coverage(found, np.pi**1.5 / 8 * erf(1.0) * (erf(1.0) + erf(2.0))) <= 0.99
    assert np.mean(found.reliable) > 0.95


def test_the_default_does_well_on_a_peak_and_on_a_smooth_integrand():
    peak = jaxmc.integrate(
        key(), lambda x: (100 / np.pi) ** 4 * jnp.exp(-100 * jnp.sum((x - 0.5) ** 2)), jnp.zeros(8), 1.0, 10**6
    )
    assert_covers(peak, 1, 6e-4)
    assert_covers(jaxmc.integrate(key(), lambda x: jnp.exp(x.sum()), jnp.zeros(4), 1.0, 10**6), np.expm1(1) ** 4, 1e-4)


def test_each_component_has_its_own_error_bar():
    estimate = jaxmc.integrate(key(), lambda x: {"v": jnp.array([2, 0, 2e30]) * x, "flag": x < 0.3}, 0.0, 1.0, 8000)
    assert_covers(estimate, {"v": np.array([1, 0, 1e30]), "flag": 0.3})
    assert estimate.stderr["v"][0] < 1e-3 and estimate.stderr["v"][1] == 0 and 0 < estimate.stderr["v"][2] < 1e27


def test_a_long_stream_keeps_its_precision():
    assert_covers(jaxmc.integrate(key(), lambda x: 1000 + x, 0.0, 1.0, 10**8 + 7, method="plain"), 1000.5, 2e-4)


@pytest.mark.parametrize(("power", "centre"), [(-0.9, 0.0), (np.nan, 0.0), (0.0, 1e6)])
def test_what_cannot_be_trusted_says_so(power, centre):
    with pytest.warns(jaxmc.SamplingWarning, match="unreliable"):
        estimate = jaxmc.integrate(
            key(), lambda x, p, c: x**p * jnp.exp(-((x - c) ** 2)), 0.0, INF, 4096, args=(power, centre)
        )
    assert not estimate.reliable


def test_volume_covers():
    found = jax.vmap(lambda key: jaxmc.volume(key, lambda x: x @ x < 1, -jnp.ones(3), 1.0, 5000))(
        jax.random.split(key(), 400)
    )
    assert 0.89 <= coverage(found, 4 * np.pi / 3) <= 0.99


def test_the_sobol_points_are_scipys():
    directions, points = _reverse(_reversed_directions(5, 6)), np.zeros((1, 5), np.uint32)
    for direction in directions:
        points = np.concatenate([points, points ^ direction])
    assert sorted(map(tuple, points / 2**32)) == sorted(map(tuple, qmc.Sobol(5, scramble=False).random(64)))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="lower <= upper"):
        jaxmc.integrate(key(), jnp.sin, 1.0, 0.0, 100)
    with pytest.raises(ValueError, match="method must be"):
        jaxmc.integrate(key(), jnp.sin, 0.0, 1.0, 100, method="simpson")
    with pytest.raises(TypeError, match="one boolean"):
        jaxmc.volume(key(), lambda x: x < 1, jnp.zeros(2), 2.0, 100)
    with pytest.raises(ValueError, match="finite box"):
        jaxmc.volume(key(), lambda x: x < 1, 0.0, INF, 100)


def test_error_bars_cover_a_step_on_which_sobol_replicates_agree():
    found = jax.vmap(lambda key: jaxmc.integrate(key, lambda x: x < 0.43, 0.0, 1.0, 4096))(jax.random.split(key(), 400))
    assert coverage(found, 0.43) >= 0.89


def test_a_distribution_that_misses_part_of_the_integrand_is_refused():
    with pytest.raises(ValueError, match="covers the limits"):
        jaxmc.integrate(key(), lambda x: jnp.exp(-x * x), -INF, INF, 4096, method=dist.Exponential(1.0))
