"""Kills a process that is saving without pause, 20 times, and checks that every save is whole or absent."""

import os
import random
import runpy
import signal
import sys
import time

import numpy as np

# By its path, so that JAX, which must not be forked, is never imported.
Archive = runpy.run_path(os.path.join(os.environ["PYTHONPATH"], "jaxmc/checkpoint/archive.py"))["Archive"]
archive, last = Archive(sys.argv[1]), 0
random.seed(0)


def saves():
    return int(archive.read("state")["count"]) if archive.names() else 0


for _ in range(20):
    if not (child := os.fork()):
        for count in range(saves() + 1, 10**6):
            archive.write(
                {
                    "state": {"count": np.array(count), "x": np.full(10**5, count)},
                    f"draws/{count}": {"x": np.array(count)},
                }
            )
    time.sleep(random.uniform(0.01, 0.15))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    count = saves()
    assert count >= last
    if last := count:
        assert set(archive.names()) == {"state", *(f"draws/{i + 1}" for i in range(count))}
        assert np.all(archive.read("state")["x"] == count)
assert last > 0
print("20 kills")
