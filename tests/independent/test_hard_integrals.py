"""Integrals that lose mass if a map is trusted too far. Each dimension has one program, which `args` steer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc
from benchmarks import integrands
from jaxmc import distributions as dist
from tests.helpers import assert_covers, key, quietly

INF = np.inf


def normal(loc, scale):
    return lambda x: jax.scipy.stats.norm.pdf(x, loc, scale)


LINES = {  # the integrand, its limits, and its integral or else the problem that it must have
    "a peak at the far end": (normal(0.6445, 0.19), -1000, 0.5, stats.norm(0.6445, 0.19).cdf(0.5)),
    "a wide range": (normal(0, 1), -1e4, 1e4, 1),
    "far from the limit": (lambda x: jnp.exp(-x * x), -INF, 38, np.pi**0.5),
    "far from zero": (normal(3000, 40), -INF, INF, 1),
    "tiny": (normal(3e-9, 1e-9), -INF, INF, 1),
    "two scales": (lambda x: normal(-3, 0.1)(x) + normal(500, 50)(x), -INF, INF, 2),
    "a pole at each end": (lambda x: (1 - x * x) ** -0.5, -1, 1, np.pi),
    "a pole inside": (lambda x: jnp.abs(x - 0.25) ** -0.5, 0, 1, 1 + 3**0.5),
    "a slow tail": (lambda x: x**-1.3, 1, INF, 1 / 0.3),
    "a step": (lambda x: jnp.exp(x) * (x < 0.43), 0, 1, np.expm1(0.43)),
    "a formula that overflows": (lambda x: x**3 / (jnp.exp(x) - 1), 0, INF, np.pi**4 / 15),
    "a tail that floats cut off": (lambda x: x**-1.1, 1, INF, "cut_off"),
    "a pole that floats cut off": (lambda x: (1 - x) ** -0.9, 0, 1, "cut_off"),
    "no integral": (lambda x: 1 / x, 1, INF, "cut_off"),
    "no absolute integral": (lambda x: jnp.sin(x) / x, 0, INF, "cut_off"),
    "tails that cancel": (lambda x: x / (1 + x * x), -INF, INF, "cut_off"),
    "undefined on one side": (lambda x: jnp.sqrt(x) * jnp.exp(-x * x), -INF, INF, "not_finite"),
    "a narrow peak that overflows": (lambda x: 1e-20 * jnp.exp(89.5 - (x - 5000) ** 2 / 2), 4900, 5100, "not_finite"),
    "a pole and an infinite stretch": (lambda x: x**-0.3 / (jnp.abs(x - 0.5) > 0.05), 0, 1, "not_finite"),
    "zero everywhere": (lambda x: 0 * x, 0, 1, "no_mass"),
}


@jax.jit
def on_a_line(key, which, lower, upper):
    choices = [case[0] for case in LINES.values()]
    return jaxmc.integrate(key, lambda x: jax.lax.switch(which, choices, x), lower, upper, 30_000)


@pytest.mark.parametrize("name", LINES)
def test_an_integral_on_a_line_is_right_or_says_why_not(name):
    _, lower, upper, expected = LINES[name]
    for number in range(10):
        estimate = on_a_line(key(number), list(LINES).index(name), float(lower), float(upper))
        if isinstance(expected, str):
            assert not estimate.reliable and expected in estimate.problems
        else:
            assert estimate.reliable, estimate
            assert_covers(estimate, expected, 2e-3 * expected)


def test_a_correlated_peak_and_one_inside_another():
    def tilted(x):
        return jax.scipy.stats.multivariate_normal.pdf(x, np.ones(6), 0.2 * np.eye(6) + 0.8)

    def nested(x):
        return normal(0, 1)(x).prod() + normal(0, 0.03)(x).prod()

    for which in range(2):
        estimate = jaxmc.integrate(
            key(), lambda x, k: jax.lax.switch(k, [tilted, nested], x), np.full(6, -INF), INF, 50_000, args=(which,)
        )
        assert_covers(estimate, 1 + which, 0.01)


def test_two_equal_peaks_both_count():
    peaks = np.repeat([[1 / 3], [2 / 3], [9]], 4, 1), np.full((3, 4), 0.05)  # the third is outside
    case = integrands.Case(integrands.normals, np.zeros(4), np.ones(4), peaks, 2)
    for number in range(20):
        assert_covers(integrands.integrate(key(number), case, 30_000), 2, 0.01)


@pytest.mark.parametrize("family", list(integrands.FAMILIES)[:-2])
def test_part_of_the_calibration(family):
    rng, scores = np.random.default_rng(0), []
    for number in range(20):
        case = integrands.FAMILIES[family][0](rng, 4)
        estimate = integrands.integrate(key(number), case, 30_000)
        scores += [(estimate.value - case.exact) / estimate.stderr] * bool(estimate.reliable)
    assert len(scores) >= 18 and np.abs(scores).max() < 5 and 0.4 < np.std(scores) < 1.8


@pytest.mark.exhaustive
def test_derivatives_at_a_pole_and_past_an_overflow(unoptimised):
    def integrals(a):
        return jaxmc.integrate(key(), lambda x: [x**-a * jnp.exp(-x), x**4 * jnp.exp(-a * x)], 0.0, INF, 30_000)

    exact = [-special.gamma(0.6) * special.digamma(0.6), -120 / 0.4**6]
    assert_covers(jaxmc.gradient(integrals)(0.4), exact, np.array([0.02, 100]))


@pytest.mark.exhaustive
def test_a_moving_step_is_found_on_a_wide_range():
    with pytest.raises(ValueError, match="jumps"):
        jax.grad(lambda a: jaxmc.integrate(key(), lambda x: normal(0, 1)(x) * (x > a), -1e4, 1e4, 10**4).value)(1.0)


def test_unadapted_points_allow_for_the_pole_that_they_miss():
    def slope(key):
        return jaxmc.gradient(lambda a: jaxmc.integrate(key, lambda x: x**-a, 0.0, 1.0, 4096))(0.4)

    found = jax.jit(jax.vmap(slope))(jax.random.split(key(), 100))
    assert np.all(np.abs(found.value - 0.6**-2) < 4 * found.stderr)


def test_a_tiny_integral_and_rounded_limits_are_allowed_for(unoptimised):
    def scaled(size, lower, upper):
        return quietly(
            jaxmc.integrate, key(), lambda x, c: c * normal(2020.3, 0.1)(x), lower, upper, 4096, args=(size,)
        )

    assert_covers(scaled(1e-31, 2019.0, 2022.0), 1e-31, 1e-33)
    assert "out_of_range" in scaled(1e-34, 2019.0, 2022.0).problems
    assert_covers(jaxmc.integrate(key(), jnp.ones_like, 2020.1, 2021.3, 4096), 1.2, 1e-3)


def test_both_ends_of_an_axis_are_resolved_alike():
    def ends(x):
        return (x > -(2.0**-13)) * jnp.log(-x), (x < 2.0**-13 - 1) * 1.0

    estimate = jaxmc.integrate(key(), ends, -1.0, 0.0, 2**22, method="sobol")
    assert_covers(estimate, [special.xlogy(2.0**-13, 2.0**-13) - 2.0**-13, 2.0**-13], 1e-5)


def test_rounded_limits_and_data_are_refused(unoptimised):
    with pytest.raises(ValueError, match=r"limit.*jax_enable_x64"):
        jaxmc.integrate(key(), jnp.ones_like, 1.7e9, 1.7e9 + 100, 100)
    dates = 2459000.5 + np.random.default_rng(0).uniform(size=20)
    with pytest.raises(ValueError, match=r"args\[0\].*jax_enable_x64"):
        jaxmc.integrate(key(), lambda w, t: jnp.sin(w * (t - t[0])).sum(), 1.0, 2.0, 100, args=(dates,))


@pytest.mark.exhaustive
def test_a_distribution_whose_draws_pile_up_is_flagged(unoptimised):
    target, vague = dist.Gamma(0.01, 1.0), dist.Gamma(0.001, 0.001)
    estimate = quietly(jaxmc.integrate, key(), lambda x: jnp.exp(target.log_prob(x)), 0.0, INF, 4096, method=vague)
    weighted = jaxmc.importance_sample(key(), target.log_prob, vague, 4096)
    assert "piled" in estimate.problems and "rounded" in quietly(lambda: weighted.log_normalizer).problems["source"]
