import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

from jaxmc._backend.threefry import threefry
from jaxmc.random.noise import Noise, seed, unit_interval
from jaxmc.random.normal import box_muller, standard_normal
from tests.helpers import key

words = st.integers(0, 2**32 - 1).map(np.uint32)


@given(words, words, words, words)
def test_threefry_matches_jax_bit_for_bit(k0, k1, x0, x1):
    np.testing.assert_array_equal(threefry((k0, k1), (x0, x1)), threefry_2x32((k0, k1), np.array([x0, x1])))
    wide, zero = np.array([k0, k1, x0, k0 ^ x1]), np.uint32(0)
    folded = jax.random.fold_in(jax.random.wrap_key_data(wide, impl="threefry4x32"), x1)
    np.testing.assert_array_equal(threefry(tuple(wide), (zero, zero, zero, x1)), jax.random.key_data(folded))


def test_box_muller_is_exact_to_float32_precision_and_symmetric():
    lengths = np.geomspace(1, 2**31 - 1, 5000).astype(np.int64) | 1
    angles = np.random.default_rng(0).integers(-(2**29), 2**29, len(lengths)) * 2 + 1

    def pair(angles, half):
        words = [jnp.asarray(x.astype(np.uint32)) for x in (2 * lengths, 2 * angles + half)]
        return np.array([box_muller(2 * words, jnp.full(len(lengths), seat)) for seat in (0, 1)])

    radius, turn = np.sqrt(-2 * np.log(lengths.astype(np.float32).astype(float) / 2**31)), angles * np.pi / 2**31
    np.testing.assert_allclose(pair(angles, 0), radius * np.array([np.cos(turn), np.sin(turn)]), 0, 2e-6)
    np.testing.assert_array_equal(pair(-angles, 1), -pair(angles, 0))


def test_normal_is_the_quantile_to_float32_precision_in_both_tails():
    odd = np.geomspace(1, 2**31 - 1, 5000).astype(np.int64) | 1
    exact = stats.norm.isf(odd / 2**32)
    np.testing.assert_allclose(standard_normal(odd.astype(np.uint32)), exact, rtol=2e-6, atol=3e-7)
    np.testing.assert_allclose(standard_normal((-odd).astype(np.uint32)), -exact, rtol=2e-6, atol=3e-7)


def test_uniforms_never_reach_the_ends():
    low, high = unit_interval(jnp.array([0, 2**32 - 1], jnp.uint32))
    assert 0 < low < 1e-9 and 1 - 1e-7 < high < 1


def test_steps_roles_and_elements_are_uncorrelated():
    noise = Noise.of(seed(key()), 40_000)
    sources = [
        noise,
        noise["a"],
        noise["b"],
        noise.at(0),
        noise.at(1),
        noise["a"].at(0),
        noise.at(0)["a"],
        noise.at(0).at(0),
    ]
    rows = np.concatenate([source.normal((2,)) for source in sources])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / 200


def test_a_chain_has_the_same_noise_however_many_there_are():
    noise = Noise.of(seed(key()), 100)
    np.testing.assert_array_equal(noise.uniform((3,))[:, :7], noise.resized(7).uniform((3,)))


def test_old_and_typed_keys_agree_and_other_things_are_refused():
    np.testing.assert_array_equal(seed(jax.random.PRNGKey(3)), seed(key(3)))
    for bad in (0, jax.random.split(key(), 2), jnp.zeros(2)):
        with pytest.raises(TypeError, match="one JAX key"):
            seed(bad)


@pytest.mark.parametrize(("first", "count"), [(0, 1), (4, 5), (8, 33), (64, 64), (4, 530)])
def test_a_block_of_chains_has_the_noise_that_it_has_in_the_whole_run(first, count):
    def draws(first, count):
        noise = Noise.of(seed(key()), count, np.int32(first)).at(3)["role"]
        exact = [noise.uniform((3,)), noise.uniform(), noise.integers(1000, (2, 2)), noise.words()[1]]
        return exact, noise.normal((3,))

    block, (wholes, normals) = jax.jit(draws, static_argnums=(0, 1))(first, count), draws(0, 576)
    for part, whole in zip(block[0], wholes, strict=True):
        np.testing.assert_array_equal(part, whole[..., first : first + count])
    np.testing.assert_allclose(block[1], normals[..., first : first + count], 0, 2e-6)  # rounding may differ


@pytest.mark.parametrize(("count", "shards"), [(4, 4), (12, 2), (21, 3), (32, 2), (7, 2)])
def test_shards_change_no_noise(count, shards):
    def draws(shards):
        noise = Noise.of(seed(key()), count, np.int32(8), shards).at(3)["role"]
        return noise.uniform((3,)), noise.normal()

    (uniform, normal), whole = jax.jit(draws, static_argnums=0)(shards), draws(1)
    np.testing.assert_array_equal(uniform, whole[0])
    np.testing.assert_allclose(normal, whole[1], 0, 2e-6)


@pytest.mark.parametrize(("law", "cdf"), [("uniform", stats.uniform.cdf), ("normal", stats.norm.cdf)])
def test_four_chains_that_share_a_counter_are_independent(law, cdf):
    u = cdf(getattr(Noise.of(seed(key()), 400_000, np.int32(0)), law)((2,)))
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    assert stats.chisquare(np.histogramdd(u.reshape(-1, 4), 8, [(0, 1)] * 4)[0].ravel()).pvalue > 1e-3


def test_what_decides_a_start_keeps_its_stream():
    """A checkpoint is recognised by the model's values at its starts, which may come from any distribution."""
    words = seed(key())
    for rows, chains in [(1, 1), (3, 5), (2, 64), (2, 4096)]:
        counters = np.indices((rows, chains), np.uint32)
        expected = threefry_2x32(tuple(words), counters.ravel()).reshape(counters.shape)[0]
        np.testing.assert_array_equal(Noise.of(words, chains).uniform((rows,)), unit_interval(expected))
