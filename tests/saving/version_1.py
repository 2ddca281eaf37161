"""The runs in version-1.zip, which holds what `run.save` wrote for each. Neither may change."""

import collections

import jaxmc
from tests.checkpoint import version_1
from tests.helpers import key, normal, quietly

Pair = collections.namedtuple("Pair", ["a", "b"])


def two_modes(p, shape):
    return normal(abs(p["b"] - 20) - 10) + normal(p["a"])


CALLS = version_1.CALLS | {
    "modes": (two_modes, version_1.START | {"b": 10.0}, jaxmc.hmc(), {"record": lambda p: Pair(p["a"], 1j * p["b"])})
}


def sample(name):
    *call, options = CALLS[name]
    options = {"args": (4,), "constraints": version_1.SUPPORTS, "num_chains": 64, "num_draws": 6} | options
    return quietly(jaxmc.sample, key(), *call, **options)
