import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc import distributions as dist
from jaxmc.distributions.law import Law
from jaxmc.distributions.powers import RULES, power
from jaxmc.random.noise import Noise
from tests.helpers import key

pytestmark = pytest.mark.usefixtures("unoptimised")
MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])
MEMBERS = [
    dist.Bernoulli(logits=np.array([2.0, -np.inf, np.inf]), values=(-1, 1)),
    dist.Categorical(logits=np.array([0.0, -np.inf, 2.0, -1.0])),
    dist.Uniform(1.0, 3.0),
    dist.Normal(np.array([1.0, -2.0]), 0.5),
    dist.MultivariateNormal(np.array([1.0, -2.0]), MATRIX),
    dist.TruncatedNormal(1.0, 0.5, 0.0, np.array([2.0, np.inf])),
    dist.StudentT(7.0, 1.0, 2.0),
    dist.MultivariateStudentT(9.0, np.array([1.0, -2.0]), MATRIX),
    dist.Exponential(3.0),
    dist.Gamma(np.array([0.5, 4.0]), 3.0),
    dist.InverseGamma(6.0, 3.0),
    dist.Beta(0.5, 4.0),
    dist.Dirichlet(np.array([0.5, 2.0, 5.0])),
    dist.Wishart(4.0, MATRIX),
    dist.InverseWishart(12.0, MATRIX),
]


def test_every_rule_has_a_member_here():
    assert set(map(type, MEMBERS)) == set(RULES)


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: type(member).__name__)
def test_the_density_is_proportional_to_the_power(member):
    @jax.jit
    def gaps():
        x, raised = member.sample(key(), 8), RULES[type(member)](0.4, *(p[..., None] for p in member.parameters()))
        own = jax.vmap(lambda x: member.density(x.astype(float), *(p[..., 0] for p in raised)).sum())(x)
        return own - 0.4 * member.log_prob(x).reshape(8, -1).sum(1)

    assert np.ptp(gaps()) < 1e-4


def draws(member, beta, count=4000):
    law, noise = Law.fixed(member, "member"), Noise.of(jnp.array([1, 2], jnp.uint32), count)
    return jax.tree.map(np.asarray, jax.jit(lambda: power(law, jnp.float32(beta)).draw(noise))())


def test_at_zero_what_is_possible_is_equally_likely_and_an_improper_power_has_no_draw():
    np.testing.assert_allclose(draws(MEMBERS[0], 0)[0].mean(1), [0, -1, 1], atol=0.06)
    shares = np.bincount(draws(MEMBERS[1], 0)[0]) / 4000
    assert shares[1] == 0 and np.abs(shares[[0, 2, 3]] - 1 / 3).max() < 0.03
    quartiles = np.quantile(draws(dist.TruncatedNormal(9.0, 0.1, 0.0, 4.0), 0)[0], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [1, 2, 3], atol=0.13)
    assert not draws(dist.Normal(), 0)[1].any() and not draws(dist.InverseGamma(2.0), 0.3)[1].any()
