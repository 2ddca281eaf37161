"""Wishart, inverse Wishart, binomial, Polya-Gamma and precision-form draws, densities and derivatives."""

import contextlib
import decimal
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxmc import distributions as dist
from tests.distributions.test_families import assert_follows
from tests.helpers import cases, key

SIZE = 100_000
DTYPES = cases(["float32", "float64"], exhaustive=["float64"])


@contextlib.contextmanager
def strictly(dtype):
    with jax.enable_x64(dtype == "float64"), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def some_matrix(size, seed=0):
    root = np.random.default_rng(seed).normal(size=(size, 2 * size))
    return (root @ root.T).astype(np.float32).astype(float)


def assert_mean(values, truth):
    values = np.asarray(values, float)
    assert np.all(np.abs(values.mean(0) - truth) <= 4.5 * values.std(0) / len(values) ** 0.5 + 1e-6 * np.abs(truth))


@pytest.mark.parametrize("dtype", DTYPES)
def test_binomial(dtype):
    pairs = [(1, 0.3), (1, -8), (5, -1), (19, 0), (20, 0), (40, 0.9), (300, -3.4), (300, 3.3), (10**6, -12)]
    pairs += [(10**9 + 1, 1e-7), (10**9, -2), (10**9 + 7, 17), (10**9, -19), (0, 1), (10**9 + 1, 30), (7, -30)]
    counts, logits = np.array([n for n, _ in pairs], np.int32), np.array([x for _, x in pairs], dtype)
    with strictly(dtype):
        ours = dist.Binomial(counts, logits=logits)
        draws = np.asarray(ours.sample(key(), SIZE))
        points = np.concatenate([draws[:50], [0 * counts, counts, 0 * counts - 1, counts + 1]])
        found = np.asarray(ours.log_prob(points))
    for i, (count, logit) in enumerate(zip(counts.tolist(), logits.tolist(), strict=True)):
        rare, oracle = (lambda k: count - k if logit > 0 else k), stats.binom(count, special.expit(-abs(logit)))  # noqa: B023
        assert_follows(rare(draws[:, i]), oracle)
        np.testing.assert_allclose(found[:50, i], np.log(oracle.pmf(rare(points[:50, i]))), 1e-3, 1e-5)
        np.testing.assert_allclose(found[50:, i], oracle.logpmf(rare(points[50:, i])), 1e-5, 1e-5)


@pytest.mark.exhaustive
def test_the_binomial_score():
    logits, k = np.float32([0, -2, 3, 200, -200, np.inf]), np.int32([4, 0, 30, 28, 3, 30])
    found, score = jax.jit(jax.vmap(jax.value_and_grad(lambda x, k: dist.Binomial(30, logits=x).log_prob(k))))(
        logits, k
    )
    np.testing.assert_allclose(score, k - 30 * special.expit(logits), 1e-5, 1e-5)
    np.testing.assert_allclose(found[3:], [np.log(435) - 400, np.log(4060) - 600, 0], 1e-6, 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_polya_gamma_draws_have_its_laplace_transform(dtype):
    counts, tilts = np.meshgrid(np.array([0.05, 1, 2.5, 8, 8.5, 1e4], dtype), np.array([0, -3, 21, 1e3], dtype))
    with strictly(dtype):
        draws = np.asarray(dist.PolyaGamma(counts, tilts).sample(key(), SIZE // 2))
    assert draws.dtype == dtype
    b, z = counts.astype(float), np.maximum(np.abs(tilts.astype(float)) / 2, 1e-3)
    mean, sd = b * np.tanh(z) / (4 * z), np.sqrt(b * (np.tanh(z) - z * (1 - np.tanh(z) ** 2)) / (16 * z**3))
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, sd**2)
    for s in 0.5 / sd, 1.5 / sd, 1.5 / np.minimum(sd, mean / 10):
        w = np.sqrt(z**2 + s / 2)
        near = s * sd < 2  # or the transform would rest on a few draws
        exact = np.exp(s * mean + b * (np.logaddexp(z, -z) - np.logaddexp(w, -w)))
        assert_mean(np.exp(s * (mean - draws))[:, near | (b < 1)], exact[near | (b < 1)])


def polya_gamma_series(x, b, tilt):
    """The alternating series of Polson, Scott and Windle (2013), with enough digits for its terms to cancel."""
    with decimal.localcontext(prec=150):
        y, c = 4 * decimal.Decimal(x), decimal.Decimal(b)
        total, term, ratio, decay = 0, 1, (-2 * (c + 1) / y).exp(), (-4 / y).exp()
        for n in range(400):
            total, term, ratio = total + term * (2 * n + c), -term * ratio * (n + c) / (n + 1), ratio * decay
        log_total = float(total.ln())
    first = b * np.logaddexp(tilt / 2, -tilt / 2) - b**2 / (8 * x) - tilt**2 * x / 2
    return log_total + first - math.log(8 * math.pi * x**3) / 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_polya_gamma_density(dtype):
    grid = np.meshgrid([1e-3, 0.5, 1, 3.7, 40], [1e-4, 0.01, 0.03, 0.075, 0.085, 0.25, 0.7], [0, 2, -1e3])
    for b, share, tilt in (
        grid,
        np.broadcast_arrays(1, *grid[1:]),
    ):  # counts that are all 1 have a formula of their own
        x, b, tilt = (np.asarray(a, dtype) for a in ((b + 1) * share, b, tilt))
        with strictly(dtype):
            found = np.asarray(dist.PolyaGamma(b, tilt).log_prob(x))
        exact = np.vectorize(functools.cache(polya_gamma_series))(*(a.astype(float) for a in (x, b, tilt)))
        assert np.all(np.abs(found - exact) < 50 * np.finfo(dtype).eps * (1 + b + b * np.abs(tilt) + np.abs(exact)))


@pytest.mark.exhaustive
def test_the_polya_gamma_score_has_mean_zero_and_gives_the_slope_of_the_mean():
    for b in 1.0, 12.5:
        x = dist.PolyaGamma(b, 2.0).sample(key(), SIZE)
        scores = jax.vmap(jax.grad(lambda p, x: dist.PolyaGamma(*p).log_prob(x)), (None, 0))((b, 2.0), x)
        assert_mean(np.transpose(scores), 0)
        assert_mean(scores[0] * x, np.tanh(1) / 4)
    assert dist.PolyaGamma(0.0, 1.0).log_prob(dist.PolyaGamma(0.0, 1.0).sample(key())) == 0


SIZES = [2, *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (1, 6, 14))]  # each has its own algebra


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("inverse", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_wishart(inverse, size, dtype):
    dfs, scale = np.array([size - 1 + 2.0**-10, size - 0.5, size + 3.5, 1e5], dtype), some_matrix(size)
    family, oracle = (dist.InverseWishart, stats.invwishart) if inverse else (dist.Wishart, stats.wishart)
    with strictly(dtype):
        ours = family(dfs, scale.astype(dtype))
        draws = np.asarray(ours.sample(key(), SIZE // size))
        points = draws.copy()
        points[0] *= -1
        points[1, :, 0, -1] -= 2 * points[1, :, 0, 0] + 2 * points[1, :, -1, -1]
        found = np.asarray(ours.log_prob(points))
    assert draws.dtype == dtype
    np.testing.assert_array_equal(draws, draws.mT)
    assert np.all(found[:2] == -np.inf)
    assert np.isfinite(found[2:]).all()
    np.testing.assert_allclose(found[2:9, 2], oracle(dfs[2], scale).logpdf(draws[2:9, 2].T.astype(float)), 1e-4, 1e-3)
    np.testing.assert_allclose(found[2:9, 3], oracle(1e5, scale).logpdf(draws[2:9, 3].T.astype(float)), 1e-4, 5e-3)
    for v in np.eye(size)[0], np.eye(size)[-1], np.ones(size):
        ratios = np.einsum("...ij,i,j", draws[:, 1:].astype(float), v, v) / (v @ scale @ v)
        for ratio, df in zip(ratios.T, dfs[1:], strict=True):
            assert_follows(ratio ** (1 - 2 * inverse), stats.chi2(df - inverse * (size - 1)))
    halves = (dfs[2] - np.arange(size)) / 2
    logs = np.linalg.slogdet(draws[:, 2].astype(float))[1] - np.linalg.slogdet(scale)[1]
    assert_mean(logs * (1 - 2 * inverse), np.sum(special.digamma(halves) + np.log(2)))


@pytest.mark.parametrize("size", SIZES)
def test_a_normal_by_its_precision(size):
    precisions, loc = np.stack([some_matrix(size), some_matrix(size, 1)]), np.arange(size, dtype=float)
    with strictly("float32"):
        ours = dist.MultivariateNormal(loc, precision=precisions)
        draws = np.asarray(ours.sample(key(), SIZE), float)
        found = np.asarray(ours.log_prob(draws[:9]))
    for i, covariance in enumerate(np.linalg.inv(precisions)):
        assert_follows(draws[:, i].sum(1), stats.norm(loc.sum(), covariance.sum() ** 0.5))
        assert_follows(draws[:, i, 0], stats.norm(0, covariance[0, 0] ** 0.5))
        np.testing.assert_allclose(found[:, i], stats.multivariate_normal(loc, covariance).logpdf(draws[:9, i]), 1e-4)


def scale_at(a):
    return jnp.array([[2, a], [a, 3]])


PATHWISE = {  # a statistic of a draw, and the derivative of its mean at 1
    "wishart": (lambda a, k: dist.Wishart(4 * a, scale_at(a)).sample(k)[0, 1], 8),
    "inverse wishart": (lambda a, k: dist.InverseWishart(9 * a, scale_at(a)).sample(k)[1, 0], -1 / 12),
    "precision": (lambda a, k: dist.MultivariateNormal(0.0, precision=scale_at(a)).sample(k).prod(), -7 / 25),
}


@pytest.mark.parametrize("name", PATHWISE)
@pytest.mark.exhaustive
def test_pathwise_derivatives(name):
    statistic, exact = PATHWISE[name]
    assert_mean(jax.jit(jax.vmap(jax.grad(statistic), (None, 0)))(1.0, jax.random.split(key(), 20_000)), exact)


@pytest.mark.parametrize("family", [lambda a: dist.PolyaGamma(1.0, a), lambda a: dist.Binomial(3, logits=a)])
def test_a_draw_with_no_derivative_refuses_one(family):
    with pytest.raises(TypeError, match="expectation"):
        jax.eval_shape(jax.grad(lambda a: family(a).sample(key()) * 1.0), 2.0)


def test_arguments_of_the_wrong_kind():
    for call, message in [
        (lambda: dist.Binomial(10, 0.3), r"Binomial\(count, logits=jnp.log\(p"),
        (lambda: dist.Binomial(1e9 + 1, logits=0.0).sample(key()), "count of Binomial does not fit in float32"),
        (lambda: dist.Binomial(9, logits=0.0).log_prob(np.array([2**32 + 1])), "does not fit in int32"),
        (lambda: dist.MultivariateNormal(0.0).sample(key()), "either a covariance or precision"),
        (lambda: dist.MultivariateNormal(0.0, np.eye(2), precision=np.eye(2)).sample(key()), "not both"),
        (lambda: dist.Wishart(3.0, np.ones(2)).sample(key()), "square matrix"),
        (lambda: dist.Wishart(3.0, np.eye(2)).log_prob(np.eye(3)), "matrices of that shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.exhaustive
def test_invalid_parameters():
    indefinite, lower = np.array([[1, 2], [2, 1.0]]), np.array([[1, 0], [0.5, 1]])
    for invalid in [
        *(dist.Binomial(n, logits=x) for n, x in [(2.5, 0.0), (-1.0, 0.0), (3e9, 0.0), (3.0, np.nan)]),
        *(dist.PolyaGamma(b, x) for b, x in [(-1.0, 0.0), (np.inf, 0.0), (1.0, np.inf), (np.nan, 1.0)]),
        *(dist.Wishart(df, s) for df, s in [(1.0, np.eye(2)), (3.0, indefinite), (3.0, lower)]),
        *(dist.MultivariateNormal(0.0, precision=s) for s in (indefinite, lower, np.ones((2, 2)))),
    ]:
        with pytest.raises(ValueError, match="needs a"):
            invalid.sample(key())
        assert np.isnan(invalid.log_prob(np.eye(2))).all()
