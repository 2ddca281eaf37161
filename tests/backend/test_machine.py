import os

import pytest

import jaxmc
from jaxmc._backend import machine
from tests.helpers import key, normal

CONTAINERS = {
    "version 2": (
        "0::/pod/job",
        {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000", "memory.max": 10**8},
    ),
    "version 1": (
        "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
        {"cpu/cpu.cfs_quota_us": 250000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 10**8},
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_count(name, tmp_path, monkeypatch):
    memberships, files = CONTAINERS[name]
    for path, content in (files | {"memberships": memberships}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for cached in ("_cpu_quota", "_memory_limit"):
        monkeypatch.setattr(machine, cached, getattr(machine, cached).__wrapped__)
    assert machine.count_cores() == 3
    with pytest.raises(MemoryError, match=r"half of the 0\.1 GB"):
        jaxmc.sample(key(), normal, 0.0, num_draws=20_000)
