"""NumPyro and PyMC models as they are written, beside those libraries' own samplers: do the answers agree?"""

import logging
import time

import jax
import numpy as np

import jaxmc
from benchmarks.measure import header, installed, key, row
from benchmarks.real import Fit

WARMUP, DRAWS = 1000, 3000  # of each of the peers' two chains


def numpyro_draws(model):
    from numpyro.infer import MCMC, NUTS

    sampler = MCMC(
        NUTS(model, target_accept_prob=0.9), num_warmup=WARMUP, num_samples=DRAWS, num_chains=2, progress_bar=False
    )
    sampler.run(key())
    return sampler.get_samples(group_by_chain=True)


def pymc_draws(model):
    import pymc

    logging.getLogger("pymc").setLevel(logging.ERROR)
    options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0, "target_accept": 0.9}
    data = pymc.sample(DRAWS, tune=WARMUP, chains=2, cores=1, model=model, **options)
    return {name: x.to_numpy() for name, x in data.posterior.items()}


def compare(name, translate, peer, model):
    """Of the entries that both have, but for constants. A spread is a mean distance from the mean."""
    start = time.perf_counter()
    run = jaxmc.sample(key(), **translate(model))
    ours, seconds, start = jax.device_get(run.draws), time.perf_counter() - start, time.perf_counter()
    theirs, peers_seconds = jax.device_get(peer(model)), time.perf_counter() - start
    shared = ours.keys() & theirs.keys()
    both = [np.concatenate([x[n].reshape(*x[n].shape[:2], -1) for n in shared], -1) for x in (ours, theirs)]
    varies = both[0].std((0, 1), np.float64) > 1e-6
    a, b = (Fit.of(0, x[..., varies]) for x in both)
    offsets = [abs(x - both[0].mean((0, 1), np.float64))[..., varies] for x in both]
    apart = a.distance(b), Fit.of(0, offsets[0]).distance(Fit.of(0, offsets[1]))
    verdict = ", ".join(run.problems) or "converged"
    row(name, len(a.mean), verdict, *apart, seconds, a.ess.min(), peers_seconds, b.ess.min())


def main(options):
    columns = "entries", "verdict", "means apart, se", "spreads apart", "seconds", "ESS", "peer's seconds", "ESS"
    if installed("numpyro"):
        from benchmarks import gallery_numpyro

        header("NumPyro model", *columns)
        for model in gallery_numpyro.MODELS:
            compare(model.__name__, jaxmc.from_numpyro, numpyro_draws, model)
    if installed("pymc"):
        from benchmarks import gallery_pymc

        header("PyMC model", *columns)
        for build in gallery_pymc.MODELS:
            compare(build.__name__, jaxmc.from_pymc, pymc_draws, build())
