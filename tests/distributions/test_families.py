import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxmc import distributions as dist
from tests.helpers import key

SIZE = 10**6
LEVELS = np.array([1e-4, 1e-3, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 0.999, 0.9999])
LOGITS = np.random.default_rng(0).normal(0, 2, 1000)
CASES = [
    (dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    (dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
    (dist.Exponential(3.0), stats.expon(0, 1 / 3)),
    *((dist.Gamma(a, 2.0), stats.gamma(a, 0, 0.5)) for a in (0.2, 1.0, 3.7, 1e4)),
    (dist.InverseGamma(2.5, 3.0), stats.invgamma(2.5, 0, 3)),
    *((dist.Beta(a, b), stats.beta(a, b)) for a, b in ((0.5, 2.0), (30.0, 5.0))),
    *((dist.StudentT(df, 1.0, 2.0), stats.t(df, 1, 2)) for df in (1.0, 7.0)),
    *(
        (dist.TruncatedNormal(0.0, 1.0, a, b), stats.truncnorm(a, b))
        for a, b in ((-1.0, 2.0), (5.5, 1e6), (8.0, 9.0), (-np.inf, -3.0))
    ),
    *((dist.Poisson(rate), stats.poisson(rate)) for rate in (0.3, 9.9, 10.0, 5000.0)),
    (dist.Bernoulli(logits=-3.0), stats.bernoulli(special.expit(-3))),
    *(
        (dist.Categorical(logits=LOGITS[:k]), stats.rv_discrete(values=(np.arange(k), special.softmax(LOGITS[:k]))))
        for k in (5, 1000)
    ),
]


def assert_follows(draws, oracle):
    """The share of draws up to each quantile, from far in one tail to far in the other, is binomial."""
    points = oracle.ppf(LEVELS)
    expected = oracle.cdf(points)
    found = np.searchsorted(np.sort(np.asarray(draws, float)), points, "right") / len(draws)
    assert np.all(np.abs(found - expected) <= 4.5 * np.sqrt(np.abs(expected * (1 - expected)) / len(draws)) + 1e-9)


@pytest.mark.parametrize(("ours", "oracle"), CASES, ids=[type(ours).__name__ for ours, _ in CASES])
def test_draws_and_density_match_scipy(ours, oracle):
    assert_follows(ours.sample(key(), SIZE), oracle)
    points = np.append(oracle.ppf(LEVELS), -7).astype(np.float32).astype(float)
    exact = oracle.logpmf(points) if ours.discrete else oracle.logpdf(points)
    np.testing.assert_allclose(jax.jit(type(ours).log_prob)(ours, points), exact, rtol=1e-4, atol=2e-4)


def test_vectors():
    covariance, alpha = np.array([[2, -0.9], [-0.9, 1]]), np.array([0.5, 2, 4])
    cases = [
        (
            dist.MultivariateNormal(np.ones(2), covariance),
            stats.multivariate_normal([1, 1], covariance),
            stats.norm(2, 1.2**0.5),
        ),
        (
            dist.MultivariateStudentT(4.0, np.ones(2), covariance),
            stats.multivariate_t([1, 1], covariance, 4),
            stats.t(4, 2, 1.2**0.5),
        ),
        (dist.Dirichlet(alpha), stats.dirichlet(alpha), stats.beta(2.5, 4)),
    ]
    for ours, joint, first_two in cases:
        draws = np.asarray(ours.sample(key(), SIZE), float)
        assert_follows(draws[:, :2].sum(1), first_two)
        point = np.abs(draws[0]) / np.abs(draws[0]).sum()
        np.testing.assert_allclose(jax.jit(ours.log_prob)(point), joint.logpdf(point), rtol=1e-4)


@pytest.mark.parametrize("tiny", [dist.Gamma(1e-3), dist.Dirichlet(jnp.full(3, 1e-3)), dist.Beta(1e-3, 1e-3)])
def test_a_tiny_concentration_has_a_finite_density_at_its_draws(tiny):
    assert np.isfinite(jax.jit(lambda: tiny.log_prob(tiny.sample(key(), 1000)))()).all()


def test_invalid_parameters_raise_or_under_vmap_give_nan():
    draws = jax.jit(jax.vmap(lambda a: dist.Gamma(a).sample(key())))(jnp.array([-1, 0, jnp.nan, jnp.inf, 2]))
    assert np.isnan(draws).tolist() == [True, True, True, True, False]
    with pytest.raises(ValueError, match="positive scale"):
        dist.Normal(0.0, -1.0).sample(key())


def test_float64():
    with jax.enable_x64():
        draws = dist.Gamma(np.float64(2.5)).sample(key(), 200_000)
    assert draws.dtype == np.float64
    assert_follows(draws, stats.gamma(2.5))


PATHWISE = {  # a statistic of a draw, and the first two derivatives of its mean at 2
    "gamma": (lambda a, k: dist.Gamma(a).sample(k) ** 2, (5, 2)),
    "small gamma": (lambda a, k: dist.Gamma(a / 5).sample(k) ** 2, (0.36, 0.08)),
    "beta": (lambda a, k: dist.Beta(a, 3.0).sample(k), (3 / 25, -6 / 125)),
    "dirichlet": (lambda a, k: dist.Dirichlet(jnp.array([a, 1, 2])).sample(k)[0], (3 / 25, -6 / 125)),
    "truncated": (lambda a, k: dist.TruncatedNormal(0.0, a, 0.0, jnp.inf).sample(k) ** 2, (4, 2)),
}


@pytest.mark.parametrize("name", PATHWISE)
def test_pathwise_derivatives(name):
    statistic, exact = PATHWISE[name]
    both = jax.jit(jax.vmap(lambda k: jax.jvp(jax.grad(lambda a: statistic(a, k)), (2.0,), (1.0,))))
    for found, truth in zip(map(np.asarray, both(jax.random.split(key(), 50_000))), exact, strict=True):
        assert abs(found.mean() - truth) < 4.5 * found.std() / 50_000**0.5


@pytest.mark.parametrize("family", [dist.Bernoulli, dist.Categorical])
def test_probabilities_are_not_taken_for_logits(family):
    for call in (lambda: family(0.3), lambda: family(probs=0.3)):
        with pytest.raises(TypeError, match=rf"{family.__name__}\(logits=jnp.log\(p"):
            call()


def test_a_discrete_draw_refuses_a_derivative():
    with pytest.raises(TypeError, match="expectation"):
        jax.grad(lambda rate: dist.Poisson(rate).sample(key()) * 1.0)(2.0)
