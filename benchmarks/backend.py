"""What each speed-up in `jaxmc._backend` buys: a job's time without it, over its time with it, in fresh processes."""

import functools
import sys

import jax
import jax.numpy as jnp

import jaxmc
from benchmarks import local_models, posteriors, real_models, tempering, walk
from benchmarks.default import ours
from benchmarks.measure import header, key, row, timed
from benchmarks.overheads import fresh
from examples import ising
from jaxmc._backend import batching, compiled, program, rows
from jaxmc.mcmc import execution


def walking(target, size, scale, steps):
    return lambda: walk.ours(key(), jnp.zeros((4096, size)), target, scale, steps, 10)


def sweeping(model, sweeps):
    sizes = {"num_chains": 64, "num_draws": 1, "thin": sweeps, "num_warmup": 0}
    return jaxmc.sample(key(), None, model.start, model.kernel, **sizes).draws


@functools.cache
def built(model, **sizes):
    return model(**sizes).posterior


def leapfrogs(model, draws, **sizes):
    return ours(built(model, **sizes), jaxmc.hmc(1e-4, 5), num_chains=64, num_draws=draws, num_warmup=0).draws


def ladder():
    kernel = jaxmc.parallel_tempering(ising.kernel(32), betas=tempering.BETAS)
    return tempering.sampler(kernel, 256, 100)(key())


JOBS = {
    "LDA": lambda: sweeping(local_models.lda(1000), 20),
    "Potts, metropolis": lambda: sweeping(local_models.potts_by_metropolis(), 400),
    "tempered Ising": ladder,
    "walk, eight schools": walking(walk.schools, 10, 0.75, 1000),
    "hmc, eight schools": lambda: jaxmc.sample(key(), walk.schools, jnp.zeros(10), num_draws=500).draws,
    "hmc, logistic": lambda: jaxmc.sample(key(), walk.logistic, jnp.zeros(24), num_chains=256, num_draws=50).draws,
    "hmc, a million rows": lambda: leapfrogs(real_models.logistic, 1, rows=10**6),
    "hmc, counts by group": lambda: leapfrogs(real_models.counts, 40),
    "first call, eight schools": lambda: ours(posteriors.eight_schools()).draws,
}


def everywhere(name, value):
    for module in [m for label, m in sys.modules.items() if label.startswith("jaxmc") and hasattr(m, name)]:
        setattr(module, name, value)


def without_rules(*prefixes):
    batching._RULES = {name: rule for name, rule in batching._RULES.items() if not name.startswith(prefixes)}


def no_quick_compilation():
    compiled.QUICK_COMPILATION = compiled._UNOPTIMISED = {}


WITHOUT = {  # how to turn it off, and the job on which it matters most
    "threads": (lambda: setattr(execution, "may_use_threads", lambda _: False), "hmc, eight schools"),
    "the interpreter": (lambda: setattr(program, "INTERPRETABLE", frozenset()), "hmc, logistic"),
    "short loops": (lambda: everywhere("unfused", lambda fn, sizes, *args: fn(*sizes, *args)), "walk, eight schools"),
    "our logaddexp": (lambda: setattr(batching, "is_logaddexp", lambda _: False), "hmc, logistic"),
    "tables in place": (lambda: without_rules("scatter", "dynamic_slice"), "LDA"),
    "tiles of rows": (lambda: setattr(rows, "is_plain", lambda: True), "hmc, a million rows"),
    "look-ups by group": (lambda: without_rules("gather"), "hmc, counts by group"),
    "our jax.random": (lambda: without_rules("random"), "Potts, metropolis"),
    "sums by rows": (lambda: setattr(batching, "is_lattice_sum", lambda _: False), "tempered Ising"),
    "options for fast code": (lambda: setattr(compiled, "FAST_CODE", {}), "hmc, eight schools"),
    "unoptimised tiny stages": (lambda: setattr(compiled, "_UNOPTIMISED", {}), "first call, eight schools"),
    "all quick compilation": (no_quick_compilation, "first call, eight schools"),
    "everything": (lambda: everywhere("is_plain", lambda: True), "walk, eight schools"),
}


def measure(job, without):
    jax.block_until_ready(jnp.zeros(1))
    if without:
        WITHOUT[without][0]()
    seconds, first, _ = timed(JOBS[job], 5)
    print(seconds + first if job.startswith("first") else seconds)


def main(options):
    def seconds(job, without):
        return fresh(f"from benchmarks.backend import measure; measure({job!r}, {without!r})")[0]

    header("Without", "Job", "Seconds with it", "Seconds without", "Ratio")
    usual = {job: seconds(job, None) for job in dict.fromkeys(job for _, job in WITHOUT.values())}
    for name, (_, job) in WITHOUT.items():
        row(name, job, usual[job], slower := seconds(job, name), slower / usual[job])
