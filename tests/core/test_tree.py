import itertools

import jax

from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.extend import pytree, static


def test_no_two_classes_have_equal_tree_definitions():
    """If they did, `jit` would run one's program for the other whenever their hashes fell in one bucket."""

    def users_class():
        @pytree
        class Jump:
            size: float
            name: str = static(default="jump")

        return Jump

    alike = [
        *(family(2.5, 3.0) for family in (dist.Gamma, dist.InverseGamma, dist.Beta, dist.Normal, dist.Uniform)),
        *(family(1.0) for family in (dist.Exponential, dist.Poisson, users_class(), users_class())),
        *(constraints.simplex, constraints.ordered, constraints.corr_cholesky),
    ]
    for a, b in itertools.combinations(alike, 2):
        assert jax.tree.structure(a) != jax.tree.structure(b), (a, b)
