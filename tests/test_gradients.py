"""Derivatives against closed forms. Finite differences at a fixed key would be no oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import heat_capacity
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.helpers import assert_covers, cases, coverage, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

WIDE = dist.Normal(1.0, 2.0)
SAMPLERS = {
    "mcmc": lambda target, start, proposal, **options: jaxmc.sample(
        key(), target, start, jaxmc.random_walk(), thin=4, **options
    ),
    "rejection": lambda target, start, proposal, **options: jaxmc.rejection_sample(
        key(), target, proposal, 100_000, **options
    ),
    "importance": lambda target, start, proposal, **options: jaxmc.importance_sample(
        key(), target, proposal, 100_000, **options
    ),
    "smc": lambda target, start, proposal, **options: jaxmc.smc(
        key(),
        lambda x: target(x) - proposal.log_prob(x),
        proposal,
        kernel=jaxmc.random_walk(),
        num_particles=20_000,
        **options,
    ),
}


def third_moment(name):
    return lambda mu: SAMPLERS[name](lambda x: normal(x - mu), 0.0, WIDE).expectation(lambda x: x**3)


@pytest.mark.parametrize("name", cases(SAMPLERS, ["smc", "rejection"]))
def test_the_first_two_derivatives_of_a_third_moment(name, unoptimised):
    assert_covers(jaxmc.gradient(third_moment(name))(1.0), 6, 0.3)
    assert_covers(jaxmc.gradient(jaxmc.gradient(third_moment(name)))(1.0), 6, 0.6)


@pytest.mark.parametrize("name", cases(["mcmc", "rejection", "importance"], ["rejection"]))
def test_a_declared_bound_moves_the_mean(name, unoptimised):
    def mean(b):  # 2 b / 3, and f closes over b too
        result = SAMPLERS[name](
            lambda x: jnp.log(x) + box(b)(x), 1.0, dist.Uniform(0.0, b), constraints=constraints.interval(0.0, b)
        )
        return result.expectation(lambda x: [x, b * x])

    assert_covers(jaxmc.gradient(mean)(3.0), [2 / 3, 4], 0.02)


X = np.random.default_rng(0).normal(size=10)
Y = 2 * X + np.random.default_rng(1).normal(size=10)


@pytest.mark.parametrize("name", cases(["mcmc", "rejection", "importance"], ["mcmc"]))
def test_the_derivatives_of_a_regressions_evidence(name, unoptimised):
    def evidence(scale):
        result = SAMPLERS[name](lambda beta: dist.Normal(0.0, scale).log_prob(beta) + normal(Y - beta * X), 0.0, WIDE)
        return result.log_normalizer_estimate if name == "mcmc" else result.log_normalizer

    def exact(scale):
        return dist.MultivariateNormal(jnp.zeros(10), scale**2 * np.outer(X, X) + np.eye(10)).log_prob(Y)

    truth = jax.jit(lambda s: (jax.grad(exact)(s), jax.hessian(exact)(s)))(1.0)
    assert_covers(jaxmc.gradient(evidence)(1.0), truth[0], 0.02)
    assert_covers(jaxmc.gradient(jaxmc.gradient(evidence))(1.0), truth[1], 0.05)


@pytest.mark.exhaustive
def test_the_ising_energy_and_its_variance_are_derivatives_of_log_z():
    def log_z(beta):
        kernel, start = jaxmc.coordinatewise(jaxmc.conditional(heat_capacity.spin)), np.ones((4, 4), np.int8)
        return jaxmc.sample(
            key(), lambda s, b: -16 * b * heat_capacity.energy(s), start, kernel, args=(beta,)
        ).log_normalizer_estimate

    assert log_z(heat_capacity.CRITICAL).value == 0
    assert_covers(jaxmc.gradient(log_z)(heat_capacity.CRITICAL), 16 * 1.56562379, 0.1)
    assert_covers(jaxmc.gradient(jaxmc.gradient(log_z))(heat_capacity.CRITICAL), 16 * 4.03319910, 1)


def test_gradient_error_bars_cover_and_the_small_sample_bias_is_gone():
    def slopes(key):
        def mean(mu):
            return jaxmc.sample(
                key, lambda x: normal(x - mu), 0.0, jaxmc.random_walk(), num_chains=256, num_draws=40
            ).expectation()

        def tiny(mu):  # a plain covariance of 8 draws would give 7/8
            return jaxmc.importance_sample(key, lambda x: normal(x - mu), dist.Normal(), 8).expectation().value

        return jaxmc.gradient(mean)(0.0), jax.grad(tiny)(0.0)

    found, small = jax.jit(jax.vmap(slopes))(jax.random.split(key(), 600))
    assert 0.9 <= coverage(found, 1, 1.96) <= 0.99
    assert abs(small.mean() - 1) < 3 * small.std() / 600**0.5 < 1 / 8


def test_integrate_in_a_parameter_and_a_limit(unoptimised):
    def area(p):  # (exp(a b) - 1) / a
        return jaxmc.integrate(key(), lambda x: jnp.exp(p[0] * x), 0.0, p[1], 20_000)

    e = np.exp(2)
    assert_covers(jaxmc.gradient(area)(jnp.array([1.0, 2.0])), np.array([e + 1, e]), 0.01)
    np.testing.assert_allclose(
        jax.jit(jax.hessian(lambda p: area(p).value))(jnp.array([1.0, 2.0])),
        [[2 * e - 2, 2 * e], [2 * e, e]],
        rtol=1e-3,
    )


walk = jaxmc.random_walk()


def run(mu, **options):
    return short(key(), lambda x: normal(x - mu), 0.0, walk, **options)


def box(b):
    return lambda x: jnp.where((x > 0) & (x < b), 0.0, -jnp.inf)


REFUSED = {
    "draws": (lambda mu: run(mu).draws.mean(), "expectation.*log_normalizer_change.*stop_gradient"),
    "draws of a jitted run": (lambda mu: jax.jit(run)(mu).draws.mean(), "expectation"),
    "a step": (
        lambda mu: walk.step(key(), lambda x: normal(x - mu), walk.init(key(), normal, 0.0))[0].position,
        "expectation",
    ),
    "recorded values": (lambda mu: run(mu, record=jnp.sin).expectation().value, "leave out record"),
    "no joint": (
        lambda mu: short(key(), None, 0.0, jaxmc.conditional(lambda x: dist.Normal(mu))).expectation().value,
        "Give sample the logdensity",
    ),
    "rejection draws": (
        lambda mu: jaxmc.rejection_sample(key(), lambda x: normal(x - mu), WIDE, 100_000).draws.mean(),
        "expectation",
    ),
    "volume": (lambda r: jaxmc.volume(key(), lambda x: x < r, 0.0, 2.0, 100).value, "integrate"),
    "a moving support": (
        lambda b: short(key(), box(b), 0.5, jaxmc.random_walk(0.5), num_chains=256).expectation().value,
        "constraints=",
    ),
    "a moving proposal": (
        lambda b: jaxmc.importance_sample(key(), jnp.zeros_like, dist.Uniform(0.0, b), 1000).expectation().value,
        "constraints=",
    ),
    "a moving indicator": (
        lambda b: jaxmc.integrate(key(), lambda x: x < b, 0.0, 2.0, 1000).value,
        "limits of integrate",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_derivative_is_refused_naming_the_right_way(name, unoptimised):
    fn, advice = REFUSED[name]
    with pytest.raises((TypeError, ValueError), match=advice):
        jax.grad(fn)(1.0)


def test_under_jit_a_moving_support_gives_nan_and_stopping_the_gradient_frees_the_draws():
    assert np.isnan(jax.jit(jax.grad(REFUSED["a moving indicator"][0]))(1.0))
    assert (
        jax.grad(lambda mu: mu * run(jax.lax.stop_gradient(mu)).draws.mean())(1.0) == run(jnp.array(1.0)).draws.mean()
    )


def test_there_is_no_tape_through_the_chain():
    def residuals(**options):
        pullback = jax.eval_shape(lambda mu: jax.vjp(lambda mu: run(mu, **options).expectation().value, mu)[1], 1.0)
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    assert residuals(num_warmup=10**5, thin=1000) == residuals()


def weighted(target, proposal, **options):
    return jaxmc.importance_sample(key(), target, proposal, 20_000, **options)


def test_a_kink_allows_one_derivative_and_refuses_the_second():
    def log_z(m):
        return weighted(lambda x: -jnp.abs(x - m), dist.StudentT(3.0)).log_normalizer

    assert_covers(jaxmc.gradient(log_z)(0.3), 0, 0.02)
    with pytest.raises(ValueError, match="kink"):
        jax.hessian(lambda m: log_z(m).value)(0.3)


def test_a_jump_is_found_far_from_zero_and_beside_other_constraints():
    with pytest.raises(ValueError, match="jumps"):
        jax.grad(
            lambda m: (
                weighted(lambda x: normal(x - m), dist.StudentT(3.0, 100.0)).expectation(lambda x: x > m + 0.5).value
            )
        )(100.0)
    with pytest.raises(ValueError, match="jumps"):
        jax.grad(
            lambda b: (
                weighted(jnp.zeros_like, dist.Uniform(0.0, b), constraints=constraints.positive).expectation().value
            )
        )(1.0)


def test_a_small_coefficient_of_a_smooth_function_is_not_taken_for_a_jump():
    slope = jaxmc.gradient(
        lambda a: weighted(lambda x: -x / 10, dist.Exponential(0.08)).expectation(lambda x: jnp.log1p(a * x))
    )
    assert_covers(slope(0.1), 4.0365, 0.05)  # 10 (1 - e E1(1))


def test_a_complex_parameter_has_a_gradient_and_its_draws_refuse_one():
    def sample(w):
        return jaxmc.importance_sample(key(), lambda x: -w.real * x**2 / 2 + w.imag * x, dist.StudentT(4.0), 100_000)

    w = jnp.complex64(1)
    slopes = jax.jacrev(lambda w: sample(w).expectation(lambda x: jnp.stack([x**2, x])).value)(w)
    np.testing.assert_allclose(slopes, [-1, -1j], atol=0.04)
    with pytest.raises(TypeError, match="no derivative"):
        jax.jit(lambda w: jax.jvp(lambda w: short(key(), lambda x: w.real * normal(x), 0.0, walk).draws, (w,), (w,)))(w)


def test_higher_derivatives_survive_reverse_mode_through_a_loop(unoptimised):
    def half_square(m):
        return weighted(lambda x: normal(x - m), WIDE).expectation(lambda x: x**2 / 2).value

    def squared_mean(a):
        return jax.lax.map(lambda key: dist.Gamma(a).sample(key, 20_000).mean() ** 2, jax.random.split(key())).mean()

    assert abs(jax.hessian(jax.grad(half_square))(1.0)) < 0.3
    assert abs(jax.grad(jax.grad(squared_mean))(2.0) - 2) < 0.1
