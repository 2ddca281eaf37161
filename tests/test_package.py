import ast
import re
import subprocess
import sys

from jaxmc.extend import Kernel
from tests.helpers import ROOT

LAYERS = [
    *("_backend", "core", "random", "reliability", "estimate", "constraints", "distributions", "diagnostics"),
    *(
        "probing",
        "averages",
        "tuning",
        "kernels",
        "extend",
        "independent",
        "convergence",
        "checkpoint",
        "mcmc",
        "saving",
        "algorithms",
        "interop",
    ),
]
BEHIND_THE_SEAM = r"jax\.extend\b|\.jaxpr\b|make_jaxpr|compiler_options|xla_|__version_info__|concurrent|threading"


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield node, node.module
        elif isinstance(node, ast.Import):
            yield from ((node, alias.name) for alias in node.names)


def test_imports_point_down_and_use_no_private_jax():
    """The exception is a result's method that loads `interop` or `saving` when it is called."""
    for path in (ROOT / "jaxmc").rglob("*.py"):
        layer, tree = path.relative_to(ROOT / "jaxmc").parts[0].removesuffix(".py"), ast.parse(path.read_text())
        for node, module in imports(tree):
            assert "._" not in module.removeprefix("jaxmc._"), path
            if module.startswith("jaxmc.") and layer != "__init__":
                other = module.split(".")[1]
                assert LAYERS.index(other) <= LAYERS.index(layer) or (
                    other in ("interop", "saving") and node not in tree.body
                ), (
                    path,
                    module,
                )


def test_only_the_backend_reads_jaxprs_sets_compiler_options_starts_threads_or_tests_jaxs_version():
    for path in (ROOT / "jaxmc").rglob("*.py"):
        assert "_backend" in path.parts or not re.search(BEHIND_THE_SEAM, path.read_text()), path


def test_the_kernel_contract_is_small():
    assert len([name for name, x in vars(Kernel).items() if callable(x) and not name.startswith("_")]) == 14


def test_importing_loads_no_extra_changes_no_setting_and_starts_no_backend():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxmc
assert before == dict(jax.config.values)
assert not {"matplotlib", "arviz", "numpyro", "pymc", "pandas", "tqdm", "scipy.stats"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # an error, if a backend had started
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
