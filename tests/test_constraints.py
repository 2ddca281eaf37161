import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import constraints as c
from jaxmc.core.positions import make_space
from tests.helpers import assert_covers, cases, key

CASES = {  # constraint, shape, the entries with respect to which the density is taken
    "positive": (c.positive, (2,), lambda x: x),
    "less_than": (c.less_than(3.0), (), lambda x: x),
    "greater_than": (c.greater_than(-7.0), (3,), lambda x: x),
    "interval": (c.interval(np.array([-1, 2.0]), 5.0), (2,), lambda x: x),
    "simplex": (c.simplex, (2, 4), lambda x: x[:, :-1]),
    "ordered": (c.ordered, (4,), lambda x: x),
    "corr_cholesky": (c.corr_cholesky, (4, 4), lambda x: x[np.tril_indices(4, -1)]),
    "positive_definite": (c.positive_definite, (2, 3, 3), lambda x: x[:, *np.tril_indices(3)]),
    "periodic": (c.periodic(np.array([-4, -5.0]), 5.0), (2,), lambda x: x),
}


@pytest.mark.parametrize("name", CASES)
def test_round_trip_and_jacobian(name):
    constraint, shape, entries = CASES[name]
    space = make_space(jnp.zeros(shape), constraint)

    @jax.jit
    def check(free):
        value, log_jacobian = space.constrain(free[:, None])
        jacobian = jax.jacfwd(lambda u: entries(space.constrain(u[:, None])[0][..., 0]).ravel())(free)
        return space.unconstrain(value)[:, 0], log_jacobian[0], jnp.linalg.slogdet(jacobian)[1]

    free = np.random.default_rng(0).normal(size=space.dimension).astype(np.float32)
    back, claimed, actual = check(free)
    np.testing.assert_allclose(back, free, atol=1e-5)
    np.testing.assert_allclose(claimed, actual, atol=1e-4)


@pytest.mark.parametrize("bounds", [(-1e6, 1e6), (-1e6, 3e9), (-1e8, np.inf), (-np.inf, 1e8)])
def test_far_bounds_cost_no_precision(bounds):
    space, x = make_space(jnp.zeros(()), c.interval(*bounds)), np.float32([-40, -1e-3, 3.33, 3.3301])
    np.testing.assert_allclose(jax.jit(lambda x: space.constrain(space.unconstrain(x))[0])(x), x, rtol=1e-6)


@pytest.mark.parametrize("low, high", [(-np.pi, np.pi), (0, 2 * np.pi), (1000, 1000.5), (0, 1e-3)])
def test_wrapping_lands_in_the_range(low, high):
    space, period = make_space(jnp.zeros(()), c.periodic(low, high)), high - low
    seams = np.float32(low + period * np.arange(-3, 4))
    spread = np.random.default_rng(0).uniform(low - 3 * period, high + 3 * period, 1000)
    x = np.float32([*seams, *np.nextafter(seams, np.inf), *np.nextafter(seams, -np.inf), *spread])
    wrapped = np.asarray(jax.jit(space.wrap)(x))
    assert np.all((wrapped >= np.float32(low)) & (wrapped < np.float32(high)))
    turns = (wrapped.astype(float) - x) / period
    np.testing.assert_allclose(turns, np.round(turns), atol=1e-6 * (3 + high / period))
    assert np.isnan(space.wrap(np.float32([np.nan, np.inf]))).all()


def test_only_symmetric_matrices_with_positive_eigenvalues_are_positive_definite():
    x = np.random.default_rng(0).normal(size=(200, 4, 4)).astype(np.float32)
    symmetric = x + x.mT + 4 * np.eye(4, dtype=np.float32)
    contains = jax.jit(make_space(x[0], c.positive_definite).contains)
    np.testing.assert_array_equal(contains(symmetric.T), np.linalg.eigvalsh(symmetric).min(-1) > 0)
    assert not contains((symmetric + np.triu(x, 1) + 20 * np.eye(4, dtype=np.float32)).T).any()


@pytest.mark.parametrize(
    "name", cases(["hmc", "conditional", "batch", "nearly singular"], ["hmc", "batch", "nearly singular"])
)
def test_wishart_moments(name, no_search_for_modes, unoptimised):
    sd, df = np.array([0.1, 1, 10]), 3 if name == "nearly singular" else 7
    scale = np.outer(sd, sd) * (0.5 + 0.5 * np.eye(3))
    law = jaxmc.distributions.Wishart(df, scale)
    init = jnp.broadcast_to(jnp.eye(3), (2, 3, 3) if name == "batch" else (3, 3))
    kernel = jaxmc.conditional(lambda x: law) if name == "conditional" else jaxmc.hmc()
    options = {"constraints": c.positive_definite, "num_chains": 256, "standardize": False}
    run = jaxmc.sample(key(), lambda x: law.log_prob(x).sum(), init, kernel, **options)
    exact = stats.wishart(df, scale)
    moments = run.expectation(lambda x: (x / exact.mean(), (x - exact.mean()) ** 2 / exact.var()))
    assert run.converged
    assert_covers(moments, np.ones((2, *init.shape)), 0.06)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="lower < upper"):
        c.interval(1, 0)
    for bounds in (1, 1), (0, np.inf), (0, np.array([1, np.nan])):
        with pytest.raises(ValueError, match="finite bounds with low < high"):
            c.periodic(*bounds)
    with pytest.raises(ValueError, match="square in its last two axes"):
        make_space(jnp.ones((2, 3)), c.positive_definite)
    with pytest.raises(ValueError, match="names 'sgima'"):
        make_space({"sigma": jnp.ones(())}, {"sgima": c.positive})
    with pytest.raises(ValueError, match="does not fit the leaf 'w'"):
        make_space({"w": jnp.ones(())}, {"w": c.simplex})
    with pytest.raises(TypeError, match="'k' has a constraint"):
        make_space({"k": jnp.ones((), int)}, {"k": c.positive})
