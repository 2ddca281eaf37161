"""`average`, against exact moments and their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc._backend.continuity import may_jump
from jaxmc.core.traced import trace
from tests.helpers import assert_covers, coverage, key, normal

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_error_bars_of_the_mean_and_its_derivative_are_calibrated():
    def estimates(x):
        def mean(mu):  # E[mu x^2] = mu^3 + mu
            return jaxmc.average(lambda x: mu * x**2, lambda x, mu: normal(x - mu), x, args=(mu,))

        return mean(1.0), jaxmc.gradient(mean)(1.0)

    value, slope = jax.jit(jax.vmap(estimates))(1 + jax.random.normal(key(), (1000, 500)))
    assert 0.92 < coverage(value, 2) < 0.97 and 0.89 < coverage(slope, 4) < 0.97
    assert value.reliable.mean() > 0.99
    assert abs(slope.value.mean() - 4) < 4 * slope.value.std() / 1000**0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [1000, 300_000])
def test_second_derivatives_and_a_bound_that_moves(count):
    x = np.random.default_rng(0).uniform(0, 2, count)

    def mean(top):  # top^3 / 4
        return jaxmc.average(lambda x: x**3, lambda x: 0.0, x, constraints=constraints.interval(0, top))

    assert_covers(jaxmc.gradient(mean)(2.0), 3)
    assert_covers(jaxmc.gradient(jaxmc.gradient(mean))(2.0), 3)


def test_a_moving_jump_is_refused():
    x = np.random.default_rng(0).normal(size=500)

    def share(edge, **options):
        return jaxmc.average(lambda x: x > edge, normal, x, **options).value

    with pytest.raises(ValueError, match="jumps at a boundary"):
        jax.grad(share)(0.5)
    assert jax.grad(share)(0.5, check=False) == 0


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, a: jax.nn.softplus(a * x) + jax.nn.relu(x - a) + jnp.tanh(x / a), False),
        (lambda x, a: jnp.where(x > 0, a * x, jnp.log(a)), False),
        (lambda x, a: jnp.log(jnp.cosh(a * x)) + jnp.linalg.norm(jnp.ones(2) * x - a), False),
        (lambda x, a: jax.nn.logsumexp(a * x * jnp.ones(2)), False),
        (lambda x, a: jnp.abs(x - a) / (x - a), True),
        (lambda x, a: jnp.where(x > a, 1.0, 0.0), True),
        (lambda x, a: jax.jit(lambda y: jnp.floor(y))(x * a), True),
        (lambda x, a: jnp.arange(3.0)[(x * a).astype(int)], True),
        (lambda x, a: jnp.sqrt(a - x), True),
    ],
)
def test_only_a_function_that_cannot_jump_is_spared_the_search(fn, expected):
    traced = trace(fn, jnp.zeros(()), args=(1.0,))
    assert may_jump(traced.program, len(traced.constants + traced.args)) == expected


@pytest.mark.exhaustive
def test_what_cannot_be_trusted_says_so():
    x = np.random.default_rng(0).normal(size=500)
    with pytest.warns(jaxmc.SamplingWarning, match="under 16 positions"):
        assert not jaxmc.average(None, normal, x[:5]).reliable
    with pytest.warns(jaxmc.SamplingWarning, match="not its draws"):
        assert not jaxmc.average(None, jnp.log, x).reliable
    with pytest.raises(ValueError, match="at least two"):
        jaxmc.average(None, normal, x[:1])
    with pytest.raises(TypeError, match="without the log-density"):
        jax.grad(lambda a: jaxmc.average(lambda x: a * x, None, x).value)(1.0)
    outside = jax.jit(lambda x: jaxmc.average(None, normal, x, constraints=constraints.positive))(x)
    assert np.isnan(outside.value) and not outside.reliable
