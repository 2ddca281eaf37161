"""Tempering over a given ladder: its cost beside untempered sweeps, and its free energies beside the exact ones."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc
from benchmarks.measure import header, key, raced, row
from examples import ising

RUNGS = 8
BETAS = np.linspace(1, 0.2, RUNGS)


def log_partition(side, beta):
    """Of the Ising model on a square torus (Kaufman 1949, in the form of Ferdinand and Fisher 1969)."""
    k = np.arange(2 * side)
    gamma = np.arccosh(np.maximum(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(np.pi * k / side), 1))
    gamma[0] = 2 * beta + np.log(np.tanh(beta))
    terms = [2 * fn(side * gamma[first::2] / 2) for first in (0, 1) for fn in (np.cosh, np.sinh)]
    with np.errstate(divide="ignore"):
        logs = [np.log(np.abs(x)).sum() for x in terms]
    total = special.logsumexp(logs, b=[np.sign(x).prod() for x in terms])
    return side**2 / 2 * np.log(2 * np.sinh(2 * beta)) - np.log(2) + total


def sampler(kernel, num_chains, num_draws, side=32):
    def sample(key):
        options = {"record": ising.energy, "num_chains": num_chains, "num_draws": num_draws, "num_warmup": 0}
        start = jnp.ones((side, side), jnp.int8)
        run = jaxmc.sample(key, ising.logdensity, start, kernel, args=(ising.CRITICAL,), progress=False, **options)
        return run.draws, run.converged, run.rung_store

    return sample


def cost():
    """Of the steps that a long run has beyond a short one, so that what a call costs is left out."""
    header("Chains", "Call", "Sweep, us", f"{RUNGS} rungs, us", f"Sweeps for each of {RUNGS} rungs")
    kernels = ising.kernel(32), jaxmc.parallel_tempering(ising.kernel(32), betas=BETAS)
    for num_chains in (64, 1024):
        for name, wrap in ("direct", lambda fn: fn), ("jit", jax.jit):
            steps = np.array([RUNGS, 1]) * 2**15 // num_chains
            calls = [
                wrap(sampler(k, num_chains, n * size)) for k, n in zip(kernels, steps, strict=True) for size in (1, 3)
            ]
            seconds = np.array([best for best, *_ in raced(*(lambda fn=fn: fn(key()) for fn in calls))])
            sweep, ladder = (seconds[1::2] - seconds[::2]) / (2 * steps)
            row(num_chains, name, 1e6 * sweep, 1e6 * ladder, ladder / sweep / RUNGS)


def free_energies(side=16):
    kernel = jaxmc.parallel_tempering(ising.kernel(side), betas=BETAS)
    start = jnp.ones((side, side), jnp.int8)
    run = jaxmc.sample(key(), ising.logdensity, start, kernel, args=(ising.CRITICAL,), record=ising.energy)
    found, exact = run.rungs.log_normalizers, np.array([log_partition(side, ising.CRITICAL * b) for b in BETAS])
    header("beta / critical", "log Z - log Z(critical)", "Stderr", "Kaufman", "Error / stderr", "Swap rate")
    for r in range(1, RUNGS):
        value, stderr, truth = float(found.value[r]), float(found.stderr[r]), exact[r] - exact[0]
        row(
            BETAS[r],
            f"{value:.3f}",
            stderr,
            f"{truth:.3f}",
            (value - truth) / stderr,
            float(run.rungs.swap_rates[r - 1]),
        )
    print(f"\n{side} x {side} torus; {int(run.num_warmup):,} warm-up steps; reliable: {bool(found.reliable)}")


def main(options):
    cost()
    free_energies()
