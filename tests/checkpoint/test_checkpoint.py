import shutil
import sqlite3
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc.checkpoint import archive
from jaxmc.extend import Info, Kernel, pytree, static
from jaxmc.mcmc import progress
from tests.helpers import ROOT, assert_same, finish, key, normal, quietly, short, spawn


def target(x, mean):
    return normal(x - mean)


def sample(path, number=0, logdensity=target, init=0.0, kernel=jaxmc.random_walk(), **options):
    options = {"args": (1.0,), "num_chains": 64, "num_draws": 40, "thin": 3} | options
    return quietly(jaxmc.sample, key(number), logdensity, init, kernel, checkpoint=path, **options)


@pytest.fixture
def saving_often(monkeypatch):
    monkeypatch.setattr(progress, "_CHUNK", 0)
    monkeypatch.setattr(progress, "_SAVE_EVERY", 0)
    monkeypatch.setattr(progress, "_SAVE_SHARE", np.inf)


def outcome(run):
    return run.moments if run.job.streaming else run.draws, run.acceptance_rate, run.num_warmup, run.converged


@pytest.mark.parametrize("record", [None, jaxmc.moments()], ids=["draws", "moments"])
def test_interrupted_again_and_again_it_equals_the_unbroken_run(record, tmp_path, monkeypatch, saving_often):
    whole, write, calls, stops = sample(None, record=record), archive.Archive.write, [], []

    def interrupted(self, parts):
        calls.append(set(parts))
        if len(calls) % 12 == 0 or (set(parts) == {"burn_in", "chains"} and set(parts) not in stops):
            stops.append(set(parts))
            raise KeyboardInterrupt
        write(self, parts)

    monkeypatch.setattr(archive.Archive, "write", interrupted)
    for _ in range(100):
        try:
            run = sample(tmp_path / "run", record=record)
            break
        except KeyboardInterrupt:
            continue
    assert {"pilots", "burn_in", "clock"} <= set().union(*stops)
    assert_same(outcome(run), outcome(whole))
    calls.clear()
    assert_same(outcome(sample(tmp_path / "run", record=record)), outcome(whole))
    assert calls == []


def test_sigkill_at_random_moments_loses_nothing(tmp_path):
    """The kills land in the middle of writes. That a run picks up from any save is the test above."""
    assert "20 kills" in finish(spawn("checkpoint/killed_writer.py", tmp_path / "run"))


def test_a_full_disk_leaves_the_last_save(tmp_path, monkeypatch, saving_often):
    connect = sqlite3.connect

    def small(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.execute("PRAGMA max_page_count = 14")
        return db

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", small)
        with pytest.raises(OSError, match="full"):
            sample(tmp_path / "run")
    assert "pilots" in archive.Archive(tmp_path / "run").names()
    assert_same(sample(tmp_path / "run").draws, sample(None).draws)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run"
    sample(path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"number": 1}, "key"),
        ({"args": (1.0001,)}, "args"),
        ({"init": 0.5}, "init"),
        ({"thin": 2}, "thin"),
        ({"kernel": jaxmc.random_walk(0.3)}, "kernel"),
        ({"logdensity": lambda x, mean: 1.000001 * target(x, mean)}, "model or data"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_untouched(change, named, saved, tmp_path):
    (path := tmp_path / "run").write_bytes(saved)
    with pytest.raises(jaxmc.CheckpointError, match=f"differs in its {named}"):
        sample(path, **change)
    assert path.read_bytes() == saved


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:-2000] + bytes(x ^ 1 for x in data[-2000:-1990]) + data[-1990:],
    "a name": lambda data: data.replace(b"clock", b"clocj"),
    "another file": lambda data: b"a thesis" * 100,
    "newer": lambda data: data[:63] + b"\x02" + data[64:],
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused_and_untouched(name, saved, tmp_path):
    (path := tmp_path / "run").write_bytes(data := DAMAGE[name](saved))
    with pytest.raises(jaxmc.CheckpointError, match=r"damaged|newer"):
        sample(path)
    assert path.read_bytes() == data


def test_a_checkpoint_under_jit_or_in_no_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="inside jit"):
        jax.jit(lambda x: sample(tmp_path / "run", init=x))(jnp.zeros(()))
    with pytest.raises(jaxmc.CheckpointError, match="folder that exists"):
        sample(tmp_path / "missing" / "run")


def test_a_version_1_file_opens_whole_and_goes_on(tmp_path):
    """The fixture is `sample` above, with the default kernel, stopped part of the way through its draws."""
    path = shutil.copy(ROOT / "tests/checkpoint/version-1.checkpoint", tmp_path)
    stored = archive.Archive(path).read("draws/0000000000")["0"][..., 0]
    run = sample(path, kernel=jaxmc.hmc())
    assert 0 < stored.shape[1] < 40
    np.testing.assert_array_equal(run.draws[:, : stored.shape[1]], stored)
    assert run.converged and abs(run.draws.mean() - 1) < 0.1


def test_a_second_run_on_a_checkpoint_in_use_is_refused_and_the_first_goes_on(tmp_path, monkeypatch):
    write, refusals = archive.Archive.write, []

    def with_a_rival(self, parts):
        with pytest.raises(jaxmc.CheckpointError, match="in use") as refusal:
            sample(self.path)
        refusals.append(refusal)
        write(self, parts)

    with monkeypatch.context() as patch:
        patch.setattr(archive.Archive, "write", with_a_rival)
        run = sample(tmp_path / "run")
    assert refusals and [path.name for path in tmp_path.iterdir()] == ["run"]
    assert_same(sample(tmp_path / "run").draws, run.draws)


def test_a_file_that_another_connection_holds_is_waited_for_or_said_to_be_in_use(saved, tmp_path, monkeypatch):
    (path := tmp_path / "run").write_bytes(saved)
    other = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    other.execute("BEGIN EXCLUSIVE")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "_WAIT", 0.01)
        for use in (lambda: sample(path), lambda: archive.Archive(path).write({})):
            with pytest.raises(jaxmc.CheckpointError, match="in use"):
                use()
    threading.Timer(0.5, other.close).start()
    assert_same(sample(path).draws, sample(None).draws)


@pytree
class Leap(Kernel):
    size: int = static()

    def advance(self, noise, target, x):
        return x + self.size, Info.certain(noise.num_chains, {})


@pytree
class Mapped(Kernel):
    fn: object = static()
    law: object = jaxmc.distributions.Normal(0.0, 2.0)

    def advance(self, noise, target, x):
        return self.fn(x) + self.law.loc, Info.certain(noise.num_chains, {})


def test_other_code_in_a_static_field_and_another_complex_argument_are_refused(tmp_path):
    def run(fn, w):
        return jaxmc.sample(
            key(), lambda x, w: normal(x), 0.0, Mapped(fn), args=(w,), num_warmup=0, checkpoint=tmp_path / "run"
        )

    with warnings.catch_warnings(action="ignore", category=jaxmc.SamplingWarning):
        run(lambda x: x, 1j)
    with pytest.raises(jaxmc.CheckpointError, match="model or data"):
        run(lambda x: -x, 1j)
    with pytest.raises(jaxmc.CheckpointError, match="complex args"):
        run(lambda x: x, 2j)


@pytest.mark.parametrize("kernel", [jaxmc.ensemble, Leap, lambda size: Mapped(lambda x: x + size)])
def test_a_kernel_that_differs_in_a_python_int_or_a_static_field_is_refused(kernel, tmp_path):
    first = sample(tmp_path / "run", kernel=kernel(0), num_warmup=0)
    assert_same(sample(tmp_path / "run", kernel=kernel(0), num_warmup=0).draws, first.draws)
    with pytest.raises(jaxmc.CheckpointError, match="kernel's settings"):
        sample(tmp_path / "run", kernel=kernel(1), num_warmup=0)


@pytest.mark.parametrize("kind", ["conditional", pytest.param("move", marks=pytest.mark.exhaustive)])
def test_under_another_version_a_changed_conditional_or_move_is_refused(kind, tmp_path, monkeypatch, unoptimised):
    def run(slope):
        kernels = {
            "conditional": jaxmc.conditional(lambda x: jaxmc.distributions.Normal(slope * x, 1.0)),
            "move": jaxmc.metropolis(lambda key, x: x + slope * jax.random.normal(key)),
        }
        joint = None if kind == "conditional" else lambda x: -(x**2)
        return short(key(), joint, 0.0, kernels[kind], checkpoint=tmp_path / "run")

    first = run(np.full((), 0.5))
    monkeypatch.setattr("jaxmc.checkpoint.identity._software", lambda: "another")
    np.testing.assert_array_equal(run(np.full((), 0.5)).draws, first.draws)
    with pytest.raises(jaxmc.CheckpointError, match="model or data"):
        run(np.full((), 0.6))
