"""Timing, effective sample sizes and tables."""

import importlib.util
import time

import jax
import numpy as np

import jaxmc

KEY = 0


def key(number=KEY):
    return jax.random.key(number)


def installed(name):
    found = importlib.util.find_spec(name) is not None
    if not found:
        print(f"({name} is not installed: skipped)")
    return found


def timed(fn, repeats=3):
    """The best time of `repeats` calls after the first, what the first took beyond that, and the result."""
    return raced(fn, repeats=repeats)[0]


def raced(*fns, repeats=3):
    """`timed` for each function. They take turns, so that a slow spell of the machine falls on all alike."""
    times, results = np.empty((len(fns), repeats + 1)), [None] * len(fns)
    for turn in range(repeats + 1):
        for i, fn in enumerate(fns):
            results[i] = None
            start = time.perf_counter()
            results[i] = jax.block_until_ready(fn())
            times[i, turn] = time.perf_counter() - start
    best = times[:, 1:].min(1)
    return list(zip(best, np.maximum(times[:, 0] - best, 0), results, strict=True))


def worst_ess(draws):
    """Of x and of its squared distance from the mean, over all entries."""
    leaves = [np.asarray(x, np.float64) for x in jax.tree.leaves(draws)]
    series = [y for x in leaves for y in (x, (x - x.mean((0, 1))) ** 2)]
    return float(np.min([np.min(y.var((0, 1)) / np.asarray(jaxmc.diagnostics.mcse(y), float) ** 2) for y in series]))


def header(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names), flush=True)


def row(*cells):
    def show(cell):
        return (
            cell
            if isinstance(cell, str)
            else f"{cell:,.0f}"
            if abs(cell) >= 100 or isinstance(cell, int)
            else f"{cell:.3g}"
        )

    print("| " + " | ".join(map(show, cells)) + " |", flush=True)
