import os

import jax
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import jaxmc
from tests.helpers import assert_covers, assert_same, key
from tests.interop.schools import SIGMA, Y, exact

pytestmark = [pytest.mark.usefixtures("no_search_for_modes"), pytest.mark.filterwarnings("error:Explicitly requested")]


def test_eight_schools_with_its_names_in_float64_and_no_setting_changed(tmp_path):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", dims="school"), dims="school")
        pm.Normal("y", theta, SIGMA, observed=Y, dims="school")
    flags = os.environ.get("XLA_FLAGS")
    run = jaxmc.sample(key(), **jaxmc.from_pymc(model), standardize=False)
    assert not jax.config.jax_enable_x64 and os.environ.get("XLA_FLAGS") == flags
    assert_covers(run.expectation(lambda p: [p["mu"], p["tau"], p["theta"][0]]), exact()[:3], 0.03)
    assert run.draws["mu"].mean().dtype == np.float64

    data = run.to_arviz()
    terms = stats.norm.logpdf(Y[2], data.posterior["theta"].sel(school="C"), SIGMA[2])
    np.testing.assert_allclose(data.log_likelihood["y"].sel(school="C"), terms, 1e-12)
    run.save(tmp_path / "run")
    assert jaxmc.load(tmp_path / "run").to_arviz().equals(data)
    assert_same(
        jaxmc.resume(jaxmc.load(tmp_path / "run", **jaxmc.from_pymc(model)), 100).draws, jaxmc.resume(run, 100).draws
    )


def test_transforms_potentials_and_discrete_variables_have_their_laws():
    with pm.Model() as model:
        pm.Uniform("below", 0, pm.Uniform("top", 1, 3))
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.Potential("tilt", 2 * pm.Normal("tilted"))
        pm.Normal("y", pm.Categorical("label", [0.2, 0.3, 0.5], shape=2), observed=[0, 2])
    run = jaxmc.sample(key(), **jaxmc.from_pymc(model) | {"init": {"below": 0.2}}, num_chains=256)
    chances = special.softmax(np.log([0.2, 0.3, 0.5]) + stats.norm.logpdf([[0], [2]], np.arange(3)), 1)
    truth = [1, np.array([-1, 1]) / np.pi**0.5, 2, chances @ np.arange(3)]
    assert_covers(run.expectation(lambda p: [p["below"], p["pair"], p["tilted"], p["label"]]), truth, 0.02)


def test_the_gradient_of_a_gaussian_process_is_right():
    with pm.Model() as model:
        process, t = pm.gp.Marginal(cov_func=pm.gp.cov.Matern52(1, pm.Gamma("length", 3, 3))), np.linspace(0, 6, 25)
        process.marginal_likelihood("y", t[:, None], np.sin(t), 0.5)
    target = jaxmc.from_pymc(model)
    with jax.enable_x64(True):
        starts = jaxmc.per_chain({"length": np.repeat(np.linspace(0.5, 2, 8), 2) * np.tile([1, np.exp(1e-6)], 8)})
        point = jaxmc.mala().init(key(), target["logdensity"], starts, constraints=target["constraints"]).cache
        np.testing.assert_allclose(point.gradient[0, ::2], np.diff(point.logdensity)[::2] / 1e-6, atol=1e-3)


def test_an_invalid_parameter_has_no_density():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Normal("p"), observed=1)
    logdensity = jaxmc.from_pymc(model)["logdensity"]
    with pytest.raises(TypeError, match="enable_x64"):
        logdensity({"p": 1.5})
    with jax.enable_x64(True):
        assert jax.jit(logdensity)({"p": 1.5}) == -np.inf
