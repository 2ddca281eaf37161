import collections

import chex
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from tests.helpers import assert_covers, assert_same, coverage, key, normal, quietly, short

walk = jaxmc.random_walk()


def shifted(x, mean):
    return normal(x - mean)


@pytest.mark.usefixtures("no_search_for_modes")
def test_vmap_over_keys_and_data_gives_honest_error_bars_and_few_false_alarms():
    means = np.random.default_rng(0).normal(size=(300, 1)).astype(np.float32)
    sample = jax.jit(
        jax.vmap(
            lambda key, mean: jaxmc.sample(key, shifted, jnp.zeros(2), walk, args=(mean,), num_chains=256, num_draws=50)
        )
    )
    runs = sample(jax.random.split(key(), 300), means)
    chex.assert_shape(runs.draws, (300, 256, 50, 2))
    assert np.mean(~runs.converged) < 0.01
    covered = coverage(runs.expectation(), means, 1.96)
    assert np.all((covered >= 0.9) & (covered <= 0.99))
    with pytest.raises(ValueError, match="one finished run"):
        runs.summary()
    assert jax.tree.map(lambda x: x[7], runs).summary()["x[0]"]["mean"] == pytest.approx(
        float(runs.expectation().value[7, 0]), abs=1e-4
    )


@pytest.mark.usefixtures("no_search_for_modes")
def test_few_chains_have_honest_error_bars_too():
    def estimate(key):
        run = jaxmc.sample(key, normal, 0.0, walk, num_chains=3, num_draws=2000)
        return run.expectation(), run.converged

    estimates, converged = jax.jit(jax.vmap(estimate))(jax.random.split(key(), 300))
    assert 0.9 <= coverage(estimates, 0, 1.96) <= 0.99 and np.mean(~converged) < 0.01


def test_jit_gives_the_eager_draws_and_a_closed_over_tracer_becomes_a_leaf():
    def sample(mean):
        return short(key(), lambda x: shifted(x, mean), 0.0, walk)

    run = jax.jit(sample)(jnp.array(3.0))
    np.testing.assert_allclose(run.draws, sample(jnp.array(3.0)).draws, atol=1e-5)
    np.testing.assert_allclose(run.expectation().value, run.draws.mean(), rtol=1e-5)


def test_new_args_compile_nothing_and_a_changed_global_is_never_stale(compilations):
    state = {"array": np.zeros(1, np.float32), "number": 0.0}

    def mean(offset):
        run = short(
            key(),
            lambda x, offset: normal(x - offset - state["array"] - state["number"]),
            0.0,
            walk,
            args=(offset,),
            num_draws=500,
        )
        return round(float(np.mean(np.asarray(run.draws)[:, 200:])))

    assert mean(0.0) == 0
    compilations.clear()
    assert mean(2.0) == 2
    state["array"][0] = 3
    assert mean(2.0) == 5
    assert compilations == []
    state["number"] = 4.0
    assert mean(2.0) == 9


def test_thinning_progress_and_resuming_keep_the_stream(capsys):
    def sample(**options):
        return quietly(jaxmc.sample, key(), normal, jnp.zeros(2), num_chains=100, **options)

    whole, thinned, first = sample(num_draws=50), sample(num_draws=10, thin=5), sample(num_draws=30)
    assert capsys.readouterr().err == ""
    assert_same(thinned.draws, whole.draws[:, 4::5])
    assert thinned.acceptance_rate == whole.acceptance_rate
    assert_same(sample(num_draws=50, progress=True).draws, whole.draws)
    assert "50/50" in capsys.readouterr().err
    for _ in range(2):  # resuming leaves the run as it was
        assert_same(jnp.concatenate([first.draws, jaxmc.resume(first, 20).draws], 1), whole.draws)
    assert_same(whole.last_position, whole.draws[:, -1])
    assert sample(num_warmup=37).num_warmup == 37 and sample(max_warmup=50).num_warmup <= 50
    again = quietly(jaxmc.sample, key(1), normal, jaxmc.per_chain(whole.last_position), whole.kernel, num_warmup=0)
    assert again.kernel.step_size == whole.kernel.step_size and again.acceptance_rate > 0.7


def test_resuming_with_new_args_refreshes_the_chains():
    run = short(key(), lambda x, mean: shifted(x, mean) - 100 * mean, 0.0, walk, args=(0.0,))
    assert abs(quietly(jaxmc.resume, run, 400, args=(3.0,)).draws[:, 100:].mean() - 3) < 0.3
    assert "new_args" in quietly(jaxmc.resume, run, 12, args=(3.0,)).problems
    with pytest.raises(ValueError, match="new args differ"):
        jaxmc.resume(run, 5, args=(jnp.zeros(3),))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("init", [0, [0, 1], Pair(np.array([0.5, 1.5]), {"deep": {"er": 2}})])
def test_every_form_of_init_starts_exactly_there_as_floats(init):
    run = short(
        key(), lambda x: sum(map(normal, jax.tree.leaves(x))), init, jaxmc.random_walk(1e-20), num_chains=1, num_draws=1
    )
    leaves = jax.tree.leaves(run.draws)
    assert all(leaf.dtype == np.float32 for leaf in leaves)
    np.testing.assert_allclose(
        np.concatenate([np.ravel(x) for x in leaves]), np.hstack(jax.tree.leaves(init)), atol=1e-15
    )
    assert not run.converged and "R-hat is NaN" in str(run.summary()) and "ESS is NaN" in str(run.summary())


@pytest.mark.parametrize(("dtype", "kernel"), [(np.float32, jaxmc.hmc()), (np.float64, jaxmc.nuts())])
def test_dtypes_are_kept_with_x64_on(dtype, kernel):
    with jax.enable_x64():
        run = jaxmc.sample(key(), lambda x: normal(x - np.float64(1)), np.zeros(2, dtype), kernel, num_chains=1000)
        assert run.draws.dtype == dtype and run.draws.shape == (1000, 100, 2)
        assert_covers(run.expectation(), np.ones(2))


@pytest.mark.parametrize("name", ["sample", "step", "importance_sample", "integrate", "Normal"])
@pytest.mark.usefixtures("no_search_for_modes")
def test_a_call_spends_its_key_exactly_once(name):
    call = {
        "sample": lambda key: short(key, normal, 0.0, walk),
        "step": lambda key: walk.step(key, normal, walk.init(key, normal, 0.0)),
        "importance_sample": lambda key: jaxmc.importance_sample(key, normal, jaxmc.distributions.Normal(), 100),
        "integrate": lambda key: jaxmc.integrate(key, jnp.sin, 0.0, 1.0, 100),
        "Normal": jaxmc.distributions.Normal().sample,
    }[name]
    with jax.debug_key_reuse(True):
        call(spent := key())
        with pytest.raises(jax.errors.KeyReuseError):
            call(spent)


def test_a_start_outside_the_support_is_retried_nearby():
    run = jaxmc.sample(jax.random.PRNGKey(0), lambda x: 2 * jnp.log(x) - x, -0.5, walk)
    assert_covers(run.expectation(lambda x: [x, x**2]), [3, 12], 0.3)
    assert "NaN log-density" in str(run.summary())


@pytest.mark.parametrize(
    ("target", "init", "options", "message"),
    [
        (lambda p: jnp.log(p["s"]), {"s": -50.0}, {}, "Chain 0 .*'s' = -50.*log-density is nan"),
        (lambda p: jnp.log(p["s"]), jaxmc.per_chain({"s": np.array([1.0, 2, 0])}), {}, "Chain 2 .*'s' = 0"),
        (lambda p: -p["s"], {"s": 0.0}, {"constraints": {"s": constraints.positive}}, "'s' is not strictly inside"),
        (
            lambda p: p["a"] + jnp.where(True, 0, jnp.sqrt(-1 - p["s"] ** 2)),
            {"a": 0.0, "s": 1.0},
            {},
            "gradient for the leaf 's'.*random_walk",
        ),
        (lambda x: -(jnp.floor(x) ** 2), 0.0, {}, "gradient is zero.*random_walk"),
        (
            lambda x: jax.pure_callback(np.negative, x, x, vmap_method="expand_dims"),
            0.0,
            {},
            "needs a gradient.*random_walk",
        ),
        (lambda x: -(x**2), jnp.zeros(2), {}, r"shape \(2,\).*sum"),
        (normal, {"k": np.arange(3)}, {}, "'k' has dtype int"),
        (normal, equinox.nn.Lambda(jnp.tanh), {}, "eqx.partition"),
        (normal, 0.0, {"num_chains": 10**6, "num_draws": 10**6}, "4,000.0 GB.*thin.*record"),
        (normal, 0.0, {"num_draws": 0}, "num_draws must be at least 1"),
        (normal, 0.0, {"thin": 1.5}, "thin must be a whole number"),
        (shifted, 0.0, {"args": np.zeros(3)}, "args must be a tuple"),
        (shifted, 0.0, {"args": (np.array([5 * 10**9]),)}, "does not fit in int32"),
        (None, 0.0, {}, "needs the log-density"),
        (normal, 0.0, {"kernel": jaxmc.hmc}, "must be a kernel"),
        (normal, 0.0, {"kernel": jaxmc.random_walk([1.0, 2.0])}, "scale must be"),
        (normal, jaxmc.per_chain(np.zeros(5)), {"num_chains": 1024}, "5 starts"),
        (normal, jaxmc.per_chain({"a": np.zeros(5), "b": np.zeros(4)}), {}, "one leading axis"),
    ],
)
def test_bad_input_is_named(target, init, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        jaxmc.sample(key(), target, init, **options)


@pytest.mark.usefixtures("no_search_for_modes")
def test_under_jit_an_impossible_start_voids_the_run():
    run = jax.jit(lambda x: short(key(), jnp.log, x, walk))(-1.0)
    assert not run.converged and np.isnan(run.draws).all() and np.isnan(run.expectation(lambda x: x > 0).value)


def test_moments_equal_those_of_the_draws_and_hold_over_a_million_steps():
    def sample(**options):
        return short(key(), lambda x: normal(x - 1000), jnp.full(2, 1000.0), walk, num_chains=4, **options)

    draws = np.asarray(sample(num_draws=10**6).draws, float)
    run = sample(num_draws=10**6, record=jaxmc.moments())
    np.testing.assert_allclose(run.moments.mean.value, draws.mean((0, 1)), rtol=2e-7)
    np.testing.assert_allclose(run.moments.variance.value, draws.var((0, 1)), rtol=1e-4)
    assert_covers(run.moments.variance, np.ones(2), 0.01)
    assert run.converged and run.summary()["x[1]"]["ess"] > 1e5
    with pytest.raises(ValueError, match="only moments"):
        _ = run.draws


@pytest.mark.usefixtures("no_search_for_modes")
def test_a_long_summary_shows_the_worst_entry_and_escapes_names():
    scale = np.ones(2000).astype(np.float32)
    scale[1234] = 1e-4
    starts = jaxmc.per_chain({"<b>": np.random.default_rng(0).normal(size=(4, 2000))})
    kernel = jaxmc.hmc(0.05, 30, scale=scale)
    summary = quietly(
        jaxmc.sample, key(), lambda p: normal(p["<b>"]), starts, kernel, num_warmup=0, num_draws=60
    ).summary()
    lines = str(summary).splitlines()
    assert len(lines) < 45 and any(line.startswith("<b>[1234]") for line in lines)
    assert "<b>" not in summary._repr_html_() and "&lt;b&gt;[1234]" in summary._repr_html_()


def test_under_a_trace_draws_pass_through_a_ring_unchanged(monkeypatch):
    def draws(slots):
        def sample(key):
            return short(key, normal, jnp.zeros(3), jaxmc.random_walk(), thin=2, record=lambda x: (x, x > 0)).draws

        monkeypatch.setattr("jaxmc.mcmc.driver.buffer_shape", lambda job, chains, num_draws: (slots, chains + 3))
        return jax.jit(jax.vmap(sample))(jax.random.split(key()))

    whole = draws(12)
    for slots in (4, 5):
        jax.tree.map(np.testing.assert_array_equal, draws(slots), whole)


def test_under_jit_draws_are_held_once():
    def sample(key):
        return short(key, normal, jnp.zeros(10), jaxmc.random_walk(), num_chains=1024, num_draws=2000).draws

    memory = jax.jit(sample).lower(key()).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 4
