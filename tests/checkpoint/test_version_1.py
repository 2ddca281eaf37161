"""Files that jaxmc 0.4.0 wrote open whole."""

import zipfile

import numpy as np
import pytest

from jaxmc.chains.archive import Archive
from tests.checkpoint import version_1
from tests.helpers import ROOT


@pytest.mark.parametrize("stage", version_1.STAGES)
@pytest.mark.parametrize("name", version_1.CALLS)
def test_it_keeps_its_draws_and_goes_on(name, stage, tmp_path):
    with zipfile.ZipFile(ROOT / "tests/checkpoint/version-1.zip") as files:
        path = files.extract(f"{name}/{stage}", tmp_path)
    blocks = [Archive(path).read(part)["0"] for part in Archive(path).names() if part.startswith("draws/")]
    run = version_1.sample(name, path)
    assert abs(run.expectation().value["b"] - 4) < 0.5
    if blocks:
        stored = np.concatenate(blocks, 1)
        np.testing.assert_array_equal(run.packs[0][:, : stored.shape[1]], stored)
