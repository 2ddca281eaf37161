import os
import pathlib
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc

ROOT = pathlib.Path(__file__).parent.parent


def key(number=0):
    return jax.random.key(number)


def normal(x):
    return -0.5 * jnp.sum(x**2)


def quietly(fn, *args, **kwargs):
    """For a run that is too short to pass, or that is meant to fail."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxmc.SamplingWarning)
        return fn(*args, **kwargs)


def short(*args, **kwargs):
    """A few chains with no warm-up: the cheapest run to compile."""
    return quietly(jaxmc.sample, *args, **{"num_chains": 8, "num_draws": 12, "num_warmup": 0} | kwargs)


def assert_covers(estimate, truth, at_most=np.inf):
    """Within 4.5 of its own standard errors, which must themselves be `at_most` so large."""
    parts = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (estimate.value, estimate.stderr, truth)
    )
    value, stderr, truth = parts
    assert np.all(np.abs(value - truth) <= 4.5 * stderr + 2e-6 * np.abs(truth)), (value, stderr, truth)
    assert np.all(stderr <= at_most), stderr


def coverage(estimates, truth, width=2.0):
    return np.mean(np.abs(np.asarray(estimates.value) - truth) <= width * np.asarray(estimates.stderr), 0)


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def spawn(script, *arguments, **options):
    """Start a Python file of the tests in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, str(ROOT / "tests" / script), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def cases(names, exhaustive):
    """Parameters, of which those that are `exhaustive` repeat a kind that the others cover in every run."""
    assert set(exhaustive) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in exhaustive)) for name in names]
