import arviz
import jax
import numpy as np
import pytest
from scipy import signal, stats

from jaxmc import diagnostics
from jaxmc.diagnostics.ranks import normal_scores

rng = np.random.default_rng(0)
SERIES = {
    "correlated": signal.lfilter([1], [1, -0.8], rng.normal(size=(4, 600))),
    "heavy and apart": rng.standard_cauchy((4, 600)) + np.arange(4)[:, None] / 2,
    "tied": rng.poisson(3, (4, 600)).astype(float),
}
ORACLES = {
    diagnostics.rhat: arviz.rhat,
    diagnostics.ess_bulk: lambda x: arviz.ess(x, method="bulk"),
    diagnostics.ess_tail: lambda x: arviz.ess(x, method="tail", prob=(0.05, 0.95)),
    diagnostics.mcse: lambda x: arviz.mcse(x, method="mean"),
}


@pytest.mark.parametrize("ours", ORACLES, ids=lambda f: f.__name__)
def test_matches_arviz_with_and_without_jit(ours):
    stacked, expected = np.stack(list(SERIES.values()), -1), [float(ORACLES[ours](x)) for x in SERIES.values()]
    for fn in (ours, jax.jit(ours)):
        np.testing.assert_allclose(fn(stacked), expected, rtol=1e-3 if ours is diagnostics.rhat else 0.02)


@pytest.mark.parametrize("ours", ORACLES, ids=lambda f: f.__name__)
def test_what_cannot_be_computed_is_nan(ours):
    for draws in (np.ones((4, 500)), rng.normal(size=(4, 1)), np.where(SERIES["tied"] == 9, np.nan, SERIES["tied"])):
        assert np.isnan(ours(draws))


def test_nested_rhat_works_with_one_draw():
    x = rng.normal(size=(64, 32))
    assert abs(diagnostics.nested_rhat(x.reshape(-1, 1), 64) - np.sqrt(1 + 1 / 32)) < 0.01
    assert abs(diagnostics.nested_rhat((x + rng.normal(size=(64, 1))).reshape(-1, 1), 64) - np.sqrt(2)) < 0.15


@pytest.mark.skipif(not hasattr(arviz, "psislw"), reason="ArviZ 1.x has no psislw")
@pytest.mark.parametrize("k", [0.2, 0.6, 1.1])
def test_pareto_smoothing_matches_arviz(k):
    log_weights = -k * np.log(rng.random(4000))
    smoothed, shape = arviz.psislw(log_weights.copy())
    assert abs(diagnostics.pareto_k(log_weights - 1500) - shape) < 0.01
    np.testing.assert_allclose(diagnostics.pareto_smooth(log_weights), smoothed, atol=0.01)


def test_normal_scores_are_the_quantiles_of_the_ranks():
    x = np.random.default_rng(0).integers(0, 500, (4, 250)).astype(np.float32)
    exact = stats.norm.ppf((stats.rankdata(x.astype(float)).reshape(x.shape) - 3 / 8) / (x.size + 1 / 4))
    for scores in (normal_scores, jax.jit(normal_scores)):
        np.testing.assert_allclose(scores(x), exact, atol=3e-6)
