"""The waits and launches in one step of the gradient and slice kernels, compiled for an H100."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from jaxmc.extend import Metric
from tests.gpu.h100 import compile_for_h100
from tests.gpu.one_step import one_step

SIZE, CHAINS = 10, 4096


def target(x):
    return -jnp.sum(jnp.cosh(x / np.linspace(1, 5, len(x), dtype=np.float32)))


def compiled(kernel, dense=False, size=SIZE):
    advance, kernel, *rest = one_step(kernel, target, size, CHAINS)
    kernel = dataclasses.replace(kernel, metric=Metric(jnp.eye(size))) if dense else kernel
    program = compile_for_h100(advance, kernel, *rest)
    print(
        f"{program.root.launches} launches, with {[len(x.inside) for x in program.root.inside if x.inside]} in a turn"
    )
    return program


def only_loop(program):
    (loop,) = (operation for operation in program.root.inside if operation.inside)
    return loop


@pytest.mark.parametrize(("dense", "launches"), [(False, 6), (True, 12)])
def test_mala_never_waits(dense, launches):
    program = compiled(jaxmc.mala(), dense)
    assert program.root.waits == 0
    assert program.root.launches <= launches, program.root


@pytest.mark.parametrize(("dense", "launches"), [(False, 4), (True, 8)])
def test_hmc_with_a_given_number_of_steps_never_waits(dense, launches):
    program = compiled(jaxmc.hmc(num_steps=7), dense)
    assert program.root.waits == 0
    assert only_loop(program).turns == 7
    assert only_loop(program).launches <= 7 * launches, program.root


@pytest.mark.parametrize(
    ("kernel", "dense", "launches"),
    [(jaxmc.hmc(), False, 5), (jaxmc.hmc(), True, 9), (jaxmc.nuts(), False, 26), (jaxmc.nuts(), True, 32)],
    ids=["hmc", "dense hmc", "nuts", "dense nuts"],
)
def test_a_trajectory_waits_once_for_each_leapfrog_step(kernel, dense, launches):
    program = compiled(kernel, dense)
    assert program.root.waits == 1
    assert only_loop(program).launches <= launches, program.root


def test_nuts_holds_one_copy_of_its_marks():
    """They are 30 arrays like the position, and the rest of a tree is about 20."""
    program = compiled(jaxmc.nuts(), size=100)
    assert program.root.waits == 1
    assert program.memory < 70 * (100 * CHAINS * 4)


@pytest.mark.parametrize(
    "kernel", [jaxmc.slice_sampler(), jaxmc.elliptical_slice(dist.Normal(np.zeros(SIZE, np.float32), 5.0))]
)
def test_a_slice_sampler_waits_once_for_each_try(kernel):
    program = compiled(kernel)
    assert program.root.waits == 1
    assert only_loop(program).launches <= 12, program.root
