"""The checks' running moments give what their formulas give on all the draws."""

import jax
import numpy as np
import pytest

from jaxmc.convergence import statistics
from jaxmc.convergence.monitor import Monitor
from jaxmc.core.devices import to_host


@pytest.mark.parametrize("where", ["numpy", "jax"])
def test_the_spread_of_a_monitor_with_unequal_halves(where):
    rng, late = np.random.default_rng(0), np.arange(21) > 10
    draws = rng.normal(size=(21, 3, 12)) + rng.normal(size=(3, 12)) + 2 * late[:, None, None]
    draws[:, 2] = 0.7

    def observe(monitor, inputs):
        return monitor.observe(*inputs), None

    empty = Monitor.empty(12, np.zeros(3, np.float32), np.ones(3, np.float32))
    monitor = jax.jit(lambda: jax.lax.scan(observe, empty, (draws, late))[0])()

    def checks(monitor):
        spread = statistics.Variances.of(monitor)
        return spread.variance, spread.offsets, *statistics.between_halves(spread)

    with np.errstate(all="ignore"):
        variance, offsets, excess, rhat = checks(to_host(monitor)) if where == "numpy" else jax.jit(checks)(monitor)

    size = np.log1p(np.abs(draws))
    scores = np.stack([np.sign(draws) * size, size], 1)  # (draw, score, row, chain)
    np.testing.assert_allclose(variance, scores.var((0, 3)), 1e-4, 1e-12)
    np.testing.assert_allclose(offsets, scores.mean(0) - scores.mean((0, 3))[..., None], atol=1e-5)

    halves = scores[~late, :, :2], scores[late, :, :2]
    between = np.var([half.mean(0) for half in halves], (0, 3), ddof=1)
    within = sum(len(half) * half.var(0) for half in halves).mean(-1) / 19
    np.testing.assert_allclose(rhat[:, :2], np.sqrt(1 - 2 / 21 + between / within), 1e-4)
    assert np.all(excess[:, :2] > 1) and np.all(excess[:, 2] == 0) and np.all(variance[:, 2] == 0)
