import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from jaxmc._backend.jaxprs import primitives
from tests.helpers import finish, key, normal, short, spawn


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


@pytest.mark.parametrize("name", CALLS)
def test_lowered_for_cuda_there_is_no_callback_and_products_are_at_full_precision(name, monkeypatch):
    monkeypatch.setattr("jaxmc.mcmc.execution.platform", lambda tree: "gpu")  # so that draws are stored as on a GPU
    monkeypatch.setattr("jaxmc.mcmc.sample.check_memory", lambda *_: None)
    exported = jax.export.export(jax.jit(lambda key: CALLS[name](key).draws), platforms=["cuda"])(key())
    text = exported.mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert "callback" not in " ".join(re.findall(r"custom_call @(\S+)", text))
    assert "inlineable" not in text  # which keeps two loops apart on a CPU
    assert (products or name == "gibbs") and all("HIGHEST" in line for line in products)


def test_on_an_accelerator_the_loops_of_the_draws_have_known_lengths_and_give_the_same_run(monkeypatch):
    def sample(key):  # 23 observations of 2 draws, and one draw over
        run = short(key, normal, jnp.zeros(2), jaxmc.random_walk(), num_chains=2048, num_draws=47, thin=3)
        return run.draws, run.chain_rates, run.findings["chains"].value

    on_cpu = jax.jit(lambda key: sample(key))(key())
    monkeypatch.setattr("jaxmc.mcmc.execution.platform", lambda tree: "gpu")
    monkeypatch.setattr("jaxmc.mcmc.sample.check_memory", lambda *_: None)
    monkeypatch.setattr("jaxmc.mcmc.verdict.excuse_short_chains", lambda *_: {})  # whose loop comes after the draws
    assert "while" not in primitives(jax.make_jaxpr(sample)(key()).jaxpr)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), jax.jit(sample)(key()), on_cpu)
