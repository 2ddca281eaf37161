import arviz
import equinox
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest

import jaxmc
from benchmarks.posteriors import EIGHT_SCHOOLS
from tests.helpers import assert_covers, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@pytest.fixture(scope="module")
def run():
    return short(
        key(), lambda p: normal(p["a"]) + normal(p["b"]), {"a": jnp.zeros(2), "b": 0.0}, num_chains=100, num_draws=30
    )


def test_to_arviz(run):
    data = run.to_arviz()
    np.testing.assert_array_equal(data.posterior["a"], run.draws["a"])
    np.testing.assert_allclose(
        data.sample_stats["lp"], -(np.sum(run.draws["a"] ** 2, -1) + run.draws["b"] ** 2) / 2, atol=1e-5
    )
    assert float(data.sample_stats["acceptance_rate"].mean()) == pytest.approx(float(run.acceptance_rate), 1e-5)
    assert float(arviz.ess(data)["b"]) == pytest.approx(run.summary()["b"]["ess_bulk"], 0.02)


@pytest.mark.parametrize(
    ("kind", "names", "panels"),
    [
        ("overview", None, 9),
        ("trace", "a", 2),
        ("marginal", ["a[1]", "b"], 2),
        ("convergence", "b", 1),
        ("pairs", None, 6),
    ],
)
def test_plots(run, kind, names, panels):
    figure = run.plot(kind, names)
    assert sum(ax.get_visible() and ax.has_data() for ax in figure.axes) == panels
    plt.close(figure)


def test_plotting_an_unknown_name_is_refused(run):
    with pytest.raises(ValueError, match="No entry is named"):
        run.plot("trace", "c")


def schools(sigma, y=None):
    mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", nd.Normal()))
        numpyro.sample("y", nd.Normal(theta, sigma), obs=y)


def test_numpyros_eight_schools():
    run = jaxmc.sample(key(), **jaxmc.from_numpyro(schools, EIGHT_SCHOOLS["sigma"], y=EIGHT_SCHOOLS["y"]))
    draws = run.draws
    assert set(draws) == {"mu", "tau", "theta", "z"}
    np.testing.assert_allclose(draws["theta"][..., 0], draws["mu"] + draws["tau"] * draws["z"][..., 0], atol=1e-4)
    assert_covers(run.expectation(lambda p: [p["mu"], p["tau"]]), [4.397, 3.598], 0.03)  # by quadrature


def test_a_discrete_site_is_refused():
    with pytest.raises(TypeError, match="'k' is discrete"):
        jaxmc.from_numpyro(lambda: numpyro.sample("k", nd.Bernoulli(0.5)))


def test_from_numpyro_compiles_nothing(compilations):
    jaxmc.from_numpyro(schools, EIGHT_SCHOOLS["sigma"], y=EIGHT_SCHOOLS["y"])
    assert not compilations


def test_from_numpyro_refuses_a_computed_parameter_that_is_invalid():
    def model():
        probabilities = jnp.array([0.5, 0.9]) * jax.nn.sigmoid(numpyro.sample("m", nd.Normal()))
        numpyro.sample("y", nd.Categorical(probabilities).expand([2]), obs=np.array([0, 1]))

    with pytest.raises(ValueError, match="invalid probs"):
        jaxmc.from_numpyro(model)


def test_numpyro_distributions_as_proposals_and_conditionals():
    def target(p):
        return normal(p["x"] - p["u"]) + jnp.where((p["u"] > 0) & (p["u"] < 3), 0, -jnp.inf)

    lopsided = jaxmc.metropolis_hastings(lambda u: nd.Uniform(u - 1, u + 2))  # a long step right has no way back
    kernel = jaxmc.gibbs({"x": jaxmc.conditional(lambda p: nd.Normal(p["u"])), "u": lopsided})
    assert_covers(jaxmc.sample(key(), target, {"x": 0.0, "u": 1.0}, kernel).expectation(), {"u": 1.5, "x": 1.5}, 0.03)


def test_an_equinox_module_as_a_position():
    arrays, rest = equinox.partition(equinox.nn.MLP(2, "scalar", 3, 1, key=key()), equinox.is_array)

    def target(arrays):
        return normal(equinox.combine(arrays, rest)(jnp.ones(2)) - 2) + sum(map(normal, jax.tree.leaves(arrays)))

    run = short(key(), target, arrays, num_chains=64, num_draws=60)
    assert run.draws.layers[0].weight.shape == (64, 60, 3, 2) and "layers.0.weight[2, 1]" in run.summary().names
    assert 1 < run.expectation(lambda arrays: equinox.combine(arrays, rest)(jnp.ones(2))).value < 2
