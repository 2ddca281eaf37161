"""What a user waits for besides sampling: imports, compilation, summaries and gradients."""

import compileall
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import posteriors
from benchmarks.default import ours
from benchmarks.measure import header, installed, key, raced, row, timed, worst_ess


def cold(who, name, folder, draws):
    """Print the seconds of a first call with its summary, and its effective size."""
    posterior = posteriors.load(folder, name) if folder else posteriors.eight_schools()
    start = time.perf_counter()
    if who == "jaxmc":
        run = ours(posterior)
        run.summary()
        seconds, found = time.perf_counter() - start, run.draws
    else:
        import numpyro

        from benchmarks import peers

        flat = peers.Flat(posterior)
        start = time.perf_counter()
        found = peers.numpyro_nuts(flat, 2, draws // 2, "diagonal" if name == "eight_schools" else "dense")()
        numpyro.diagnostics.summary({"x": found})
        seconds, found = time.perf_counter() - start, flat.positions(found)
    print(seconds, worst_ess(found))


def fresh(code):
    output = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code], check=True, capture_output=True, text=True
    ).stdout
    return [float(word) for word in output.split()]


def importing(name):
    code = f"import jax, time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    return min(fresh(code)[0] for _ in range(3))


def first_calls(folder):
    for name in ("eight_schools", "kidiq") if folder else ("eight_schools",):
        call = 'import jax; jax.config.update("jax_num_cpu_devices", 2); from benchmarks.overheads import cold\n'
        call += f"cold({{!r}}, {name!r}, {folder!r}, {{}})"
        size = int(20_000 * fresh(call.format("jaxmc", 0))[1] / fresh(call.format("numpyro", 20_000))[1])
        a, b = np.min([[fresh(call.format(who, size))[0] for who in ("jaxmc", "numpyro")] for _ in range(3)], 0)
        row(f"first call and summary, {name}", a, b, "NumPyro NUTS to the same ESS")


def gradient(schools):
    def mean(shift):
        def logdensity(p):
            return schools.logdensity(p) + shift * p["mu"]

        return (
            jaxmc.sample(key(), logdensity, schools.init, constraints=schools.constraints)
            .expectation(lambda p: p["tau"])
            .value
        )

    both, value = jax.jit(jax.value_and_grad(mean)), jax.jit(mean)
    a, b = (outcome[0] for outcome in raced(lambda: both(0.0), lambda: value(0.0), repeats=9))
    row("value and gradient, eight schools", a, b, "the value alone")


def judgement(schools):
    """What the verdict on one expectation adds to a repeated default run."""
    run = ours(schools)
    terms = run.expectation().terms
    whole, verdict = raced(lambda: ours(schools).expectation(), lambda: jaxmc.Estimate.of(terms, True, None), repeats=9)
    row("judging an expectation, eight schools", verdict[0], whole[0], "the run and the expectation")


def summaries():
    """The first call of each."""
    import arviz

    run = jaxmc.sample(key(), lambda x: -jnp.sum(x**2), jnp.zeros(100), num_chains=4096)
    assert run.converged
    data, clock = run.to_arviz(), [time.perf_counter()]
    for summary in (run.summary, lambda: arviz.summary(data)):
        summary()
        clock.append(time.perf_counter())
    row("summary of 4,096 x 100 x 100", *np.diff(clock), "ArviZ")


def main(options):
    header("Seconds", "jaxmc", "Against", "Which is")
    has_numpyro = installed("numpyro")
    compileall.compile_dir(jaxmc.__path__[0], quiet=1)  # as pip does, and did for NumPyro
    row("import, after jax", importing("jaxmc"), importing("numpyro") if has_numpyro else "-", "NumPyro")
    if has_numpyro:
        first_calls(options.posteriordb)

    schools = posteriors.eight_schools()
    row("a repeated call of one step", timed(lambda: ours(schools, num_warmup=0, num_draws=1).draws, 9)[0], "-", "-")

    def leaves(count):
        init = {f"x{i}": jnp.zeros(100 // count) for i in range(count)}
        return timed(lambda: jaxmc.sample(key(), lambda p: -sum(jnp.sum(x**2) for x in p.values()), init).draws, 1)[1]

    row("compiling for 50 leaves", leaves(50), leaves(1), "one leaf of the same size")

    gradient(schools)
    judgement(schools)
    if installed("arviz"):
        summaries()
