"""A function that a run keeps as traced is refused once something that it reads has changed."""

import dataclasses
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import distributions as dist
from jaxmc.core.traced import check_current, snapshots, trace
from tests.helpers import key, quietly, short

pytestmark = pytest.mark.usefixtures("unoptimised")
SCALE = 1.0


def kept(fn):
    with snapshots():
        return trace(fn, np.float32(0))


def helper(x):
    return SCALE * x


@dataclasses.dataclass(slots=True)
class Line:
    slope: float

    def at(self, x):
        return self.slope * x


def test_every_way_of_changing_a_value_is_named(monkeypatch):
    array, table, line, module = np.arange(3.0), {"a": [1.0, 2.0]}, Line(1.0), types.ModuleType("settings")
    module.scale = 1.0
    monkeypatch.setitem(globals(), "settings", module)
    cases = {
        "'SCALE'": (lambda x: helper(x), lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)),
        "'array'": (lambda x: x * array, lambda: np.copyto(array, array[::-1])),
        r"table\['a'\]": (lambda x: x * table["a"][1], lambda: table["a"].reverse()),
        "slope": (functools.partial(line.at), lambda: setattr(line, "slope", 2.0)),
        "settings.scale": (lambda x: x * settings.scale, lambda: setattr(module, "scale", 2.0)),  # noqa: F821
    }
    for name, (fn, change) in cases.items():
        check_current(traced := kept(fn))
        change()
        with pytest.raises(ValueError, match=f"{name}.* has changed"):
            check_current(traced)


def test_changes_that_do_not_matter_and_randomness_pass():
    calls, data, rng = [], {"used": np.ones(2), "unused": 1}, np.random.default_rng(0)
    counting, random = kept(lambda x: calls.append(1) or x * data["used"]), kept(lambda x: x + rng.normal())
    calls.append(1)
    data |= {"used": np.ones(2), "unused": 2}
    for _ in range(2):
        check_current((counting, random))
    assert len(calls) == 3  # traced again once only


def test_a_function_that_closed_over_a_tracer_holds_none_but_still_sees_a_global(monkeypatch):
    with jax.checking_leaks():
        traced = jax.jit(lambda a: kept(lambda x: helper(x) * a))(2.0)
    check_current(traced)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    with pytest.raises(ValueError, match="SCALE"):
        check_current(traced)


def test_runs_of_the_same_code_compile_once_and_each_watch_their_own_variables(compilations):
    def run(mean):
        return short(key(), None, 0.0, jaxmc.conditional(lambda _: dist.Normal(jnp.sum(mean), 1.0)))

    first, second, third = np.zeros(2), np.ones(2), np.ones(2)
    run(first)
    compilations.clear()
    later = run(second)
    first += 1
    assert not compilations and abs(quietly(jaxmc.resume, later, 12).draws.mean() - 2) < 0.5
    state = later.kernel.init(key(), None, 0.0)
    second += 1
    for reuse in (
        lambda: jaxmc.resume(later, 12),
        lambda: jaxmc.resume(later, 12, args=()),
        lambda: jax.jit(lambda run: jaxmc.resume(run, 12))(later),
        lambda: short(key(), None, 0.0, later.kernel),
        lambda: later.kernel.step(key(), None, state),
    ):
        with pytest.raises(ValueError, match="'mean' has changed"):
            reuse()
    run(third)
    alive = weakref.ref(third)
    del third
    gc.collect()
    assert alive() is None


@pytest.mark.exhaustive
def test_a_loop_variable_that_has_moved_on_is_refused():
    runs = [short(key(), lambda x: -((x - mean) ** 2), 0.0, jaxmc.random_walk()) for mean in (0.0, 1.0)]  # noqa: B023
    quietly(jaxmc.resume, runs[1], 12)
    with pytest.raises(ValueError, match="'mean' has changed"):
        jaxmc.resume(runs[0], 12)
