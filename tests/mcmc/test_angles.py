import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc
from jaxmc import constraints as c
from jaxmc import distributions as dist
from tests.helpers import assert_covers, cases, key, quietly

pytestmark = pytest.mark.usefixtures("unoptimised")

ANGLE, TURN = c.periodic(-np.pi, np.pi), c.periodic(0, 2 * np.pi)
BELOW_ZERO = stats.vonmises(20).sf(np.pi - 3.1)


def von_mises(x, concentration=20.0):
    return jnp.sum(concentration * jnp.cos(x - 3.1))


def direction(x):
    return jnp.cos(x - 3.1), jnp.sin(x - 3.1)


def mean_direction(concentration):
    return special.ive(1, concentration) / special.ive(0, concentration), 0 * np.asarray(concentration)


def xy(angles):
    return 0.5 * jnp.sum(jnp.cos(angles - jnp.roll(angles, 1, 0)) + jnp.cos(angles - jnp.roll(angles, 1, 1)))


class VonMises:
    """It draws around its mean, whatever the range, and has a periodic formula."""

    def __init__(self, loc, concentration):
        self.loc, self.concentration = loc, concentration

    def sample(self, key, sample_shape=()):
        grid = np.linspace(-np.pi, np.pi, 2001)
        return self.loc + jnp.interp(jax.random.uniform(key), stats.vonmises.cdf(grid, self.concentration), grid)

    def log_prob(self, x):
        return self.concentration * jnp.cos(x - self.loc)


KERNELS = {
    "hmc": jaxmc.hmc(),
    "nuts": jaxmc.nuts(),
    "mala": jaxmc.mala(),
    "random_walk": jaxmc.random_walk(),
    "slice": jaxmc.slice_sampler(),
    "ensemble": jaxmc.ensemble(0.5),
    "tempering": jaxmc.parallel_tempering(jaxmc.random_walk(), num_rungs=4),
    "coordinatewise": jaxmc.coordinatewise(jaxmc.mala()),
}


@pytest.mark.parametrize("name", cases(KERNELS, set(KERNELS) - {"nuts"}))
def test_kernels_suit_a_law_on_the_seam_and_a_flat_one(name):
    for concentration in np.float32([[20, 2000], [0, 0], [1, 20]]):
        options = {"constraints": ANGLE, "args": (concentration,), "num_chains": 256}
        run = jaxmc.sample(key(), von_mises, jnp.array([3.0, 9.4]), KERNELS[name], **options)
        draws, summary = np.asarray(run.draws), run.summary().columns
        assert run.converged and (draws >= -np.pi).all() and (draws < np.pi).all()
        assert_covers(run.expectation(direction), mean_direction(concentration), 0.02)
        assert summary["ess_bulk"].min() > 1000 and np.all(getattr(run.kernel, "step_size", 0) < 20)
        draws = draws.astype(float)
        np.testing.assert_allclose(summary["mean"], stats.circmean(draws, np.pi, -np.pi, (0, 1)), atol=1e-3)
        np.testing.assert_allclose(summary["sd"], stats.circstd(draws, axis=(0, 1)), rtol=1e-3)
    assert abs(summary["95%"][1] + 2 * np.pi - stats.vonmises(20, 3.1).ppf(0.95)) < 0.04


OWN = {
    "drifting proposal": (jaxmc.metropolis_hastings(lambda x: dist.Normal(x + 0.1, 0.4)), ANGLE),
    "proposal on the seam": (jaxmc.metropolis_hastings(dist.Normal(3.0, 0.4)), ANGLE),
    "proposal in another range": (jaxmc.metropolis_hastings(dist.Uniform(0.0, 2 * np.pi)), ANGLE),
    "circular proposal": (jaxmc.metropolis_hastings(lambda x: VonMises(x + 0.1, 2.0)), TURN),
    "move": (jaxmc.metropolis(lambda key, x: x + 0.5 * jax.random.normal(key)), ANGLE),
    "conditional": (jaxmc.conditional(lambda x: VonMises(3.1, 20.0)), ANGLE),
    "tempered": (jaxmc.parallel_tempering(jaxmc.conditional(lambda x: VonMises(3.1, 20.0)), num_rungs=3), ANGLE),
}


@pytest.mark.parametrize("name", cases(OWN, set(OWN) - {"proposal on the seam", "move"}))
def test_own_distributions_may_draw_outside_the_range(name):
    kernel, constraint = OWN[name]
    run = jaxmc.sample(key(), von_mises, 3.0, kernel, constraints=constraint, num_chains=256)
    assert run.converged and constraint.contains(run.draws).all()
    assert_covers(run.expectation(direction), mean_direction(20), 0.01)


@pytest.mark.exhaustive
def test_mistakes_on_the_circle_are_refused():
    with pytest.raises(ValueError, match="does not match the joint"):
        jaxmc.sample(key(), von_mises, 3.0, jaxmc.conditional(lambda x: VonMises(3.1, 15.0)), constraints=ANGLE)
    with pytest.raises(ValueError, match="never gives"):
        jaxmc.sample(key(), von_mises, 3.0, jaxmc.metropolis_hastings(dist.Uniform(0.0, np.pi)), constraints=ANGLE)
    with pytest.raises(ValueError, match="outside the range"):
        jaxmc.smc(key(), von_mises, dist.Uniform(-np.pi, np.pi), constraints=TURN)


def test_one_chain_starts_wrapped_and_keeps_its_precision():
    kernel, flat = jaxmc.random_walk(100.0), lambda x: 0 * x
    state = kernel.init(key(), flat, 7.0, constraints=ANGLE)
    np.testing.assert_allclose(state.position, 7 - 2 * np.pi, rtol=1e-5)
    assert abs(kernel.step(key(), flat, state)[0].cache.coordinates) <= np.pi


def test_retuning_stops_at_a_period_where_every_move_is_accepted():
    kernel, flat = jaxmc.random_walk(1.0), lambda x: 0 * x
    state = kernel.init(key(), flat, jaxmc.per_chain(jnp.zeros(64)), constraints=ANGLE)
    for number in range(20):
        state, info = kernel.step(key(number), flat, state)
        kernel = kernel.retune(info)
    np.testing.assert_allclose(kernel.step_size, 2 * np.pi, rtol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["local terms", "conditional"])
def test_a_ring_of_spins_by_colours(name):
    def local(x, i, value):
        return jnp.cos(value - x[i - 1]) + jnp.cos(value - x[(i + 1) % 40])

    if name == "conditional":
        kernel = jaxmc.chromatic(jaxmc.conditional(lambda x, i: VonMises(3.1, 20.0)), np.arange(40) % 2)
        logdensity, exact = von_mises, 20 * mean_direction(20)[0]
    else:
        kernel = jaxmc.chromatic(jaxmc.random_walk(), np.arange(40) % 2, local=local)
        logdensity, exact = lambda x: jnp.cos(x - jnp.roll(x, 1)).sum(), mean_direction(1)[0]
    run = jaxmc.sample(key(), logdensity, jnp.zeros(40), kernel, constraints=ANGLE, num_chains=256)
    assert run.converged
    assert_covers(run.expectation(logdensity), 40 * exact, 0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", [jaxmc.hmc(), jaxmc.coordinatewise(jaxmc.random_walk())])
def test_a_box_with_unlike_sides(kernel):
    sides, concentration = np.array([1e-3, 1, 1e3]), np.array([[0.0], [9.0]])

    def cosines(x):
        return jnp.cos(2 * np.pi * x / sides)

    options = {"constraints": c.periodic(0, sides), "num_chains": 256}
    run = jaxmc.sample(key(), lambda x: jnp.sum(concentration * cosines(x)), jnp.zeros((2, 3)), kernel, **options)
    assert run.converged
    assert_covers(run.expectation(cosines), np.repeat(mean_direction(concentration)[0], 3, 1), 0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sampler", ["jumps", "jumps under jit", "smc"])
def test_modes_are_weighed_where_one_is_on_the_seam(sampler):
    def logdensity(x):
        modes = np.array([100.0, 400.0])
        heights = np.log([0.3, 0.7] / special.ive(0, modes)) + modes * (jnp.cos(x[0] - np.array([np.pi, 1])) - 1)
        return jax.nn.logsumexp(heights) + 0.3 * jnp.cos(x[1])

    def sample(key):
        return jaxmc.sample(key, logdensity, jnp.array([3.0, 0.0]), constraints=ANGLE)

    if sampler == "smc":
        run = jaxmc.smc(key(), logdensity, dist.Uniform(np.full(2, -np.pi), np.pi), constraints=ANGLE)
        assert_covers(run.log_normalizer, np.log(special.i0(0.3)), 0.05)
    else:
        run = (sample if sampler == "jumps" else jax.jit(sample))(key())
        assert run.converged and len(run.summary().modes) == 2
    assert_covers(run.expectation(lambda x: (jnp.cos(x[0]) > 0, jnp.cos(x[1]))), (0.7, mean_direction(0.3)[0]), 0.02)


@pytest.mark.exhaustive
def test_a_hierarchy_is_standardised_beside_an_angle():
    def logdensity(p):
        return -(p["v"] ** 2) / 18 + dist.Normal(0.0, jnp.exp(p["v"] / 2)).log_prob(p["x"]).sum() + von_mises(p["a"])

    run = jaxmc.sample(key(), logdensity, {"v": 0.0, "x": jnp.zeros(9), "a": 3.0}, constraints={"a": ANGLE})
    assert run.converged
    assert_covers(run.expectation(lambda p: (p["v"] ** 2, p["a"] < 0)), (9, BELOW_ZERO), 0.1)


@pytest.mark.exhaustive
def test_fitted_proposals_and_coupled_chains():
    def logdensity(x):
        return von_mises(x, np.array([20.0, 0.0]))

    proposal = jaxmc.fit_proposal(key(), logdensity, jnp.zeros(2), constraints=ANGLE, kernel=jaxmc.random_walk())
    result = jaxmc.importance_sample(key(), logdensity, proposal, 20_000, constraints=ANGLE)
    assert result.reliable and result.ess > 15_000
    assert_covers(result.log_normalizer, np.log(special.i0(20) * 4 * np.pi**2), 0.01)
    pairs = jaxmc.couple(key(), von_mises, 9.0, jaxmc.random_walk(0.5), constraints=ANGLE, f=lambda x: x < 0)
    assert_covers(pairs.estimate, BELOW_ZERO, 0.02)


@pytest.mark.exhaustive
def test_gradients_follow_the_side_of_a_box():
    def estimates(side):
        options = {"constraints": c.periodic(0, side), "kernel": jaxmc.random_walk()}
        run = jaxmc.sample(key(), lambda x: 2 * jnp.cos(2 * np.pi * x / side), 1.0, **options)
        return run.expectation().value, run.log_normalizer_change

    np.testing.assert_allclose(jax.jit(jax.jacfwd(estimates))(5.0), (1 / 2, 1 / 5), rtol=0.02)


# Angles that were not declared

STEP = jaxmc.metropolis(lambda key, x: x + 0.3 * jax.random.normal(key))
IN_AN_INTERVAL = {
    "metropolis": {"kernel": STEP},
    "few chains": {"kernel": STEP, "num_chains": 4, "num_draws": 1000},
    "no warm-up": {"kernel": jaxmc.random_walk(0.3), "num_warmup": 0, "num_draws": 1000},
    "recorded": {"kernel": STEP, "record": lambda x: x},
} | {name: {"kernel": kernel} for name, kernel in KERNELS.items() if name != "coordinatewise"}


@pytest.mark.parametrize("name", cases(IN_AN_INTERVAL, set(IN_AN_INTERVAL) - {"metropolis"}))
def test_an_angle_in_an_interval_is_right_or_flagged(name):
    run = quietly(jaxmc.sample, key(), von_mises, 3.0, constraints=c.interval(-np.pi, np.pi), **IN_AN_INTERVAL[name])
    if run.converged:
        assert_covers(run.expectation(lambda x: x < 0), BELOW_ZERO, 0.03)
    else:
        assert "constraints.periodic" in " ".join(run.problems.values())


@pytest.mark.parametrize("name", cases(["mala", "jit", "box"], ["jit", "box"]))
def test_unwrapped_angles_are_flagged_though_not_recorded(name, no_search_for_modes):
    def sample(key):
        energy = (lambda x: xy(1.7 * x)) if name == "box" else xy
        return jaxmc.sample(
            key, energy, jnp.zeros((4, 4)), jaxmc.mala(), record=energy, num_chains=256, standardize=False
        )

    run = quietly(jax.jit(sample) if name == "jit" else sample, key())
    assert not run.converged and "constraints.periodic" in run.problems["unwrapped"]
