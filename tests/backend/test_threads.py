"""However the chains are shared out among threads, a run is the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from jaxmc._backend.switch import plain
from jaxmc._backend.thread_pool import ThreadPool
from jaxmc.extend import Info, Kernel, pytree
from jaxmc.mcmc import blocks, draw_buffer
from tests.helpers import key, normal, quietly, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")

STARTS = np.random.default_rng(0).normal(size=(416, 3)).astype(np.float32)
CALLS = {
    "a short last block": (normal, jaxmc.per_chain(STARTS[:333]), jaxmc.random_walk(), {"thin": 3}),
    "hmc's shared jitter": (normal, jaxmc.per_chain(STARTS), jaxmc.hmc(), {"record": jaxmc.moments()}),
    "whole ensembles": (normal, jaxmc.per_chain(STARTS), jaxmc.ensemble(), {}),
    "gibbs": (None, pump_failures.init, pump_failures.kernel, {"num_chains": 200}),
}


@pytest.fixture
def threads(monkeypatch):
    """The number of threads behind each chunk that a pool ran."""
    seen, run = [], ThreadPool.map
    monkeypatch.setattr(ThreadPool, "map", lambda pool, *args: seen.append(pool.blocks.threads) or run(pool, *args))
    return seen


@pytest.mark.as_users
@pytest.mark.parametrize("name", CALLS)
def test_blocks_give_every_value_that_the_plain_path_gives(name, threads, monkeypatch):
    """Rounding could turn a decision about once in 10^6, and the key is one under which it does not."""
    *call, options = CALLS[name]

    def outcome():
        run = quietly(jaxmc.sample, key(), *call, num_warmup=0, num_draws=25, **options)
        kept = run.moments.mean.replicates if run.job.streaming else run.draws
        return jax.tree.leaves((kept, run.last_position, run.chain_rates, run.findings["chains"].value))

    monkeypatch.setattr(blocks, "count_cores", lambda: 3)
    monkeypatch.setattr(blocks, "buffer_shape", lambda job, chains, num_draws: (7, chains + 3))
    with plain():
        expected = outcome()
    assert not threads
    for a, b in zip(outcome(), expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-3, 1e-3)
    assert set(threads) == {3}


@pytree
class Printing(Kernel):
    separable = True

    def advance(self, noise, target, x):
        jax.debug.callback(lambda _: None, x)
        return x, Info.certain(noise.num_chains, {})


def test_an_unknown_operation_in_the_kernel_itself_keeps_it_off_the_threads(threads):
    short(key(), normal, 0.0, Printing(), num_chains=256)
    assert not threads


@pytree
class Rotate(Kernel):
    """It reads across chains, and keeps keys in its state."""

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

    monkeypatch.setattr(draw_buffer.HostDraws, "put", full)
    with pytest.raises(MemoryError):
        short(key(), normal, jaxmc.per_chain(STARTS[:333]), jaxmc.random_walk(), num_chains=333)
