import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.distributions.test_families import assert_follows
from tests.helpers import assert_covers, coverage, key, normal, quietly

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

LOG_Z = np.log(2 * np.pi) / 2


def test_rejection_finds_its_bound_and_draws_exactly():
    result = jaxmc.rejection_sample(key(), normal, dist.StudentT(1.0), 10**6)
    assert result.draws.shape == (10**6,)
    assert_follows(result.draws, stats.norm())
    assert 0 <= result.log_bound - (np.log(2 * np.pi) - 0.5) < 0.02
    assert abs(result.acceptance_rate - np.exp(LOG_Z - result.log_bound)) < 0.002
    assert_covers(result.log_normalizer, LOG_Z, 0.001)


def test_rejection_starts_again_when_its_bound_proves_too_low():
    def spiked(k):  # one value in 20,000, which the search for a bound is unlikely to draw
        return jnp.where(k == 777, jnp.log(20.0), 0)

    result = jaxmc.rejection_sample(key(1), spiked, dist.Categorical(logits=jnp.zeros(20_000)), 200_000)
    assert result.log_bound > np.log(20 * 20_000) + 0.1  # the margin of a restart
    assert abs(np.sum(result.draws == 777) - 200) < 4.5 * 200**0.5


def scaled(key, scale, log_bound, centre=0.0):
    return jaxmc.rejection_sample(
        key, lambda x, c: normal(x - c), dist.Normal(0.0, scale), 100, log_bound=log_bound, args=(centre,)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((2.0, 1.0), "too low.*reaches 1.612"),
        ((2.0, 22.0), "acceptance rate is about .*e-10"),
        ((0.8, 5.0), "tails are too light"),
        ((0.8, None), "lighter tails"),
    ],
)
def test_a_broken_envelope_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        scaled(key(), *options)


def test_under_jit_a_broken_envelope_gives_nan():
    result = jax.jit(scaled)(key(), 2.0, 1.0)
    assert np.isnan(result.draws).all() and np.isnan(result.log_normalizer.value) and not result.expectation().reliable


def test_error_bars_cover():
    def estimates(key):
        weighted = jaxmc.importance_sample(key, normal, dist.StudentT(3.0, 0.5), 2000)
        accepted = jaxmc.rejection_sample(key, normal, dist.Normal(0.0, 2.0), 2000)
        rare = jaxmc.importance_sample(key, dist.Normal().log_prob, dist.Normal(5.0), 2000).expectation(
            lambda x: x > 5, self_normalize=False
        )
        return (
            weighted.expectation(jnp.square),
            weighted.log_normalizer,
            accepted.expectation(jnp.square),
            accepted.log_normalizer,
            rare,
        )

    found = jax.jit(jax.vmap(estimates))(jax.random.split(key(), 400))
    for estimate, truth in zip(found, [1, LOG_Z, 1, LOG_Z, stats.norm.sf(5)], strict=True):
        assert 0.89 <= coverage(estimate, truth) <= 0.99 and np.mean(estimate.reliable) > 0.97


def test_self_normalising_a_rare_event_warns_and_names_the_option():
    result = jaxmc.importance_sample(key(), dist.Normal().log_prob, dist.Normal(5.0), 100_000)
    assert_covers(result.expectation(lambda x: x > 5, self_normalize=False), stats.norm.sf(5), 3e-9)
    with pytest.warns(jaxmc.SamplingWarning, match="self_normalize=False"):
        assert not result.expectation(lambda x: x > 5).reliable


def weighted(scale=1.0, shift=0.0, cut=-np.inf):
    def target(x, shift, cut):
        return jnp.where(x > cut, normal(x) + shift, -jnp.inf)

    return jaxmc.importance_sample(key(), target, dist.Normal(0.0, scale), 50_000, args=(shift, cut))


def test_awkward_weights():
    perfect = weighted()
    assert perfect.reliable and perfect.ess > 49_999 and perfect.pareto_k < 0.5
    np.testing.assert_allclose(weighted(2.0, -1500.0).expectation().value, weighted(2.0).expectation().value, atol=1e-4)
    assert_covers(weighted(2.0, -1500.0).log_normalizer, LOG_Z - 1500)
    sparse = weighted(cut=2.0)
    assert_covers(sparse.expectation(lambda x: jnp.sqrt(x) ** 2), stats.truncnorm(2, np.inf).mean(), 0.02)
    assert sparse.resample(key(1), 1000).min() > 2
    assert_covers(weighted(2.0).expectation(jnp.square, smooth=True), 1, 0.01)
    assert abs(weighted(2.0).resample(key(1), 1000).std() - 1) < 0.1
    with pytest.raises(ValueError, match="precision"):
        weighted(shift=3e7)
    with pytest.raises(ValueError, match="no usable weights"):
        weighted(cut=50.0)
    assert not quietly(perfect.expectation, lambda x: x > 6, self_normalize=False).reliable
    light = weighted(0.3)
    assert light.pareto_k > 0.5 and not quietly(lambda: light.log_normalizer).reliable


def test_a_fitted_proposal_gives_the_evidence_of_a_constrained_model():
    def target(p):
        return normal((p["x"] - 300) / 0.1) + 4 * jnp.log(p["s"]) - p["s"] + jnp.log(p["w"]).sum()

    supports = {"s": constraints.positive, "w": constraints.simplex}
    proposal = jaxmc.fit_proposal(key(), target, {"x": 0.0, "s": 1.0, "w": jnp.ones(3) / 3}, constraints=supports)
    result = jaxmc.importance_sample(key(1), target, proposal, 20_000)
    assert result.ess > 14_000
    assert_covers(result.log_normalizer, LOG_Z + np.log(0.1 * 24 / 120), 0.01)


def test_a_proposal_is_fitted_to_positions_whatever_is_recorded():
    proposal = jaxmc.fit_proposal(key(), lambda x: -((x - 3) ** 2) / 2, 0.0, record=jnp.exp)
    assert abs(proposal.sample(key(), 10_000).mean() - 3) < 0.1


def test_a_proposal_that_leaves_out_mass_is_flagged_unless_the_integrand_is_zero_there(unoptimised):
    result = jaxmc.importance_sample(key(), dist.Normal().log_prob, dist.Exponential(), 4000)
    with pytest.warns(jaxmc.SamplingWarning, match="never gives 'x' the value -.*constraints="):
        assert not result.expectation(self_normalize=False).reliable
    assert not result.reliable
    assert_covers(result.expectation(lambda x: x > 1, self_normalize=False), stats.norm.sf(1), 0.01)


@pytest.mark.exhaustive
def test_a_short_proposal_is_refused_by_rejection_and_under_a_trace_voids_the_result():
    def both(high):
        call = key(), lambda x: jnp.where(x < 3, jnp.log(x), -jnp.inf), dist.Uniform(0.0, high), 4000
        weighted = jaxmc.importance_sample(*call)
        return jaxmc.rejection_sample(*call).draws.mean(), weighted.expectation(self_normalize=False).reliable

    with pytest.raises(ValueError, match="never gives 'x' the value 2"):
        both(2.0)
    means, reliable = jax.jit(jax.vmap(both))(jnp.array([2.0, 3.0]))
    assert np.isnan(means[0]) and abs(means[1] - 2) < 0.05 and reliable.tolist() == [False, True]
