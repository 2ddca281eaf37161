"""The waits, launches and factorisations in a step of tuning, compiled for an H100."""

import re

import jax.numpy as jnp
import pytest

import jaxmc
from tests.gpu.h100 import compile_for_h100
from tests.helpers import key

FACTORISATION = re.compile("cholesky|eigh|triangular_solve")


def target(x):
    return -jnp.sum(jnp.cosh(x))


def tuning(kernel, size):
    def run(key):
        return jaxmc.sample(key, target, jnp.zeros(size), kernel, standardize=False).kernel  # so no draws are compiled

    program = compile_for_h100(run, key())
    (loop,) = program.root.loops("tuning")
    return loop, program.memory


def factorises(operation):
    return any(FACTORISATION.search(part.scope) for part in operation.walk())


@pytest.mark.usefixtures("no_search_for_modes")
@pytest.mark.parametrize(
    ("kernel", "size", "waits", "launches"),
    [
        (jaxmc.random_walk(), 10, 3, 30),
        (jaxmc.hmc(), 10, 4, 50),
        (jaxmc.parallel_tempering(jaxmc.random_walk()), 4, 3, 50),
    ],
    ids=["random_walk", "hmc", "tempering"],
)
def test_only_a_refit_factorises(kernel, size, waits, launches):
    """The waits are the loop's test, the end of a window, the refit, and a trajectory's own."""
    loop, memory = tuning(kernel, size)
    (refit,) = filter(factorises, loop.inside)
    assert refit.turns is None
    assert loop.waits <= waits, loop
    assert sum(not operation.inside for operation in loop.inside) <= launches, loop
    assert memory < 2**22


def test_a_diagonal_metric_is_refitted_without_a_wait():
    loop, _ = tuning(jaxmc.random_walk(), 100)
    assert not factorises(loop)
    assert loop.waits == 2, loop
