"""The cores and the memory that this process may use, which in a container are fewer than the host has."""

import contextlib
import functools
import math
import os
import pathlib
from collections.abc import Iterator

_MEMBERSHIPS, _GROUPS = pathlib.Path("/proc/self/cgroup"), pathlib.Path("/sys/fs/cgroup")


def count_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _cpu_quota()))


def memory_bytes() -> float:
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min(host, _memory_limit())


@functools.cache
def _cpu_quota() -> float:
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((time / period for time, period in quotas if time > 0), default=math.inf)


@functools.cache
def _memory_limit() -> float:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min((size for (size,) in limits), default=math.inf)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's control group and each above it. Version 2 has no `controller`."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = pathlib.PurePath(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max" for no limit
                    texts = [(_GROUPS / controller / group / name).read_text() for name in files]
                    yield [int(word) for text in texts for word in text.split()]
