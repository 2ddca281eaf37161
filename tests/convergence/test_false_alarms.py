import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from tests.helpers import assert_covers, cases, key, normal, quietly

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_padding_is_a_fault_only_if_it_bears_on_what_is_recorded():
    def run(link):
        move = jaxmc.metropolis(lambda key, x, _: x + jax.random.normal(key, (4,)) * (np.arange(4) < 2))
        options = {"record": lambda x: x[:2], "args": (np.float32(link),), "num_chains": 256}
        return quietly(
            jaxmc.sample, key(), lambda x, link: normal(x) + link * x[0] * x[3], jnp.zeros(4), move, **options
        )

    assert run(0.0).converged
    assert list(run(0.5).problems) == ["constant"]


def modes(x, gap):
    return jnp.logaddexp(normal(x), normal(x - gap))


def from_starts(number, gap=0.0, far=0, spread=1.0):
    starts = spread * jax.random.normal(key(100 + number), (4096, 5)) + gap * (jnp.arange(4096) < far)[:, None]
    options = {"num_draws": 50, "num_warmup": 0, "args": (jnp.float32(gap),)}
    return quietly(jaxmc.sample, key(number), modes, jaxmc.per_chain(starts), jaxmc.random_walk(), **options)


@pytest.mark.parametrize("how", cases(["directly", "under jit"], ["under jit"]))
def test_many_short_chains_pass_only_from_good_starts(how):
    sample = from_starts if how == "directly" else jax.jit(from_starts)
    run = sample(0, 0.0, 0, 1.0)
    assert run.converged
    assert_covers(run.expectation(jnp.square), np.ones(5), 0.02)
    for gap, far, spread in (12.0, 1024, 1.0), (12.0, 8, 1.0), (0.0, 0, 1.3):
        assert "chains" in sample(0, gap, far, spread).problems


@pytest.mark.exhaustive
def test_false_alarms_from_exact_starts_are_rare():
    assert sum(not from_starts(number).converged for number in range(100)) <= 1


@pytest.mark.exhaustive
def test_wide_targets_and_mass_near_a_bound_raise_no_alarm():
    powers = np.array([2.5, 20])

    def logdensity(p):
        return normal(p["wide"] / 1e5) + normal((p["wide"][0] - p["wide"][1]) / 30) + jnp.log1p(-p["rare"]) @ powers

    def sample(key):
        init, support = {"wide": jnp.zeros(2), "rare": jnp.full(2, 0.1)}, {"rare": jaxmc.constraints.interval(0, 1)}
        return jaxmc.sample(key, logdensity, init, constraints=support, record=lambda p: p["rare"], num_chains=256)

    assert not any({"seam", "unwrapped"} & set(quietly(sample, key(number)).problems) for number in range(30))
