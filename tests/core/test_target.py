import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import trace

pytestmark = pytest.mark.core
DATA = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def awkward(x):
    def step(carry, row):
        return jnp.tanh(carry + row @ x), carry

    path = jax.lax.scan(step, 0.0, DATA)[1]
    branch = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x[1])
    solved = jnp.linalg.solve(jnp.eye(3) * 3 + jnp.outer(x, x), DATA[0])
    mixed = jnp.logaddexp(DATA @ x, DATA[:, 0]) * jnp.where(path > 0, x[2], 2) + jnp.sort(x)[jnp.argmax(x)]
    return jnp.sum(mixed**2) + branch + solved.sum() + jax.nn.relu(x).max(), DATA.sum()


def test_keeping_chains_last_equals_vmap_in_values_and_gradients():
    x = np.random.default_rng(1).normal(size=(3, 5)).astype(np.float32)
    ours, theirs = trace(awkward, x[:, 0]).over_chains, jax.vmap(awkward, -1, -1)
    a, b = (jax.jit(lambda x, f=f: (f(x), jax.grad(lambda x: f(x)[0].sum())(x)))(x) for f in (ours, theirs))
    jax.tree.map(lambda p, q: np.testing.assert_allclose(p, q, rtol=1e-4, atol=1e-5), a, b)


@pytest.mark.parametrize(("chains", "size", "shards"), [(10, 4, 1), (16, 4, 1), (22, 4, 2)])
def test_tiles_change_nothing(chains, size, shards):
    x = np.arange(2.0 * chains).reshape(2, chains)
    np.testing.assert_array_equal(jax.jit(lambda x: Tiling(size, shards).map(lambda x: x * x[0], x))(x), x * x[0])


def test_traces_are_equal_exactly_when_they_compute_the_same():
    def program(c):
        return trace(lambda x: jnp.logaddexp(x, c), np.float32(0)).program

    assert program(1.0) == program(1.0) != program(2.0)


def test_a_changed_derivative_rule_is_a_different_program():
    def program(slope):
        f = jax.custom_jvp(lambda x: x * 1)
        f.defjvp(lambda p, t: (p[0], slope * t[0]))
        return trace(f, np.float32(0)).program

    assert program(1.0) == program(1.0) != program(2.0)
