import gc
import importlib
import warnings

import jax
import pytest
from hypothesis import settings

from jaxmc._backend import compiled
from jaxmc.tuning import needles

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """ArviZ's first import of the day renames a file. This does so before there are workers to race for it."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("arviz")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that was imported
    gc.set_threshold(200_000)  # tracing makes many objects that live on
    jax.config.update("jax_traceback_in_locations_limit", 0)  # which makes lowering quicker


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    """Each holds memory maps, of which Linux allows a process only 65,530."""
    yield
    compiled._jitted.cache_clear()
    jax.clear_caches()


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Nearly all of the suite's time is compilation, of programs that then run once. The mark `as_users` opts out."""
    if not request.node.get_closest_marker("as_users"):
        monkeypatch.setattr(compiled, "FAST_CODE", compiled.FAST_CODE | compiled.QUICK_COMPILATION)


@pytest.fixture
def unoptimised():
    """For tests that compile much and run little."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def no_search_for_modes(monkeypatch):
    """For tests of something else on a target with one mode, whose draws the search would not change."""
    monkeypatch.setattr(importlib.import_module("jaxmc.mcmc.sample"), "may_jump", lambda kernel: False)
    monkeypatch.setattr(needles, "may_search", lambda model: False)


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
