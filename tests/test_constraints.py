import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc import constraints as c
from jaxmc.core.positions import make_space

CASES = {  # constraint, shape, the entries with respect to which the density is taken
    "positive": (c.positive, (2,), lambda x: x),
    "less_than": (c.less_than(3.0), (), lambda x: x),
    "greater_than": (c.greater_than(-7.0), (3,), lambda x: x),
    "interval": (c.interval(np.array([-1, 2.0]), 5.0), (2,), lambda x: x),
    "simplex": (c.simplex, (2, 4), lambda x: x[:, :-1]),
    "ordered": (c.ordered, (4,), lambda x: x),
    "corr_cholesky": (c.corr_cholesky, (4, 4), lambda x: x[np.tril_indices(4, -1)]),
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


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="lower < upper"):
        c.interval(1, 0)
    with pytest.raises(ValueError, match="names 'sgima'"):
        make_space({"sigma": jnp.ones(())}, {"sgima": c.positive})
    with pytest.raises(ValueError, match="does not fit the leaf 'w'"):
        make_space({"w": jnp.ones(())}, {"w": c.simplex})
    with pytest.raises(TypeError, match="'k' has a constraint"):
        make_space({"k": jnp.ones((), int)}, {"k": c.positive})
