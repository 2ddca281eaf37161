"""Models of real size beside NumPyro's NUTS and nutpie: the wait for a first answer, and effective draws a second.

Every measurement has a new process. What is sampled is the NumPyro model, and for jaxmc the plain log-density too.
"""

import math
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

import jaxmc
from benchmarks.measure import header, installed, key, row, timed
from benchmarks.real_models import FROM_POSTERIORDB, MODELS, logistic

WANTED, WARMUP, DRAWS = 1000, 500, 2000  # the least bulk ESS; and the peers' steps in each of two chains
FEWER_DRAWS = {"election": 25}  # at 1,024 chains, where 100 would take many minutes


class Fit(NamedTuple):
    seconds: float
    shape: tuple
    ess: np.ndarray  # and these for each entry
    mean: np.ndarray
    sd: np.ndarray
    converged: bool

    @staticmethod
    def of(seconds, draws, converged=True):
        x = np.concatenate([np.reshape(x, (*x.shape[:2], -1)) for x in jax.tree.leaves(draws)], -1)
        moments = x.mean((0, 1), np.float64), x.std((0, 1), np.float64)
        return Fit(seconds, x.shape[:2], np.asarray(jaxmc.diagnostics.ess_bulk(x)), *moments, bool(converged))

    @property
    def rate(self):
        return self.ess.min() / self.seconds

    def distance(self, other):
        """The largest difference between their means, in its standard errors."""
        return np.max(abs(self.mean - other.mean) / np.sqrt(self.sd**2 / self.ess + other.sd**2 / other.ess))


def in_new_process(fn, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warnings.simplefilter, ["ignore"]) as pool:
        return pool.submit(fn, *args).result()


def ours(model, plain, **sizes):
    """The time of a call, and how much of it went to tracing, lowering and compiling."""
    spans = []

    def note(event, seconds, **_):
        """An event comes at its end, and after any that it contains."""
        if event.startswith("/jax/core/compile/"):
            start = time.perf_counter() - seconds
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, seconds))

    jax.monitoring.register_event_duration_secs_listener(note)
    began, posterior = time.perf_counter(), model.posterior
    if plain:
        run = jaxmc.sample(key(), posterior.logdensity, posterior.init, constraints=posterior.constraints, **sizes)
    else:
        run = jaxmc.sample(key(), **jaxmc.from_numpyro(model.numpyro_model), **sizes)
    draws = jax.block_until_ready(run.draws)
    seconds, compiled = time.perf_counter() - began, sum(length for _, length in spans)
    return Fit.of(seconds, draws, run.converged), compiled


def first_call(name, folder, plain):
    import numpyro.infer  # noqa: F401, so that its import is timed on neither side

    return ours(MODELS[name](folder), plain)[0]


def many_chains(name, folder):
    fit, compiling = ours(MODELS[name](folder), True, num_chains=1024, num_draws=FEWER_DRAWS.get(name, 100))
    return fit._replace(seconds=fit.seconds - compiling)


def numpyro_first_call(name, folder, draws):
    jax.config.update("jax_num_cpu_devices", 2)
    from numpyro.infer import MCMC, NUTS

    model, began = MODELS[name](folder), time.perf_counter()
    mcmc = MCMC(NUTS(model.numpyro_model), num_warmup=WARMUP, num_samples=draws, num_chains=2, progress_bar=False)
    mcmc.run(key(1))
    jax.block_until_ready(mcmc.get_samples())
    return time.perf_counter() - began


def numpyro_compiled(name, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    from numpyro.infer import MCMC, NUTS

    mcmc = MCMC(NUTS(MODELS[name](folder).numpyro_model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)

    def chain(key):
        mcmc.run(key)
        return mcmc.get_samples()

    keys = jax.random.split(key())
    program = jax.pmap(chain).lower(keys).compile()
    began = time.perf_counter()
    draws = jax.device_get(program(keys))
    return Fit.of(time.perf_counter() - began, draws)


def nutpie_radon(folder):
    """The same model in PyMC, compiled by Numba, with a diagonal or a low-rank metric."""
    import nutpie
    import pymc as pm

    from benchmarks.posteriors import data

    d = data(folder, "radon_mn")
    county = d["county_idx"].astype(int) - 1
    with pm.Model() as model:
        a, b = (
            pm.Normal(f"mu_{x}", 0, 10) + pm.HalfNormal(f"sigma_{x}") * pm.Normal(x, shape=int(d["J"])) for x in "ab"
        )
        pm.Normal("y", a[county] + b[county] * d["floor_measure"], pm.HalfNormal("sigma_y"), observed=d["log_radon"])
    program, fits = nutpie.compile_pymc_model(model), []
    for adaptation in ("diag", "low_rank"):
        began = time.perf_counter()
        trace = nutpie.sample(
            program, draws=DRAWS, tune=WARMUP, chains=2, seed=0, progress_bar=False, adaptation=adaptation
        )
        fits.append(Fit.of(time.perf_counter() - began, [trace.posterior[x.name].values for x in model.free_RVs]))
    return max(fits, key=lambda fit: fit.rate)


def gradient(rows, chains=64):
    """Microseconds for one chain's leapfrog step in the logistic regression, by `kernel.step`, and the peak MB."""
    posterior, kernel, steps = logistic(rows=rows).posterior, jaxmc.hmc(1e-4, 10), max(10**5 // rows, 1)
    state = kernel.init(key(), posterior.logdensity, jaxmc.per_chain({"beta": np.zeros((chains, 20), np.float32)}))
    seconds = timed(lambda: kernel.step(key(), posterior.logdensity, state, num_steps=steps))[0]
    return seconds * 1e6 / (10 * steps * chains), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main(options):
    header("Logistic regression, rows", "us a leapfrog step of one chain", "Peak MB")
    for rows in (10**4, 10**5, 10**6):
        row(rows, *in_new_process(gradient, rows))
    if not installed("numpyro"):
        return
    folder, ratios = options.posteriordb, []
    header(
        *("Model", "Chains x draws", "Least ESS", "Converged", "Means apart, in se", "Seconds", "From NumPyro"),
        *("NumPyro's", "Ratio", "From NumPyro", "ESS a second", "NumPyro's", "Ratio"),
    )
    for name in [name for name in MODELS if folder or name not in FROM_POSTERIORDB]:
        theirs = in_new_process(numpyro_compiled, name, folder)
        wait = in_new_process(numpyro_first_call, name, folder, math.ceil(DRAWS * WANTED / theirs.ess.min()))
        firsts = [in_new_process(first_call, name, folder, plain) for plain in (True, False)]
        many = in_new_process(many_chains, name, folder)
        ratios.append([*(wait / fit.seconds for fit in firsts), many.rate / theirs.rate])
        row(
            *(name, "{} x {}".format(*firsts[0].shape), min(fit.ess.min() for fit in firsts)),
            f"{sum(fit.converged for fit in (*firsts, many))} of 3",
            max(fit.distance(theirs) for fit in (*firsts, many)),
            *(*(fit.seconds for fit in firsts), wait, *ratios[-1][:2], many.rate, theirs.rate, ratios[-1][2]),
        )
        if name == "radon" and installed("nutpie") and installed("pymc"):
            rate = in_new_process(nutpie_radon, folder).rate
            row("radon, beside nutpie", *[""] * 9, many.rate, rate, many.rate / rate)
    print("\nGeometric means of the ratios: {:.2f}, {:.2f} and {:.1f}".format(*np.exp(np.log(ratios).mean(0))))
