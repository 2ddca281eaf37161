"""Sweeps with local terms and caches: what is refused, what is tuned, and that a step copies no large array."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from benchmarks import local_models
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.core.tree import repeat_chains
from jaxmc.extend import Noise, Setting
from jaxmc.kernels import chromatic
from jaxmc.kernels.faults import audit
from tests.helpers import assert_covers, assert_same, cases, key, short

SIZE, BITS = 200, jnp.array([1, 2], jnp.uint32)
PARITY = np.arange(SIZE) % 2


def bound(kernel, logdensity, position, args=(), chains=16):
    model = Model.of(logdensity, make_space(position), args)
    return model, kernel.bind(Setting.of(model, args, chains)), repeat_chains(position, chains)


def ring(x, *_):
    return jnp.where(jnp.all(x > -6), jnp.sum(0.4 * x * jnp.roll(x, 1) - x**2 / 2), -jnp.inf)


def site(x, i, value, slips=(0.0,) * 5):
    """Each slip is one mistake: a halved bond, no bond across the seam, no wall, a false wall, the old value."""
    right = jnp.where((i == SIZE - 1) & (slips[1] > 0), 0, x[(i + 1) % SIZE])
    terms = (0.4 - 0.2 * slips[0]) * value * (x[i - 1] + right) - jnp.where(slips[4], x[i], value) * value / 2
    return jnp.where((value > -6 - 99 * slips[2]) & (value < 99 - 94 * slips[3]), terms, -jnp.inf)


SWEEPS = {
    "chromatic": jaxmc.chromatic(jaxmc.random_walk(), PARITY, local=site),
    "coordinatewise": jaxmc.coordinatewise(jaxmc.slice_sampler(), local=site),
}
START = jnp.asarray(np.random.default_rng(0).normal(size=SIZE), jnp.float32)


@pytest.mark.parametrize("name", cases(SWEEPS, ["coordinatewise"]))
def test_wrong_local_terms_are_refused_by_name(name, unoptimised):
    start = START.at[0].set(2.0)
    assert not audit(*bound(SWEEPS[name], ring, start, (np.zeros(5),)), BITS)
    for slips in np.eye(5):
        with pytest.raises(ValueError, match="given as local in the kernel does not match"):
            audit(*bound(SWEEPS[name], ring, start, (slips,)), BITS)


def test_a_missing_neighbour_is_seen_from_a_start_at_zero_at_any_scale(unoptimised):
    def chain(x, scale, share):
        return (0.3 * jnp.sum(x[1:] * x[:-1]) - jnp.sum(x**2) / 2) / scale**2

    def local(x, i, value, scale, share):
        return (
            0.3 * value * (jnp.where(i > 0, x[i - 1], 0) + jnp.where(i < 5, share * x[i + 1], 0)) - value**2 / 2
        ) / scale**2

    kernel = jaxmc.coordinatewise(jaxmc.hmc(), local=local)
    for scale in (0.001, 0.02, 1.0, 100.0):
        assert not audit(*bound(kernel, chain, jnp.zeros(6), (scale, 1.0)), BITS)
        with pytest.raises(ValueError, match="given as local"):
            audit(*bound(kernel, chain, jnp.zeros(6), (scale, 0.0)), BITS)


@pytest.mark.exhaustive
def test_smc_and_refresh_check_local_terms_too(no_search_for_modes):
    kernel = jaxmc.coordinatewise(jaxmc.random_walk(), local=lambda x, i, value, weight: -(value**2) / 2)
    with pytest.raises(ValueError, match="given as local"):
        jaxmc.smc(key(), lambda x, weight: weight * x.sum(), dist.Normal(jnp.zeros(3)), kernel=kernel, args=(1.0,))
    joint = lambda x, weight: jnp.sum(weight * x - x**2 / 2)  # noqa: E731
    state = kernel.init(key(), joint, jnp.zeros(3), args=(0.0,))
    with pytest.raises(ValueError, match="given as local"):
        kernel.refresh(joint, state, args=(1.0,))


FLIPS = {
    "plain": lambda key, s: -s,
    "a choice of one other value": lambda key, s: s * jax.random.randint(key, (), -1, 0, s.dtype),
}


@pytest.mark.parametrize("name", FLIPS)
def test_flips_in_a_fixed_order_reach_every_state(name, no_search_for_modes):
    """On a ring, a flip that costs nothing is certain, so domain walls would all move in step."""
    kernel = jaxmc.chromatic(
        jaxmc.metropolis(FLIPS[name]),
        PARITY[:8],
        local=lambda s, i, value: 0.4 * value * (s[i - 1] + s[(i + 1) % 8]),
    )
    run, t = jaxmc.sample(key(), None, jnp.ones(8, jnp.int8), kernel), np.tanh(0.4)
    assert run.converged
    assert_covers(run.expectation(lambda s: jnp.mean(s * jnp.roll(s, 1))), (t + t**7) / (1 + t**8), 0.01)


def test_booleans_stay_booleans(unoptimised):
    kernel = jaxmc.enumeration([False, True])
    assert kernel.step(key(), jnp.float32, kernel.init(key(), jnp.float32, False))[0].position.dtype == bool


def test_the_bias_with_which_a_long_sum_rounds_is_no_mistake(unoptimised):
    model = local_models.xy()
    assert not audit(*bound(model.kernel, model.logdensity, model.start), BITS)


def test_a_wrong_colouring_is_not_blamed_on_the_local_terms(unoptimised):
    colors = np.where(np.arange(SIZE) == 77, 0, PARITY)
    with pytest.raises(ValueError, match="colouring"):
        audit(*bound(jaxmc.chromatic(jaxmc.random_walk(), colors, local=site), ring, START), BITS)


def urn(z, *_):
    return jax.scipy.special.gammaln(tally(z) + 0.5).sum()


def tally(z, *_):
    return jnp.zeros(3).at[z].add(1)


def colour(z, i, slips, cache):
    others = cache - (1 - slips[0]) * (jnp.arange(3) == z[i])
    return dist.Categorical(logits=jnp.log(others + 0.5) + slips[2] * (i == 123) * jnp.arange(3))


RECOUNT = jaxmc.cache(tally, lambda counts, z, i, new, slips: counts.at[z[i]].add(slips[1] - 1).at[new].add(1))
URN, BALLS = jaxmc.coordinatewise(jaxmc.conditional(colour), cache=RECOUNT), jnp.arange(SIZE) % 3


def test_a_wrong_update_and_a_conditional_that_is_wrong_at_one_entry_are_refused(unoptimised):
    assert not audit(*bound(URN, urn, BALLS, (np.zeros(3),)), BITS)
    for slips, message in zip(np.eye(3), ("conditional of", "cache's update", "conditional of"), strict=True):
        with pytest.raises(ValueError, match=message):
            audit(*bound(URN, urn, BALLS, (slips,)), BITS)


def test_under_jit_a_wrong_update_voids_the_run(unoptimised):
    def broken(slips):
        return short(key(), None, BALLS, URN, args=(slips,)).findings["broken"].found

    assert list(map(jax.jit(broken), np.eye(3, dtype=np.float32)[:2])) == [False, True]


def test_each_entry_of_a_class_is_tuned_for_itself_and_needs_no_joint(no_search_for_modes):
    sd, lower = np.geomspace(0.01, 100, 6, dtype=np.float32), np.arange(6.0)

    def half_normal(x, i, value):
        return -(((value - jnp.asarray(lower)[i]) / jnp.asarray(sd)[i]) ** 2) / 2

    kernel = jaxmc.chromatic(jaxmc.random_walk(), [0, 1, 0, 0, 0, 0], local=half_normal)
    run = jaxmc.sample(key(), None, lower + 1, kernel, constraints=constraints.greater_than(lower))
    assert run.converged and 0.3 < run.acceptance_rate < 0.55
    assert_covers(run.expectation(lambda x: (x - lower) / sd), np.full(6, (2 / np.pi) ** 0.5), 0.01)


@pytest.mark.exhaustive
def test_rows_may_be_simplices_and_hold_a_sweep_of_their_own():
    alpha = jnp.array([[1.0, 2, 3], [5, 1, 1]])
    joint, local = lambda p: jnp.sum((alpha - 1) * jnp.log(p)), lambda p, i, row: jnp.sum((alpha[i] - 1) * jnp.log(row))
    kernel = jaxmc.coordinatewise(jaxmc.hmc(), local=local, entry_ndim=1)
    run = jaxmc.sample(key(), joint, jnp.ones((2, 3)) / 3, kernel, constraints=constraints.simplex)
    assert_covers(run.expectation(), alpha / alpha.sum(1, keepdims=True), 0.01)
    kernel = jaxmc.chromatic(jaxmc.coordinatewise(jaxmc.random_walk()), [0, 0], local=local)
    run = jaxmc.sample(key(), joint, jnp.ones((2, 3)) / 3, kernel, constraints=constraints.interval(0, 1))
    assert_covers(run.expectation(), alpha / (alpha + 1), 0.01)


def test_the_size_of_a_tile_changes_nothing(monkeypatch, unoptimised):
    model, kernel, value = bound(SWEEPS["chromatic"], ring, START)
    results = []
    for tile in (16 * 7, 2**20):
        monkeypatch.setattr(chromatic, "_TILE", tile)
        end, info = jax.jit(lambda x: kernel.advance(Noise.of(BITS, 16), model.target(), x))(value)
        results.append((end, info.accepted, info.evidence.accepted))
    assert_same(*results)


def test_a_step_copies_neither_the_array_nor_a_table():
    """Which would make a sweep's time quadratic."""
    word = jnp.arange(SIZE) % 77
    counts = jaxmc.cache(
        lambda z: jnp.zeros((77, 3)).at[word, z].add(1),
        lambda n, z, i, new: n.at[word[i], z[i]].add(-1).at[word[i], new].add(1),
    )
    kernel = jaxmc.coordinatewise(
        jaxmc.enumeration(range(3)), local=lambda z, i, k, cache: cache[word[i], k] - (k == z[i]), cache=counts
    )
    model, kernel, value = bound(kernel, None, BALLS)
    text = jax.jit(lambda x: kernel.advance(Noise.of(BITS, 16), model.target(), x)).lower(value).compile().as_text()
    copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", text[: text.index("ENTRY")])
    assert " while(" in text and not {"200,16", "200,1,16", "77,3,16", "3696"} & set(copies)


def test_a_wrong_ratio_is_refused(unoptimised):
    def stretch(key, x, sign):
        log_factor = jax.random.normal(key)
        return x * jnp.exp(log_factor), sign * log_factor

    def check(sign):
        model, kernel, _ = bound(jaxmc.metropolis(stretch, False), lambda x, _: jnp.log(x) - x, jnp.ones(()), (sign,))
        return audit(model, kernel, np.random.default_rng(0).gamma(2, size=64).astype("float32"), BITS, settled=True)

    assert not check(1.0)
    with pytest.raises(ValueError, match="ratio that the move"):
        check(-1.0)


def sweep(**options):
    return jaxmc.coordinatewise(jaxmc.random_walk(), **options)


BAD = {
    "must return a scalar": lambda: sweep(local=lambda x, i, value: x),
    "local takes a function": lambda: sweep(local=3),
    "of more than 2 axes": lambda: sweep(entry_ndim=2),
    "entry_ndim": lambda: sweep(entry_ndim=-1),
    "must come from jaxmc.cache": lambda: sweep(cache=(jnp.sum, jnp.sum)),
    "but build gives": lambda: sweep(cache=jaxmc.cache(jnp.sum, lambda total, x, i, value: x)),
    "colors has shape": lambda: jaxmc.chromatic(jaxmc.random_walk(), [0, 1]),
    "has no index": lambda: jaxmc.coordinatewise(sweep(local=site), entry_ndim=1),
    r"must return \(proposal": lambda: jaxmc.metropolis(lambda key, x: x, symmetric=False),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmc.sample(key(), jnp.sum, jnp.zeros((3, 2)), BAD[message]())


@pytest.mark.exhaustive
def test_a_colouring_is_checked_for_a_conditional_with_no_density():
    def draw(x, i):
        return types.SimpleNamespace(sample=lambda key: 0.4 * (x[i - 1] + x[(i + 1) % SIZE]) + jax.random.normal(key))

    kernel = jaxmc.conditional(draw, check=False)
    assert not audit(*bound(jaxmc.chromatic(kernel, PARITY), ring, START), BITS)
    with pytest.raises(ValueError, match="colouring"):
        audit(*bound(jaxmc.chromatic(kernel, 0 * PARITY), ring, START), BITS)
