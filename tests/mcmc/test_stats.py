import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from tests.helpers import assert_same, key, normal, short


def gamma(x):
    return jnp.sum(2 * jnp.log(x) - x)


@pytest.mark.parametrize("kernel", [jaxmc.hmc(0.9, 3), jaxmc.nuts(0.9)], ids=["hmc", "nuts"])
def test_the_energy_of_a_draw_is_its_potential_and_a_chi_squared_kinetic_part(kernel):
    starts = jaxmc.per_chain(jax.random.normal(key(1), (4000, 3)))
    run = short(key(), normal, starts, kernel, num_chains=4000, num_draws=2, thin=2)
    assert stats.kstest(2 * (run.stats["energy"] + run.stats["lp"])[:, 1], stats.chi2(3).cdf).pvalue > 1e-3


def test_lp_is_the_users_own_with_a_record_too_and_a_walk_stores_it_only_if_asked():
    call, options = (key(), gamma, jnp.ones(2)), {"constraints": jaxmc.constraints.positive, "record": lambda x: x}
    for run in short(*call, **options), short(*call, jaxmc.random_walk(), **options, stats=True):
        np.testing.assert_allclose(run.stats["lp"], jax.vmap(jax.vmap(gamma))(run.draws), atol=1e-5)
    assert short(*call, jaxmc.random_walk(), **options).stats == {}


def test_thinning_and_jit_lose_no_divergence():
    def run(**options):
        return short(key(), lambda x: -(x**4), 0.5, jaxmc.hmc(0.8, 6), num_chains=64, **options)

    every, thinned = run(num_draws=30).stats, jax.jit(lambda: run(num_draws=10, thin=3).stats)()
    assert 0.05 < every["diverging"].mean() < 0.95
    assert_same(thinned["diverging"], every["diverging"].reshape(64, 10, 3).any(-1))
