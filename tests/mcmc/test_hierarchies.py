"""Hierarchical models come out right by default, however they are written."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from benchmarks import hierarchies
from benchmarks.posteriors import EIGHT_SCHOOLS
from jaxmc.checkpoint.checkpoint import Checkpoint
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from tests.helpers import assert_covers, assert_same, cases, key, normal, quietly


def unbalanced_slopes():
    rng = np.random.default_rng(0)
    group = np.append(np.arange(20), rng.choice(20, 130, p=rng.dirichlet(np.full(20, 0.5))))
    x = rng.integers(2, size=150).astype(np.float32)
    return hierarchies.varying_slopes(group, x, rng.normal(rng.normal(1, 0.4, 20)[group] - x, 0.7).astype(np.float32))


def non_centred_slopes():
    """With so many precise rows that the posterior is a thin, curved ridge."""
    rng, group = np.random.default_rng(1), np.repeat(np.arange(6), 20)
    x, (a, b) = rng.normal(size=120).astype(np.float32), rng.normal(size=(2, 6))
    return hierarchies.varying_slopes(group, x, rng.normal(a[group] + b[group] * x, 0.1).astype(np.float32), False)


def sample(model, kernel=jaxmc.hmc(), number=0, **options):
    posterior = model.posterior
    return jaxmc.sample(
        key(number), posterior.logdensity, posterior.init, kernel, constraints=posterior.constraints, **options
    )


MODELS = {  # and the number of their latents. The last two stay compiled for the tests that follow.
    "funnel": (hierarchies.funnel(100), 99),
    "non-centred, with precise data": (non_centred_slopes(), 12),
    "unbalanced slopes": (unbalanced_slopes(), 40),
    "crossed": (hierarchies.crossed(), 42),
    "binomial": (hierarchies.binomial(), 30),
    "a scale for each entry": (hierarchies.local_scales(), 20),
    "nested": (hierarchies.nested(), 48),
    "eight schools": (hierarchies.schools(), 8),
}
SCHOOLS = MODELS["eight schools"][0]


@pytest.mark.parametrize(
    "name",
    cases(
        MODELS,
        [
            "funnel",
            "crossed",
            "nested",
            "unbalanced slopes",
            "binomial",
            "non-centred, with precise data",
            "a scale for each entry",
        ],
    ),
)
def test_right_and_converged(name):
    model, count = MODELS[name]
    run = sample(model, **({} if name in ("eight schools", "binomial") else {"num_chains": 256}))
    assert run.converged and model.is_right(run.draws)
    assert run.kernel.latents.members.sum() == count and run.kernel.traits().cost() < 15


def test_the_change_of_variables_is_exact_whatever_it_was_fitted_to():
    """Two levels, with constants that fit nothing, as data and as structure."""
    run = sample(MODELS["nested"][0], num_chains=256)
    target, fitted, rng = run.job.model.target(), run.kernel.latents, np.random.default_rng(0)
    noise = rng.uniform(0, 3, (2, *fitted.levels.precision.shape)).astype(np.float32)
    latents = dataclasses.replace(
        fitted, levels=dataclasses.replace(fitted.levels, precision=noise[0], gradient=noise[1])
    )
    z = rng.normal(0, 0.5, (run.kernel.dimension, 1)).astype(np.float32)

    @jax.jit
    def both(z):
        def by_hand(z):
            return latents.evaluate(target, z[:, None], False)

        value, gradient, x = latents.evaluate(target, z, True)
        volume = jnp.linalg.slogdet(jax.jacfwd(lambda z: by_hand(z)[2][:, 0])(z[:, 0]))[1]
        as_data = dataclasses.replace(jax.tree.map(jnp.asarray, latents), known=None).evaluate(target, z, True)
        return (value, latents.standardize(target, x), gradient, x), (
            target.free_logdensity(x) + volume,
            z,
            *as_data[1:],
        )

    assert latents.known.depth == 2
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), *both(z))


def test_the_summary_says_when_it_was_used():
    assert "8 latents, in 'theta'" in str(sample(SCHOOLS).summary())
    assert "latents" not in str(sample(hierarchies.schools(False)).summary())


def test_resuming_and_a_checkpoint_at_any_stage_give_the_same_draws(tmp_path, monkeypatch):
    whole = sample(SCHOOLS)
    assert_same(jaxmc.resume(quietly(sample, SCHOOLS, num_draws=60), 40).draws["tau"], whole.draws["tau"][:, 60:])
    save, stages = Checkpoint.save, ["pilots", "standardized", "burn_in", "clock"]

    def interrupted(checkpoint, parts, num_draws):
        save(checkpoint, parts, num_draws)
        if stages and stages[0] in parts:
            raise KeyboardInterrupt(stages.pop(0))

    monkeypatch.setattr(Checkpoint, "save", interrupted)
    monkeypatch.setattr("jaxmc.mcmc.progress._SAVE_EVERY", 0)
    monkeypatch.setattr("jaxmc.mcmc.progress._SAVE_SHARE", np.inf)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            sample(SCHOOLS, checkpoint=tmp_path / "run")
    assert_same(sample(SCHOOLS, checkpoint=tmp_path / "run").draws, whole.draws)


def test_the_tuned_kernel_takes_and_gives_the_users_coordinates():
    run, posterior = sample(SCHOOLS), SCHOOLS.posterior
    position = jax.tree.map(lambda x: x[0], run.last_position)
    state = run.kernel.init(key(), posterior.logdensity, position, constraints=posterior.constraints)
    state = dataclasses.replace(run.kernel, step_size=1e-4, trajectory_length=1e-4).step(
        key(), posterior.logdensity, state
    )[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01), state.position, position)


@pytest.mark.exhaustive
def test_correlated_predictors_do_not_hide_a_shared_scale():
    model = hierarchies.ridge()
    for number in range(12):
        run = sample(model, number=number)
        assert run.converged and model.is_right(run.draws)


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(jaxmc.nuts(), marks=pytest.mark.exhaustive), jaxmc.random_walk()],
    ids=["nuts", "random_walk"],
)
def test_other_kernels(kernel):
    model = hierarchies.funnel(10)
    run = sample(model, kernel)
    assert run.converged and model.is_right(run.draws)


def in_units(p, unit, offset, tail):
    """Eight schools with its data rescaled and moved, beside a Student t of `tail` degrees of freedom."""
    mu, tau, theta = (p["mu"] - offset) / unit, p["tau"] / unit, (p["theta"] - offset) / unit
    prior = normal(mu / 5) - jnp.log1p(tau**2 / 25) + normal((p["theta"] - p["mu"]) / p["tau"]) - 8 * jnp.log(tau)
    other = -(tail + 1) / 2 * jnp.log1p(p["other"] ** 2 / tail)
    return prior + normal((EIGHT_SCHOOLS["y"] - theta) / EIGHT_SCHOOLS["sigma"]) + other


def sample_in_units(unit=1.0, offset=0.0, tail=100.0):
    init = {"mu": offset, "tau": 1.0, "theta": jnp.full(8, offset, "float32"), "other": 0.0}
    support = {"tau": jaxmc.constraints.positive}
    return quietly(jaxmc.sample, key(), in_units, init, args=(unit, offset, tail), constraints=support)


@pytest.mark.exhaustive
def test_a_start_far_down_the_neck():
    run = sample_in_units(unit=1e4)
    assert run.converged and SCHOOLS.is_right({"tau": run.draws["tau"] / 1e4})


@pytest.mark.exhaustive
def test_a_neck_that_floats_cannot_resolve_asks_for_float64():
    assert "float64" in sample_in_units(offset=1e5).problems["resolution"]


@pytest.mark.usefixtures("no_search_for_modes")
@pytest.mark.exhaustive
def test_a_heavy_tail_beside_a_hierarchy_is_still_flagged():
    assert "'other'" in sample_in_units(tail=0.7).problems["tails"]


def funnel(x, width, coupling=1.0):
    return normal(x[0] / width) + normal(x[1:] * jnp.exp(-coupling * x[0] / 2)) - 2 * coupling * x[0]


@pytest.mark.exhaustive
def test_the_gradient_of_an_expectation():
    def second_moment(width):
        return jaxmc.sample(key(), funnel, jnp.zeros(5), args=(width,)).expectation(lambda x: x[0] ** 2)

    assert_covers(jaxmc.gradient(second_moment)(3.0), 6, 0.15)


@pytest.mark.usefixtures("no_search_for_modes")
def test_under_jit_and_vmap_each_run_decides_for_itself():
    def run(coupling):
        return jaxmc.sample(key(), funnel, jnp.zeros(5), args=(3.0, coupling), num_chains=256)

    runs = jax.jit(jax.vmap(run))(jnp.array([0.0, 1.0]))
    assert runs.converged.all() and runs.kernel.latents.found.depth.tolist() == [0, 1]
    assert_covers(runs.expectation(lambda x: x[0] ** 2), [9, 9], 0.2)


@pytest.mark.exhaustive
def test_a_centred_horseshoe_regression_matches_the_non_centred_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 12)).astype(np.float32)
    y = rng.normal(1.5 * x[:, 0] - 0.7 * x[:, 1]).astype(np.float32)

    def log_scales(centred):
        def horseshoe(p):
            scale, prior = p["tau"] * p["local"], -jnp.log1p(p["tau"] ** 2) - jnp.log1p(p["local"] ** 2).sum()
            z, beta = (p["b"] / scale, p["b"]) if centred else (p["b"], scale * p["b"])
            return prior + normal(z) - centred * jnp.log(scale).sum() + normal(y - x @ beta)

        init = {"b": jnp.zeros(12), "local": jnp.ones(12), "tau": 1.0}
        support = dict.fromkeys(["local", "tau"], jaxmc.constraints.positive)
        run = quietly(jaxmc.sample, key(), horseshoe, init, constraints=support, standardize=centred)
        assert run.converged or not centred
        return np.log(np.concatenate([run.draws["local"], run.draws["tau"][..., None]], -1)).reshape(-1, 13)

    found, reference = log_scales(True), log_scales(False)
    assert np.all(np.abs(found.mean(0) - reference.mean(0)) < 0.08 * reference.std(0))
    np.testing.assert_allclose(found.std(0), reference.std(0), rtol=0.1)


@pytest.mark.usefixtures("no_search_for_modes")
@pytest.mark.exhaustive
def test_a_numpyro_model():
    import numpyro
    from numpyro import distributions as dist

    def model(y, sigma):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("school", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)

    run = jaxmc.sample(key(), **jaxmc.from_numpyro(model, **EIGHT_SCHOOLS))
    assert run.converged and SCHOOLS.is_right(run.draws)


def test_a_density_with_no_gradient_is_left_as_it_is():
    def opaque(x):
        return normal(x) + normal(x[0] * jax.lax.while_loop(lambda y: jnp.abs(y) > 1, lambda y: y / 2, x[1]))

    run = jaxmc.sample(key(), opaque, jnp.zeros(2), jaxmc.random_walk())
    assert run.converged and run.kernel.latents is None


ROWS = np.ones((20, 3), np.float32)
SHAPES = {
    "a correlated Gaussian": (lambda x: -x @ ROWS[:3] @ x, False),
    "logistic regression": (lambda x: normal(x) - jnp.logaddexp(0, ROWS @ x).sum(), False),
    "a regression with a scale": (lambda x: normal((ROWS[:, 1:] @ x[1:] - 1) / jnp.exp(x[0])) - 20 * x[0], False),
    "a funnel inside jit": (jax.jit(lambda x: funnel(x, 3.0)), True),
    "effects gathered by group": (lambda x: normal(x) + normal(x[0] * x[np.arange(20) % 2 + 1] - 1), True),
}


@pytest.mark.parametrize("name", SHAPES)
def test_only_what_could_be_a_hierarchy_pays_for_the_search(name):
    logdensity, could = SHAPES[name]
    assert Model.of(logdensity, make_space(jnp.zeros(3), None), ()).may_have_scale == could
