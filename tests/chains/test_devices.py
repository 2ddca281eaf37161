import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from examples import pump_failures
from tests.helpers import finish, key, normal, spawn


@pytest.mark.core
def test_four_devices():
    assert "passed" in finish(spawn("chains/on_devices.py"))


def test_two_processes_over_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [spawn("chains/on_devices.py", port, rank, tmp_path / "run") for rank in (0, 1)]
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
    monkeypatch.setattr("jaxmc.chains.driver.platform", lambda tree: "gpu")  # so that draws are stored as on a GPU
    exported = jax.export.export(jax.jit(lambda key: CALLS[name](key).draws), platforms=["cuda"])(key())
    text = exported.mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert "callback" not in " ".join(re.findall(r"custom_call @(\S+)", text))
    assert "inlineable" not in text  # which keeps two loops apart on a CPU
    assert (products or name == "gibbs") and all("HIGHEST" in line for line in products)


def test_cpu_options_never_reach_another_backend(monkeypatch):
    from jaxmc.core import compiled

    seen = []
    monkeypatch.setattr(compiled, "_jitted", lambda fn, structure, options, *_: seen.append(options) or fn)
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(compiled, "platform", lambda tree, platform=platform: platform)
        compiled.compiled()(np.sin)(1.0)
    assert seen[0] and not seen[1]
