import importlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import special, stats

from tests.helpers import ROOT, assert_covers


def pump_failures(example):
    run = example.main()
    assert_covers(
        run.expectation(lambda p: [p["beta"], (p["beta"] - 2.4730491) ** 2]), [2.4730491, 0.7137377**2], 0.003
    )


def polya_gamma(example):
    assert_covers(example.main(), example.exact(), 0.005)


def regression(example):
    assert_covers(
        example.main().expectation(lambda p: [p["slope"], p["intercept"]]), np.polyfit(example.x, example.y, 1)
    )


def own_loop(example):
    np.testing.assert_allclose(example.main().std((0, 1)), 100, atol=4)


def variational_monte_carlo(example):
    alpha, energy = example.main()
    assert abs(alpha - 27 / 16) < 0.02
    assert_covers(energy, -((27 / 16) ** 2), 0.03)


def fluid(example):
    np.testing.assert_allclose(example.main(), example.TEMPERATURE, rtol=0.15)


def lda(example):
    assert_covers(*example.main(), 0.01)


def pseudo_marginal(example):
    assert_covers(*example.main(), 0.01)


def buffon(example):
    assert_covers(example.main(), 2 / np.pi, 3e-4)


def area(example):
    assert_covers(example.main(), example.EXACT, 0.01)


def envelope(example):
    assert_covers(example.main().log_normalizer, np.log(1.2 * np.sqrt(2 * np.pi)), 0.003)


def rare_event(example):
    assert_covers(example.main(), stats.norm.sf(5), 3e-9)


def heat_capacity(example):
    assert_covers(example.main(), -4.03319910, 0.06)


def marginal_likelihood(example):
    params = example.main()
    np.testing.assert_allclose(
        [params["mu"], np.exp(params["log_tau"])], [example.y.mean(), np.sqrt(example.y.var() - 1)], atol=0.03
    )
    assert example.step._cache_size() == 1


def energy_model(example):
    centre, covariance = example.main()
    np.testing.assert_allclose(centre, example.data.mean(0), atol=0.03)
    np.testing.assert_allclose(covariance, np.cov(example.data.T), atol=0.04)
    assert example.step._cache_size() <= 2  # one program, called first with the kernel's Python numbers


def prior_sensitivity(example):
    assert_covers(example.main(), np.array([9, -5]) / 14**2, 0.001)


def change_point(example):
    assert np.abs(example.main() - example.exact()).sum() / 2 < 0.02


def mixture(example):
    y = example.simulate(200)
    low, high, weight = np.meshgrid(np.linspace(-3, -1, 41), np.linspace(1.4, 2.6, 41), np.linspace(0.1, 0.5, 21))
    fit = sum(np.log(weight * np.exp(-((x - low) ** 2) / 2) + (1 - weight) * np.exp(-((x - high) ** 2) / 2)) for x in y)
    chances = special.softmax(fit - (low**2 + high**2) / 200)
    assert_covers(example.main().expectation(), {"low": np.sum(chances * low), "high": np.sum(chances * high)}, 0.002)


def spike_and_slab(example):
    gram, cross = example.simulate(100)
    models = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(bool)
    precisions = [gram[np.ix_(m, m)] + np.eye(m.sum()) for m in models]
    logs = [
        m.sum() * np.log(0.25) + (cross[m] @ np.linalg.solve(p, cross[m]) - np.linalg.slogdet(p)[1]) / 2
        for m, p in zip(models, precisions, strict=True)
    ]
    found = example.main()
    assert np.all(np.abs(found.value - special.softmax(logs) @ models) <= 4.5 * found.stderr + 1e-4)


def ising(example):
    assert_covers(example.main(4)[1], -1.56562379, 0.005)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples").glob("*.py")))
def test_example(name, tmp_path, monkeypatch, no_search_for_modes):
    monkeypatch.chdir(tmp_path)
    globals()[name](importlib.import_module(f"examples.{name}"))
    plt.close("all")
