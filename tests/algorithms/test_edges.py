"""`smc` from priors with mass beyond what floats hold, against conjugate answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from scipy import special

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.helpers import assert_covers, key

pytestmark = pytest.mark.usefixtures("no_search_for_modes", "unoptimised")
VAGUE, SHAPE, RATE = 1e-3, 4.0, 4.95  # the likelihood of a precision, from eight normal data
GAMMA = VAGUE * np.log(VAGUE) - special.gammaln(VAGUE) + special.gammaln(SHAPE + VAGUE)
GAMMA -= (SHAPE + VAGUE) * np.log(RATE + VAGUE)
COUNTS = np.arange(1.0, 7)


def precision(t, plateau=-np.inf):
    return jnp.sum(jnp.logaddexp(SHAPE * jnp.log(t), plateau) - RATE * t)


def log_beta(concentration):
    return special.gammaln(concentration).sum() - special.gammaln(concentration.sum())


def test_a_vague_gamma_prior_is_solved_unless_the_posterior_keeps_its_mass_near_zero():
    def smc(plateau, **options):
        prior, args = dist.Gamma(VAGUE, VAGUE), (np.float32(plateau),)
        return jaxmc.smc(key(), precision, prior, kernel=jaxmc.random_walk(), args=args, **options)

    for result in (smc(-np.inf, constraints=constraints.positive), smc(-np.inf)):
        assert_covers(result.log_normalizer, GAMMA, 0.06)
        assert_covers(result.expectation(), (SHAPE + VAGUE) / (RATE + VAGUE), 0.02)
    for plateau in (0, -14):  # at -14, a fourteenth of the posterior is beyond the floats, and hardly a particle near
        with pytest.warns(jaxmc.SamplingWarning, match="floats cannot hold"):
            assert not smc(plateau).log_normalizer.reliable


CASES = {
    "gamma": (precision, dist.Gamma(VAGUE, VAGUE), GAMMA),
    "inverse gamma": (lambda v: precision(1 / v), dist.InverseGamma(VAGUE, VAGUE), GAMMA),
    "NumPyro": (precision, numpyro.distributions.Gamma(VAGUE, VAGUE), GAMMA),
    "five gammas": (precision, dist.Gamma(np.full(5, VAGUE), VAGUE), 5 * GAMMA),
    "beta": (
        lambda p: 3 * jnp.log(p) + 5 * jnp.log1p(-p),
        dist.Beta(VAGUE, VAGUE),
        special.betaln(3 + VAGUE, 5 + VAGUE) - special.betaln(VAGUE, VAGUE),
    ),
    "Dirichlet": (
        lambda p: COUNTS @ jnp.log(p),
        dist.Dirichlet(np.full(6, VAGUE)),
        log_beta(COUNTS + VAGUE) - log_beta(np.full(6, VAGUE)),
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_other_vague_priors(name):
    log_likelihood, prior, exact = CASES[name]
    assert_covers(jaxmc.smc(key(), log_likelihood, prior).log_normalizer, exact, 0.15)


@pytest.mark.exhaustive
def test_a_traced_prior_needs_its_constraint():
    def smc(shape, supports):
        return jaxmc.smc(key(), precision, dist.Gamma(shape, VAGUE), kernel=jaxmc.random_walk(), constraints=supports)

    declared = jax.jit(lambda shape: smc(shape, constraints.positive))(VAGUE)
    assert_covers(declared.log_normalizer, GAMMA, 0.06)
    with pytest.warns(jaxmc.SamplingWarning, match="pile up"):
        assert not jax.jit(lambda shape: smc(shape, None))(VAGUE).log_normalizer.reliable
