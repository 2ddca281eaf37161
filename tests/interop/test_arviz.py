import dataclasses

import arviz
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc.mcmc import derived
from tests.helpers import key, normal, quietly, short
from tests.interop.schools import SIGMA, Y, exact, exact_loo, schools

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@pytest.fixture(scope="module")
def run():
    return jaxmc.sample(key(), **jaxmc.from_numpyro(schools, SIGMA, y=Y), standardize=False)


def test_arvizs_diagnostics_agree_with_ours(run):
    data, ours = run.to_arviz(), run.summary().to_pandas()
    theirs = arviz.summary(data, round_to="none").loc[ours.index]
    assert data.posterior["theta"].sizes == {"chain": 64, "draw": 1600, "school": 8} and theirs["r_hat"].max() < 1.02
    np.testing.assert_allclose(theirs["ess_bulk"], ours["ess_bulk"], 0.3)
    assert arviz.bfmi(data)["energy"].min() > 0.7 and data.sample_stats["diverging"].dtype == bool


def test_loo_is_exact(run):
    found = arviz.loo(run.to_arviz(), pointwise=True).elpd_i
    np.testing.assert_allclose(found, exact_loo(), atol=0.02)


def test_joining_keeps_every_draw_beside_its_statistics(run):
    joined, apart = run.to_arviz(), run.to_arviz(pool=False)
    np.testing.assert_array_equal(apart.posterior["theta"], run.draws["theta"])
    np.testing.assert_array_equal(joined.posterior["mu"][5], run.draws["mu"][run.groups == 5].ravel())
    np.testing.assert_allclose(joined.log_likelihood["y"], stats.norm.logpdf(Y, joined.posterior["theta"], SIGMA), 1e-5)
    np.testing.assert_array_equal(joined.sample_stats["lp"][5], run.stats["lp"][run.groups == 5].ravel())
    np.testing.assert_array_equal(joined.observed_data["y"], Y)


def test_labels_a_netcdf_file_and_a_saved_run(run, tmp_path):
    data = run.to_arviz(coords={"school": list("ABCDEFGH")})
    data.to_netcdf(tmp_path / "fit.nc")
    assert arviz.from_netcdf(tmp_path / "fit.nc").load().equals(data)
    run.save(tmp_path / "fit.run")
    loaded = jaxmc.load(tmp_path / "fit.run")
    assert loaded.to_arviz(coords={"school": list("ABCDEFGH")}).equals(data)
    assert loaded.expectation(lambda p: p["theta"][0]).value == pytest.approx(
        float(run.draws["theta"][..., 0].mean()), 1e-5
    )


def test_a_log_likelihood_that_cannot_fit_is_refused_with_its_size(run):
    with pytest.raises(MemoryError, match=r"409\.6 GB \(102,400 draws of 1,000,000 values"):
        run.to_arviz(lambda p: p["mu"] * jnp.arange(1e6))
    with pytest.raises(ValueError, match=r"coords names \['shcool'\]"):
        run.to_arviz(coords={"shcool": range(8)})
    with pytest.raises(ValueError, match="Leave out the sum"):
        run.to_arviz(lambda p: p["mu"])
    assert "log_likelihood" not in run.to_arviz(False)


def test_a_deterministic_site_that_cannot_fit_is_left_out_with_a_warning(run, monkeypatch):
    monkeypatch.setattr(derived, "memory_bytes", lambda: 3 * 102_400 * 4 * 12)
    with pytest.warns(jaxmc.SamplingWarning, match=r"\['theta'\] would not fit"):
        assert set(dataclasses.replace(run).draws) == {"mu", "tau", "z"}
    assert run.summary("theta[0]")["theta[0]"]["mean"] == pytest.approx(exact()[2], abs=0.1)


def test_a_users_log_likelihood_gets_the_args_and_any_names_and_sizes_do():
    def terms(p, y, power):
        return {"y": -(abs(y - p["a/b"]) ** power)}

    def target(p, y, power):
        return terms(p, y, power)["y"].sum() + normal(p["a.b"]) + normal(p["chain"])

    y, init = np.array([1.0, 2.0, 4.0]), {"a/b": 0.0, "a.b": np.zeros(2), "chain": 0.0}
    run = quietly(jaxmc.sample, key(), target, init, jaxmc.random_walk(), args=(y, 2), num_chains=67, num_draws=10)
    data = run.to_arviz(terms, dims={"y": ["row"]})
    assert set(data.posterior) == {"a.b_", "a.b", "chain_"} and data.posterior["a.b_"].shape == (10, 67)
    np.testing.assert_array_equal(np.sort(data.posterior["a.b_"], None), np.sort(run.draws["a/b"], None))
    np.testing.assert_allclose(data.log_likelihood["y"].sel(row=2), -((4 - data.posterior["a.b_"]) ** 2), 1e-5)


def test_divergences_reach_arviz_and_the_pairs_plot():
    def funnel(p):
        return normal(p["v"] / 3) + normal(p["x"] * jnp.exp(-p["v"] / 2)) - p["v"] / 2

    run = short(key(), funnel, {"v": 0.0, "x": 0.0}, jaxmc.hmc(1.0, 8), num_chains=64, num_draws=50)
    count = round(float(run.chain_rates["divergence_rate"].sum()) * 50)
    assert 20 < count == run.to_arviz().sample_stats["diverging"].sum()
    figure = run.plot("pairs")
    assert figure.legends[0].texts[0].get_text().endswith(f" {count:,}")
    plt.close(figure)
