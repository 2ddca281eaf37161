import copy
import json
import pickle
import sqlite3
import zipfile

import equinox
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest

import jaxmc
from jaxmc.checkpoint.archive import Archive
from jaxmc.saving import outline, runs
from tests.helpers import ROOT, assert_covers, assert_same, key, normal, short
from tests.saving import version_1

pytestmark = pytest.mark.usefixtures("no_search_for_modes")
DATA = np.array([1.0, 2.0, 6.0])


def location(p, y, scale):
    return normal(p["mu"] / scale) + normal(y - p["mu"])


@pytest.fixture(scope="module")
def run():
    return jaxmc.sample(key(), location, {"mu": 0.0}, args=(DATA, 1.0))


@pytest.fixture
def path(run, tmp_path):
    run.save(tmp_path / "run")
    return tmp_path / "run"


def assert_alike(loaded, run):
    assert_same((loaded.draws, loaded.stats, loaded.last_position), (run.draws, run.stats, run.last_position))
    assert repr(loaded.summary()) == repr(run.summary()) and loaded.problems == run.problems


def test_a_loaded_run_is_the_same_and_given_its_model_goes_on(run, path):
    def terms(p, y, scale):
        return -((y - p["mu"]) ** 2) / 2

    assert_alike(loaded := jaxmc.load(path), run)
    assert loaded.kernel.step_size == run.kernel.step_size and loaded.to_arviz(terms).equals(run.to_arviz(terms))
    assert loaded.expectation().value == pytest.approx({"mu": float(run.expectation().value["mu"])})
    assert_alike(jaxmc.resume(jaxmc.load(path, location), 100), jaxmc.resume(run, 100))
    with pytest.raises(ValueError, match="needs its model again"):
        jaxmc.resume(loaded, 10)


def test_given_its_model_it_can_be_differentiated(path):
    slope = jaxmc.gradient(lambda scale: jaxmc.load(path, location, args=(DATA, scale)).expectation())(1.0)
    assert_covers(slope, 9 / 8, 0.02)  # of 9 / (3 + 1 / scale^2)


def test_another_model_or_other_data_are_refused(path):
    for model, args in (location, (DATA + 0.01, 1.0)), (lambda p, y, scale: normal(p["mu"]), None):
        with pytest.raises(ValueError, match="not the model"):
            jaxmc.load(path, model, args=args)


def test_a_change_that_a_large_log_density_rounds_away_is_refused_too(tmp_path):
    short(key(), lambda x: normal(x) - 1e6, 1.0).save(tmp_path / "run")
    with pytest.raises(ValueError, match="not the model"):
        jaxmc.load(tmp_path / "run", lambda x: normal(x / 2) - 1e6)


def test_a_saved_log_likelihood_outlives_the_return_of_the_model(run, path):
    run.save(path, lambda p, y, scale: y - p["mu"])
    jaxmc.load(path, location).save(path)
    np.testing.assert_allclose(jaxmc.load(path).to_arviz(pool=False).log_likelihood["y"][..., 2], 6 - run.draws["mu"])


def test_pickle_joblib_and_copy(run, tmp_path):
    joblib.dump(pickle.loads(pickle.dumps(run)), tmp_path / "run")
    assert_alike(loaded := joblib.load(tmp_path / "run"), run)
    assert loaded.with_model(location).converged and copy.deepcopy(run).precomputed is None


def test_large_arrays_go_in_blocks(run, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_BLOCK", 100_000)
    run.save(tmp_path / "run")
    assert_alike(jaxmc.load(tmp_path / "run"), run)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(run, path, monkeypatch):
    def fill_the_disk(archive, parts):
        archive.path.write_bytes(b"half")
        raise OSError("full")

    before = path.read_bytes()
    monkeypatch.setattr(Archive, "write", fill_the_disk)
    with pytest.raises(OSError, match="full"):
        run.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_damaged_file_is_refused(path):
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    for damaged in b"", whole[:middle], whole[:middle] + bytes(64) + whole[middle + 64 :], b"text" * 100:
        path.write_bytes(damaged)
        with pytest.raises(jaxmc.CheckpointError, match="damaged"):
            jaxmc.load(path)
    path.write_bytes(whole)
    sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(jaxmc.CheckpointError, match="needs a newer jaxmc"):
        jaxmc.load(path)
    with pytest.raises(FileNotFoundError):
        jaxmc.load(path.with_name("missing"))


def test_a_position_keeps_its_classes_or_gets_a_stand_in_that_reads_alike(tmp_path):
    class Local(equinox.Module):
        weight: jax.Array

    def target(p):
        return sum(map(normal, jax.tree.leaves(p)))

    init = version_1.Pair(equinox.nn.Linear(2, 1, key=key()), Local(jnp.ones(2, jnp.bfloat16)))
    (run := short(key(), target, init, jaxmc.random_walk())).save(tmp_path / "run")
    loaded = jaxmc.load(tmp_path / "run")
    assert type(loaded.draws.a) is equinox.nn.Linear and loaded.summary().names == run.summary().names
    assert_same(loaded.draws.b.weight, run.draws.b.weight)
    assert_same(loaded.with_model(target, init).draws, run.draws)


@pytest.mark.parametrize("name", version_1.CALLS)
def test_files_of_version_1_open(name, tmp_path, unoptimised):
    with zipfile.ZipFile(ROOT / "tests/saving/version-1.zip") as files:
        path, means = files.extract(name, tmp_path), json.loads(files.read("means.json"))[name]
    np.testing.assert_allclose(jaxmc.load(path).summary().columns["mean"], means, 1e-5, 1e-6)
    logdensity, _, kernel, options = version_1.CALLS[name]
    assert jaxmc.load(path, logdensity, kernel=kernel, record=options.get("record")).precomputed is None


def test_the_names_in_the_format_have_not_changed():
    """A class may gain a field that has a default. Anything else needs a migration."""
    with zipfile.ZipFile(ROOT / "tests/saving/version-1.zip") as files:
        for name, fields in json.loads(files.read("classes.json")).items():
            assert set(fields) <= set(outline.fields(outline.classes()[name])), name
