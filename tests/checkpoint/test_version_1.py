"""Files that jaxmc 0.4.0 wrote open whole."""

import zipfile

import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc.checkpoint.archive import Archive
from jaxmc.checkpoint.checkpoint import Checkpoint
from jaxmc.checkpoint.names import ADDED, named_leaves
from jaxmc.extend import Kernel, pytree
from tests.checkpoint import version_1
from tests.helpers import ROOT, assert_covers, key


@pytest.mark.parametrize("stage", version_1.STAGES)
@pytest.mark.parametrize("name", version_1.CALLS)
def test_every_array_is_restored_and_the_run_goes_on(name, stage, tmp_path, monkeypatch):
    with zipfile.ZipFile(ROOT / "tests/checkpoint/version-1.zip") as files:
        path = files.extract(f"{name}/{stage}", tmp_path)
    stored = {part: Archive(path).read(part) for part in Archive(path).names() if part != "identity"}
    restored, restore = {}, Checkpoint.restore

    def recorded(checkpoint, part, fresh):
        tree = restore(checkpoint, part, fresh)
        restored[part] = {name: np.array(leaf) for name, leaf in named_leaves(tree).items()}
        return tree

    monkeypatch.setattr(Checkpoint, "restore", recorded)
    run = version_1.sample(name, path)
    for part, arrays in stored.items():
        if part.startswith("draws/"):
            first = int(part.removeprefix("draws/"))
            for i, pack in enumerate(run.packs):
                np.testing.assert_array_equal(pack[:, first : first + arrays["0"].shape[1]], arrays[str(i)])
        else:
            assert all(name.endswith(ADDED) for name in restored[part].keys() - arrays.keys())
            for label, array in arrays.items():
                np.testing.assert_array_equal(restored[part][label], array)  # in every copy, if there are now more
    assert abs(run.expectation().value["b"] - 4) < 0.5


def test_coordinates_inside_bounds_around_zero_are_moved_to_todays_origin(tmp_path):
    """0.4.0 wrote this call's file, and measured its coordinates from elsewhere."""
    with zipfile.ZipFile(ROOT / "tests/checkpoint/version-1-around-zero.zip") as files:
        path = files.extract("finished", tmp_path)
    supports = {"a": constraints.interval(-3.0, 300.0), "b": constraints.greater_than(-50.0)}
    call = key(), lambda p: -0.5 * ((p["a"] - 2) ** 2 + (p["b"] - 2) ** 2), {"a": 1.0, "b": 1.0}, jaxmc.random_walk()
    run = jaxmc.sample(*call, constraints=supports, num_chains=64, num_draws=24, checkpoint=path)
    for name, draws in run.draws.items():
        np.testing.assert_allclose(run.last_position[name], draws[:, -1], atol=1e-4)
    assert_covers(jaxmc.resume(run, 24).expectation(), [2, 2], 0.2)


def test_a_new_field_of_ours_must_be_given_a_name():
    @pytree
    class Novel(Kernel):
        __module__ = "jaxmc.kernels.novel"
        width: float = 1.0

    with pytest.raises(NotImplementedError, match=r"no name for Novel\.width"):
        named_leaves(Novel())
