"""Complex numbers and PRNG keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from tests.helpers import assert_covers, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

walk = jaxmc.random_walk()
PHASE = np.exp(1j - 0.5)  # the mean of exp(i x) under N(1, 1)


def phase(x):
    return {"z": jnp.exp(1j * x)}


def test_a_complex_record_has_draws_a_mean_and_a_summary_of_its_parts():
    stored, streamed = (
        jaxmc.sample(key(), lambda x: normal(x - 1), 0.0, walk, record=record)
        for record in (phase, jaxmc.moments(phase))
    )
    assert stored.draws["z"].dtype == np.complex64 and np.allclose(np.abs(stored.draws["z"]), 1)
    assert_covers(streamed.moments.variance, 1 - abs(PHASE) ** 2, 0.01)
    for run in (stored, streamed):
        assert_covers(run.expectation(), PHASE, 0.01)
        assert run.summary().names == ["z.real", "z.imag"]
        np.testing.assert_allclose(run.summary().columns["mean"], [PHASE.real, PHASE.imag], atol=0.02)


def test_a_complex_expectation_of_weighted_draws_has_a_derivative():
    def mean(m):
        return jaxmc.importance_sample(key(), lambda x: normal(x - m), dist.Normal(1.0, 2.0), 20_000).expectation(phase)

    assert_covers(jaxmc.gradient(mean)(1.0), 1j * PHASE, 0.02)


@pytest.mark.parametrize("init", [{"w": 1j}, {"w": jnp.ones(2, jnp.complex64)}])
def test_a_complex_position_is_refused_by_name(init):
    with pytest.raises(TypeError, match="'w' is complex"):
        jaxmc.sample(key(), lambda p: normal(jnp.abs(p["w"])), init)


def test_a_key_in_the_position_gives_pseudo_marginal_metropolis(tmp_path):
    def noisy(p, other):  # the weights have a mean of 1 at every x
        weights = jnp.exp(jnp.tanh(p["x"]) * jax.random.normal(p["key"], (40,)) - jnp.tanh(p["x"]) ** 2 / 2)
        return normal(p["x"] - 1) + jnp.log(weights.mean()) + 0 * jax.random.uniform(other)

    def move(key, p, _):
        step, fresh = jax.random.split(key)
        return {"x": p["x"] + 2 * jax.random.normal(step), "key": fresh}

    call = key(), noisy, {"x": 0.0, "key": key(1)}, jaxmc.metropolis(move)
    run, reopened = (jaxmc.sample(*call, args=(key(2),), num_chains=2111, checkpoint=tmp_path / "run") for _ in "ab")
    assert_covers(run.expectation(), 1, 0.02)
    assert run.draws["key"].dtype == key().dtype and (run.draws["key"][:, -1] == run.last_position["key"]).all()
    assert (reopened.last_position["key"] == run.last_position["key"]).all() and "x" in run.summary().names
    assert abs(short(*call, args=(key(2),), num_draws=500, record=jaxmc.moments()).moments.mean.value["x"] - 1) < 0.3


def test_an_empty_array_may_be_recorded():
    run = jaxmc.sample(key(), normal, 0.0, walk, record=lambda x: (x, jnp.zeros((0, 2))), num_chains=64)
    mean, empty = run.expectation().value
    assert abs(mean) < 0.15 and empty.shape == (0, 2)
