"""Sums over rows of data in tiles, beside plain `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc._backend import rows, switch
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from tests.helpers import cases, normal

ROWS, CHAINS, SIZE = 211, 8, 6  # a prime, so that the last tile overlaps
rng = np.random.default_rng(0)
X, Z = (rng.normal(size=shape).astype(np.float32) for shape in [(ROWS, SIZE), (SIZE, 150)])
Y, GROUP = (rng.random(ROWS) < 0.4).astype(np.float32), rng.integers(-2, SIZE, ROWS)
POINTS = rng.normal(0, 0.4, (SIZE, CHAINS)).astype(np.float32)


@jax.custom_jvp
def steeper(x):
    return jnp.tanh(x)


steeper.defjvp(lambda x, t: (steeper(*x), 3 * t[0]))

TILED = {
    "logistic, by group": lambda b: jnp.sum(Y * (eta := X @ b + b[GROUP]) - jax.nn.softplus(eta)),
    "softmax": lambda b: jnp.take_along_axis(
        jax.nn.log_softmax(X[:, :2] @ b.reshape(2, 3)), GROUP[:, None] % 3, 1
    ).sum(),
    "two data sets": lambda b: normal(X @ b - Y) + jnp.cos(b @ Z) @ Z[0],
    "centred over the rows": lambda b: normal((mean := jnp.exp(X @ b / 4)) - mean.mean() - Y),
    "totals by group": lambda b: normal(jax.ops.segment_sum(jnp.sin(X @ b), GROUP, SIZE) / 9),
    "an impossible row": lambda b: jnp.sum(jnp.where(X @ b < 2.5, jnp.tanh(X @ b), -jnp.inf)),
    "a rule of its own": lambda b: steeper(X @ b).sum(),
    "columns": lambda b: normal(jnp.stack([X @ b, jnp.sin(X[:, 0] * b[1])], 1)[:, ::1] * b[:2] - X[:, 1:3]),
}
WHOLE = {
    "a running sum": lambda b: normal(jnp.cumsum(X @ b) / 20),
    "neighbours": lambda b: normal(jnp.diff(jnp.sin(X @ b))) + jnp.max(X @ b),
    "reversed": lambda b: jnp.sum(jnp.sin(X @ b)[::-1] * jnp.cos(X @ b)),
    "pairs of rows": lambda b: jnp.cos((X @ b)[:, None] - Y).mean(),
}
TARGETS = TILED | WHOLE


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, unoptimised):
    monkeypatch.setattr(rows, "_TILE", 2**8)
    monkeypatch.setattr(rows, "_LEAST_TILES", 4)


def evaluate(logdensity, x, args=()):
    target = Model.of(logdensity, make_space(POINTS[:, 0], None), args).target()
    return target.free_logdensity(x), target.free_gradient(x)


def assert_as_plain(fn, *inputs):
    found = jax.jit(fn)(*inputs)
    with switch.plain():
        expected = jax.jit(fn)(*inputs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4), found, expected)


@pytest.mark.parametrize("name", cases(TARGETS, ["columns", "reversed", "neighbours"]))
def test_values_and_gradients_are_those_of_the_plain_path(name):
    fn = functools.partial(evaluate, TARGETS[name])
    assert ("scan" in str(jax.make_jaxpr(fn)(POINTS))) == (name in TILED)
    assert_as_plain(fn, POINTS)


def test_it_can_be_mapped_over_data_and_differentiated_by_the_users_rule():
    def slope(y):
        return jax.grad(lambda x: evaluate(lambda b, y: steeper(X @ b - jnp.sqrt(y)).sum(), x, (y,))[0].sum())(POINTS)

    assert_as_plain(jax.vmap(slope), np.stack([Y, 1 - Y]))


def test_a_look_up_whose_derivative_has_only_its_indices_in_tiles():
    def logdensity(b):
        return jnp.sum(b[:6].reshape(2, 3)[(b[6:] > 0).astype(int), GROUP % 3] * Y)

    x = np.random.default_rng(2).normal(size=(6 + ROWS, CHAINS)).astype(np.float32)
    assert_as_plain(lambda x: Model.of(logdensity, make_space(x[:, 0], None), ()).target().free_gradient(x), x)


def test_a_million_rows_are_summed_to_the_last_digit_in_little_memory():
    y = np.random.default_rng(1).normal(3, 1, 10**6).astype(np.float32)
    program = jax.jit(lambda x, y: evaluate(lambda b, y: normal(y - b[0]), x, (y,))[0]).lower(POINTS, y).compile()
    exact = -0.5 * np.sum((y[:, None].astype(float) - POINTS[0]) ** 2, 0)
    np.testing.assert_allclose(program(POINTS, y), exact, rtol=2e-7)
    assert program.memory_analysis().temp_size_in_bytes < y.nbytes
