"""The memory that an H100 would need for gradients of long loops, and for reading a run's draws."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from jaxmc._backend.switch import as_on_gpu
from jaxmc.averages import Draws, unweighted_advice
from jaxmc.core import tiles
from jaxmc.core.groups import Groups
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.diagnostics import mixing
from jaxmc.mcmc.job import Plan
from jaxmc.mcmc.summary import _Row
from tests.gpu import h100
from tests.gpu.check_sweeps import own_loop
from tests.gpu.h100 import compile_for_h100
from tests.helpers import cases, key, normal

GB = 10**9


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def recurrence(x, gain=1.0, width=500, length=5000):
    """Reverse mode keeps 20 MB for each point."""
    step = lambda h, _: (jnp.tanh(gain * x[0] * h + x[1]), None)  # noqa: E731
    return normal(jax.lax.scan(step, jnp.linspace(0, 1, width), length=length)[0]) + normal(x)


def slope_of_mean(logdensity, parameter, pack):
    """As `run.expectation` finds it, from `(chain, draw, entry)` draws."""

    def mean(parameter):
        model = Model.of(logdensity, make_space(jnp.zeros(pack.shape[-1]), None), (parameter,))
        draws = Draws((pack,), None, model, np.False_, model.space.layout, Groups(len(pack), 64), 1)
        return draws.expectation(None, True, unweighted_advice("")).value.sum()

    return jax.value_and_grad(mean)(parameter)


def test_hmc_on_a_long_scan():
    program = compile_for_h100(lambda k: jaxmc.sample(k, recurrence, jnp.zeros(2), num_chains=4096).draws, key())
    assert 2 * GB < program.memory < 20 * GB  # tiles that are needlessly small would be slow


@pytest.mark.exhaustive
def test_each_program_of_a_direct_call_on_a_long_scan():
    """A short scan is run, since the CPU has to do that, and its programs are compiled with the long one instead."""
    with as_on_gpu():
        long = Model.of(recurrence, make_space(jnp.zeros(2), None), ())

    def is_model(node):
        return isinstance(node, Model)

    def lengthened(jitted, args, static, original=h100._compile):
        if not any(map(is_model, jax.tree.leaves(args, is_model))):
            return None
        return original(jitted, jax.tree.map(lambda x: long if is_model(x) else x, args, is_leaf=is_model), static)

    with mock.patch.object(h100, "_compile", lengthened), h100.direct_calls() as calls:
        jaxmc.sample(key(), lambda x: recurrence(x, width=4, length=2), jnp.zeros(2), num_chains=4096)
    programs = {name: call.compile() for name, call in {call.name: call for call in calls}.items()}
    memory = {name: program.memory for name, program in programs.items() if program}
    assert 2 * GB < max(memory.values()) < 20 * GB, memory


ON_A_SMALL_CARD = {
    "smc": lambda k: jaxmc.smc(k, recurrence, dist.Normal(jnp.zeros(2))).draws,
    "expectation": lambda k: slope_of_mean(recurrence, 1.0, jax.random.normal(k, (4096, 100, 2))),
    "integrate": lambda k: jax.grad(
        lambda gain: jaxmc.integrate(k, recurrence, jnp.zeros(2), 1.0, 10**6, method="sobol", args=(gain,)).value
    )(1.0),
}


@pytest.mark.parametrize("name", cases(ON_A_SMALL_CARD, ["smc"]))
def test_gradients_of_a_long_scan_fit_a_small_card(name):
    with mock.patch.object(tiles, "ASSUMED_MEMORY", 6 * GB):
        assert compile_for_h100(ON_A_SMALL_CARD[name], key()).memory < 3 * GB


@pytest.mark.parametrize("shape", [(2**20, 100, 10), (1024, 1000, 1000)])
def test_an_expectation_and_its_derivative_need_at_most_one_more_copy_of_the_draws(shape):
    program = compile_for_h100(
        lambda t, pack: slope_of_mean(lambda x, t: t * normal(x), t, pack), floats(), floats(*shape)
    )
    assert program.memory < 2.25 * 4 * np.prod(shape)
    assert program.root.waits == 0 and program.root.launches < 5000


@pytest.mark.parametrize("shape", [(2**20, 130, 10), (1024, 100, 10_000), (4, 100_000, 1000)])
def test_a_summary_needs_room_for_one_batch_of_entries(shape):
    chains, draws, _ = shape
    plan = Plan(chains, chains, 64, 64 * (chains > 4), 1, False, (), (), None)
    with jax.enable_x64(True):
        program = compile_for_h100(lambda pack: mixing.each_series(_Row(plan), pack), floats(*shape))
    batch = max(chains * draws, tiles.Room.on("gpu", None).enough)
    assert program.memory - 4 * np.prod(shape) < mixing._WORKSPACE * batch
    assert program.root.waits == 0 and program.root.launches < 10_000
    assert not re.search("scatter-add", program.text)


def subject(value):
    return recurrence(jnp.stack([value, value]), width=50, length=2000)


NESTED = {
    "rungs": (recurrence, np.zeros(2), jaxmc.parallel_tempering(jaxmc.mala(0.1), betas=np.linspace(1, 0.1, 16))),
    "entries": (
        lambda x: jax.vmap(subject)(x).sum(),
        np.zeros(64),
        jaxmc.chromatic(jaxmc.mala(0.1), np.zeros(64, int), local=lambda x, i, value: subject(value)),
    ),
}


@pytest.mark.parametrize("name", NESTED)
def test_what_is_moved_at_once_shares_the_room_for_tapes(name):
    assert own_loop(*NESTED[name])[0].memory < 20 * GB
