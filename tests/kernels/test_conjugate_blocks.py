"""Conjugate blocks under the checks of conditionals and of support, and conditionals that have no density."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import jaxmc
from jaxmc import distributions as dist
from tests.helpers import assert_covers, assert_same, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")
Y = np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 0.8], [0, 0.5]] + [1, -2]
SCATTER = np.eye(2) + Y.T @ Y - np.outer(Y.sum(0), Y.sum(0)) / 31  # of the normal-Wishart posterior, with 34 df
COUNTS = np.array([0, 3, 1, 12, 40, 7.0])


def scatter(mean):
    return jnp.eye(2) + (Y - mean).T @ (Y - mean) + jnp.outer(mean, mean)


def precision_model():
    """The joints of matrices are written as users write them, and so are finite beyond the support."""

    def logdensity(p, df):
        return 16 * jnp.linalg.slogdet(p["x"])[1] - jnp.trace(scatter(p["mean"]) @ p["x"]) / 2

    blocks = {
        "x": lambda p, df: dist.Wishart(df, jnp.linalg.inv(scatter(p["mean"]))),
        "mean": lambda p, df: dist.MultivariateNormal(Y.sum(0) / 31, precision=31 * p["x"]),
    }
    return logdensity, {"x": jnp.eye(2), "mean": jnp.zeros(2)}, blocks, 35.0, 34 * np.linalg.inv(SCATTER)


def covariance_model():
    def logdensity(p, df):
        return -19 * jnp.linalg.slogdet(p["x"])[1] - jnp.trace(jnp.linalg.solve(p["x"], scatter(p["mean"]))) / 2

    blocks = {
        "x": lambda p, df: dist.InverseWishart(df, scatter(p["mean"])),
        "mean": lambda p, df: dist.MultivariateNormal(Y.sum(0) / 31, p["x"] / 31),
    }
    return logdensity, {"x": jnp.eye(2), "mean": jnp.zeros(2)}, blocks, 35.0, SCATTER / 31


def beta_binomial_model():
    def logdensity(p, n):
        x, q = p["x"], p["q"]
        return (x + 1) * jnp.log(q) + (43 - x) * jnp.log1p(-q) - gammaln(x + 1.0) - gammaln(41.0 - x)

    blocks = {
        "x": lambda p, n: dist.Binomial(n, logits=jax.scipy.special.logit(p["q"])),
        "q": lambda p, n: dist.Beta(2 + p["x"], 44 - p["x"]),
    }
    return logdensity, {"x": 5, "q": 0.5}, blocks, 40.0, 40 / 3


def negative_binomial_model():
    """The log-odds x of counts with the dispersion r = 2.5, under a standard normal prior."""

    def logdensity(p, r):
        terms = dist.PolyaGamma(COUNTS + 2.5).log_prob(p["omega"]) + (COUNTS - 2.5) / 2 * p["x"]
        return jnp.sum(terms - p["omega"] * p["x"] ** 2 / 2) - p["x"] ** 2 / 2

    def log_odds(p, r):
        precision = 1 + p["omega"].sum()
        return dist.Normal(np.sum(COUNTS - 2.5) / 2 / precision, precision**-0.5)

    x = np.linspace(-2, 5, 500)
    exact = np.average(x, weights=np.exp(COUNTS.sum() * x - np.sum(COUNTS + 2.5) * np.logaddexp(0, x) - x**2 / 2))
    blocks = {"omega": lambda p, r: dist.PolyaGamma(COUNTS + r, p["x"]), "x": log_odds}
    return logdensity, {"omega": jnp.ones(6), "x": 0.0}, blocks, 2.5, exact


MODELS = {f.__name__: f for f in (precision_model, covariance_model, beta_binomial_model, negative_binomial_model)}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.exhaustive
def test_right_blocks_pass_and_a_parameter_that_is_off_by_one_is_refused(name):
    logdensity, init, blocks, right, exact = MODELS[name]()
    kernel = jaxmc.gibbs({block: jaxmc.conditional(fn) for block, fn in blocks.items()})
    run = jaxmc.sample(key(), logdensity, init, kernel, args=(right,))
    assert_covers(run.expectation(lambda p: p["x"]), exact, 0.01 * np.abs(exact).max())
    with pytest.raises(ValueError, match=f"conditional of .*'{next(iter(blocks))}'"):
        jaxmc.sample(key(), logdensity, init, kernel, args=(right - 1,))


@pytest.mark.usefixtures("unoptimised")
def test_nearly_singular_draws_pass_the_checks_and_a_wrong_df_does_not():
    def run(df, used):
        kernel = jaxmc.conditional(lambda x, df, used: dist.Wishart(used, jnp.eye(2)))
        return short(key(), logdensity, jnp.eye(2), kernel, args=(df, used), num_chains=16)

    def logdensity(x, df, used):
        return (df - 3) / 2 * jnp.linalg.slogdet(x)[1] - jnp.trace(x) / 2

    for df in 1.05, 1.2, 40.0:
        run(df, df)
        with pytest.raises(ValueError, match="does not match the joint"):
            run(df, df + 1)


@dataclasses.dataclass
class OnlyDraws:
    loc: jax.Array

    def sample(self, key):
        return self.loc + 0.8 * jax.random.normal(key)


def pair(**options):
    draws = {"x": lambda p: OnlyDraws(0.6 * p["y"]), "y": lambda p: OnlyDraws(0.6 * p["x"])}
    return jaxmc.gibbs({name: jaxmc.conditional(fn, **options) for name, fn in draws.items()})


@pytest.mark.usefixtures("unoptimised")
def test_an_unchecked_conditional_needs_only_sample(tmp_path):
    init, options = {"x": 0.0, "y": 0.0}, {"num_chains": 2048, "checkpoint": tmp_path / "run"}
    run = short(key(), None, init, pair(check=False), **options)
    assert abs(np.mean(np.asarray(run.last_position["x"]) * np.asarray(run.last_position["y"])) - 0.6) < 0.11
    assert_same(run.draws, short(key(), None, init, pair(check=False), **options).draws)


def test_what_needs_a_density_refuses_by_name():
    init = {"x": 0.0, "y": 0.0}
    with pytest.raises(TypeError, match=r"conditional of .*'x' has no log_prob.*check=False"):
        short(key(), None, init, pair())
    with pytest.raises(TypeError, match=r"conditional of .*'x' has no log_prob.*coupling"):
        jaxmc.couple(key(), None, init, pair(check=False))
    for kernel in jaxmc.metropolis_hastings(OnlyDraws), jaxmc.elliptical_slice(OnlyDraws(0.0)):
        with pytest.raises(TypeError, match="with sample and log_prob, not a OnlyDraws"):
            short(key(), normal, 0.0, kernel)
