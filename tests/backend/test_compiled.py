import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc._backend import compiled
from jaxmc._backend.jaxprs import primitives
from jaxmc._backend.switch import plain
from jaxmc.core.traced import trace
from tests.helpers import key, normal, short


def options_used(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "_jitted", lambda fn, key, options, *_: dict(options))
        return compiled.compiled(quick=True, one_core=True)(np.sin).jitted(1.0)


def test_cpu_options_reach_neither_another_backend_nor_the_plain_path(monkeypatch):
    assert options_used(monkeypatch).keys() > compiled.FAST_CODE.keys() | compiled.QUICK_COMPILATION.keys()
    with plain():
        assert not options_used(monkeypatch)
    monkeypatch.setattr(compiled, "platform", lambda tree: "gpu")
    assert not options_used(monkeypatch)


def test_options_that_xla_rejects_are_left_out(monkeypatch):
    monkeypatch.setattr(compiled, "FAST_CODE", {"xla_cpu_no_such_option": 1})
    assert compiled.compiled()(jnp.negative)(1.0) == -1


def test_the_plain_path_has_none_of_the_tricks():
    x = np.ones((1, 2**13), np.float32)
    f = jax.jit(trace(lambda x: jnp.logaddexp(x, 0.0) ** 2, x[:, 0]).over_chains)
    assert "platform_index" in primitives(f.trace(x).jaxpr.jaxpr)
    with plain():
        assert "platform_index" not in primitives(f.trace(x).jaxpr.jaxpr)
        assert not jaxmc.mcmc.execution.Execution.of(jaxmc.hmc(), (), None).threads


def test_each_stage_is_compiled_once_and_a_second_call_compiles_nothing(compilations):
    def sample():
        compilations.clear()
        jaxmc.sample(key(), lambda x: normal(x - 0.123), jnp.zeros(2), num_chains=256)
        return collections.Counter(compilations)

    first = sample()
    assert [first[f"jit({stage})"] for stage in ("_start", "tune", "clone", "_on_leaves", "_check_last_draw")] == [
        1
    ] * 5
    assert not sample()


def test_only_a_bounded_cache_keeps_a_targets_programs():
    def left_after(centre):
        short(key(), lambda x: normal(x - centre), 0.0, jaxmc.random_walk(), num_chains=128)
        assert compiled._jitted.cache_info().maxsize
        compiled._jitted.cache_clear()
        for _ in range(3):  # each of JAX's weak caches lets go of the next one's key
            gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert left_after(0.41) >= left_after(0.42)


def test_a_run_can_be_stepped_through_without_jit():
    with jax.disable_jit():
        run = short(key(), normal, 0.0, jaxmc.random_walk(), num_chains=2, num_draws=2)
    assert np.isfinite(run.draws).all() and run.draws.shape == (2, 2)
