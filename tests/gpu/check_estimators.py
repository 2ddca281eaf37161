"""What an H100 would have to do for each estimator: its waits, launches and memory, and any sums in no set order."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxmc
from jaxmc import diagnostics
from jaxmc import distributions as dist
from tests.gpu.h100 import compile_for_h100
from tests.helpers import key, normal

MB = 10**6
BOX = -jnp.ones(3), 1.0


def proposal():
    return dist.Normal(jnp.zeros(3), 1.2)


def bell(x):
    return jnp.exp(normal(x))


def read(estimate):
    return estimate.value, estimate.stderr, estimate.reliable


def slope(key):
    x = jax.random.normal(key, (10**6, 10))
    return read(jaxmc.gradient(lambda t: jaxmc.average(jnp.square, lambda x: t * normal(x), x))(1.0))


def importance(key):
    result = jaxmc.importance_sample(key, normal, proposal(), 10**7)
    return read(result.expectation(smooth=True)), read(result.log_normalizer), result.resample(key, 1000)


def mixing(key):
    draws = jax.random.normal(key, (1024, 100, 1000))
    return diagnostics.ess_tail(draws), diagnostics.mcse(draws), diagnostics.nested_rhat(draws, 64)


def unordered_sums(program):
    """Scatters that add floats at places which may repeat."""
    lines = re.findall(r"(?m)^.* = [fc]\d+\[.* scatter\(.*scatter-add.*$", program.text)
    return [line for line in lines if "unique_indices=true" not in line]


# Each with the most waits, launches and memory. A loop whose length is data counts as one turn.
ESTIMATORS = {
    "volume": (lambda k: read(jaxmc.volume(k, lambda x: x @ x < 1, *BOX, 10**9)), 0, 4000, 200 * MB),
    "sobol": (lambda k: read(jaxmc.integrate(k, bell, *BOX, 10**9, method="sobol")), 0, 5000, 200 * MB),
    # 256 blocks of 4 million points, each with some choices among the maps
    "vegas": (lambda k: read(jaxmc.integrate(k, bell, *BOX, 10**9)), 2500, 18_000, 400 * MB),
    "importance": (importance, 0, 600, 1000 * MB),
    "average": (slope, 0, 100, 200 * MB),
    "diagnostics": (mixing, 0, 600, 1500 * MB),
    # most of its memory is for the 16 modes that there is room for, which are evaluated at once
    "smc": (lambda k: read(jaxmc.smc(k, normal, proposal(), num_particles=2**20).log_normalizer), 60, 2500, 900 * MB),
    "fit_proposal": (lambda k: jaxmc.fit_proposal(k, normal, jnp.zeros(3)).base, 2000, 30_000, 10 * MB),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_waits_launches_and_memory(name):
    estimator, waits, launches, memory = ESTIMATORS[name]
    program = compile_for_h100(estimator, key())
    assert program.root.waits <= waits and program.root.launches <= launches and program.memory <= memory
    assert not unordered_sums(program)


def test_a_sum_in_no_set_order_would_be_seen():
    group = jnp.arange(1000) % 7
    assert unordered_sums(compile_for_h100(jax.grad(lambda a: normal(a[group])), jnp.zeros(7)))


@pytest.mark.parametrize(("count", "batch"), [(1000, 2**18), (10**7, 2**23)])
def test_rejection_waits_once_for_a_large_batch(count, batch):
    program = compile_for_h100(lambda k: jaxmc.rejection_sample(k, normal, proposal(), count).draws, key())
    assert program.root.waits == 1 and f"[{batch}]" in program.text
    assert program.memory < 2 * 12 * count + 50 * batch


def test_coupled_chains_wait_once_in_many_steps():
    kernel = jaxmc.random_walk(1.0)
    program = compile_for_h100(lambda k: jaxmc.couple(k, normal, jnp.ones(3), kernel, num_pairs=2**18), key())
    (steps,) = (loop for loop in program.root.walk() if loop.turns == 16)
    assert steps.waits == 0 and steps.launches <= 16 * 30 and program.memory < 200 * MB
    assert not unordered_sums(program)
