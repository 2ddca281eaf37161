"""Tempering over given betas, and the results at every rung."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc
from benchmarks.tempering import log_partition
from examples import ising
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.checkpoint.archive import CheckpointError
from jaxmc.checkpoint.checkpoint import Checkpoint
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.distributions.law import Law
from jaxmc.kernels.base import Setting
from jaxmc.kernels.reference import Reference
from jaxmc.mcmc import storage
from tests.helpers import assert_covers, assert_same, cases, coverage, key, normal, quietly, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")
exhaustive = pytest.mark.exhaustive
BETAS = np.array([1, 0.6, 0.35, 0.2])
tempering = jaxmc.parallel_tempering


def scaled(x, scale):
    return normal(x / scale)


def gaussian(number=0, scale=2.0, betas=BETAS, keep_rungs=True, size=3, **options):
    exact = jaxmc.conditional(lambda x, scale: dist.Normal(jnp.zeros(size), scale))
    kernel, options = tempering(exact, betas=betas, keep_rungs=keep_rungs), {"num_chains": 256} | options
    return jaxmc.sample(key(number), scaled, jnp.zeros(size), kernel, args=(scale,), **options)


def square(x):
    return jnp.mean(x**2)


def test_every_rung_of_a_gaussian_and_after_new_args():
    run = gaussian()
    assert run.converged and run.draws.shape == (256, 100, 3)
    np.testing.assert_allclose(run.rungs.betas, BETAS)
    for scale, rungs in (2, run.rungs), (5, jaxmc.resume(run, 100, args=(5.0,)).rungs):
        found = rungs.expectation(square)
        assert found.reliable and rungs.log_normalizers.reliable
        assert_covers(found, scale**2 / BETAS, 0.2 * scale)
        assert_covers(rungs.log_normalizers, -1.5 * np.log(BETAS), 0.02)
    np.testing.assert_allclose(run.rungs.expectation(square).value[0], run.expectation(square).value, 1e-6)
    energies = stats.gamma(1.5).rvs((4, 200_000), 0) / BETAS[:, None]
    rates = np.exp(np.minimum(np.diff(BETAS)[:, None] * np.diff(energies, axis=0), 0)).mean(1)
    np.testing.assert_allclose(run.rungs.swap_rates, rates, atol=0.01)


@exhaustive
def test_derivatives_in_the_target_and_in_the_betas():
    def mean(inputs):
        return gaussian(0, *inputs).rungs.expectation(square)

    slopes = jax.jit(jaxmc.gradient(mean))((2.0, jnp.asarray(BETAS)))
    assert slopes.reliable
    assert_covers(slopes, (4 / BETAS, np.diag(-4 / BETAS**2)))
    assert_covers(jaxmc.gradient(lambda scale: mean((scale,)))(2.0), 4 / BETAS, 0.5)


@exhaustive
def test_what_has_no_derivative_says_so():
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda scale: gaussian(0, scale).rungs.log_normalizers.value[1])(2.0)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda scale: gaussian(0, scale, record=square).rungs.expectation().value[1])(2.0)
    with pytest.raises((TypeError, ValueError), match="boundary"):
        kernel = tempering(jaxmc.random_walk(), betas=[1, 0.5], keep_rungs=True)
        walled = lambda x, wall: jnp.where(x > wall, normal(x), -jnp.inf)  # noqa: E731
        jax.grad(lambda wall: jaxmc.sample(key(), walled, 1.0, kernel, args=(wall,)).rungs.expectation().value[1])(0.0)


@exhaustive
@pytest.mark.parametrize("num_chains", [2, 64])
def test_error_bars_cover_under_vmap_with_no_false_alarms(num_chains):
    runs = jax.jit(jax.vmap(lambda number: gaussian(number, num_chains=num_chains, num_draws=200)))(jnp.arange(600))
    found = runs.rungs.log_normalizers
    assert found.value.shape == runs.rungs.betas.shape == (600, 4) and runs.rungs.swap_rates.shape == (600, 3)
    assert found.reliable.mean() > 0.98
    assert np.all(np.abs(coverage(found, -1.5 * np.log(BETAS))[1:] - 0.936) < 0.04)
    assert np.all(np.abs(coverage(runs.rungs.expectation(square), 4 / BETAS) - 0.936) < 0.04)


@exhaustive
@pytest.mark.parametrize("record", [square, jaxmc.moments(square)])
def test_what_is_recorded_survives_a_checkpoint(record, tmp_path, monkeypatch):
    whole, save = gaussian(record=record, thin=2), Checkpoint.save
    assert_covers(whole.rungs.expectation(), 4 / BETAS, 0.3)

    def dying(checkpoint, parts, num_draws):
        save(checkpoint, parts, num_draws)
        if "clock" in parts:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", dying)
        patch.setattr("jaxmc.mcmc.progress.Pacer.save", lambda pacer, save, now: save())
        patch.setattr("jaxmc.mcmc.progress.Pacer.did", lambda pacer, *_: setattr(pacer, "budget", 33))
        gaussian(record=record, thin=2, checkpoint=tmp_path / "run")
    again = gaussian(record=record, thin=2, checkpoint=tmp_path / "run")
    assert_same(*((run.rungs.expectation(), run.rungs.log_normalizers) for run in (whole, again)))
    with pytest.raises(CheckpointError, match="kernel"):
        gaussian(record=record, thin=2, checkpoint=tmp_path / "run", keep_rungs=False)


@exhaustive
def test_rungs_that_hardly_overlap_give_averages_but_no_normalizers():
    run = gaussian(betas=[1, 0.05], size=60)
    assert run.converged and run.rungs.swap_rates[0] < 1e-6
    assert_covers(run.rungs.expectation(square), np.array([4, 80]))
    with pytest.warns(jaxmc.SamplingWarning, match="hardly overlap"):
        assert not run.rungs.log_normalizers.reliable


def test_bad_input_is_refused(monkeypatch):
    walk = jaxmc.random_walk()
    for betas in [1.0], [0.2, 1.0], [0.9, 0.5], [1, 1, 0.5], [1, -0.1], [1, np.nan], [[1, 0.5]], 0.5, ["a", "b"]:
        with pytest.raises(ValueError, match="decrease from 1"):
            tempering(walk, betas=betas)
    with pytest.raises(ValueError, match="Leave num_rungs out"):
        tempering(walk, betas=BETAS, num_rungs=3)
    monkeypatch.setattr(storage, "memory_bytes", lambda: 3 * 256 * 100 * 3 * 4)
    with pytest.raises(MemoryError):
        gaussian()


@exhaustive
def test_what_was_not_kept_or_is_invalid_under_jit():
    with pytest.raises(ValueError, match="no rungs"):
        _ = short(key(), normal, 0.0, jaxmc.random_walk()).rungs
    with pytest.raises(ValueError, match="keep_rungs"):
        gaussian(keep_rungs=False).rungs.expectation()
    run = jax.jit(lambda betas: gaussian(betas=betas))(BETAS / 2)
    assert not run.converged and np.isnan(run.draws).all() and np.isnan(quietly(lambda: run.rungs.swap_rates)).all()


def lattice(side, beta, betas, **options):
    kernel, start = tempering(ising.kernel(side), betas=betas), jnp.ones((side, side), jnp.int8)
    return jaxmc.sample(key(), ising.logdensity, start, kernel, args=(beta,), **{"num_chains": 256} | options)


@pytest.mark.parametrize("side", cases([16, 4], [4]))
def test_free_energies_match_kaufmans_formula(side):
    assert log_partition(4, ising.CRITICAL) == pytest.approx(15.521915459)
    betas = np.linspace(1, 0.2 * (side == 16), 8)
    found = lattice(side, ising.CRITICAL, betas, record=ising.energy).rungs.log_normalizers
    exact = np.array([log_partition(side, ising.CRITICAL * b) if b else side**2 * np.log(2) for b in betas])
    assert found.reliable
    assert_covers(found, exact - exact[0], 0.1)


@exhaustive
def test_a_hottest_rung_that_cannot_flip_a_magnet_fails_the_run():
    run = quietly(lattice, 8, 1.0, [1, 0.95, 0.9], max_warmup=500)
    assert "rungs" in run.problems and not quietly(lambda: run.rungs.log_normalizers).reliable
    run = lattice(8, 0.6, np.linspace(1, 0.4, 8))
    assert_covers(run.expectation(jnp.mean), 0, 0.05)


def two_modes(x):
    return jnp.logaddexp(normal((x + 4) / 0.3), normal((x - 4) / 0.3) + np.log(3))


@exhaustive
@pytest.mark.parametrize("num_chains", [16, 1024])
def test_modes_are_weighed_or_the_run_fails(num_chains):
    def sample(betas, init=4.0):
        kernel, options = tempering(jaxmc.random_walk(), betas=betas), {"num_draws": 2000 if num_chains < 64 else 100}
        return jaxmc.sample(key(), two_modes, init, kernel, num_chains=num_chains, max_warmup=3000, **options)

    assert_covers(sample(np.geomspace(1, 0.01, 6)).expectation(lambda x: x > 0), 0.75, 0.03)
    assert not quietly(sample, np.geomspace(1, 0.5, 6), lambda key: 8 * jax.random.normal(key)).converged


@exhaustive
def test_a_mode_that_only_the_hottest_rung_reaches_fails_the_run():
    def target(x):
        return two_modes(x[0]) + normal(x[1:])

    kernel = tempering(jaxmc.coordinatewise(jaxmc.random_walk()), betas=[1, 0.03])
    start = jnp.zeros(20).at[0].set(4)
    assert not quietly(jaxmc.sample, key(), target, start, kernel, num_chains=64, max_warmup=400).converged


@exhaustive
def test_an_improper_rung_fails_the_run_and_a_heavy_one_does_not():
    def sample(kernel, hottest, **options):
        kernel = tempering(kernel, betas=np.geomspace(1, hottest, 4))
        return jaxmc.sample(key(), dist.StudentT(10.0).log_prob, 0.0, kernel, **options)

    assert sample(jaxmc.random_walk(), 0.4).rungs.log_normalizers.reliable
    assert "rungs" in quietly(sample, jaxmc.random_walk(), 0.05, max_warmup=2000).problems
    assert "improper_rung" in quietly(sample, jaxmc.conditional(dist.StudentT(10.0)), 0.05).problems


Y, PRIOR = np.array([1.5, -0.5, 2.5], np.float32), dist.Normal(np.array([0.0, 1.0, -1.0]), 2.0)
MEANS, SD = (4 * Y + PRIOR.loc / 4) / 4.25, 4.25**-0.5
UPDATES = {
    "block": jaxmc.conditional(dist.Normal(MEANS, SD)),
    "entries": jaxmc.chromatic(jaxmc.conditional(lambda x, i: dist.Normal(jnp.asarray(MEANS)[i], SD)), [0, 0, 0]),
    "collapsed": jaxmc.conditional(dist.Normal(MEANS, SD), collapsed=True),
    "walk": jaxmc.random_walk(),
}
LOG_EVIDENCE = stats.norm(PRIOR.loc, 4.25**0.5).logpdf(Y).sum()


def log_likelihood(x):
    return dist.Normal(x, 0.5).log_prob(Y).sum()


def posterior(x):
    return PRIOR.log_prob(x).sum() + log_likelihood(x)


@exhaustive
@pytest.mark.parametrize("name", UPDATES)
def test_with_a_prior_only_the_likelihood_is_tempered(name):
    betas = np.array([1, 0.4, 0.15, 0.05, 0] if name != "collapsed" else [1, 0.8, 0.6])
    kernel = tempering(UPDATES[name], betas=betas, prior=PRIOR, keep_rungs=True)
    rungs = jaxmc.sample(key(), posterior, jnp.zeros(3), kernel, num_chains=256).rungs
    precision = 4 * betas[:, None] + 0.25
    mean = (4 * betas[:, None] * Y + PRIOR.loc / 4) / precision
    assert_covers(rungs.expectation(lambda x: (x, x**2)), (mean, mean**2 + 1 / precision), 0.3)
    if betas[-1] == 0:
        assert abs(rungs.log_normalizers.value[-1] + LOG_EVIDENCE) < 4.5 * rungs.log_normalizers.stderr[-1] < 0.3


@exhaustive
@pytest.mark.parametrize("name", ["block", "entries", "walk"])
@pytest.mark.parametrize("prior", [None, PRIOR])
def test_a_ladder_that_tunes_itself_gives_the_evidence(name, prior):
    run = jaxmc.sample(key(), posterior, jnp.zeros(3), tempering(UPDATES[name], num_rungs=10, prior=prior))
    found, betas = run.rungs.log_normalizers, run.rungs.betas
    assert found.reliable and betas[0] == 1 and betas[-1] == 0 and np.ptp(run.rungs.swap_rates) < 0.2
    assert abs(found.value[-1] + LOG_EVIDENCE) < 4.5 * found.stderr[-1] < 0.3
    assert_covers(run.expectation(), MEANS, 0.01)


@exhaustive
@pytest.mark.parametrize("name", ["block", "entries"])
def test_smc_moves_by_tempered_conditionals(name):
    result = jaxmc.smc(key(), log_likelihood, PRIOR, kernel=UPDATES[name])
    assert_covers(result.log_normalizer, LOG_EVIDENCE, 0.06)
    assert_covers(result.expectation(), MEANS, 0.02)


@exhaustive
def test_forbidden_states_stay_forbidden_at_zero():
    """Hard spheres on a ring of six sites."""

    def logdensity(n):
        return jnp.where(jnp.any(n * jnp.roll(n, 1) > 0), -jnp.inf, 1.5 * n.sum())

    site = jaxmc.conditional(
        lambda n, i: dist.Bernoulli(logits=jnp.where(n[i - 1] + n[(i + 1) % 6] > 0, -jnp.inf, 1.5))
    )
    kernel = tempering(jaxmc.chromatic(site, np.arange(6) % 2), betas=[1, 0.5, 0], keep_rungs=True)
    rungs = jaxmc.sample(key(), logdensity, jnp.zeros(6, int), kernel).rungs
    states = np.array(list(itertools.product([0, 1], repeat=6)))
    counts = states[~(states * np.roll(states, 1, 1)).any(1)].sum(1)
    logits = np.outer([1.5, 0.75, 0], counts)
    assert_covers(rungs.expectation(jnp.sum), special.softmax(logits, 1) @ counts, 0.01)
    assert_covers(rungs.log_normalizers, special.logsumexp(logits, 1) - special.logsumexp(logits[0]), 0.01)


@dataclasses.dataclass
class Tied:
    """A prior that is none of our families."""

    def sample(self, key, sample_shape=()):
        return jnp.ones((*sample_shape, 2, 3))

    def log_prob(self, x):
        return -(jnp.sum(x) ** 2)


@pytest.mark.parametrize("name", ["flat", "gaussian", "gamma", "tied"])
def test_local_terms_differ_as_the_tempered_joint_does(name, unoptimised):
    rng = np.random.default_rng(0)
    array, new = rng.gamma(3, size=(2, 3, 5)).astype(np.float32), rng.gamma(3, size=5).astype(np.float32)
    model = Model.of(lambda x: normal(x - jnp.roll(x, 1, 1)), make_space(array[..., 0], constraints.positive), ())
    reference = {
        "flat": Reference(None, flat=True),
        "gaussian": Reference(None, jnp.arange(6.0), 1 + jnp.arange(6.0)),
        "gamma": Reference(Law.fixed(dist.Gamma(1 + np.arange(6.0).reshape(2, 3), 2.0), "prior")),
        "tied": Reference(Law.fixed(Tied(), "prior")),
    }[name]
    entry = dataclasses.replace(model.space, layout=dataclasses.replace(model.space.layout, shapes=((),)))

    def local(x, index, value):
        return -0.5 * ((value - x[index[0], index[1] - 1]) ** 2 + (value - x[index[0], (index[1] + 1) % 3]) ** 2)

    def changes(*index):
        target = model.target().towards(reference.heat(model.space, jnp.float32(0.3)))
        assert target.heat_is_local == (name != "tied")
        views = (target.at(entry, jnp.asarray(array), index, None, terms) for terms in (local, None))
        return [view.logdensity(new) - view.logdensity(jnp.asarray(array)[index]) for view in views]

    np.testing.assert_allclose(*jax.jit(jax.vmap(changes))(*np.indices((2, 3)).reshape(2, -1)), atol=1e-3)


def test_a_tempered_conditional_never_evaluates_the_joint_and_needs_a_log_prob():
    model = Model.of(posterior, make_space(jnp.zeros(3), None), ())
    kernel, noise = UPDATES["block"].bind(Setting.of(model, (), 4)), jaxmc.extend.Noise.of(jnp.ones(2, jnp.uint32), 4)
    target = model.target().towards(Reference(Law.fixed(PRIOR, "prior")).heat(model.space, jnp.float32(0.5)))

    def step(kernel):
        return kernel.advance(noise, dataclasses.replace(target, joint=None), jnp.zeros((3, 4)))[0]

    assert jax.eval_shape(step, kernel).shape == (3, 4)
    with pytest.raises(TypeError, match="conditional of the kernel has no log_prob"):
        step(dataclasses.replace(kernel, law=dataclasses.replace(kernel.law, density=None)))


@pytest.mark.parametrize("shape", [(16, 16), (3, 10, 10)])
def test_a_lattices_sum_and_its_derivative_are_those_of_vmap(shape, unoptimised):
    spins = np.random.default_rng(0).choice(np.int8([-1, 1]), (*shape, 5))

    def energy(s, beta):
        return jnp.sum(s * jnp.roll(s, 1, 0)) + jnp.sum(jnp.exp(beta * s))

    def ours(beta):
        return Model.of(energy, make_space(spins[..., 0], None), (beta,)).target().logdensity(jnp.asarray(spins))

    pairs = (
        jax.jit(lambda fn=fn: jax.jvp(fn, (0.3,), (1.0,)))()
        for fn in (ours, lambda b: jax.vmap(energy, (-1, None))(spins, b))
    )
    np.testing.assert_allclose(*pairs, 1e-5)
