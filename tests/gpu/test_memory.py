"""What is held on an accelerator, and what crosses to the host. The accelerator's path runs on the CPU here."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from jaxmc import estimate
from jaxmc._backend.switch import as_on_gpu
from jaxmc.checkpoint.identity import difference
from jaxmc.core import devices, tiles
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.diagnostics import mixing
from jaxmc.mcmc import storage
from tests.helpers import assert_covers, assert_same, key, normal, quietly, short

pytestmark = pytest.mark.usefixtures("unoptimised")
WEIGHTS = np.eye(50, dtype=np.float32)


def steps(x, h, count):
    return jax.lax.scan(lambda h, _: (jnp.tanh(x[0] * h + x[1]), None), h, length=count)[0]


def nested(x, wrap=lambda f: f):
    return jax.lax.scan(wrap(lambda h, _: (steps(x, h, 30), None)), jnp.ones(50), length=40)[0].sum()


def layers(x):
    h = x[0] * jnp.ones(50)
    for _ in range(30):
        h = jax.nn.relu(WEIGHTS @ h)
    return h.sum()


def recurrent(x):
    """Its matrix depends on the point, but is the same in every step."""
    return jax.lax.scan(lambda h, u, a=x[0] * WEIGHTS: (jnp.sin(a @ h + u), None), jnp.ones(50), jnp.ones(200))[0].sum()


def model_of(logdensity):
    return Model.of(logdensity, make_space(jnp.zeros(2), None), ())


def branching(x):
    """Under `vmap` each point has a branch of its own, and so a copy of the matrix."""

    def step(h, _):
        return jax.lax.cond(h[0] > 0, lambda h: jnp.tanh(WEIGHTS @ h) * x[0], lambda h: h * x[1], h), None

    return jax.lax.scan(step, jnp.ones(50), length=100)[0].sum()


@pytest.mark.parametrize("f", [lambda x: steps(x, jnp.ones(50), 500).sum(), nested, layers, recurrent, branching])
def test_the_tape_is_near_to_what_jax_keeps(f):
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(jax.vmap(f), x)[1], jnp.zeros((7, 2))))
    exact = sum(x.size * x.dtype.itemsize for x in kept if 7 in x.shape) / 7
    assert exact <= model_of(f).tape <= 2.5 * exact


def test_a_linear_loop_keeps_nothing_unless_its_matrix_is_differentiated():
    model = model_of(lambda x: jax.lax.scan(lambda h, _: (WEIGHTS @ h, None), jnp.full(50, x[0]), length=1000)[0].sum())
    assert model.tape < 4 * 50 * 10 and model.density.full_tape >= 4 * 50 * 1000


def test_a_checkpoint_counts_its_carries_and_one_recomputation():
    assert 4 * 50 * (40 + 2 * 30) <= model_of(lambda x: nested(x, jax.checkpoint)).tape < model_of(nested).tape / 20


def test_gradients_alone_are_tiled_by_their_tape_and_do_not_change(monkeypatch):
    def derivatives(model):
        target = model.target()
        return target.free_gradient(x), jax.grad(lambda x: target.bare_gradient(x, True).sum())(x)

    x = np.linspace(-0.5, 0.5, 40, dtype=np.float32).reshape(2, 20)
    whole = model_of(lambda x: jnp.sin(x[0] * np.linspace(0, 1, 200, dtype=np.float32) + x[1]).sum())
    small = whole.tiled_for(tiles.Room.on("gpu", 6 * 16 * whole.tape))
    small = dataclasses.replace(small, tiling=dataclasses.replace(small.tiling, size=None))
    assert small.tiling.differentiated().size == 16 and small.tiling.differentiated(8).size == 2
    long = model_of(lambda x: steps(x, x[0], 10**6))
    assert long.tiling.size is None and long.tiling.differentiated().size == 32
    assert model_of(normal).tiling.differentiated().size is None
    results = [jax.jit(derivatives)(model) for model in (small, whole)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), *results)


def card(size):
    return types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": size})


def test_the_memory_is_that_of_the_device_in_use(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card(1), card(2)])
    assert devices.accelerator_memory() == 1
    monkeypatch.setattr(devices, "jax", types.SimpleNamespace(config=types.SimpleNamespace(jax_default_device=card(2))))
    assert devices.accelerator_memory() == 2
    tied = types.SimpleNamespace(sharding=types.SimpleNamespace(addressable_devices=[card(3)]))
    monkeypatch.setattr(devices, "committed", lambda _: [tied])
    assert devices.accelerator_memory() == 3 and devices.accelerator_memory(None, card(4)) == 4


def test_what_cannot_fit_is_refused_before_anything_is_compiled(monkeypatch, compilations):
    monkeypatch.setattr(storage, "accelerator_memory", lambda *_: 6 * 10**9)
    calls = {
        "draws would take 4.0 GB": (normal, np.zeros(10), {"num_chains": 10**6}),
        "states of 1,000,000 chains": (normal, np.zeros(1000), {"num_chains": 10**6, "record": normal}),
        "states of 100,000 chains": (normal, np.zeros(1000), {"num_chains": 10**5, "num_draws": 3}),
        "jax.checkpoint": (lambda x: steps(x, jnp.ones(10**4), 10**6).sum(), np.zeros(2), {}),
    }
    for message, (logdensity, init, options) in calls.items():
        with as_on_gpu(), pytest.raises(MemoryError, match=message):
            jaxmc.sample(key(), logdensity, init, **options)
    assert not any("start" in name for name in compilations)


@pytest.fixture
def crossings(monkeypatch):
    """The sizes of the JAX arrays that are handed to NumPy."""
    sizes = []

    def watched(convert):
        def noting(x, *args, **options):
            if isinstance(x, jax.Array):
                sizes.append(x.size)
            return convert(x, *args, **options)

        return noting

    for name in ("asarray", "array", "ascontiguousarray"):
        monkeypatch.setattr(np, name, watched(getattr(np, name)))
    return sizes


def assert_same_table(run, crossings):
    on_host = run.summary()
    crossings.clear()
    with as_on_gpu():
        on_device = run.summary()
    assert 0 < max(crossings) <= max(9 * len(on_host.names), run.job.plan.num_chains)
    for name, column in on_host.columns.items():
        np.testing.assert_allclose(on_device.columns[name], column, 2e-4, err_msg=name)
    assert on_device.notes == on_host.notes


def test_only_the_table_and_the_estimates_cross_to_the_host(crossings, monkeypatch):
    def run_at(t):
        return short(key(), lambda x: t * normal(x), jnp.zeros(5), jaxmc.random_walk(1.0), num_draws=201)

    monkeypatch.setattr(estimate, "_FEW_TERMS", 0)
    monkeypatch.setattr(tiles, "ASSUMED_MEMORY", 2**11 * 8 * 201 * 2)  # for batches of two entries
    with as_on_gpu():
        run = run_at(1.0)
        mean, draws = quietly(run.expectation), run.draws
    assert max(crossings) < draws.size / 10
    np.testing.assert_allclose(mean.value, np.mean(draws, (0, 1)), atol=1e-5)
    assert_same_table(run, crossings)


@pytest.mark.exhaustive
def test_the_derivative_of_an_expectation_and_moments_stay_on_the_device(crossings):
    def run_at(t, **options):
        return jaxmc.sample(key(), lambda x: t * normal(x), jnp.zeros(5), num_chains=128, num_draws=400, **options)

    with as_on_gpu():
        slope = jaxmc.gradient(lambda t: run_at(t).expectation(jnp.square))(1.0)
        run = run_at(1.0, record=jaxmc.moments())
        variance, table = run.moments.variance, run.summary()
    assert max(crossings) < 128 * 400 * 5 / 10
    assert_covers(slope, -np.ones(5))
    assert_covers(variance, np.ones(5))
    np.testing.assert_allclose(table.columns["sd"] ** 2, variance.value, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", [jaxmc.random_walk(), jaxmc.ensemble()], ids=["groups", "ensemble"])
def test_tables_agree_for_angles_and_unusual_records(kernel, crossings):
    def record(x):
        return x["a"] > 0, 10**9 + (3 * x["a"]).astype(int), 1e30 * x["a"], 0 * x["a"] + 0.1, jnp.log(x["a"])

    call = key(), lambda x: normal(x["a"]) + 2 * jnp.cos(x["b"]), {"a": 0.0, "b": 1.0}, kernel
    options = {"num_chains": 256, "constraints": {"a": None, "b": jaxmc.constraints.periodic(0, 2 * np.pi)}}
    for more in ({}, {"record": record}):
        assert_same_table(quietly(jaxmc.sample, *call, **options, **more), crossings)


def test_a_series_too_long_for_the_device_crosses_on_its_own(crossings, monkeypatch):
    draws = jnp.asarray(np.random.default_rng(0).normal(size=(4, 100, 3)))
    expected = jaxmc.diagnostics.ess_bulk(draws)
    crossings.clear()
    monkeypatch.setattr(mixing, "accelerator_memory", lambda _: 3 * draws.nbytes)
    with as_on_gpu():
        found = jaxmc.diagnostics.ess_bulk(draws)
    assert max(crossings) == 400
    assert_same(found, expected)


def test_a_checkpoint_allows_for_sums_in_another_order():
    def identity(*probe, software="one"):
        return {"probe": np.float32(probe), "software": np.array(software), "trace": np.array("same")}

    saved = identity(300.0, 0.001, -np.inf)
    assert difference(saved, identity(300.0001, 0.0011, -np.inf), False) is None
    assert difference(saved, identity(300.0, 0.1, -np.inf), False) == "model or data"
    assert difference(saved, identity(300.0, 0.0011, -np.inf, software="other"), False) == "model or data"


@pytest.mark.exhaustive
def test_estimators_are_right_on_the_path_of_an_accelerator():
    def peaks(x):
        return jnp.exp(400 * normal(x - 0.3)) + jnp.exp(400 * normal(x + 0.4))

    def others():
        pairs = jaxmc.couple(key(), normal, jnp.full(2, 5.0), jaxmc.random_walk(1.0))
        area = jaxmc.integrate(key(), peaks, -jnp.ones(3), 1.0, 2**17, method="vegas")
        return pairs, area

    pairs, area = others()
    with as_on_gpu():
        same_pairs, same_area = others()
        accepted = jaxmc.rejection_sample(key(), normal, dist.Normal(0.0, 2.0), 5000)
        assert_covers(accepted.log_normalizer, np.log(2 * np.pi) / 2)
        assert_covers(accepted.expectation(jnp.square), 1.0)
    assert_same(same_pairs.meeting_times, pairs.meeting_times)
    np.testing.assert_allclose(same_pairs.estimate.value, pairs.estimate.value, atol=1e-5)
    assert_covers(same_area, 2 * (np.pi / 200) ** 1.5, 2 * area.stderr)
