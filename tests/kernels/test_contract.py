"""One contract over every kernel, and proof that it catches planted faults."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.core.tree import chains_last, take_chains
from jaxmc.extend import Info, Kernel, Setting, accept, pytree
from jaxmc.kernels.metropolis import MetropolisHastings
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.random.noise import Noise
from tests.helpers import assert_covers, assert_same, cases, key, quietly
from tests.kernels.zoo import CONTINUOUS, DISCRETE, ZOO, exact_a, scaling, spin

COUNT = 40_000


def summaries(positions):
    x = np.concatenate([np.reshape(leaf, (COUNT, -1)) for leaf in jax.tree.leaves(positions)], 1).astype(float)
    return np.column_stack([x, x[:, 0] * x[:, 1], x[:, 0] ** 2 * x[:, -1], x.sum(1)])


def invariance(kernel, problem):
    """The least p-value between fresh exact draws and exact draws that took four steps, and the share that moved."""
    rng = np.random.default_rng(0)
    starts = problem.exact(rng, COUNT)
    options = {"constraints": problem.constraints, "num_warmup": 0, "num_draws": 1, "thin": 4}
    run = quietly(jaxmc.sample, key(), problem.logdensity, jaxmc.per_chain(starts), kernel, **options)
    if isinstance(kernel, ParallelTempering):  # its law is a product over rungs, so the hot ones must settle first
        for _ in range(40):
            run = quietly(jaxmc.resume, run, 1)
        state = run.kernel.restart(run.job.model.target(), chains_last(starts), run.state)
        run = quietly(jaxmc.resume, dataclasses.replace(run, state=state), 1)
    moved, fresh = summaries(run.last_position), summaries(problem.exact(rng, COUNT))
    return stats.ks_2samp(moved, fresh, method="asymp").pvalue.min(), np.mean(np.any(moved != summaries(starts), 1))


@pytest.mark.parametrize("name", ZOO)
def test_leaves_the_target_invariant(name):
    p_value, moved = invariance(*ZOO[name])
    assert p_value > 1e-4 and moved > 0.3


@pytest.mark.parametrize("name", ZOO)
def test_converges_from_afar_keeps_dtypes_and_can_be_saved(name, no_search_for_modes):
    kernel, problem = ZOO[name]
    run = jaxmc.sample(key(), problem.logdensity, problem.far, kernel, constraints=problem.constraints)
    assert run.converged
    assert_covers(run.expectation(problem.statistic), problem.truth, 0.05)
    like = problem.exact(np.random.default_rng(0), 1)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), run.draws) == jax.tree.map(
        lambda x: ((1024, 100, *x.shape[1:]), x.dtype), like
    )
    restored = pickle.loads(pickle.dumps(run)).with_model(problem.logdensity, kernel=kernel)
    assert_same((restored.job, restored.kernel, restored.state), (run.job, run.kernel, run.state))


@pytest.mark.parametrize("name", ZOO)
def test_many_chains_in_a_users_scan(name, unoptimised):
    kernel, problem = ZOO[name]

    def step(carry, key):
        kernel, state = carry
        state, info = kernel.step(key, problem.logdensity, state, num_steps=2)
        return (kernel.retune(info), state), info.acceptance_probability

    @jax.jit
    def chains(kernel, starts):
        state = kernel.init(key(), problem.logdensity, jaxmc.per_chain(starts), constraints=problem.constraints)
        (_, state), chances = jax.lax.scan(step, (kernel, state), jax.random.split(key(), 3))
        return jax.vmap(problem.statistic)(state.position), chances

    starts = problem.exact(np.random.default_rng(0), 2048)
    values, chances = map(np.asarray, chains(kernel, starts))
    assert np.all(np.abs(values.mean(0) - problem.truth) < 4.5 * values.std(0) / 2048**0.5)
    assert np.any(np.abs(values - jax.vmap(problem.statistic)(starts)) > 1e-3, 1).mean() > 0.3
    assert chances.shape == (3, 2048) and 0.02 < chances.mean() <= 1


ALONE = [name for name in ZOO if name != "ensemble"]


@pytest.mark.parametrize("name", cases(ALONE, set(ALONE) - {"hmc"}))
def test_one_chain_in_a_users_scan_and_vmap(name, unoptimised):
    kernel, problem = ZOO[name]

    def chain(kernel, key, position):
        state = kernel.init(key, problem.logdensity, position, constraints=problem.constraints)
        state, infos = jax.lax.scan(lambda s, k: kernel.step(k, problem.logdensity, s), state, jax.random.split(key, 5))
        return problem.statistic(kernel.refresh(problem.logdensity, state).position), infos.acceptance_probability

    starts = problem.exact(np.random.default_rng(0), 2000)
    values, chances = map(
        np.asarray, jax.jit(jax.vmap(chain, (None, 0, 0)))(kernel, jax.random.split(key(), 2000), starts)
    )
    assert np.all(np.abs(values.mean(0) - problem.truth) < 4.5 * values.std(0) / 2000**0.5)
    assert chances.shape == (2000, 5) and 0.02 < chances.mean() <= 1


def test_refresh_renews_the_cache_and_a_population_kernel_says_so():
    kernel, shifted = jaxmc.hmc(), lambda x, shift: -((x - shift) ** 2)
    stale = kernel.init(key(), shifted, 1.0, args=(0.0,))
    assert_same(kernel.refresh(shifted, stale, args=(5.0,)), kernel.init(key(), shifted, 1.0, args=(5.0,)))
    with pytest.raises(ValueError, match="population"):
        jaxmc.ensemble().init(key(), shifted, 1.0, args=(0.0,))


@pytree
class NoHastings(MetropolisHastings):
    def propose(self, *inputs):
        return [(value, sound, 0) for value, sound, _ in super().propose(*inputs)]


@pytree
class NoJacobian(type(constraints.positive)):
    def constrain(self, free, shape):
        return jnp.exp(free), 0 * free


@pytree
class StaleCache(Kernel):
    """Redraws a, and then compares a proposal for b with the log-density from before that."""

    def advance(self, noise, target, p):
        stale = target.logdensity(p)
        p = p | {"a": noise["a"].normal((2,)) / jnp.sqrt(p["b"])}
        new = p | {"b": p["b"] + noise["b"].normal()}
        return accept(noise, p, new, target.logdensity(new), target.logdensity(new) - stale)


@pytree
class ReusedKey(Kernel):
    def advance(self, noise: Noise, target, p):
        return p | {"a": jnp.stack([noise.normal(), noise.normal()]) / jnp.sqrt(p["b"])}, Info.certain(
            noise.num_chains, {}
        )


FAULTS = {
    "no Hastings term": (jaxmc.gibbs({"a": exact_a, "b": NoHastings(scaling.law)}), CONTINUOUS),
    "no Jacobian": (jaxmc.random_walk(), dataclasses.replace(CONTINUOUS, constraints={"b": NoJacobian(0.0, None)})),
    "a stale cache": (StaleCache(), CONTINUOUS),
    "a reused key": (ReusedKey(), CONTINUOUS),
    "neighbours together": (jaxmc.chromatic(jaxmc.conditional(spin), [0, 0, 0, 0]), DISCRETE),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    monkeypatch.setattr("jaxmc.mcmc.sample.audit", lambda *_, **__: np.False_)
    assert invariance(*FAULTS[name])[0] < 1e-5


def test_gibbs_run_as_metropolis_hastings_always_accepts():
    kernel = jaxmc.metropolis_hastings(
        lambda p: dist.Normal(jnp.array([0.5 * p[1], p[1]]), jnp.array([0.75**0.5, 1e-30]))
    )
    target = lambda p: -(p[0] ** 2 - p[0] * p[1] + p[1] ** 2) / 1.5  # noqa: E731
    run = quietly(jaxmc.sample, key(), target, jnp.array([3.0, 1.0]), kernel, num_warmup=0)
    assert run.acceptance_rate > 0.9999


def test_an_unfinished_kernel_is_told_what_it_lacks():
    class Plain(Kernel):
        pass

    with pytest.raises(TypeError, match="decorator"):
        jaxmc.sample(key(), jnp.sin, 0.0, Plain())
    with pytest.raises(TypeError, match="method advance"):
        jaxmc.sample(key(), jnp.sin, 0.0, pytree(Plain)())


@pytest.mark.parametrize("name", ZOO)
def test_no_two_draws_in_a_step_share_their_noise(name, monkeypatch, unoptimised):
    """Keys are spent on counters at once, so `jax.debug_key_reuse` could never see this."""
    assert len(sources := sources_of_a_step(*ZOO[name], monkeypatch)) == len(set(sources)) > 0


def test_shared_noise_is_seen(monkeypatch):
    assert len(sources := sources_of_a_step(ReusedKey(), CONTINUOUS, monkeypatch)) == 2 and len(set(sources)) == 1


def sources_of_a_step(kernel, problem, monkeypatch):
    """The cipher's key for every draw that one step makes."""
    starts, sources, source = chains_last(problem.exact(np.random.default_rng(0), 8)), [], Noise._source.fget
    space = make_space(take_chains(starts, 0), problem.constraints)
    model = Model.of(problem.logdensity, space, ())
    kernel = kernel.bind(Setting.of(model, (), 8))

    def recorded(noise):
        found = source(noise)
        jax.debug.callback(lambda *words: sources.append(tuple(map(int, words))), found.k0, found.k1)
        return found

    def step(noise):
        return kernel.advance(noise, model.target(), kernel.start(model.target(), starts))

    monkeypatch.setattr(Noise, "_source", property(recorded))
    jax.block_until_ready(jax.jit(step)(Noise.of(jnp.array([1, 2], jnp.uint32), 8)))
    jax.effects_barrier()
    return sources
