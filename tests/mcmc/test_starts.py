"""The warm-up keeps the start that it is given, and discrete chains must be able to leave theirs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc.extend import Info, Kernel, pytree
from tests.helpers import assert_covers, key, quietly

KERNELS = {"hmc": jaxmc.hmc(), "random_walk": jaxmc.random_walk()}


def peak(x, height, centre, width):
    """A bump in the log-density, or with no height a normal."""
    squares = ((x - centre) / width) ** 2 / 2
    return jnp.where(height > 0, height * jnp.exp(-squares), -squares)


def sample(number, name, init, bounds, *args):
    """With one class of constraint for any bounds, all calls share a compilation."""
    support = constraints.AroundZero(*np.array(bounds, float))
    return jaxmc.sample(key(number), peak, init, KERNELS[name], args=args, constraints=support)


@pytest.mark.parametrize("name", KERNELS)
def test_a_start_on_a_narrow_peak_is_kept(name):
    for number in range(12):
        assert np.abs(sample(number, name, 8.368, (7, 10), 200.0, 8.368, 0.005).draws - 8.368).max() < 0.005


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("bounds", [(-1e6, 1e6), (-1e4, 1e10)])
def test_a_wide_interval_costs_nothing(name, bounds):
    assert type(constraints.interval(*bounds)) is constraints.AroundZero
    for number in range(4):
        run = sample(number, name, 0.0, bounds, 0.0, 3.33, 0.2)
        assert_covers(run.expectation(lambda x: [x, (x - 3.33) ** 2]), [3.33, 0.04], 0.002)
        assert len(np.unique(run.draws)) > 30_000


def test_a_run_that_ends_far_below_its_start_fails(unoptimised):
    @pytree
    class Careless(Kernel):
        moves_continuously = True

        def advance(self, noise, target, x):
            return 5 + noise.normal(), Info.certain(noise.num_chains, {})

    run = quietly(jaxmc.sample, key(), lambda x: peak(x, 200.0, 0.0, 0.01), 0.0, Careless())
    assert list(run.problems) == ["below_start"]


def flip_one(key, spins, chance):
    which, luck = jax.random.uniform(key, (2,))
    return spins.at[(4 * which).astype(int)].multiply(jnp.where(luck < chance, -1, 1))


def test_a_flip_in_every_step_is_periodic_and_one_in_most_steps_is_not():
    def sample(chance):
        return jaxmc.sample(key(), lambda *_: 0.0, jnp.ones(4, int), jaxmc.metropolis(flip_one), args=(chance,), thin=4)

    assert "multiples of 2 steps" in quietly(sample, 1.0).problems["periodic"]
    assert_covers(sample(0.99).expectation(jnp.prod), 0, 0.02)


def test_coins_that_always_flip_together_are_periodic(unoptimised):
    run = quietly(jaxmc.sample, key(), lambda _: 0.0, jnp.ones(2, int), jaxmc.metropolis(lambda key, coins: -coins))
    assert next(iter(run.problems)) == "periodic" and run.num_warmup < 200


def test_a_discrete_run_that_never_moves_passes_only_if_its_state_is_certain(unoptimised):
    def equal(x):
        return jnp.where(x[0] == x[1], 0, -jnp.inf)

    start = jnp.ones(2, int)
    run = quietly(jaxmc.sample, key(), equal, start, jaxmc.coordinatewise(jaxmc.enumeration([0, 1])))
    assert list(run.problems) == ["frozen"]
    assert jaxmc.sample(key(), equal, start, jaxmc.enumeration([[0, 1], [1, 1]])).converged
