"""Files that jaxmc 0.4.0 wrote open whole."""

import zipfile

import numpy as np
import pytest

from jaxmc.checkpoint.archive import Archive
from jaxmc.checkpoint.checkpoint import Checkpoint
from jaxmc.checkpoint.names import ADDED, named_leaves
from jaxmc.extend import Kernel, pytree
from tests.checkpoint import version_1
from tests.helpers import ROOT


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


def test_a_new_field_of_ours_must_be_given_a_name():
    @pytree
    class Novel(Kernel):
        __module__ = "jaxmc.kernels.novel"
        width: float = 1.0

    with pytest.raises(NotImplementedError, match=r"no name for Novel\.width"):
        named_leaves(Novel())
