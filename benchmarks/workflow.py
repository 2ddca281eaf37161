"""What comes after the draws: the cost of their statistics, ArviZ's verdicts beside NumPyro's, and saving."""

import functools
import pathlib
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import posteriors, real_models
from benchmarks.measure import header, installed, key, row

PIECES = 8


def eight_schools():
    import numpyro
    import numpyro.distributions as nd

    mu, tau = numpyro.sample("mu", nd.Normal(0, 5)), numpyro.sample("tau", nd.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", nd.Normal()))
        numpyro.sample("y", nd.Normal(theta, posteriors.EIGHT_SCHOOLS["sigma"]), obs=posteriors.EIGHT_SCHOOLS["y"])


def cost_of_stats(models):
    """The two calls take turns, on the same keys. The figure is the median of their ratios."""
    header("target", "called", "ms with stats=False", "by default")
    normals = {f"normal, {n}-d": {"logdensity": lambda x: -jnp.sum(x**2) / 2, "init": np.zeros(n)} for n in (1, 50)}
    targets = normals | {name: jaxmc.from_numpyro(model) for name, model in models.items()}
    for name, target in targets.items():
        for called, wrap in [("directly", lambda fn: fn), ("under jit", jax.jit)][: 1 if name == "radon" else 2]:
            calls = [wrap(functools.partial(jaxmc.sample, **target, stats=stats)) for stats in (False, None)]
            for call in calls:
                call(key())
            turns = range(15 if name == "radon" else 100)
            times = np.array([[seconds(functools.partial(call, key(i)))[1] for call in calls] for i in turns])
            row(name, called, 1000 * np.median(times[:, 0]), f"{np.median(times[:, 1] / times[:, 0]) - 1:+.1%}")


def seconds(fn):
    start = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - start


def beside_numpyro(models):
    """NumPyro gets as many draws, since the bias of a leave-one-out estimate depends on their number."""
    import arviz
    from numpyro.infer import MCMC, NUTS

    header("model", "elpd", "NumPyro's", "R-hat", "ArviZ's ESS / ours", "export, s", "save", "load", "MB")
    for name, model in models.items():
        run = jaxmc.sample(key(), **jaxmc.from_numpyro(model))
        data, exporting = seconds(run.to_arviz)
        length = run.stats["lp"].size // PIECES
        sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=length, num_chains=PIECES, progress_bar=False)
        sampler.run(key())
        table, ours = arviz.summary(data, round_to="none"), run.summary().to_pandas()
        ratios = table["ess_bulk"] / ours["ess_bulk"]
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "run")
            times = [seconds(functools.partial(fn, path))[1] for fn in (run.save, jaxmc.load)]
            size = path.stat().st_size / 1e6
        judged = f"{table['r_hat'].max():.3f}", f"{ratios.min():.2f} to {ratios.max():.2f}"
        row(name, elpd(data), elpd(arviz.from_numpyro(sampler, log_likelihood=True)), *judged, exporting, *times, size)


def elpd(data):
    """With its Monte Carlo error, from the spread between pieces of the chains."""
    import arviz

    chains = data.posterior["chain"].to_numpy()
    pieces = [arviz.loo(data.sel(chain=chains[i::PIECES]), reff=1.0).elpd for i in range(PIECES)]
    return f"{arviz.loo(data).elpd:.2f} +- {np.std(pieces, ddof=1) / PIECES**0.5:.2f}"


def main(options):
    if installed("numpyro") and installed("arviz"):
        models = {"eight schools": eight_schools}
        if options.posteriordb:
            models["radon"] = real_models.radon(options.posteriordb).numpyro_model
        cost_of_stats(models)
        beside_numpyro(models)
