"""Parameters from 1e-6 to 1e8 and scales from 1e-20 to 1e20, against SciPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

from jaxmc import distributions as dist
from tests.helpers import key

SIZE, EPS = 20_000, float(np.finfo(np.float32).eps)
LEVELS = np.array([1e-3, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999])
pytestmark = pytest.mark.usefixtures("unoptimised")


def powers(low, high):
    return st.floats(low, high).map(lambda power: float(np.float32(10**power)))


shapes, scales = powers(-6, 8), powers(-20, 20)


@functools.cache
def program(family):
    """Draws, and the log-density at some points. Examples share its compilation."""
    return jax.jit(lambda parameters, x: (family(*parameters).sample(key(), SIZE), family(*parameters).log_prob(x)))


def check(family, oracle, *parameters, log_prob=None):
    """The log-density errs by little more than rounding its inputs would cause, and the draws follow the CDF."""
    log_prob = log_prob or (lambda x, *parameters: oracle(*parameters).logpdf(x))
    law = oracle(*parameters)
    with np.errstate(all="ignore"):
        quantiles = law.ppf(LEVELS)
        x = np.concatenate([quantiles, quantiles[[0, -1]] * [1e-9, 30]]).astype(np.float32)
        draws, found = (np.asarray(result, float) for result in program(family)(np.float32(parameters), x))
        inputs = [x.astype(float), *parameters]
        exact = log_prob(*inputs)
        nudged = [log_prob(*inputs[:i], value * (1 - EPS), *inputs[i + 1 :]) for i, value in enumerate(inputs)]
        allowed = 100 * (EPS * (1 + np.abs(exact)) + sum(np.abs(other - exact) for other in nudged))
        held = (np.abs(x) > 1e-36) & (np.abs(x) < 1e36)
        assert np.all((np.abs(found - exact) <= allowed)[held & np.isfinite(allowed) & (np.abs(exact) < 1e36)])
    assert np.isfinite(draws).all()
    for point in quantiles[held[: len(LEVELS)]]:
        least, most = law.cdf(point + np.array([-4, 4]) * EPS * abs(point))
        below = np.sum(draws <= point)
        assert stats.binom.cdf(below, SIZE, least) > 1e-6 < stats.binom.sf(below - 1, SIZE, most)


@given(shapes, scales)
@example(2.0**-7, 2.0**-66)
def test_gamma(a, rate):
    check(dist.Gamma, lambda a, rate: stats.gamma(a, scale=1 / rate), a, rate)


@given(shapes, shapes)
@example(5.0, 1e7)
def test_beta(a, b):
    check(dist.Beta, stats.beta, a, b)


class Tail:
    """The normal from 0 to `high` above `loc` < 0, measured from 0. SciPy's measures from `loc`, which cancels."""

    def __init__(self, loc, scale, high):
        self.start, self.scale, self.high = -loc / scale, scale, high

    def hazard(self, x):
        t, mills = x / self.scale, lambda z: special.erfcx(z / 2**0.5)
        return t * (self.start + t / 2) - special.xlogy(1, mills(self.start + t) / mills(self.start))

    def cdf(self, x):
        return np.expm1(-self.hazard(np.minimum(x, self.high))) / np.expm1(-self.hazard(self.high))

    def ppf(self, levels):
        return levels * min(self.high, 4 * self.scale / (1 + self.start))  # any points in the bulk will do

    def logpdf(self, x):
        mass = (np.pi / 2) ** 0.5 * special.erfcx(self.start / 2**0.5) * -np.expm1(-self.hazard(self.high))
        t = np.where(x <= self.high, x / self.scale, np.nan)
        return -t * (self.start + t / 2) - np.log(self.scale * mass)


def from_zero(loc, scale, high):
    return dist.TruncatedNormal(loc, scale, 0.0, high)


@given(powers(-3, 8), scales, powers(-6, 3))
@example(1e4, 1e-3, np.inf)
@example(3.9, 1.0, 0.01)
@example(4.1, 1.0, 10.0)
def test_truncated_normal(start, scale, width):
    check(from_zero, Tail, *np.float32([-start * scale, scale, width * scale / (1 + start)]).tolist())


@pytest.mark.exhaustive
@given(shapes, scales)
def test_inverse_gamma(a, rate):
    check(dist.InverseGamma, lambda a, rate: stats.invgamma(a, scale=rate), a, rate)


@pytest.mark.exhaustive
@given(shapes, scales)
@example(2.0**-6, 2.0**-60)
def test_student_t(df, scale):
    check(dist.StudentT, stats.t, df, 0.0, scale)


@pytest.mark.exhaustive
@given(shapes)
def test_poisson(rate):
    check(dist.Poisson, stats.poisson, rate, log_prob=stats.poisson.logpmf)


@pytest.mark.exhaustive
@given(scales)
def test_scale_families(scale):
    check(dist.Normal, stats.norm, scale, scale)
    check(dist.Uniform, lambda low, high: stats.uniform(low, high - low), scale, 2 * scale)
    check(dist.Exponential, lambda rate: stats.expon(0, 1 / rate), scale)


class FirstEntry:
    """A vector family of which only the first entry is free."""

    def __init__(self, joint, complete):
        self.sample = lambda key, size: joint.sample(key, size)[:, 0]
        self.log_prob = lambda x: joint.log_prob(complete(x))


def dirichlet(a, b):
    return FirstEntry(dist.Dirichlet(jnp.stack([a, b])), lambda x: jnp.stack([x, 1 - x], -1))


def multivariate_t(df, scale):
    joint = dist.MultivariateStudentT(df, jnp.zeros(2), jnp.diag(jnp.stack([scale**2, 1])))
    return FirstEntry(joint, lambda x: jnp.stack([x, 0 * x], -1))


@pytest.mark.exhaustive
@given(shapes, shapes, powers(-15, 15))
def test_vectors(a, b, scale):
    def joint(x, df, scale):
        return -(df / 2 + 1) * np.log1p((x / scale) ** 2 / df) - np.log(2 * np.pi * scale)

    check(dirichlet, stats.beta, a, b)
    check(multivariate_t, lambda df, scale: stats.t(df, 0, scale), a, scale, log_prob=joint)


SLOPES = {  # a family, a parameter, and the mean and its derivative there
    "a far tail": (lambda loc: dist.TruncatedNormal(loc, 1e-3, 0.0, jnp.inf), -10.0, 1e-7, 1e-8),
    "a large shape": (dist.Gamma, 1e8, 1e8, 1),
    "a narrow range": (lambda high: dist.TruncatedNormal(-3.0, 1.0, 0.0, high), 1e-9, 5e-10, 0.5),
    "a large rate": (lambda rate: dist.Gamma(1e8, rate), 1e20, 1e-12, -1e-32),
    "a lopsided beta": (lambda b: dist.Beta(5.0, b), 1e7, 5e-7, -5e-14),
}


@pytest.mark.parametrize(
    "name", ["a far tail", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in [*SLOPES][1:])]
)
def test_pathwise_derivatives(name):
    family, at, *exact = SLOPES[name]
    results = jax.jit(jax.vmap(jax.value_and_grad(lambda p, k: family(p).sample(k)), (None, 0)))(
        at, jax.random.split(key(), SIZE)
    )
    for found, truth in zip(results, exact, strict=True):
        ratios = np.asarray(found, float) / truth
        assert abs(ratios.mean() - 1) < 4.5 * ratios.std() / SIZE**0.5 + 4 * EPS
