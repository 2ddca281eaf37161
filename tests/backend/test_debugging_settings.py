"""JAX's strictest settings trip over nothing in the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.helpers import assert_covers, cases, key, normal

WIDE = dist.StudentT(4.0, jnp.ones(2))


@pytest.fixture(autouse=True)
def strict(unoptimised):
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def target(x, m):
    return normal(x - m) + 0 * jax.nn.softplus(m * x[0])


def chains(m):
    return jaxmc.sample(key(), target, jnp.ones(2), args=(m,), num_chains=256, num_draws=30)


SAMPLERS = {
    "sample": chains,
    "sample under jit": jax.jit(chains),
    "importance_sample": lambda m: jaxmc.importance_sample(key(), target, WIDE, 4000, args=(m,)),
    "rejection_sample": lambda m: jaxmc.rejection_sample(key(), target, WIDE, 4000, args=(m,)),
}


@pytest.mark.parametrize("name", cases(SAMPLERS, ["sample under jit"]))
def test_an_expectation_and_its_gradient(name):
    def mean(m):
        return SAMPLERS[name](m).expectation(jnp.mean).value

    np.testing.assert_allclose(jax.value_and_grad(mean)(1.0), 1, atol=0.15)


def test_gibbs_with_its_summary_and_one_step():
    def joint(p):
        return dist.Gamma(3.0).log_prob(p["x"]).sum() - p["k"].astype(float)

    exact = jaxmc.conditional(lambda p: dist.Gamma(jnp.full(2, 3.0)))
    call = joint, {"x": jnp.ones(2), "k": 0}
    kernel = jaxmc.gibbs({"x": jaxmc.mixture([exact, jaxmc.random_walk()]), "k": jaxmc.enumeration(range(3))})
    run = jaxmc.resume(jaxmc.sample(key(), *call, kernel, constraints={"x": constraints.positive}), 30)
    assert abs(run.summary()["x[0]"]["mean"] - 3) < 0.1 and jaxmc.diagnostics.ess_bulk(run.draws["k"]) > 1000
    assert kernel.step(key(), joint, kernel.init(key(), *call))[0].position["k"] in range(3)


@pytest.mark.exhaustive
def test_the_other_estimators():
    area = jaxmc.gradient(lambda a: jaxmc.integrate(key(), lambda x: a * x @ x, jnp.zeros(2), 1.0, 20_000))(1.0)
    assert_covers(area, 2 / 3)
    particles = jaxmc.smc(key(), lambda x: normal(x - 2), dist.Normal(), kernel=jaxmc.random_walk())
    assert_covers(particles.expectation(), 1)
    assert particles.ess > 1000 and particles.resample(key(), 3).shape == (3,)
    assert_covers(jaxmc.couple(key(), normal, 3.0, jaxmc.random_walk(2.0)).estimate, 0)
    assert dist.InverseCDF(normal, -9.0, 9.0).quantile(0.5) == pytest.approx(0, abs=1e-3)
    assert jax.grad(lambda a: dist.Gamma(a).sample(key(), 4000).mean())(2.0) == pytest.approx(1, abs=0.05)


def test_a_broadcasting_mistake_in_the_density_is_still_caught():
    with pytest.raises(ValueError, match="rank_promotion"):
        jaxmc.sample(key(), lambda x: normal(x[:, None] - x), jnp.ones(2))
