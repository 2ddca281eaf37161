"""Linear algebra that is cut into small calls keeps its values and derivatives, and stays cut when transformed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

from jaxmc._backend.lapack import without_blocking

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("unoptimised")]
RANDOM = np.random.default_rng(0).normal(size=(2, 30, 30)).astype(np.float32) / 20


def matrix(x):
    return jnp.eye(30) * (1 + x**2) + x * RANDOM[0]


def triangular(x, **options):
    return linalg.triangular_solve(matrix(x) + 1j * x * RANDOM[1], RANDOM[1] + 1j * x, **options).imag.mean()


def tridiagonal(x):
    ones = jnp.ones(300)
    return linalg.tridiagonal_solve(x * ones.at[0].set(0), 4 * ones, ones.at[-1].set(0), x * jnp.ones((300, 4))).mean()


FUNCTIONS = {
    "cholesky": lambda x: jnp.linalg.cholesky(matrix(x)).sum(),
    "slogdet": lambda x: jnp.linalg.slogdet(matrix(x))[1],
    "upper": functools.partial(triangular, conjugate_a=True, transpose_a=True),
    "lower": functools.partial(triangular, lower=True, left_side=True, unit_diagonal=True),
    "tridiagonal": tridiagonal,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_of_large_batches_side_by_side(name):
    def second(f):
        return jax.value_and_grad(jax.grad(lambda x: jax.lax.map(f, x[None])[0]))

    ours = jax.vmap(second(lambda x: without_blocking(FUNCTIONS[name], (x,), True)))
    x = np.linspace(0.1, 1, 256, dtype=np.float32).reshape(2, -1)
    found = jax.jit(lambda x: (ours(x[0]), ours(x[1])))(x)  # as whole batches, these would wait for each other
    expected = jax.jit(second(FUNCTIONS[name]))(x[1, -1])
    np.testing.assert_allclose(np.array(found)[1, :, -1], expected, rtol=1e-3, atol=1e-5)
