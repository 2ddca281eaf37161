"""Many chains in the user's own loop: stale caches, chains that fail, and retuning."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints, per_chain
from jaxmc import distributions as dist
from tests.helpers import assert_same, cases, key, normal, short

pytestmark = pytest.mark.usefixtures("unoptimised")
walk = jaxmc.random_walk()
STARTS = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)


def shifted(x, shift):
    return normal(x - shift)


def test_step_renews_a_cache_that_is_stale():
    state = walk.init(key(), shifted, per_chain(STARTS), args=(0.0,))

    def assert_as_if_fresh(logdensity, state, shift):
        fresh = walk.init(key(), logdensity, per_chain(state.position), args=(shift,))
        assert_same(*(walk.step(key(1), logdensity, x, args=(shift,)) for x in (state, fresh)))

    assert_as_if_fresh(shifted, state, 5.0)
    assert_as_if_fresh(shifted, dataclasses.replace(state, position=STARTS + 3), 0.0)
    assert_as_if_fresh(lambda x, shift: shifted(x, shift) - 100, state, 0.0)
    # It is not renewed otherwise, so one that is forged still counts.
    forged = dataclasses.replace(state.cache, logdensity=state.cache.logdensity + 1000)
    forged = dataclasses.replace(state, position=None, cache=forged)
    assert not walk.step(key(), shifted, forged, args=(0.0,))[1].accepted.any()


@pytest.mark.exhaustive
def test_kernels_with_unlike_caches_can_take_turns():
    state = walk.init(key(), normal, per_chain(np.zeros((4000, 2))))
    for i, kernel in enumerate([jaxmc.mala(), jaxmc.coordinatewise(walk), walk]):
        state = kernel.step(key(i), normal, state, num_steps=20)[0]
        np.testing.assert_allclose(state.position.var(), 1, atol=0.07)


def test_info_over_steps_has_the_mean_acceptance_and_any_event():
    hop = jaxmc.metropolis(lambda key, k: k + 1)
    state = hop.init(key(), stairs := lambda k: jnp.where(k <= 4, 0.0, jnp.nan), per_chain(np.array([0, 1, 3])))
    state, info = hop.step(key(), stairs, state, num_steps=4)
    assert state.position.tolist() == [4, 4, 4] and info.events["nan"].tolist() == [False, True, True]
    assert info.accepted.tolist() == info.acceptance_probability.tolist() == [1, 0.75, 0.25]


def test_a_chain_with_no_valid_draw_stays_void_until_it_is_moved():
    kernel = jaxmc.conditional(lambda k: dist.Poisson(jnp.where(k == 99, -1.0, 2.0)))
    state = kernel.init(key(), None, per_chain(np.arange(80, 100)))
    for i in range(2):
        state, info = kernel.step(key(i), None, state)
        assert state.valid.tolist() == (~info.events["invalid"]).tolist() == [True] * 19 + [False]
    with pytest.warns(jaxmc.SamplingWarning, match="no valid draw"):
        position = state.position
    assert position[-1] == np.iinfo(np.int32).min and position[:-1].min() >= 0
    with pytest.raises(ValueError, match="Position 19"):
        jaxmc.average(None, None, position)
    with pytest.raises(ValueError, match="Chain 19 is not valid"):
        kernel.refresh(None, state)
    assert not dataclasses.replace(state, position=position).valid[-1]
    assert dataclasses.replace(state, position=np.arange(20)).valid.all()


def test_a_target_that_turns_nan_voids_its_chains():
    state = walk.init(key(), shifted, per_chain(STARTS), args=(0.0,))
    assert not walk.step(key(), shifted, state, args=(np.nan,))[0].valid.any()


def test_init_audits_a_conditional():
    def start(mean, position):
        return jaxmc.conditional(lambda x: dist.Normal(jnp.full(2, mean))).init(key(), normal, position)

    with pytest.raises(ValueError, match="does not match the joint"):
        start(1.0, per_chain(STARTS))
    # Chains share an audit under the inner vmap, and targets have their own under the outer.
    each = jax.vmap(jax.vmap(lambda mean, x: start(mean, x).position, (None, 0)), (0, None))
    right, wrong = jax.jit(each)(jnp.array([0.0, 1.0]), STARTS)
    assert np.all(right == STARTS) and np.isnan(wrong).all()


@pytest.mark.exhaustive
def test_init_audits_local_terms():
    kernel = jaxmc.coordinatewise(walk, local=lambda x, i, value: -(value**2))
    with pytest.raises(ValueError, match="local"):
        kernel.init(key(), normal, per_chain(STARTS))
    assert not jax.jit(lambda x: kernel.init(key(), normal, per_chain(x)).valid)(STARTS).any()


def test_misuse_is_named():
    state = walk.init(key(), shifted, per_chain(STARTS), args=(0.0,))
    info = walk.step(key(), shifted, state, args=(0.0,))[1]
    for call, message in [
        (lambda: walk.init(key(), normal, per_chain({"a": STARTS, "b": STARTS[1:]})), "one leading axis"),
        (lambda: walk.init(key(), normal, per_chain(STARTS), constraints=constraints.positive), "of chain 0"),
        (lambda: walk.init(0, normal, 0.0), "one JAX key"),
        (lambda: walk.step(jax.random.split(key()), normal, state), "one JAX key"),
        (lambda: walk.step(key(), normal, STARTS), "what kernel.init"),
        (lambda: walk.step(key(), normal, state, num_steps=0), "at least 1"),
        (lambda: dataclasses.replace(state, position=STARTS[:5]), "has shape"),
        (lambda: walk.retune((state, info)), "whole info"),
        (lambda: jaxmc.mixture([walk, walk]).retune(info), "another kernel"),
        (lambda: jaxmc.average(jnp.sum, normal, state), r"state\.position"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def retuned(kernel, logdensity, starts, calls=45):
    """The kernel after that many calls, as a carry of `scan`, and the last info."""

    def step(carry, key):
        kernel, state = carry
        state, info = kernel.step(key, logdensity, state, num_steps=3)
        return (kernel.retune(info), state), info

    state = kernel.init(key(), logdensity, per_chain(starts))
    (kernel, _), infos = jax.lax.scan(step, (kernel, state), jax.random.split(key(), calls))
    return kernel, jax.tree.map(lambda x: x[-5:].mean(0), infos)


TUNED = {
    "random_walk": (walk, 0.334),
    "mala": (jaxmc.mala(), 0.574),
    "mala with a step size": (jaxmc.mala(1, target_acceptance=0.9), 0.9),
    "hmc": (jaxmc.hmc(), 0.8),
    "nuts": (jaxmc.nuts(max_depth=4), 0.8),
    "slice_sampler": (jaxmc.slice_sampler(), 0.3),
    "coordinatewise": (jaxmc.coordinatewise(walk), 0.434),
    "chromatic": (jaxmc.chromatic(walk, [0, 1]), 0.434),
    "parallel_tempering": (jaxmc.parallel_tempering(walk, num_rungs=4), 0.334),
}


@pytest.mark.parametrize("name", cases(TUNED, set(TUNED) - {"mala"}))
def test_retune_reaches_the_goal_from_a_thousand_times_off(name):
    kernel, goal = TUNED[name]

    def acceptance(scale):
        return retuned(kernel, lambda x: normal(x / scale), STARTS * scale)[1].acceptance_probability.mean()

    np.testing.assert_allclose(jax.jit(jax.vmap(acceptance))(jnp.array([1e-3, 1e3])), goal, atol=0.06)


def test_retune_reaches_each_block_and_part():
    kernel = jaxmc.gibbs(
        {"a": jaxmc.coordinatewise(walk), "b": jaxmc.mixture([walk, jaxmc.metropolis(lambda _, b: -b)])}
    )
    starts = {"a": STARTS * 100, "b": STARTS[:, 0] / 100}
    a, b = retuned(kernel, lambda p: normal(p["a"] / 100) + normal(p["b"] * 100), starts)[1].parts
    np.testing.assert_allclose([a.accepted.mean(), b.parts[0].acceptance_probability.mean()], 0.434, atol=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["entries", "classes", "rungs"])
def test_a_kernel_from_a_run_is_retuned_copy_by_copy(name):
    scales = np.float32([0.03, 30])
    kernel, target = jaxmc.coordinatewise(walk), lambda x: normal(x / scales)
    if name == "classes":
        kernel = jaxmc.chromatic(walk, [0, 0], local=lambda x, i, value: normal(value / jnp.asarray(scales)[i]))
    if name == "rungs":
        kernel = jaxmc.parallel_tempering(kernel, num_rungs=3)
    kernel = retuned(short(key(), target, jnp.zeros(2), kernel).kernel, target, STARTS * scales)[0]
    steps = kernel.kernel.kernel.step_size[-1] if name == "rungs" else kernel.kernel.step_size
    np.testing.assert_allclose(steps / scales, 2.46, rtol=0.25)  # 2 / tan(0.434 pi / 2), on a normal


def test_retune_keeps_types_and_leaves_alone_what_has_no_step_size():
    exact = jaxmc.conditional(lambda x: dist.Normal(jnp.zeros(2)))
    assert exact.retune(exact.step(key(), None, exact.init(key(), None, per_chain(STARTS)))[1]) is exact
    info = walk.step(key(), shifted, walk.init(key(), shifted, per_chain(STARTS), (0.0,)), (0.0,))[1]
    assert_same(*(jax.tree.map(lambda x: str(jax.typeof(x)), x) for x in (walk, walk.retune(info))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_in_either_precision_with_strict_promotion(dtype):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        kernel, starts = jaxmc.hmc(), STARTS.astype(dtype)
        kernel = retuned(kernel, normal, starts)[0]
        state = kernel.step(key(), normal, kernel.init(key(), normal, per_chain(starts)), num_steps=2)[0]
        state = dataclasses.replace(state, position=state.position)
        slope = jax.grad(lambda mu: jaxmc.average(jnp.sum, shifted, state.position, args=(mu,)).value)(dtype(0))
        assert state.position.dtype == slope.dtype == dtype and abs(slope - 2) < 1.4
