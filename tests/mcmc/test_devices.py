import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from jaxmc._backend.switch import as_on_gpu
from tests.helpers import cases, finish, key, normal, spawn


def test_four_devices():
    assert "passed" in finish(spawn("mcmc/on_devices.py"))


def test_two_processes_over_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [spawn("mcmc/on_devices.py", port, rank, tmp_path / "run") for rank in (0, 1)]
    try:
        assert all("passed" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()


DATA = np.ones((50, 3), np.float32)
CALLS = {
    name: lambda key, name=name: jaxmc.sample(key, lambda x: normal(DATA @ x), jnp.zeros(3), getattr(jaxmc, name)())
    for name in ("random_walk", "hmc", "nuts")
} | {"gibbs": lambda key: jaxmc.sample(key, pump_failures.logdensity, pump_failures.init, pump_failures.kernel)}


@pytest.mark.parametrize("name", cases(CALLS, exhaustive=["hmc"]))
def test_lowered_for_cuda_there_is_no_callback_and_products_are_at_full_precision(name):
    with as_on_gpu():
        exported = jax.export.export(jax.jit(lambda key: CALLS[name](key).draws), platforms=["cuda"])(key())
    text = exported.mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert "callback" not in " ".join(re.findall(r"custom_call @(\S+)", text))
    assert "inlineable" not in text  # which keeps two loops apart on a CPU
    assert (products or name == "gibbs") and all("HIGHEST" in line for line in products)
