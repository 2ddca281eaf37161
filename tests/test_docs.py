"""Every code block in the manual, and every example in a docstring, runs."""

import doctest
import importlib
import inspect
import pkgutil
import re

import jax
import matplotlib.pyplot as plt
import pytest

import jaxmc
from tests.helpers import ROOT, key

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [found.name for found in pkgutil.walk_packages(jaxmc.__path__, "jaxmc.")]
MODULES = [importlib.import_module(name) for name in NAMES if name != "jaxmc.interop.pymc_model"]  # which turns on x64
PUBLIC = [
    (module, name)
    for module in (jaxmc, jaxmc.distributions, jaxmc.constraints, jaxmc.diagnostics, jaxmc.extend)
    for name in module.__all__
]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, request):
    if page.name not in ("README.md", "modes.md"):
        request.getfixturevalue("no_search_for_modes")
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), scope)
    plt.close("all")
    assert "jaxmc" in scope


@pytest.mark.parametrize(
    "module", [m for m in MODULES if any(t.examples for t in doctest.DocTestFinder().find(m))], ids=lambda m: m.__name__
)
@pytest.mark.usefixtures("no_search_for_modes")
def test_docstrings(module, unoptimised):
    names = {"jax": jax, "jnp": jax.numpy, "jaxmc": jaxmc, "dist": jaxmc.distributions, "key": key()}
    assert doctest.testmod(module, extraglobs=names).failed == 0


def test_every_public_name_has_an_example_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for module, name in PUBLIC:
        assert re.search(rf"`(\w+\.)?{name}\b", reference), name
        assert inspect.ismodule(found := getattr(module, name)) or ">>>" in (found.__doc__ or ""), name


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
