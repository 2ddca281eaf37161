"""Hierarchical models, written centred, beside NumPyro's NUTS on both parametrisations: effective draws a second."""

import functools

import jax
import numpy as np

import jaxmc
from benchmarks import hierarchies, peers, posteriors
from benchmarks.default import ours
from benchmarks.measure import header, installed, row, timed


def centre_funnel(p):
    x = np.asarray(p["x"])
    return {"x": np.concatenate([x[..., :1], x[..., 1:] * np.exp(x[..., :1] / 2)], -1)}


def centre(**groups):
    """For each leaf of standard latents, the names of its mean and its scale."""
    return lambda p: p | {z: p[mu][..., None] + p[sd][..., None] * p[z] for z, (mu, sd) in groups.items()}


def least_ess(draws):
    """The least bulk or tail ESS of any entry. The squares of a funnel's latents have too heavy tails to judge by."""
    measures = jaxmc.diagnostics.ess_bulk, jaxmc.diagnostics.ess_tail
    return min(float(np.min(ess(np.asarray(x)))) for x in jax.tree.leaves(draws) for ess in measures)


def main(options):
    cases = {
        "funnel, d = 10": (functools.partial(hierarchies.funnel, 10), centre_funnel),
        "funnel, d = 100": (functools.partial(hierarchies.funnel, 100), centre_funnel),
        "eight schools": (hierarchies.schools, centre(theta=("mu", "tau"))),
    }
    if options.posteriordb:
        radon = functools.partial(hierarchies.radon, posteriors.data(options.posteriordb, "radon_mn"))
        cases["radon"] = radon, centre(a=("mu_a", "sigma_a"), b=("mu_b", "sigma_b"))
    header(
        "Model",
        "Right by default",
        "jaxmc, centred",
        "NumPyro, non-centred",
        "NumPyro, centred",
        "Ratio",
        "Compile, s",
        "NumPyro's",
    )
    for name, (make, convert) in cases.items():
        model = make(True)

        def rate(run, convert=lambda draws: draws):
            seconds, first, draws = timed(run, 2)
            draws = convert(draws)
            return least_ess(draws) / seconds if model.is_right(draws) else np.nan, first

        a, first = rate(lambda: ours(model.posterior).draws)
        runs = (ours(model.posterior, number=number) for number in range(10))
        right = sum(bool(run.converged) and model.is_right(run.draws) for run in runs)
        theirs = [(np.nan, np.nan)] * 2
        for centred in (False, True) if installed("numpyro") else ():
            flat = peers.Flat(make(centred).posterior)
            run = peers.numpyro_nuts(flat, 2, 10_000 if centred else 51_200, "diagonal")
            theirs[centred] = rate(run, flat.positions if centred else lambda x: convert(flat.positions(x)))
        (b, their_first), (c, _) = theirs
        row(name, f"{right} of 10", a, b, "wrong" if np.isnan(c) else c, a / np.fmax(b, c), first, their_first)
        jax.clear_caches()
