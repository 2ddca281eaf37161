"""Costly models: the size of a default run, `min_ess`, tuning in NumPy, and the low-rank and normal fits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.extend import Metric, Noise, Point
from jaxmc.kernels.base import Setting
from jaxmc.mcmc import progress, size
from jaxmc.tuning.low_rank import LowRank
from jaxmc.tuning.modes import Modes
from jaxmc.tuning.normality import normal_centre
from tests.helpers import assert_covers, assert_same, finish, key, normal, quietly, spawn

rng = np.random.default_rng(0)
X = rng.normal(size=(4000, 3)).astype(np.float32) + 1
Y = (X @ [1, -1, 0.5] + rng.normal(size=4000)).astype(np.float32)
COVARIANCE = np.linalg.inv(X.T.astype(float) @ X)


def regression(b, y):
    return normal(y - X @ b)


def model_of(logdensity, size):
    return Model.of(logdensity, make_space(jnp.zeros(size), None), ())


def least_ess(draws):
    return float(jaxmc.diagnostics.ess_bulk(draws).min())


def test_the_default_chains_follow_the_cost_the_kernel_and_the_platform():
    def chains(rows, kernel=jaxmc.hmc(), draws=100, platform="cpu"):
        model = model_of(lambda b: jax.nn.softplus(np.ones((rows, 5), np.float32) @ b).sum(), 5)
        return size.default_chains(kernel, model, draws, platform)

    assert 1024 == chains(100) > chains(3000) > chains(100_000) == chains(100_000, jaxmc.nuts(), 5000) == 64
    assert chains(100_000, draws=10) == 512
    assert chains(100_000, jaxmc.random_walk()) == chains(100_000, platform="gpu") == 1024


def test_a_nearly_normal_posterior_is_tuned_briefly_and_drawn_from_its_normal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_CHUNK", 0)
    run = jaxmc.sample(key(), regression, jnp.zeros(3), args=(Y,), progress=True)
    assert "left" in capsys.readouterr().err
    assert run.kernel.centre is not None and run.num_warmup < 60 and least_ess(run.draws) > 0.7 * run.draws[..., 0].size
    mean = COVARIANCE @ (Y.astype(float) @ X)
    assert_covers(run.expectation(lambda b: (b, jnp.outer(b - mean, b - mean))), (mean, COVARIANCE))
    assert jaxmc.resume(run, 1).kernel.centre is not None
    assert quietly(jaxmc.resume, run, 1, args=(Y + 0.01,)).kernel.centre is None


def test_proposals_from_a_normal_that_does_not_fit_leave_the_target_invariant(unoptimised):
    """The logs of gammas, started from exact draws."""
    model, count = model_of(lambda x: jnp.sum(3 * x - jnp.exp(x)), 2), 100_000
    kernel = jaxmc.hmc(scale=1.0).bind(Setting.of(model, (), count))
    kernel = dataclasses.replace(kernel, metric=Metric(jnp.array([[0.7, 0], [0.3, 0.8]])), centre=jnp.array([0.5, 1.2]))
    first = np.log(np.random.default_rng(1).gamma(3, size=(2, count))).astype(np.float32)

    @jax.jit
    def steps(x):
        target, noise = model.target(), Noise.of(jnp.array([1, 2], jnp.uint32), count)
        return jax.lax.fori_loop(0, 6, lambda i, s: kernel.advance(noise.at(i), target, s)[0], kernel.start(target, x))

    x, variance = np.asarray(steps(first).coordinates), special.polygamma(1, 3)
    assert np.mean(x != first) > 0.9
    np.testing.assert_allclose(x.mean(1), special.digamma(3), atol=4.5 * np.sqrt(variance / count))
    np.testing.assert_allclose(np.cov(x), variance * np.eye(2), atol=4.5 * variance * np.sqrt(3 / count))


def test_only_pilots_that_fill_a_normal_count_as_normal():
    z, metric = np.random.default_rng(2).normal(size=(5, 64)), Metric(np.full(5, 2.0))

    def centre(x, slope=0.0):
        return normal_centre(
            Point(x, -((x - 1) ** 2 / 8 + slope * x**4).sum(0), (1 - x) / 4 - 4 * slope * x**3), metric
        )

    np.testing.assert_allclose(centre(1 + 2 * z), 1)
    assert centre(1 + z) is None and centre(1 + 4 * z) is None and centre(1 + 2 * z, 0.003) is None
    assert centre(1 + 2 * np.vstack([abs(z[:1]), z[1:]])) is None  # behind a wall


def test_a_low_rank_metric_finds_the_narrow_and_the_wide_directions_of_a_large_target():
    directions = np.linalg.qr(np.random.default_rng(3).normal(size=(300, 4)))[0].astype(np.float32)
    sds = np.array([0.02, 0.05, 0.1, 12], np.float32)
    run = jaxmc.sample(
        key(), lambda x: normal(x + directions @ (x @ directions * (1 / sds - 1))), jnp.zeros(300), num_chains=64
    )
    assert run.kernel.traits().cost() < 12 < 500 < least_ess(run.draws)  # a diagonal one would take hundreds of steps
    assert_covers(run.expectation(lambda x: ((x @ directions / sds) ** 2, jnp.mean(x))), (np.ones(4), 0), 0.06)
    assert jaxmc.hmc(scale=run.kernel.metric).metric.low_rank is not None


def test_a_low_rank_metric_and_its_mode_agree_with_the_matrix():
    rng = np.random.default_rng(4)
    directions, stretches, scale = np.linalg.qr(rng.normal(size=(6, 2)))[0], np.array([0.1, 3]), rng.random(6) + 0.5
    metric, z = Metric(scale, LowRank(directions, stretches)), rng.normal(size=(6, 64))
    factor = scale[:, None] * (np.eye(6) + directions * (stretches - 1) @ directions.T)
    np.testing.assert_allclose(
        [metric.displace(z), metric.force(z), metric.whiten(factor @ z)], [factor @ z, factor.T @ z, z]
    )
    np.testing.assert_allclose(metric.log_volume, np.linalg.slogdet(factor)[1])

    @jax.jit
    def round_trip(metric, point):
        modes = jax.tree.map(lambda x: x[None], Modes.fit(point, metric, None))
        labels = jnp.zeros(64, int)
        return modes.whiten(labels, point.coordinates), modes.restore(labels, z), modes.log_volumes[0]

    point = Point(factor @ z + 2, -0.5 * (z**2).sum(0), -np.linalg.solve(factor.T, z))
    for found, exact in zip(round_trip(metric, point), (z, point.coordinates, metric.log_volume), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-4)


def test_a_costly_default_run_draws_on_and_its_checkpoint_keeps_its_size(tmp_path, monkeypatch):
    """One rare kind of event, so the posterior is the log of a gamma, and values are skipped along trajectories."""
    exposure = np.full(2000, 1 / 2000, np.float32)

    def logdensity(x):
        return jnp.sum(jnp.log(rates := exposure * jnp.exp(x)) / 1000 - rates)

    assert model_of(logdensity, ()).target().has_dear_values
    monkeypatch.setattr(size, "_BUDGET", 0)
    monkeypatch.setattr(size, "ESS", 9000)
    run = jaxmc.sample(key(), logdensity, 0.0)
    assert len(run.draws) == 64 and run.num_draws == run.draws.shape[1] > 100 and least_ess(run.draws) >= 9000
    assert_covers(run.expectation(lambda x: (x, jnp.exp(x))), (special.digamma(2), 2))
    assert jaxmc.sample(key(), logdensity, 0.0, num_draws=100).draws.shape == (64, 100)

    def save_and_stop(pacer, write, now):
        write()
        if pacer._stage == "sampling" and pacer._chunks > 110:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Pacer, "did", lambda pacer, *_: setattr(pacer, "budget", 1))
        patch.setattr(progress.Pacer, "save", save_and_stop)
        jaxmc.sample(key(), logdensity, 0.0, checkpoint=tmp_path / "run")
    monkeypatch.setattr(size, "_BUDGET", 1)
    assert_same(jaxmc.sample(key(), logdensity, 0.0, checkpoint=tmp_path / "run").draws, run.draws)


def walk(logdensity=normal, starts=np.random.default_rng(5).normal(size=(64, 2)), **options):
    kernel, init = jaxmc.random_walk(1.5), jaxmc.per_chain(starts.astype(np.float32))
    return jaxmc.sample(key(), logdensity, init, kernel, num_warmup=0, **options)


def test_min_ess_lengthens_the_same_chains():
    run = walk(min_ess=4000)
    assert run.converged and 4000 <= least_ess(run.draws) < 6000
    assert_same(run.draws, walk(num_draws=run.num_draws).draws)
    assert walk(min_ess=100, num_draws=400).num_draws == 400


def test_min_ess_that_cannot_be_met_fails_the_run(unoptimised, tmp_path):
    apart = np.repeat([[-50, 0], [50, 0]], 32, 0)
    for _ in range(2):
        run = quietly(
            walk, lambda x: normal(abs(x) - 50 * np.eye(2)[0]), apart, min_ess=4000, checkpoint=tmp_path / "run"
        )
        assert "min_ess" in run.problems and run.num_draws == 1600
    run = jax.jit(lambda: walk(min_ess=10**5, num_draws=400))()
    assert list(run.problems) == ["min_ess"] and f"{least_ess(run.draws):.0f}" in run.problems["min_ess"]


@pytest.mark.parametrize(
    "options", [{"min_ess": 0}, {"min_ess": np.inf}, {"min_ess": "many"}, {"min_ess": 9, "record": jaxmc.moments()}]
)
def test_a_min_ess_that_means_nothing_is_refused(options):
    with pytest.raises((TypeError, ValueError), match="min_ess"):
        walk(**options)


def test_a_second_process_compiles_nothing_with_jaxs_persistent_cache(tmp_path):
    first, second = (int(finish(spawn("mcmc/with_cache.py", tmp_path)).split()[-1]) for _ in range(2))
    assert first > 3 and second == 0
