"""A neck or a tail that is not explored fails the run, with advice that fits. One that is explored does not."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from benchmarks import hierarchies
from jaxmc import constraints
from tests.helpers import assert_covers, cases, key, normal, quietly

KERNELS = {
    "hmc": jaxmc.hmc(),
    "mala": jaxmc.mala(),
    "random_walk": jaxmc.random_walk(),
    "slice_sampler": jaxmc.slice_sampler(),
    "gibbs": jaxmc.gibbs({("theta", "tau"): jaxmc.hmc(), "mu": jaxmc.random_walk()}),
}


def runs(model, kernel, count, **options):
    posterior = model.posterior
    call = posterior.logdensity, posterior.init, kernel
    return [quietly(jaxmc.sample, key(i), *call, constraints=posterior.constraints, **options) for i in range(count)]


@pytest.mark.parametrize("name", cases(KERNELS, ["slice_sampler", "mala", "gibbs"]))
def test_a_funnel_that_is_left_in_fails_and_its_scale_is_named(name):
    for run in runs(
        hierarchies.schools(), KERNELS[name], 2, standardize=False, max_warmup=300 if name in ("hmc", "gibbs") else 3000
    ):
        advice = " ".join(run.problems.values())
        assert "'tau'" in advice and "standardize=True" in advice and "proposal" not in advice
        assert ("jaxmc.hmc()" in advice) == (name not in ("hmc", "gibbs"))


@pytest.mark.exhaustive
def test_a_neck_that_holds_a_hundredth_of_the_mass_is_noticed():
    """Quarter steps never diverge here, and yet the sd of log tau comes out a seventh short."""
    for run in runs(hierarchies.binomial(), jaxmc.hmc(), 3, standardize=False):
        assert "'tau'" in run.problems["neck"]


@pytest.mark.parametrize("kernel", [jaxmc.random_walk(), jaxmc.ensemble()], ids=["random_walk", "ensemble"])
def test_a_banana_is_right_or_flagged(kernel):
    def banana(x):
        return normal(x[0]) + normal((x[1] - 4 * x[0] ** 2) / 0.3)

    for number in range(4):
        run = quietly(jaxmc.sample, key(number), banana, jnp.zeros(2), kernel)
        assert not run.converged or abs(run.expectation(lambda x: x[0] ** 2).value - 1) < 0.15


def test_divergences_in_a_steep_tail_raise_no_alarm():
    model = hierarchies.schools(centred=False)
    for run in runs(model, jaxmc.mala(), 5):
        assert run.converged and model.is_right(run.draws)


@pytest.mark.parametrize("name", ["hmc", "random_walk"])
def test_the_corner_of_an_undeclared_bound_raises_no_alarm(name):
    def wedge(p):  # a is uniform, and b is uniform below it
        return jnp.where((p["b"] > 0) & (p["b"] < p["a"]), -jnp.log(p["a"]), -jnp.inf)

    for number in range(5):
        support = {"a": constraints.interval(0.0, 1.0)}
        run = jaxmc.sample(key(number), wedge, {"a": 0.8, "b": 0.3}, KERNELS[name], constraints=support)
        assert_covers(run.expectation(), [0.5, 0.25], 0.02)


def test_the_exponential_tail_of_a_log_scale_is_not_called_heavy():
    def marginal(x):  # of the log of a half-normal scale, given 400 noisy effects
        return x - jnp.exp(2 * x) / 2 - 200 * (jnp.log1p(jnp.exp(2 * x)) + 1.25 / (1 + jnp.exp(2 * x)))

    for number in range(5):
        run = jaxmc.sample(key(number), marginal, 0.0)
        assert run.converged and np.min(run.draws) < np.median(run.draws) - 15 * 0.2


def test_after_new_args_the_tails_are_judged_afresh():
    def banana(x, bend):
        return normal(x[0]) + normal((x[1] - bend * x[0] ** 2) / 0.3)

    run = quietly(jaxmc.sample, key(), banana, jnp.zeros(2), jaxmc.random_walk(), args=(1.0,))
    assert run.history.warmup.watched > 100 and run.findings["slow_tail"].value == 0
    assert quietly(jaxmc.resume, run, 100, args=(1.1,)).findings["slow_tail"].value > 0


@pytest.mark.exhaustive
def test_centred_stochastic_volatility_is_flagged():
    y = np.random.default_rng(0).normal(size=40).astype(np.float32)

    def volatility(p):
        steps = normal((p["h"] - 0.9 * jnp.append(0, p["h"][:-1])) / p["sigma"]) - 40 * jnp.log(p["sigma"])
        return normal(p["sigma"]) + steps + normal(y * jnp.exp(-p["h"] / 2)) - p["h"].sum() / 2

    init, options = {"h": jnp.zeros(40), "sigma": 1.0}, {"num_chains": 128, "max_warmup": 200}
    run = quietly(jaxmc.sample, key(), volatility, init, constraints={"sigma": constraints.positive}, **options)
    assert "'sigma'" in run.problems["neck"] and run.kernel.latents is None
