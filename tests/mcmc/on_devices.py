"""Sharded runs: on four devices of one process, or with arguments as one of two processes with two each."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc.checkpoint import archive
from jaxmc.core.devices import to_host
from jaxmc.mcmc import progress
from tests.helpers import assert_covers, assert_same, key, normal, quietly, short


def results_follow_the_inputs(device):
    def target(p, mean):
        return normal(p["x"] - mean) + normal(p["y"])

    def there(x):
        return jax.device_put(x, device)

    zeros, exact = np.zeros(2, np.float32), jaxmc.conditional(lambda p, _: jaxmc.distributions.Normal())
    kernel = jaxmc.gibbs({"x": jaxmc.random_walk(), "y": exact})
    for x, mean, chains in ((there(zeros), zeros, 256), (zeros, there(zeros), 256), (there(zeros), zeros, 8)):
        run = short(key(), target, {"x": x, "y": 0.0}, kernel, args=(mean,), num_chains=chains, num_warmup=30)
        for each in (run, quietly(jaxmc.resume, run, 12)):
            results = each.draws, each.last_position, each.converged, each.expectation().value
            assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results)) and each.summary().names


def one_process():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    data = np.linspace(-1, 1, 5000, dtype=np.float32)

    def fixed(**options):  # wide enough to be tiled
        return short(
            key(), lambda x: normal(x[0] - data) / 5000 + normal(x[1:]), jnp.zeros(7), jaxmc.hmc(0.5, 2), **options
        )

    np.testing.assert_allclose(fixed(devices=mesh, num_chains=1001).draws, fixed(num_chains=1001).draws, atol=1e-3)
    # With 125 on each device, some chains that share a counter of the generator are on different ones.
    runs = (jax.jit(lambda n=n: fixed(devices=mesh, num_chains=n).draws) for n in (500, 1024))
    text = "\n".join(run.lower().compile().as_text() for run in runs)
    moved = [line for line in text.splitlines() if re.search(r" (all-gather|all-to-all|collective-permute)\S*\(", line)]
    assert not [line for line in moved if "advance" in line], moved

    spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    for place in (spread, jax.devices()[2], jax.devices()[1]):  # the data, and not the chains
        args = (jax.device_put(data, place),)
        run = short(key(), lambda x, y: normal(x - y) / 5000, 0.0, jaxmc.random_walk(), args=args, num_chains=512)
        assert abs(run.last_position.std() - 1) < 0.15
    hop = jaxmc.metropolis(lambda key, x: 5 - x)  # which holds no array, so that only the start has a device
    run = short(key(), lambda x: 0.0, jax.device_put(jnp.zeros(()), jax.devices()[3]), hop, num_draws=5)
    np.testing.assert_array_equal(run.last_position, 5)
    results_follow_the_inputs(jax.devices()[2])

    run = jaxmc.sample(key(), normal, jnp.zeros(2), devices=jax.devices())
    for result in (run, jaxmc.resume(run, 100)):
        assert result.converged and result.draws.sharding.shard_shape(result.draws.shape) == (256, 100, 2)
    assert_covers(run.expectation(jnp.square), np.ones(2), 0.02)


def two_processes(port, rank, path):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        int(rank),
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )

    def sample(**options):
        return jaxmc.sample(
            key(), normal, jnp.zeros(2), jaxmc.random_walk(), devices=jax.devices(), num_chains=256, **options
        )

    whole = sample()
    assert whole.converged and not whole.draws.is_fully_addressable
    assert_covers(whole.expectation(jnp.square), np.ones(2), 0.05)
    assert abs(whole.summary()["x[0]"]["sd"] - 1) < 0.1

    progress._CHUNK, progress._SAVE_EVERY, progress._SAVE_SHARE, save = 0, 0, np.inf, progress.Pacer.save

    def interrupted(self, *args):
        save(self, *args)
        if self._stage == "sampling":
            raise KeyboardInterrupt

    progress.Pacer.save = interrupted
    try:
        sample(checkpoint=path)
    except KeyboardInterrupt:
        assert "clock" in archive.Archive(path).names()
    progress._CHUNK, progress.Pacer.save = 1, save
    assert_same(to_host(sample(checkpoint=path).draws), to_host(whole.draws))


two_processes(*sys.argv[1:]) if sys.argv[1:] else one_process()
print("passed")
