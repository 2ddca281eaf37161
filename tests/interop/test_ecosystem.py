import equinox
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro.distributions as nd
import pytest

import jaxmc
from tests.helpers import assert_covers, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@pytest.fixture(scope="module")
def run():
    return short(
        key(), lambda p: normal(p["a"]) + normal(p["b"]), {"a": jnp.zeros(2), "b": 0.0}, num_chains=100, num_draws=30
    )


@pytest.mark.parametrize(
    ("kind", "names", "panels"),
    [
        ("overview", None, 9),
        ("trace", "a", 2),
        ("marginal", ["a[1]", "b"], 2),
        ("convergence", "b", 1),
        ("pairs", None, 6),
    ],
)
def test_plots(run, kind, names, panels):
    figure = run.plot(kind, names)
    assert sum(ax.get_visible() and ax.has_data() for ax in figure.axes) == panels
    plt.close(figure)


def test_plotting_an_unknown_name_is_refused(run):
    with pytest.raises(ValueError, match="No entry is named"):
        run.plot("trace", "c")


def test_a_summary_of_some_names_and_as_a_data_frame(run):
    whole, some = run.summary(), run.summary(["b", "a[1]"])
    assert some.names == ["b", "a[1]"] and some["a[1]"] == whole["a[1]"] and run.summary("a").names == ["a[0]", "a[1]"]
    assert whole.to_pandas().loc["b"].to_dict() == whole["b"]
    with pytest.raises(ValueError, match="No entry is named 'c'"):
        run.summary("c")


def test_a_long_summary_shows_the_scalars_the_start_of_each_array_and_entries_with_problems():
    def record(x):
        return {"array": jnp.arange(1, 201).at[150].set(0) * x + jnp.zeros(200).at[150].set(jnp.nan), "<z>": x}

    summary = short(key(), normal, 0.0, num_chains=64, num_draws=400, record=record).summary()
    firsts = [line.split()[0] for line in repr(summary).splitlines()[2:8]]
    assert firsts == ["<z>", "array[0]", "array[1]", "array[2]", "array[150]", "..."]
    assert "196 more of array" in repr(summary) and len(summary.to_pandas()) == 201
    assert "&lt;z&gt;" in summary._repr_html_() and "<z>" not in summary._repr_html_()


def test_numpyro_distributions_as_proposals_and_conditionals():
    def target(p):
        return normal(p["x"] - p["u"]) + jnp.where((p["u"] > 0) & (p["u"] < 3), 0, -jnp.inf)

    lopsided = jaxmc.metropolis_hastings(lambda u: nd.Uniform(u - 1, u + 2))  # a long step right has no way back
    kernel = jaxmc.gibbs({"x": jaxmc.conditional(lambda p: nd.Normal(p["u"])), "u": lopsided})
    assert_covers(jaxmc.sample(key(), target, {"x": 0.0, "u": 1.0}, kernel).expectation(), {"u": 1.5, "x": 1.5}, 0.03)


def test_an_equinox_module_as_a_position():
    arrays, rest = equinox.partition(equinox.nn.MLP(2, "scalar", 3, 1, key=key()), equinox.is_array)

    def target(arrays):
        return normal(equinox.combine(arrays, rest)(jnp.ones(2)) - 2) + sum(map(normal, jax.tree.leaves(arrays)))

    run = short(key(), target, arrays, num_chains=64, num_draws=60)
    assert run.draws.layers[0].weight.shape == (64, 60, 3, 2) and "layers.0.weight[2, 1]" in run.summary().names
    assert 1 < run.expectation(lambda arrays: equinox.combine(arrays, rest)(jnp.ones(2))).value < 2
