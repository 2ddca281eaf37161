import itertools
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import jaxmc
from jaxmc.checkpoint.archive import Archive
from tests.helpers import ROOT, assert_covers, assert_same, key, quietly, short
from tests.interop.schools import SIGMA, Y, exact, schools

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@pytest.fixture(scope="module")
def target():
    return jaxmc.from_numpyro(schools, SIGMA, y=Y)


def test_means_and_their_derivatives_in_a_prior_scale_are_exact():
    def means(scale):
        run = jaxmc.sample(key(), **jaxmc.from_numpyro(schools, SIGMA, y=Y, scale=scale), standardize=False)
        estimate = run.expectation(lambda p: jnp.stack([p["mu"], p["tau"], p["theta"][0]]))
        found.append(jax.lax.stop_gradient(estimate))
        return estimate

    found = []
    assert_covers(jaxmc.gradient(means)(5.0), (exact(5.01) - exact(4.99))[:3] / 0.02, 0.02)
    assert_covers(found[0], exact()[:3], 0.03)


def test_a_start_and_a_record_go_by_site(target):
    started = target | {"init": {"tau": 7.0, "z": 1.0}}
    still = jaxmc.metropolis(lambda key, x: x)
    run = short(key(), **started, kernel=still, record=lambda p: p["theta"] - p["mu"])
    np.testing.assert_array_equal(run.draws, 7)
    means = short(key(), **started, kernel=still, record=jaxmc.moments()).summary("theta").columns["mean"]
    np.testing.assert_array_equal(means, 7)
    with pytest.raises(ValueError, match=r"init names \['taw'\]"):
        jaxmc.sample(key(), **target | {"init": {"taw": 1.0}})
    with pytest.raises(ValueError, match=r"'z' has shape \(8,\)"):
        jaxmc.sample(key(), **target | {"init": {"z": np.ones(3)}})


def test_gibbs_blocks_and_a_fitted_proposal_see_constrained_sites():
    def model():
        numpyro.sample("y", nd.Poisson(numpyro.sample("rate", nd.Gamma(3, 2))), obs=4)

    target, kernel = jaxmc.from_numpyro(model), jaxmc.gibbs({"rate": jaxmc.conditional(lambda p: nd.Gamma(7, 3))})
    proposal = jaxmc.fit_proposal(key(), **target, kernel=kernel)
    assert jnp.median(proposal.sample(key(), 4000)["rate"]) == pytest.approx(stats.gamma.median(7) / 3, 0.06)


def test_from_numpyro_compiles_one_program(compilations):
    jaxmc.from_numpyro(schools, SIGMA, y=Y, scale=4.0)
    assert len(compilations) <= 1


def test_every_kind_of_support_has_its_law(tmp_path):
    def model():
        top = numpyro.sample("top", nd.Uniform(1, 3))
        with numpyro.handlers.scope(prefix="a"):
            numpyro.sample("below", nd.Uniform(0, top))
        numpyro.sample("weights", nd.Dirichlet(np.array([2.0, 3, 5])))
        numpyro.deterministic("squares", numpyro.sample("effects", nd.ZeroSumNormal(1.0, (3,))) ** 2)
        numpyro.sample("angle", nd.VonMises(3.0, 2.0))
        shift = numpyro.param("shift", lambda key: 4 + 0 * jax.random.normal(key))
        numpyro.sample("noisy", nd.Normal(shift + jax.random.normal(numpyro.prng_key())))

    def statistics(p):
        return [p["a/below"], p["weights"], p["squares"], jnp.cos(p["angle"] - 3), p["noisy"]]

    run = jaxmc.sample(key(), **jaxmc.from_numpyro(model) | {"init": {"a/below": 0.1}}, standardize=False)
    truth = [
        1,
        np.array([0.2, 0.3, 0.5]),
        np.full(3, 2 / 3),
        special.i1(2) / special.i0(2),
        4 + jax.random.normal(key()),
    ]
    assert_covers(run.expectation(statistics), truth, 0.02)
    assert "a/below_unconstrained" in run.last_position and "a/below_unconstrained" not in run.draws
    assert (run.draws["a/below"] < run.draws["top"]).all() and abs(run.summary("angle")["angle"]["mean"] - 3) < 0.02
    assert run.summary("top").names == ["top"]  # with no angle among the sites that it works out
    run.save(tmp_path / "run")
    assert_same(jaxmc.load(tmp_path / "run").draws, run.draws)
    assert_same(jaxmc.load(tmp_path / "run", **jaxmc.from_numpyro(model)).draws, run.draws)


DATA, CENTRES = np.array([-1.2, 0.3, 2.0]), np.array([-1.0, 1.5])


def labelled(infer=None):
    share = numpyro.sample("share", nd.Beta(2, 2))
    with numpyro.plate("row", 3):
        label = numpyro.sample("label", nd.Bernoulli(share), infer=infer)
        numpyro.sample("y", nd.Normal(numpyro.deterministic("centre", jnp.asarray(CENTRES)[label])), obs=DATA)


def labellings():
    """The mean of each label, and of the share, by a sum over all labellings."""
    labels = np.array(list(itertools.product([0, 1], repeat=3)))
    ones = labels.sum(1)
    p = special.softmax(stats.norm.logpdf(DATA, CENTRES[labels]).sum(1) + special.betaln(2 + ones, 5 - ones))
    return p @ labels, p @ (2 + ones) / 7


def test_a_marked_discrete_site_is_summed_out():
    run = jaxmc.sample(key(), **jaxmc.from_numpyro(labelled, {"enumerate": "parallel"}))
    assert list(run.draws) == ["share"] and "log_likelihood" not in run.to_arviz()
    assert_covers(run.expectation(), labellings()[1], 0.002)


def test_other_discrete_sites_are_sampled():
    def model():
        labelled()
        numpyro.sample("seen", nd.Normal(numpyro.sample("count", nd.Poisson(20.0)), 3), obs=30.0)

    run, counts = jaxmc.sample(key(), **jaxmc.from_numpyro(model)), np.arange(100)
    mean = special.softmax(stats.poisson.logpmf(counts, 20) + stats.norm.logpdf(30, counts, 3)) @ counts
    assert_covers(run.expectation(lambda p: [p["label"], p["share"], p["count"]]), [*labellings(), mean], 0.05)
    assert type(run.kernel.blocks["label"]).__name__ == "NearConditional"


def test_missing_observations_are_imputed():
    def model():
        with numpyro.plate("row", 3):
            law = nd.Normal(numpyro.sample("mu", nd.Normal(), infer={"block_plates": ["row"]}))
            numpyro.sample("y", law, obs=np.array([1.0, 0, 2]), obs_mask=np.array([True, False, True]))

    run = jaxmc.sample(key(), **jaxmc.from_numpyro(model))
    assert_covers(run.expectation(lambda p: [p["mu"], p["y"][1] ** 2]), [1, 1 + 1 + 1 / 3], 0.02)


def test_entries_that_depend_on_each_other_take_turns():
    def chain():
        scan(lambda last, _: (numpyro.sample("z", nd.Bernoulli(0.2 + 0.6 * last)), None), 0, None, 6)

    def false_plate():
        with numpyro.plate("row", 6):
            numpyro.sample("y", nd.Normal(jnp.roll(numpyro.sample("z", nd.Bernoulli(0.5)), 1)), obs=np.ones(6))

    def seldom():
        k, z = numpyro.sample("k", nd.DiscreteUniform(0, 99)), numpyro.sample("z", nd.Bernoulli(0.5).expand([4]))
        numpyro.sample("y", nd.Normal(z + (k == 37) * jnp.roll(z, 1)), obs=np.ones(4))

    for model in chain, false_plate, seldom:
        assert type(jaxmc.from_numpyro(model)["logdensity"].kernel().blocks["z"]).__name__ == "Coordinatewise"


def no_plate():
    z = numpyro.sample("z", nd.Bernoulli(0.5), infer={"enumerate": "parallel"})
    numpyro.sample("y", nd.Normal(numpyro.sample("mu", nd.Normal()) + z), obs=np.ones(2))


def invalid():
    probabilities = jnp.array([0.5, 0.9]) * jax.nn.sigmoid(numpyro.sample("m", nd.Normal()))
    numpyro.sample("y", nd.Categorical(probabilities).expand([2]), obs=np.array([0, 1]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (invalid, "invalid probs"),
        (lambda: numpyro.plate("row", 10, subsample_size=2), "'row' subsamples"),
        (lambda: numpyro.sample("k", nd.Multinomial(3, np.ones(2) / 2)), "'k' are tied together"),
        (no_plate, "'y' is in no plate"),
        (lambda: numpyro.sample("d", nd.Delta(1.0)), "'d' has a Delta"),
        (lambda: numpyro.sample("y", nd.Normal(), obs=1.0), "no latent"),
    ],
)
def test_what_cannot_be_sampled_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmc.from_numpyro(model)


def test_a_checkpoint_from_0_4_opens_whole(target, tmp_path):
    """0.4.0 wrote it by this call, in NumPyro's unconstrained space, and was stopped part of the way through."""
    with zipfile.ZipFile(ROOT / "tests/checkpoint/version-1-numpyro.zip") as files:
        path = files.extract("sampling", tmp_path)
    stored = Archive(path).read("draws/0000000000")["0"]
    options = {"kernel": jaxmc.random_walk(), "num_chains": 16, "num_draws": 24, "checkpoint": path}
    with pytest.raises(jaxmc.CheckpointError, match="differs in its init"):
        jaxmc.sample(key(), **target | {"init": {"mu": 3.0}}, **options)
    run = quietly(jaxmc.sample, key(), **target, **options)
    assert stored.shape[1] < 24 and run.draws["theta"].shape == (16, 24, 8) and (run.draws["tau"] > 0).all()
    np.testing.assert_array_equal(run.draws["tau"][:, : stored.shape[1]], stored[..., 1])
