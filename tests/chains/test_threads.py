"""However the chains are shared out among threads, a run is the same."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from jaxmc.chains import blocks, crew, pacing, shelf
from jaxmc.core.compiled import Compiled, _jitted, compilers
from jaxmc.core.traced import trace
from jaxmc.extend import Info, Kernel, pytree
from tests.helpers import key, normal, quietly, short

STARTS = np.random.default_rng(0).normal(size=(416, 3)).astype(np.float32)
CALLS = {
    "a short last block": (normal, jaxmc.per_chain(STARTS[:333]), jaxmc.random_walk(), {"thin": 3}),
    "hmc's shared jitter": (normal, jaxmc.per_chain(STARTS), jaxmc.hmc(), {"record": jaxmc.moments()}),
    "whole ensembles": (normal, jaxmc.per_chain(STARTS), jaxmc.ensemble(), {}),
    "gibbs": (None, pump_failures.init, pump_failures.kernel, {"num_chains": 200}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * ("short" in name)) for name in CALLS])
def test_blocks_give_what_one_loop_over_all_chains_gives(name, monkeypatch):
    *call, options = CALLS[name]

    def sample():
        return quietly(jaxmc.sample, key(), *call, num_warmup=0, num_draws=25, **options)

    def outcome(run):
        kept = run.moments.mean.replicates if run.job.streaming else run.draws
        return jax.tree.leaves((kept, run.last_position, run.chain_rates, run.findings["chains"].value))

    monkeypatch.setattr(blocks, "count_cores", lambda: 3)
    monkeypatch.setattr("jaxmc.chains.driver.ring_room", lambda job, chains, num_draws: (7, chains + 3))
    run = sample()
    assert blocks.Blocks.of(run.job).threads == 3
    for a, b in zip(outcome(run), outcome(jax.jit(sample)()), strict=True):
        assert np.isclose(a, b, 1e-3, 1e-3).mean() > 0.97  # rounding may turn a decision


def looping(x, far):
    return jax.lax.while_loop(lambda y: y == far, jnp.negative, normal(x))


def branching(x, far):
    return jax.lax.cond(far > 0, normal, jnp.sum, x)


@pytest.mark.core
@pytest.mark.parametrize("target", [lambda x, far: normal(x / far), looping, branching])
def test_a_call_starts_at_the_last_ones_pace_only_if_no_value_can_change_the_cost(target, monkeypatch):
    exact = jaxmc.conditional(lambda x, far: jaxmc.distributions.Normal(0.0, 1.0))  # only the checks meet the loop
    kernel = exact if target is looping else jaxmc.random_walk()
    ends, advance = [], crew.Crew.advance
    monkeypatch.setattr(crew.Crew, "advance", lambda *args: ends.append(args[4]) or advance(*args))
    monkeypatch.setattr(pacing, "_CHUNK", 1e6)

    def first_chunk(thin):
        ends.clear()
        run = short(key(), target, 0.0, kernel, args=(1.0,), num_chains=128, num_draws=50, thin=thin)
        return ends[0], run.draws

    (first, draws), (second, again) = first_chunk(1), first_chunk(1)
    assert (first, second, first_chunk(2)[0]) == (8, 8 if target in (looping, branching) else 50, 8)
    np.testing.assert_array_equal(draws, again)


@pytree
class Rotate(Kernel):
    """It reads across chains, has a separable child, and keeps keys in its state."""

    children = (jaxmc.mala(),)

    def start(self, target, x):
        return x, jax.random.split(key(), x.shape[-1])

    def read(self, target, state):
        return state[0]

    def advance(self, noise, target, state):
        return (jnp.roll(state[0], 1, -1), state[1]), Info.certain(noise.num_chains, {})


@pytest.mark.parametrize("kernel", [Rotate(), jaxmc.mixture([Rotate()])], ids=["alone", "inside a combinator"])
def test_a_kernel_that_does_not_say_it_is_separable_sees_every_chain(kernel):
    run = quietly(jaxmc.sample, key(), normal, jaxmc.per_chain(STARTS), kernel, num_warmup=0)
    np.testing.assert_array_equal(run.last_position, np.roll(STARTS, 100, 0))


@pytest.mark.parametrize("place", ["value", "derivative"])
def test_python_that_a_target_calls_sees_all_chains_at_once(place):
    sizes = set()

    def negative(x):
        def foreign(x):
            sizes.add(len(x))
            return np.negative(x)

        return jax.pure_callback(foreign, x, x, vmap_method="expand_dims")

    with_adjoint = jax.custom_vjp(normal)
    with_adjoint.defvjp(lambda x: (normal(x), x), lambda x, weight: (weight * negative(x),))
    calls = {
        "value": (jax.jit(lambda x: negative(x**2)), jaxmc.random_walk()),
        "derivative": (with_adjoint, jaxmc.mala()),
    }
    short(key(), calls[place][0], 1.0, calls[place][1], num_chains=512)
    assert sizes == {512}


@pytest.mark.core
def test_a_mesh_of_one_device_is_no_obstacle():
    mesh, walk = jax.make_mesh((1,), ("rows",)), jaxmc.random_walk()
    data = jax.device_put(np.ones(2, np.float32), jax.NamedSharding(mesh, jax.P("rows")))
    placed = short(key(), lambda x, y: normal(x - y), 0.0, walk, args=(data,), num_chains=128)
    with jax.set_mesh(mesh):
        under = short(key(), lambda x: 2 * normal(x - 1), 0.0, walk, num_chains=128)
        with pytest.raises(ValueError, match="explicit axes"):
            short(key(), normal, 0.0, devices=mesh)
    np.testing.assert_allclose(placed.draws, under.draws, atol=1e-5)


def test_an_error_in_a_thread_reaches_the_caller(monkeypatch):
    def full(*_):
        raise MemoryError

    monkeypatch.setattr(shelf.Shelf, "put", full)
    with pytest.raises(MemoryError):
        short(key(), normal, jaxmc.per_chain(STARTS[:333]), jaxmc.random_walk(), num_chains=333)


@pytest.mark.core
def test_compiling_ahead_compiles_each_stage_once(compilations):
    jaxmc.sample(key(), lambda x: normal(x - 0.123), jnp.zeros(2), num_chains=256)
    counts = collections.Counter(compilations)
    assert [counts[f"jit({stage})"] for stage in ("begin", "tune", "release", "prepare", "_visit", "examine")] == [
        1
    ] * 6


@pytest.mark.core
def test_the_blocks_program_is_kept_until_jaxs_settings_change(compilations, monkeypatch):
    pinned, pin = [], Compiled.pinned
    monkeypatch.setattr(Compiled, "pinned", lambda *args: pinned.append(True) or pin(*args))

    def sample():
        short(key(), lambda x: normal(x - 0.321), 0.0, jaxmc.random_walk(), num_chains=128)
        return len(pinned), compilations.count("jit(_visit)")

    assert sample() == sample() == (1, 1)
    with jax.default_matmul_precision("highest"):
        assert sample()[0] == 2


@pytest.mark.core
def test_only_bounded_caches_keep_a_targets_programs():
    def left_after(centre):
        short(key(), lambda x: normal(x - centre), 0.0, jaxmc.random_walk(), num_chains=128)
        for cache in (_jitted, crew._kept):
            assert cache.cache_info().maxsize
            cache.cache_clear()
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert left_after(0.41) >= left_after(0.42)


@pytest.mark.parametrize("collecting", [True, False])
def test_compiling_ahead_pauses_garbage_collection_and_leaves_it_as_it_was(collecting):
    with compilers():
        assert not gc.isenabled()
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(TypeError, match="needs a gradient"):
            short(key(), lambda x: jax.lax.while_loop(lambda y: y > 1, jnp.sqrt, x), 0.0)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_a_run_can_be_stepped_through_without_jit():
    with jax.disable_jit():
        run = short(key(), normal, 0.0, jaxmc.random_walk(), num_chains=2, num_draws=2)
    assert np.isfinite(run.draws).all() and run.draws.shape == (2, 2)


def test_the_census_sees_through_loops():
    def census(fn):
        return trace(fn, np.zeros(5, np.float32)).program.census

    unrolled = census(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.outer(x, x).sum(0), x))
    assert unrolled.width == 25 and 3000 <= unrolled.operations < 6000
    assert census(lambda x: jax.lax.while_loop(lambda x: x[0] < 1, jnp.exp, x)).operations == np.inf
