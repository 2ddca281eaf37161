"""Rejection draws as an accelerator makes them: a fixed number of attempts, and a remainder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxmc import distributions as dist
from jaxmc._backend.switch import as_on_gpu
from jaxmc.distributions import attempts, binomial, discrete, standard_gamma
from jaxmc.random.noise import Noise
from tests.helpers import cases, key

pytestmark = pytest.mark.usefixtures("unoptimised")

WORDS = np.array([1, 2], np.uint32)
FAMILIES = {
    "gamma": dist.Gamma(np.array([0.01, 0.5, 1, 3, 1e6]), 2.0),
    "poisson": dist.Poisson(np.array([0, 0.3, 9.99, 10, 1e3])),
    "binomial": dist.Binomial(np.array([0, 7, 20, 10**6, 10**6]), logits=np.array([0, 1, 0, -11.513, 3])),
    "polya_gamma": dist.PolyaGamma(np.array([0, 1, 8, 20, 20]), np.array([1, 0, 0, 2, 50])),
    "wishart": dist.Wishart(7.0, np.eye(6) + 0.5),
    "categorical": dist.Categorical(logits=np.sin(np.arange(60.0)).reshape(3, 20)),
}


def drawing(distribution, count, main_loop):
    def draw(words):
        noise = Noise.of(words, count, np.int32(0) if main_loop else None)
        return distribution.draw(noise, *(p[..., None] for p in distribution.parameters()))

    return jax.jit(draw)


def assert_mostly_equal(found, wanted):
    """Rounding may change a decision now and then."""
    assert found.dtype == wanted.dtype and np.mean(~np.isclose(found, wanted, rtol=1e-4, atol=1e-5)) < 1e-3


@pytest.mark.parametrize("x64", cases([False, True], [True]))
@pytest.mark.parametrize("main_loop", cases([True, False], [False]))
@pytest.mark.parametrize("name", cases(FAMILIES, ["binomial", "polya_gamma", "wishart", "categorical"]))
def test_an_accelerator_gives_the_draws_of_a_cpu(name, main_loop, x64):
    with jax.enable_x64(x64):
        draw = drawing(FAMILIES[name], 2000, main_loop)
        wanted = draw(WORDS)
        with as_on_gpu():
            traced = draw.trace(WORDS)
            assert_mostly_equal(draw(WORDS), wanted)
    if main_loop and name != "polya_gamma":
        assert "while[" not in str(traced.jaxpr)


def digit(noise):
    """An attempt that is rejected half the time, and is otherwise uniform from 0 to 4."""
    value = noise.integers(10).astype(jnp.int32)
    return jnp.where(value < 5, value, attempts.REJECTED)


def digits(rejection_rate, first, wanted=True):
    def draw(words):
        return attempts.until_accepted(Noise.of(words, 4000, first), digit, rejection_rate, jnp.float32, 7, wanted)

    return np.asarray(jax.jit(draw)(WORDS))


def test_the_remainder_is_exact_however_few_attempts_come_first():
    wanted = digits(0.5, None)
    with as_on_gpu():
        np.testing.assert_array_equal(digits(1e-3, None), wanted)  # two attempts
    assert stats.chisquare(np.bincount(wanted)).pvalue > 1e-3


def test_in_a_main_loop_what_is_left_over_takes_the_centre(monkeypatch):
    odd = np.arange(4000) % 2 == 1
    wanted = digits(0.5, np.int32(0), odd)
    with as_on_gpu():
        found = digits(2.0**-11, np.int32(0), odd)  # three attempts
        monkeypatch.setattr(attempts, "FULL_LAUNCH", 5 * 4000)
        np.testing.assert_array_equal(digits(0.5, np.int32(0), odd), wanted)  # in seven turns of five
    left = found != wanted
    assert np.all(found[left] == 7) and not found[~odd].any()
    assert stats.binomtest(left.sum(), odd.sum(), 1 / 8).pvalue > 1e-3


MEANS = np.concatenate([np.linspace(10, 14, 17), np.geomspace(15, 1e9, 15)])
COUNTS = np.clip(np.ceil(MEANS[:, None] * [2, 2.1, 3, 10, 1e4]), 0, 2e9).astype(np.int32)
RANGES = {
    "gamma": (standard_gamma, dist.Gamma(np.append(np.geomspace(1e-6, 1e30, 37), np.linspace(0.9, 2, 12)), 1.0)),
    "poisson": (discrete, dist.Poisson(np.append(MEANS, 2e9))),
    "binomial": (binomial, dist.Binomial(COUNTS, logits=special.logit(MEANS[:, None] / COUNTS))),
}


@pytest.mark.parametrize("name", cases(RANGES, ["binomial"]))
def test_attempts_are_rejected_no_more_often_than_is_assumed(name, monkeypatch):
    (module, distribution), count, bounds, rates = RANGES[name], 2**14, [], []

    def measure(noise, attempt, rejection_rate, *_):
        bounds.append(rejection_rate)
        rates.append(jnp.mean((values := attempt(noise)) == attempts.REJECTED, -1))
        return values

    monkeypatch.setattr(module, "until_accepted", measure)
    worst = jax.jit(lambda words: (drawing(distribution, count, True).__wrapped__(words), rates[0].max())[1])(WORDS)
    assert 0.9 * bounds[0] < worst < bounds[0] + 4 * np.sqrt(bounds[0] / count)


def test_the_bounds_hold_for_the_exact_areas_of_the_hats():
    shape = np.geomspace(1, 1e4, 200)
    d = shape - 1 / 3
    accepted = np.exp(special.gammaln(shape) + d - (d - 1 / 6) * np.log(d)) / np.sqrt(2 * np.pi)
    assert 0.048 < np.max(1 - accepted) < standard_gamma._REJECTION_RATE

    b = 0.931 + 2.53 * np.sqrt(MEANS)
    assert np.max(1 - 1 / (1.1239 + 1.1328 / (b - 3.4))) < discrete._REJECTION_RATE

    n = np.append(np.arange(20, 200), [10**3, 10**5, 10**9])[:, None]
    p = np.geomspace(10 / n[:, 0], 0.5, 300, axis=1)
    sd = np.sqrt(n * p * (1 - p))
    area = (2.83 + 5.1 / (1.15 + 2.53 * sd)) * sd * stats.binom.pmf(np.floor((n + 1) * p), n, p)
    assert 0.29 < np.max(1 - 1 / area) < binomial._REJECTION_RATE


@pytest.mark.parametrize("order", cases([1, 2], [2]))
def test_gamma_draws_have_their_derivatives_on_an_accelerator(order):
    """E x^2 = a (a + 1), in a direct draw and in a main loop's."""

    def squares(a):
        in_loop = dist.Gamma.draw(Noise.of(WORDS, 20_000, np.int32(0)), a[None], jnp.ones(1))
        return jnp.mean(in_loop**2) + jnp.mean(dist.Gamma(a).sample(key(), 20_000) ** 2)

    derivative = jax.grad(squares) if order == 1 else jax.grad(jax.grad(squares))
    with as_on_gpu():
        found = jax.jit(jax.vmap(derivative))(jnp.array([0.6, 3.0]))
    np.testing.assert_allclose(found, [4.4, 14] if order == 1 else [4, 4], rtol=0.03)
