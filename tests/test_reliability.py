"""What makes an estimate, or its derivative, unreliable, and what must not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.reliability import read_tail
from tests.helpers import assert_covers, key, normal, quietly

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@functools.cache
def run():
    return jaxmc.sample(key(), normal, 0.0, jaxmc.random_walk(), thin=4)


@pytest.mark.parametrize(
    ("f", "problems"),
    [
        (lambda x: jnp.exp(6 * x), {"heavy_tail", "few_hits"}),
        (lambda x: 1 / jnp.abs(x), {"heavy_tail", "few_hits"}),
        (lambda x: 10**6 * (x > 5.5), {"few_hits"}),
        (jnp.log, {"not_finite"}),
        (lambda x: jnp.maximum(x - 5.5, 0), {"few_hits"}),
    ],
)
def test_an_expectation_names_its_problem_and_its_leaf(f, problems, unoptimised):
    with pytest.warns(jaxmc.SamplingWarning, match="of 'bad'"):
        estimate = run().expectation(lambda x: {"a": x, "bad": f(x)})
    assert not estimate.reliable and set(estimate.problems) <= problems and "problems=" in repr(estimate)


def test_ordinary_constant_and_rare_statistics_are_reliable(unoptimised):
    def statistics(x):
        return [
            x**4,
            jnp.exp(x),
            jnp.maximum(x - 3, 0),
            2.5,
            x > 5.5,
            x > 4,
            1.0 * (x < 9),
            jnp.stack([x, 1.0 * (x > 5.5)]),
        ]

    estimate, tail = run().expectation(statistics), stats.norm.sf
    exact = [3, np.exp(0.5), stats.norm.pdf(3) - 3 * tail(3), 2.5, tail(5.5), tail(4), 1, np.array([0, tail(5.5)])]
    assert estimate.reliable and estimate.problems == {} and estimate.stderr[3] == 0
    assert_covers(estimate, exact, 0.1)


def test_the_verdict_is_the_same_under_jit_and_for_moments(unoptimised):
    traced = jax.jit(lambda run: run.expectation(lambda x: {"a": x, "bad": 1 / jnp.abs(x)}))(run())
    assert [flags.tolist() for flags in traced.flags.values() if flags.any()] == [[False, True]]
    kept = jaxmc.sample(key(), normal, 0.0, jaxmc.random_walk(), record=jaxmc.moments(lambda x: 1 / jnp.abs(x)))
    with pytest.warns(jaxmc.SamplingWarning, match="unreliable"):
        assert kept.converged and not kept.moments.mean.reliable


def test_what_was_recorded_is_judged_like_any_statistic(unoptimised):
    kept = quietly(jaxmc.sample, key(), normal, 0.0, jaxmc.random_walk(), record=lambda x: [x, jnp.maximum(x - 6, 0)])
    assert "few_hits" in quietly(kept.expectation).problems


def test_a_payoff_that_was_never_hit_is_flagged_beside_a_key_and_in_coupled_chains(unoptimised):
    def record(x):
        return [key(), x, jnp.maximum(x - 6, 0)]

    kept = quietly(jaxmc.sample, key(), normal, 0.0, jaxmc.random_walk(), record=record)
    pairs = quietly(jaxmc.couple, key(), normal, 0.0, jaxmc.random_walk(2.0), f=lambda x: 10**6 * (x > 6))
    assert "few_hits" in quietly(kept.expectation).problems and "few_hits" in pairs.estimate.problems


def test_false_alarms_and_misses_are_rare():
    x = np.random.default_rng(0).standard_normal((300, 1, 1024, 32), np.float32)

    def flagged(terms):
        tail = read_tail(terms.mean(-1))
        return np.mean(tail.heavy | tail.few_hits)

    assert max(map(flagged, [x, x**4, np.exp(x), x + 1000 * (x > 3), np.maximum(x - 2.6, 0)])) <= 0.03
    assert min(map(flagged, [1 / (np.abs(x) + 1e-20), np.exp(5 * x), 1.0 * (x > 3.6) + 1e-6 * x])) >= 0.9


def weighted(target, proposal=dist.Normal(), **options):
    return jaxmc.importance_sample(key(), target, proposal, 100_000, **options)


def test_a_derivative_is_judged_by_its_own_terms(unoptimised):
    def mean(a):
        return weighted(normal).expectation(lambda x: jnp.sin(a / x))

    assert mean(1.0).reliable
    with pytest.warns(jaxmc.SamplingWarning, match="This derivative is unreliable"):
        assert not jaxmc.gradient(mean)(1.0).reliable
    unseen = quietly(jaxmc.gradient(lambda m: weighted(lambda x: normal(x - m)).expectation(lambda x: x > 5.5)), 0.0)
    assert list(unseen.problems) == ["few_hits"]


def test_a_derivative_in_many_parameters_is_judged_too(unoptimised):
    slopes = jaxmc.gradient(lambda a: weighted(normal).expectation(lambda x: a.sum() * x**2))(jnp.ones(70))
    assert slopes.reliable
    assert_covers(slopes, np.ones(70), 0.01)


def test_a_moving_boundary_is_found_where_draws_are_rare(unoptimised):
    with pytest.raises(ValueError, match="jumps"):
        jax.grad(lambda a: run().expectation(lambda x: x > a).value)(3.6)


def test_an_undeclared_bound_is_found_beside_a_declared_one(unoptimised):
    def mean(b):
        def target(x):
            return jnp.where(x > b / 2, 0.0, -jnp.inf)

        return weighted(target, dist.Uniform(0.0, 3.0), constraints=constraints.interval(0.0, b)).expectation().value

    with pytest.raises(ValueError, match="jumps"):
        jax.grad(mean)(2.0)
