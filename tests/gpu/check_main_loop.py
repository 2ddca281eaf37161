"""The loops of `sample`, compiled for an H100."""

import jax.numpy as jnp
import pytest

import jaxmc
from benchmarks import hierarchies
from tests.gpu.h100 import compile_for_h100, direct_calls
from tests.helpers import assert_covers, key, normal, quietly
from tests.kernels.zoo import ZOO

PLAIN_LOOP = 10  # the launches of a step of `vmap` in a `scan`
STATES = 30  # besides the draws. The monitor is 9, and the checks on it make as many again.


def traced(*call, **options):
    def sample(key):
        run = jaxmc.sample(key, *call, **options)
        return run.draws, run.converged  # or XLA would drop the monitor

    return compile_for_h100(sample, key())


def direct(*call, **options):
    """The run, and the last call of each of its programs."""
    with direct_calls() as calls:
        run = quietly(jaxmc.sample, key(), *call, **options)
    return run, {call.name: call for call in calls}


@pytest.mark.parametrize(("chains", "draws"), [(4, 1000), (256, 100), (1024, 100), (65536, 1000), (10**6, 100)])
def test_a_random_walk_under_jit(chains, draws):
    program = traced(normal, jnp.zeros(10), jaxmc.random_walk(), num_chains=chains, num_draws=draws)
    (loop,), state = program.root.loops("draws"), 40 * chains
    print(f"{loop.launches / draws:.1f} launches a step, memory {program.memory / state / draws:.2f} of the draws")
    assert loop.waits == 0 and loop.launches <= PLAIN_LOOP * draws
    assert f"[{draws},10,{chains}]{{1,0,2}}" not in program.text  # a buffer whose writes would be scattered
    assert program.memory <= (2 * draws + STATES) * state + 2**20


@pytest.mark.parametrize(("chains", "draws", "thin"), [(1024, 100, 1), (4096, 1000, 1), (4096, 50, 7)])
def test_a_random_walk_called_directly(chains, draws, thin):
    run, calls = direct(normal, jnp.zeros(10), jaxmc.random_walk(), num_chains=chains, num_draws=draws, thin=thin)
    chunk, burn_in, copy = (calls[name].compile() for name in ("advance_by", "discard", "_by_chain"))
    size, state = run.draws.nbytes, 40 * chains
    print(f"{chunk.root.launches / draws / thin:.1f} launches a step")
    assert chunk.root.waits == 0 and chunk.root.launches <= PLAIN_LOOP * draws * thin
    assert chunk.donated >= size and chunk.memory <= size + STATES * state and copy.memory <= 2 * size + state
    assert burn_in.root.waits == 3  # for an observation, a batch of steps, and a step that is left over
    assert_covers(run.expectation(normal), -5)


def test_moments_take_no_memory_for_the_draws():
    def sample(key):
        options = {"num_chains": 10**5, "num_draws": 10**4, "record": jaxmc.moments()}
        return jaxmc.sample(key, normal, jnp.zeros(10), jaxmc.random_walk(), **options).moments

    program = compile_for_h100(sample, key())
    assert [loop.waits for loop in program.root.loops("draws")] == [0] and program.memory < 2 * STATES * 40 * 10**5


@pytest.mark.parametrize(("kernel", "waits"), [("random_walk", [0, 0, 0]), ("hmc", [1, 1, 1, 1])])
def test_what_the_warm_up_found_is_tested_outside_the_draws(kernel, waits):
    model = hierarchies.schools().posterior
    program = traced(model.logdensity, model.init, getattr(jaxmc, kernel)(), constraints=model.constraints)
    each = [loop.waits / 99 for loop in program.root.loops("draws") if loop.turns == 33]  # observations of 3 draws
    assert each[: len(waits)] == waits and len(each) == len(waits) + (kernel == "hmc")  # a hierarchy with modes is last


# The loops of a step that its algorithm needs: one for the leapfrog steps, or for the tries at a slice.
WAITS = dict.fromkeys(
    ["hmc", "nuts", "jumping", "slice_sampler", "elliptical_slice", "random scan of hmc and metropolis_hastings"], 1
)


@pytest.mark.parametrize("name", ZOO)
def test_every_kernel_compiles_waits_only_where_it_must_and_is_right(name):
    kernel, problem = ZOO[name]
    run, calls = direct(problem.logdensity, problem.far, kernel, constraints=problem.constraints, num_draws=96)
    programs = {stage: call.compile() for stage, call in calls.items()}
    steps = int(calls["advance_by"].args[6])
    print(f"{programs['advance_by'].root.launches / steps:.1f} launches a step")
    assert programs["advance_by"].root.waits <= WAITS.get(name, 0) * steps
    assert run.converged
    assert_covers(run.expectation(problem.statistic), problem.truth)
