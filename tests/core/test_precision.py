"""Inputs are refused exactly when rounding them to float32 changes the answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.core.precision import check_limits, check_precision
from jaxmc.core.traced import as_args, trace
from tests.helpers import key, short

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
U, NOISE, Z = RNG.random(200), RNG.normal(size=200), RNG.normal(size=32)
EPOCH = 2459000.5
DATES, SECONDS = EPOCH + U, 1_700_000_000 + (1000 * U).astype(int)
YEARS_OF_SECONDS, EXACT, PRICES = 1e8 * U, EPOCH + np.arange(200) / 4, 1e6 + 1e3 * NOISE
Y = np.sin(4 * np.pi * U) + 0.1 * NOISE
DESIGN = np.column_stack([np.full(200, EPOCH + 0.1), 1990.0 + np.arange(200) % 31, U])


def wave(frequency, times, offset=EPOCH):
    return -50 * jnp.sum((Y - jnp.sin(2 * np.pi * frequency * (jnp.asarray(times) - offset))) ** 2)


def check(fn, points, args=(), role="logdensity"):
    points = points.astype(np.float32)
    return check_precision(trace(fn, points[0], args=as_args(args)), fn, args, lambda: (points,), role)


class Periodic:
    def __init__(self):
        self.data = {"t": DATES.copy()}

    def __call__(self, frequency):
        return wave(frequency, self.data["t"])


NEAR_TWO, CENTRE = 2 + 0.003 * Z, EPOCH + 0.1
REFUSED = {
    r"args\[0\]\['t'\]": (lambda f, data: wave(f, data["t"]), NEAR_TWO, ({"t": DATES},)),
    "for DATES": (jax.jit(lambda f: wave(f, DATES)), NEAR_TWO),
    r"data\['t'\]": (Periodic(), NEAR_TWO),
    "a part of DATES": (lambda f: wave(f, DATES[np.arange(200) // 2]), NEAR_TWO),
    r"a value .*shape \(200,\)": (lambda f: wave(f, DATES + 1, EPOCH + 1), NEAR_TWO),
    r"for DATES \(shape": (lambda a: a * wave(4.0, DATES), Z),  # floats there are a whole period apart
    "for SECONDS": (lambda f: wave(f / 1000, SECONDS, 1.7e9), NEAR_TWO),
    "YEARS_OF_SECONDS": (lambda f: wave(f / 600, YEARS_OF_SECONDS, 0), 2 + 1e-6 * Z),
    r"CENTRE \(2459000.6\)": (lambda x: -2 * (x - CENTRE) ** 2, CENTRE + Z / 2),
    r"args\[0\] \(2459000.6\)": (lambda x, centre: -2 * (x - centre) ** 2, CENTRE + Z / 2, (CENTRE,)),
    "range for the number 1e-50": (lambda x: 1e-50 * jnp.exp(-x * x), Z, (), "integrand"),
}
ACCEPTED = {
    "unused": (lambda f, _: wave(f, U, 0), NEAR_TWO, (DATES,)),
    "slow": (lambda f: wave(f * 1e-5, DATES), NEAR_TWO),
    "exact": (lambda f: wave(f, EXACT) + wave(f, EXACT[::-1]), NEAR_TWO),
    "prices": (lambda m: -0.5 * jnp.sum(((PRICES - m) / 1e3) ** 2), 1e6 + 70 * Z),
    "prices, before convergence": (lambda m: -0.5 * jnp.sum((PRICES - m) ** 2 * jnp.exp(m)), Z),
    "a constant column and years": (lambda b: -jnp.sum((Y - DESIGN @ (b * np.array([1e-7, 1e-4, 1]))) ** 2), Z / 20),
    "a difference of integers": (lambda f, t: wave(f / 1000, t - 1_700_000_000, 0), NEAR_TWO, (SECONDS,)),
    "guards": (lambda x: jnp.log(x * x + 1e-300) + jnp.where(x == 0.0, -1e300, 0.0), Z),
    "a prediction": (lambda a: a * jnp.sin(2 * np.pi * jnp.asarray(2000 + U)), 1 + Z / 10, (), "statistic"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_harmful_rounding_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name}.* in NumPy first, or turn on jax_enable_x64"):
        check(*REFUSED[name])


@pytest.mark.parametrize("name", ACCEPTED)
def test_harmless_rounding_passes(name):
    assert not check(*ACCEPTED[name])


def test_ordinary_data_is_not_even_evaluated():
    def fn(x, design):
        return jnp.sum(design * x) + wave(x, U, 0.1)

    args = (np.column_stack([np.ones(200), np.full(200, 0.1), NOISE]),)
    assert not check_precision(trace(fn, np.float32(0), args=args), fn, args, pytest.fail, "logdensity")


def test_sample_refuses_dates_and_accepts_either_remedy():
    def run(*args):
        return short(key(), wave, 2.0, jaxmc.random_walk(0.01), args=args)

    with pytest.raises(ValueError, match=r"args\[0\]"):
        run(DATES, EPOCH)
    shifted = run(DATES - EPOCH, 0.0)
    assert abs(shifted.draws.mean() - 2) < 0.01
    with pytest.raises(ValueError, match=r"args\[0\]"):
        jaxmc.resume(shifted, 12, args=(DATES, EPOCH))
    with jax.enable_x64():
        assert not check(lambda f, t: jnp.sin(f * t).sum(), NEAR_TWO, (DATES,))


@pytest.mark.exhaustive
def test_under_jit_the_draws_are_nan():
    run = jax.jit(lambda key: short(key, lambda f: wave(f, DATES), 2.0, jaxmc.random_walk(0.01)))(key())
    assert np.isnan(run.draws).all() and not run.converged


@pytest.mark.exhaustive
def test_conditionals_stand_for_a_missing_joint():
    kernel = jaxmc.gibbs({"x": jaxmc.conditional(lambda _: dist.Normal(wave(2.0, DATES), 1.0))})
    with pytest.raises(ValueError, match="DATES"):
        short(key(), None, {"x": 0.0}, kernel)


@pytest.mark.exhaustive
def test_an_overflow_that_leaves_no_start_is_named():
    with pytest.raises(ValueError, match=r"range for args\[0\]"):
        short(key(), lambda x, mass: -((x - mass / mass) ** 2), 0.0, jaxmc.random_walk(), args=(1e50,))


@pytest.mark.parametrize(
    "call",
    [
        lambda: check_limits(1.7e9, 1.7e9 + 100),
        lambda: check_limits(0, 1e300),
        lambda: constraints.interval(1.7e9, 1.7e9 + 100),
        lambda: dist.Uniform(1.7e9, 1.7e9 + 100).sample(key()),
        lambda: dist.Normal(1.7e9 + 30, 10.0).parameters(),
        lambda: dist.Normal(1.7e9, 10.0).log_prob(1.7e9 + 30),
        lambda: dist.TruncatedNormal(1.7e9, 10.0, 1.7e9 + 30).sample(key()),
        lambda: dist.MultivariateNormal(np.array([0, 1.7e9 + 30]), np.eye(2)).sample(key()),
    ],
)
def test_limits_and_locations_that_rounding_moves_are_refused(call):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call()


def test_other_limits_and_locations_pass():
    for limits in (0.1, 0.1), (-np.inf, 1.7e9 + 1), (1990.1, 2020.3), (1.7e9, 1.7e9 + 128), (jnp.zeros(2), 0.1):
        assert check_limits(*limits) is None
    for law in dist.Normal(1e6 + 0.3, 1e3), dist.TruncatedNormal(0.1, 1.0, 1e-300, 1e300), dist.Uniform(0.1, 0.3):
        assert law._check_precision(1e9 + 1) is None
