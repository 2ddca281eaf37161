"""Print jaxmc's speed beside its peers', on whatever backend JAX has. A peer that is missing is skipped by name."""

import argparse
import importlib
import importlib.metadata
import platform
import subprocess
import sys
import warnings

SECTIONS = [
    "walk",
    "gibbs",
    "own_loop",
    "local",
    "default",
    "real",
    "gallery",
    "workflow",
    "hierarchical",
    "modes",
    "tempering",
    "hard",
    "independent",
    "calibration",
    "width",
    "overheads",
    "scaling",
    "backend",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)} or device; by default all but device"
    )
    parser.add_argument("--posteriordb", help="a clone of stan-dev/posteriordb; without it, only eight schools is run")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*SECTIONS, "device"}:
        parser.error(f"unknown sections: {sorted(unknown)}")
    if len(options.sections) != 1:  # a process for each, since some set up devices
        for section in options.sections or SECTIONS:
            folder = ["--posteriordb", options.posteriordb] if options.posteriordb else []
            subprocess.run([sys.executable, "-m", "benchmarks", section, *folder], check=True)
        return
    warnings.simplefilter("ignore")
    import jax

    if options.sections[0] in ("gibbs", "default", "hierarchical", "hard"):
        jax.config.update("jax_num_cpu_devices", 2)  # so that the peers' chains get two cores
    section = importlib.import_module(f"benchmarks.{options.sections[0]}")
    print(f"\n# {options.sections[0]}: JAX {jax.__version__}, {jax.devices()[0].device_kind}, {platform.machine()}")
    section.main(options)


main()
