import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxmc
from examples import change_point, ising, mixture, pump_failures, spike_and_slab
from jaxmc import constraints
from jaxmc import distributions as dist
from tests.helpers import assert_covers, key, normal, quietly, short

TABLE = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
STATES = list(itertools.product(range(3), range(2)))


def update_matrix(axis):
    chances = special.softmax(TABLE.astype(float), axis)
    return np.array([[chances[new] * (old[1 - axis] == new[1 - axis]) for new in STATES] for old in STATES])


@pytest.mark.parametrize("scan", ["systematic", "random"])
def test_one_step_frequencies_match_the_transition_matrix(scan):
    second = jaxmc.conditional(lambda p: dist.Categorical(logits=jnp.asarray(TABLE)[p["z"]]))
    kernel = jaxmc.gibbs({"z": jaxmc.enumeration(range(3)), "a": second}, scan)  # not in sorted order
    z, a = np.repeat(STATES, 20_000, 0).T
    starts = jaxmc.per_chain({"z": z, "a": a})
    run = quietly(
        jaxmc.sample,
        key(),
        lambda p: jnp.asarray(TABLE)[p["z"], p["a"]] - 1e4,
        starts,
        kernel,
        num_warmup=0,
        num_draws=1,
    )
    ends = np.reshape(2 * run.last_position["z"] + run.last_position["a"], (6, -1))
    found = np.mean(ends[..., None] == np.arange(6), 1)
    exact = update_matrix(0) @ update_matrix(1) if scan == "systematic" else (update_matrix(0) + update_matrix(1)) / 2
    assert np.all(np.abs(found - exact) <= 4.5 * np.sqrt(exact * (1 - exact) / 20_000))
    assert dict(run.acceptance_rate) == {"z": 1, "a": 1}


def test_the_lag_one_autocorrelation_of_a_bivariate_normal_is_rho_squared():
    kernel = jaxmc.gibbs({i: jaxmc.conditional(lambda p, i=i: dist.Normal(0.8 * p[1 - i], 0.6)) for i in (0, 1)})
    x = np.asarray(short(key(), None, (0.0, 0.0), kernel, num_chains=40_000, num_draws=30).draws[0])
    assert abs(np.corrcoef(x[:, -1], x[:, -2])[0, 1] - 0.64) < 4.5 * (1 - 0.64**2) / 200


def test_each_block_is_tuned_and_every_dtype_is_kept():
    def target(p):
        return normal(p["small"] * 1e3) + normal(p["large"] / 1e3) + p["flag"] * jnp.log(3.0) - jnp.abs(p["count"])

    init = {"small": 0.0, "large": 0.0, "flag": False, "count": np.int8(0)}
    hop = jaxmc.metropolis(lambda key, k: k + jax.random.rademacher(key, ()))
    kernel = jaxmc.gibbs(
        {"small": jaxmc.random_walk(), "large": jaxmc.mala(), "flag": jaxmc.enumeration([False, True]), "count": hop}
    )
    run = jaxmc.sample(key(), target, init, kernel)
    assert {name: x.dtype.name for name, x in run.draws.items()} == {
        "small": "float32",
        "large": "float32",
        "flag": "bool",
        "count": "int8",
    }
    assert_covers(run.expectation(lambda p: [p["small"] ** 2, p["large"] ** 2, p["flag"]]), [1e-6, 1e6, 0.75])
    assert 0.3 < run.acceptance_rate["small"] < 0.6 and 0.4 < run.acceptance_rate["large"] < 0.75
    assert "'count', 'flag'" in str(run.summary())


@pytest.mark.exhaustive
def test_the_change_point_with_an_hmc_block():
    kernel = jaxmc.gibbs({"change": jaxmc.enumeration(range(100)), "rates": jaxmc.hmc()})
    options = {"args": (change_point.counts,), "constraints": {"rates": constraints.positive}}
    change = np.ravel(
        jaxmc.sample(key(), change_point.logdensity, change_point.init, kernel, **options).draws["change"]
    )
    assert np.abs(np.bincount(change, minlength=100) / len(change) - change_point.exact()).sum() / 2 < 0.02


@pytest.mark.as_users
@pytest.mark.exhaustive
def test_the_critical_ising_energy_at_32_by_32():
    options = {"args": (ising.CRITICAL,), "record": ising.energy, "num_chains": 128, "thin": 10}
    run = jaxmc.sample(key(), ising.logdensity, np.ones((32, 32), np.int8), ising.kernel(32), **options)
    assert_covers(run.expectation(), -1.433658, 0.003)  # Kaufman's (1949) formula


def poisson_gamma(p, counts, *_):
    return dist.Gamma(3.0, 2.0).log_prob(p["rate"]) + dist.Poisson(p["rate"]).log_prob(counts).sum()


@pytest.mark.parametrize(
    ("size", "shape", "power", "right"),
    [(10_000, 3.0, 1.0, True), (10_000, 1.0, 1.0, False), (10_000, 3.0, -1.0, False), (10, 3.1, 1.0, False)],
)
def test_a_wrong_prior_constant_or_rate_for_scale_is_refused(size, shape, power, right):
    kernel = jaxmc.gibbs({"rate": jaxmc.conditional(lambda p, y, a, k: dist.Gamma(a + y.sum(), (2.0 + len(y)) ** k))})
    args = np.random.default_rng(0).poisson(4, size), shape, power
    if right:
        assert abs(short(key(), poisson_gamma, {"rate": 1.0}, kernel, args=args).draws["rate"].mean() - 4) < 0.1
    else:
        with pytest.raises(ValueError, match="block 'rate' does not match"):
            short(key(), poisson_gamma, {"rate": 1.0}, kernel, args=args)


@pytest.mark.exhaustive
def test_rounding_raises_no_alarm_in_the_examples_with_ten_thousand_observations():
    sizes = {"num_chains": 16, "num_draws": 30, "num_warmup": 0}
    assert abs(quietly(mixture.main, 10_000, **sizes).last_position["weights"].min(1).mean() - 0.3) < 0.03
    assert quietly(spike_and_slab.main, 10_000, **sizes).value[0] > 0.8
    counts = np.random.default_rng(0).poisson(np.where(np.arange(10_000) < 40, 9.0, 3.0))
    run = quietly(
        jaxmc.sample, key(), change_point.logdensity, change_point.init, change_point.kernel, args=(counts,), **sizes
    )
    assert abs(np.median(run.draws["change"]) - 40) < 3


def test_a_forgotten_truncation_is_refused_unless_collapsed_and_under_jit_voids_the_run():
    def run(collapsed):
        kernel = jaxmc.conditional(lambda x: dist.Normal(), collapsed=collapsed)
        return short(key(), lambda x: jnp.where(x > 0, normal(x), -jnp.inf), 1.0, kernel)

    with pytest.raises(ValueError, match="collapsed=True"):
        run(False)
    assert np.isfinite(run(True).draws).all()
    void = jax.jit(run, static_argnums=0)(False)
    assert np.isnan(void.draws).all() and not void.converged and "broken" in void.problems


def test_a_colouring_that_ties_neighbours_is_refused_even_without_the_joint():
    with pytest.raises(ValueError, match="colouring"):
        short(key(), None, np.ones((5, 5), np.int8), ising.kernel(5), args=(0.3,))


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=40))
def test_color_graph_parts_every_pair_of_neighbours(edges):
    colors = jaxmc.color_graph(edges, 12)
    assert all(colors[a] != colors[b] for a, b in edges if a != b)
    assert jaxmc.color_graph([(a, b) for a, b in edges if (a + b) % 2], 12).max() <= 1


def test_the_trace_of_a_sweep_does_not_grow_with_its_length():
    def size(n):
        kernel = jaxmc.coordinatewise(jaxmc.random_walk())
        return str(
            jax.make_jaxpr(lambda x: kernel.step(key(), normal, kernel.init(key(), normal, x)))(jnp.zeros(n))
        ).count(" = ")

    assert size(50_000) <= size(5000) + 5
    assert size(5000) <= size(500) + 5


@pytest.mark.parametrize(
    "kernel", [jaxmc.enumeration([5, 6]), jaxmc.conditional(lambda p: dist.Categorical(logits=jnp.full(3, -jnp.inf)))]
)
def test_a_conditional_that_is_all_minus_infinity_is_an_error(kernel):
    with pytest.raises(ValueError, match="block 'k' had no valid draw"):
        short(key(), lambda p: jnp.where(p["k"] < 3, 0.0, -jnp.inf), {"k": 0}, jaxmc.gibbs({"k": kernel}))


walk = jaxmc.random_walk()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"x": walk}, "'k' is in no block"),
        ({"x": walk, ("x", "k"): jaxmc.metropolis(lambda key, x: x)}, "'x' is in more than one"),
        ({"x": walk, "kk": walk}, "names 'kk'"),
        ({"x": walk, "k": walk}, "'k' has dtype int32"),
        ({"x": jaxmc.conditional(lambda p: dist.Normal()), "k": jaxmc.enumeration([0])}, "'x' has shape"),
        ({"x": walk, "k": jaxmc.conditional(lambda p: dist.Normal())}, "would truncate"),
        ({"x": walk, "k": jaxmc.conditional(lambda p: 1)}, "must give a distribution"),
        ({"x": walk, "k": jaxmc.enumeration([0.5, 1])}, "cannot hold"),
        ({"x": jaxmc.enumeration([0, 1]), "k": jaxmc.enumeration([0])}, "coordinatewise"),
        ({"x": lambda p: dist.Normal()}, "jaxmc.conditional"),
        ({"x": jaxmc.parallel_tempering(walk), "k": jaxmc.enumeration([0])}, "outermost"),
    ],
)
def test_a_mistake_in_the_blocks_is_named(blocks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        short(key(), lambda p: normal(p["x"]), {"x": jnp.zeros(2), "k": np.int32(0)}, jaxmc.gibbs(blocks))


def test_the_exact_answer_for_the_pumps_is_the_published_one():
    np.testing.assert_allclose(pump_failures.exact(), [2.4730491, 0.7137377], rtol=1e-6)
    assert stats.entropy(change_point.exact()) > 1  # so that matching it means something


def test_a_discrete_conditional_is_checked_where_it_never_goes_and_not_refused_for_cancellation():
    with pytest.raises(ValueError, match="does not match"):
        short(key(), lambda z: 0.0 * z, 0, jaxmc.conditional(lambda z: dist.Bernoulli(logits=-12.0)))
    y, years = np.random.default_rng(0).poisson(np.where(np.arange(50) < 20, 5000, 5030)), np.arange(50)

    def joint(p):
        return jax.scipy.stats.poisson.logpmf(y, jnp.where(years < p["k"], *p["rates"])).sum()

    def change(p):
        a, b = p["rates"]
        return dist.Categorical(logits=jnp.cumulative_sum(y * jnp.log(a / b) - (a - b), include_initial=True))

    kernel = jaxmc.gibbs({"k": jaxmc.conditional(change), "rates": jaxmc.random_walk(10.0)})
    assert np.ptp(short(key(), joint, {"k": 20, "rates": np.array([5000.0, 5030.0])}, kernel).draws["k"]) > 0


def test_a_collapsed_block_must_be_followed_by_what_it_integrates_out():
    collapsed = jaxmc.coordinatewise(jaxmc.conditional(lambda p, i: dist.Normal(), collapsed=True))
    for blocks, scan in (({"x": collapsed, "y": walk}, "random"), ({"y": walk, "x": collapsed}, "systematic")):
        with pytest.raises(ValueError, match="redrawn next"):
            jaxmc.gibbs(blocks, scan)
