"""An accelerator's way through the Hamiltonian kernels and the tuning, traced or run on the CPU."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxmc
from jaxmc._backend.switch import as_on_gpu
from jaxmc.checkpoint.archive import Archive
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.extend import Metric, Phase
from jaxmc.kernels.base import Setting
from jaxmc.mcmc import progress, warmup
from jaxmc.mcmc.job import free_pilots
from jaxmc.tuning.tuner import Tuner
from tests.gpu.one_step import one_step
from tests.helpers import assert_covers, cases, key, normal, quietly


def primitives(jaxpr, outside=()):
    """Their names, without looking into those that it is to stay `outside`."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name not in outside:
            for inner in jaxprs_in_params(equation.params):
                yield from primitives(inner, outside)


@pytest.mark.usefixtures("unoptimised")
def test_a_step_has_at_most_one_loop_of_unknown_length():
    for kernel, loops in [(jaxmc.mala(), 0), (jaxmc.hmc(num_steps=3), 0), (jaxmc.hmc(), 1), (jaxmc.nuts(), 1)]:
        advance, *inputs = one_step(kernel, normal, 3, 8)
        with as_on_gpu():
            assert list(primitives(jax.make_jaxpr(advance)(*inputs).jaxpr)).count("while") == loops


def walled(x):
    return jnp.where(x[0] > -3, normal(x / jnp.array([1.0, 3, 20])), -jnp.inf)


TREES = {
    "wall": (walled, 6, None),
    "one leaf": (walled, 1, None),
    "diverging": (lambda x: -jnp.sum(x**4), 10, None),
    "circle": (lambda x: jnp.sum(jnp.cos(x)) / 10, 10, jaxmc.constraints.periodic(-2 * np.pi, 2 * np.pi)),
}


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", cases(TREES, set(TREES) - {"wall"}))
def test_nuts_in_one_loop_draws_what_nested_loops_do(name):
    logdensity, depth, constraints = TREES[name]
    advance, *inputs = one_step(jaxmc.nuts(0.4, max_depth=depth), logdensity, 3, 64, constraints)
    nested = jax.jit(advance)(*inputs)
    with as_on_gpu():
        masked = jax.jit(advance)(*inputs)
    assert np.mean(nested[1].accepted) > 0.5
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), nested, masked)


def test_the_inverse_whitens_about_as_well_as_a_solve_and_only_a_refit_factorises():
    rng = np.random.default_rng(0)
    root = np.linalg.qr(rng.normal(size=(20, 20)))[0] * np.geomspace(1, 1e4, 20) * np.geomspace(1e-6, 1e6, 20)[:, None]
    metric = Metric(np.linalg.cholesky(root @ root.T).astype(np.float32))
    z, steps = rng.normal(size=(20, 64)), np.ones(64, np.float32)
    x = (metric.factor @ z).astype(np.float32)
    solved, multiplied = jax.jit(lambda metric: (metric.whiten(x), metric.inverse().displace(x)))(metric)
    assert np.std(multiplied - z) < 4 * np.std(solved - z) < 0.001

    def update(tuner):
        phase = Phase(np.int32(1), np.True_, np.True_, np.arange(64))
        differences = tuner.differences(metric, x, None, phase, None)
        return tuner.observe(steps, metric, None, differences, phase).refit(steps, metric, phase)

    tuner = jax.eval_shape(lambda: Tuner.start(steps, metric, False).with_inverse(metric))
    copies = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), tuner)
    with as_on_gpu():
        jaxpr = jax.make_jaxpr(jax.vmap(update))(copies).jaxpr
    assert {"cholesky", "triangular_solve"} <= set(primitives(jaxpr)) - set(primitives(jaxpr, ("while",)))


def test_pilots_are_added_only_where_they_are_free():
    def pilots(logdensity, size, platform="gpu", kernel=jaxmc.hmc(), chains=4096):
        model = Model.of(logdensity, make_space(np.zeros(size, np.float32), None), ())
        return free_pilots(kernel.bind(Setting.of(model, (), chains)), model, chains, platform)

    assert pilots(normal, 10) == 1024
    assert pilots(normal, 200) == pilots(normal, 10, chains=300) == 256
    assert pilots(normal, 10, "cpu") == pilots(normal, 10, kernel=jaxmc.ensemble()) == 0
    assert pilots(lambda x: normal(x - np.ones((5000, 1), np.float32)), 10) < 64
    assert pilots(lambda x: jax.lax.fori_loop(0, 9, lambda _, total: total + normal(x), 0.0), 10) == 0


@pytest.mark.usefixtures("unoptimised")
def test_the_cloned_pilots_include_modes_that_few_found_and_otherwise_are_the_first():
    rows, choose = np.random.default_rng(0).normal(size=(30, 1024)), jax.jit(lambda rows: warmup._covering(rows, 64))
    np.testing.assert_array_equal(choose(rows), np.arange(64))
    rows[3, 700] += 12
    rows[8, [200, 900]] -= 12
    assert set(choose(rows).tolist()) - set(range(64)) in ({200, 700}, {700, 900})


def two_modes(x):
    return jnp.logaddexp(np.log(0.8) + normal(x + 4), np.log(0.2 * 2**3) + normal(2 * (x - 4)))


def funnel(x):
    return normal(x[0] / 2) + normal(x[1:] * jnp.exp(-x[0])) - 5 * x[0]


def ridge(x):
    return normal(jnp.diff(x) * 300) + normal(x[0] - 1)


RUNS = {
    "ridge": (ridge, 6, jaxmc.nuts(), 1),
    "walk": (ridge, 6, jaxmc.random_walk(), 1),
    "modes": (two_modes, 3, jaxmc.hmc(), -2.4),
    "hierarchy": (funnel, 6, jaxmc.hmc(), 0),
    "tempering": (two_modes, 3, jaxmc.parallel_tempering(jaxmc.random_walk()), -2.4),
    "entries": (lambda x: normal(x - 2), 3, jaxmc.coordinatewise(jaxmc.random_walk()), 2),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RUNS)
def test_many_pilots_tune_well(name):
    logdensity, size, kernel, mean = RUNS[name]
    with as_on_gpu():
        run = jaxmc.sample(key(), logdensity, jnp.zeros(size), kernel)
    assert run.job.plan.num_pilots == 1024
    assert_covers(run.expectation(lambda x: x[0]), mean, 0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("first", "second"), [(as_on_gpu, contextlib.nullcontext), (contextlib.nullcontext, as_on_gpu)]
)
def test_a_run_that_stopped_while_tuning_goes_on_on_another_platform(first, second, tmp_path, monkeypatch):
    def sample(path):
        return quietly(jaxmc.sample, key(), ridge, jnp.zeros(3), jaxmc.random_walk(), num_chains=256, checkpoint=path)

    def interrupted(self, parts, write=Archive.write):
        write(self, parts)
        if "pilots" in parts and parts["pilots"][".schedule.step"] > 60:
            raise KeyboardInterrupt

    with first(), monkeypatch.context() as patch:
        whole = sample(None)
        for name, value in {"_CHUNK": 0, "_SAVE_EVERY": 0, "_SAVE_SHARE": np.inf}.items():
            patch.setattr(progress, name, value)
        patch.setattr(Archive, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sample(tmp_path / "run")
    with second():
        run = sample(tmp_path / "run")
    assert run.job.plan == whole.job.plan
    assert run.converged
    assert_covers(run.expectation(), np.ones(3), 0.05)
