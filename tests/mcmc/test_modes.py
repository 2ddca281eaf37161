"""Separated modes: found, weighed by jumps, or else reported. Most tests share one compiled target."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from benchmarks.modes import Mixture, logdensity
from jaxmc.checkpoint import archive
from jaxmc.kernels.hmc import HMC
from jaxmc.mcmc import progress
from tests.helpers import assert_covers, assert_same, coverage, key, normal, quietly

SLOTS, SIZE = 24, 4


def mixture(weights, centres, widths):
    """Of round normals."""
    centres = np.broadcast_to(np.reshape(centres, (len(weights), -1)), (len(weights), SIZE))
    return Mixture(np.array(weights) / sum(weights), centres, np.eye(SIZE) / np.reshape(widths, (-1, 1, 1)))


def sample(target, number=0, starts=None, **options):
    """From each of `starts`, by default the centres. Padding gives every target and start the same shape."""
    heights, *rest = (np.resize(x, (SLOTS, *x.shape[1:])) for x in target.args)
    heights[len(target.weights) :] = -np.inf
    starts = jnp.asarray(np.resize(np.float32(target.centres if starts is None else starts), (SLOTS, SIZE)))
    options |= {"args": (heights, *rest), "standardize": False}
    return jaxmc.sample(key(number), logdensity, lambda key: jax.random.choice(key, starts), **options)


TWO = mixture([0.2, 0.8], [-15, 15], [0.05, 3])


@pytest.mark.parametrize("modes", [pytest.param(2, marks=pytest.mark.exhaustive), 6])
def test_unequal_correlated_modes_get_their_weights_with_error_bars_that_cover(modes):
    target = Mixture.random(modes, SIZE)
    estimates = [target.estimate(sample(target, number)) for number in range(10)]
    estimates = jax.tree.map(lambda *x: np.stack(x), *estimates)
    assert np.abs(estimates.value - target.weights).max() < 0.01
    assert coverage(estimates, target.weights).mean() >= 0.8 and coverage(estimates, target.weights, 4.5).all()


def test_the_summary_lists_the_modes_and_each_has_its_own_spread():
    run = sample(TWO)
    assert_covers(run.expectation(lambda x: (jnp.abs(x) - 15) ** 2 * (x.sum() < 0)), np.full(SIZE, 0.2 * 0.05**2), 1e-5)
    summary = run.summary()
    for mode, weight, centre in zip(summary.modes, (0.8, 0.2), (15, -15), strict=True):
        assert abs(mode.weight - weight) < 4.5 * mode.stderr < 0.01 and np.abs(mode.position - centre).max() < 0.1
    assert "Mode 2: weight 0." in repr(summary) and run.kernel.step_size == run.kernel.kernel.step_size
    assert_covers(TWO.estimate(jaxmc.resume(run, 100)), TWO.weights, 0.003)


@pytest.mark.parametrize(
    "target",
    [mixture([1, 1], [0, 20], [1, 1]), mixture([1, 3], [0, 30], [0.01, 2]), mixture([1, 1], [0, 0], [1, 0.03])],
    ids=["equal", "from a narrow one", "a spike inside a slab"],
)
def test_a_mode_in_which_no_chain_starts_is_found(target):
    for number in range(6):
        run = quietly(sample, target, number, [0.5 / target.whiteners[0, 0, 0]])
        assert_covers(target.estimate(run), target.weights, 0.005)


def test_a_negligible_mode_empties_and_one_mode_gets_no_jumps():
    for target in mixture([1, np.exp(-20)], [0, 9], [1, 0.1]), mixture([1], [3], [1]):
        run = sample(target)
        assert type(run.kernel) is HMC and run.num_warmup < 400 and not run.summary().modes
        assert_covers(run.expectation(), target.centres[0], 0.01)


def test_weights_that_too_few_jumps_back_do_not_pass():
    run = sample(TWO)
    assert "jumps" not in run.problems
    modes = dataclasses.replace(run.kernel.modes, centres=run.kernel.modes.centres + 0.4)
    worse = dataclasses.replace(run, kernel=dataclasses.replace(run.kernel, modes=modes))
    assert "too few to back its weight" in quietly(jaxmc.resume, worse, 100).problems["jumps"]


def test_more_modes_than_can_be_weighed_end_soon_and_name_the_remedies():
    centres = np.random.default_rng(0).normal(0, 30, (SLOTS, SIZE))
    run = quietly(sample, mixture(np.ones(SLOTS), centres, np.ones(SLOTS)))
    assert run.num_warmup < 400 and "constraints.ordered, or use record=" in run.problems["many_modes"]


def test_an_interrupted_run_keeps_its_modes(tmp_path, monkeypatch):
    whole, write = sample(TWO), archive.Archive.write

    def interrupted(self, parts):
        write(self, parts)
        if "modes" in parts:
            raise KeyboardInterrupt

    for name, value in {"_SAVE_EVERY": 0, "_SAVE_SHARE": np.inf}.items():
        monkeypatch.setattr(progress, name, value)
    monkeypatch.setattr(archive.Archive, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sample(TWO, checkpoint=tmp_path / "run")
    assert_same(sample(TWO, checkpoint=tmp_path / "run").draws, whole.draws)


def test_under_jit_and_vmap_each_run_has_its_own_modes(unoptimised):
    def sample(gap):
        def target(x):
            return jnp.logaddexp(normal(x), normal((x - gap) / 2) + np.log(1.5))

        return jaxmc.sample(key(), target, 0.0, num_chains=256, standardize=False)

    runs = jax.jit(jax.vmap(sample))(jnp.array([0.0, 30.0]))
    assert runs.converged.all() and runs.kernel.modes.count.tolist() == [1, 2]
    assert_covers(runs.expectation(), np.array([0, 22.5]), 0.15)


def test_in_many_dimensions_modes_that_differ_in_one_are_told_apart():
    def target(x):
        return normal(x[1:]) + jnp.logaddexp(normal(x[0] - 5), normal(x[0] + 5) + np.log(3))

    for number in range(2):
        run = jaxmc.sample(key(number), target, jnp.zeros(600), num_chains=128, num_draws=50, standardize=False)
        assert_covers(run.expectation(lambda x: x[0] > 0), 0.25, 0.02)


Y = np.random.default_rng(0).normal(np.arange(60) % 3 * 6).astype(np.float32)


def three_labels(means):
    return jax.nn.logsumexp(-((Y[:, None] - means) ** 2) / 2, 1).sum() + normal(means / 10)


def test_labels_that_switch_are_visited_equally():
    run = jaxmc.sample(key(), three_labels, jnp.zeros(3), num_chains=64)
    assert run.num_warmup < 600 and len(run.summary().modes) == 6
    assert_covers(run.expectation(), np.full(3, Y.mean()), 0.15)


def test_without_jumps_burn_in_ends_when_it_stops_helping():
    run = quietly(
        jaxmc.sample, key(), three_labels, lambda key: 6 * jax.random.normal(key, (3,)) + 6, jaxmc.random_walk()
    )
    assert run.num_warmup < 1500 and "constraints.ordered, or use record=" in run.problems["stalled"]
    assert "is nan" not in run.problems["groups"]
