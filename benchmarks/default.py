"""The default sampler on real posteriors: effective draws a second, warm-up included, from 51,200 draws."""

import jax
import numpy as np

import jaxmc
from benchmarks import peers, posteriors
from benchmarks.measure import header, installed, key, row, timed, worst_ess


def rate(label, posterior, run, convert=lambda draws: draws, repeats=1):
    """Effective draws a second, and the time to compile. A wrong answer is reported, and has a rate of NaN."""
    seconds, first, draws = timed(run, repeats)
    found = worst_ess(draws := convert(draws)) / seconds
    if posterior.reference is None or posterior.is_right(draws):
        return found, first
    mean, sd = posterior.errors(draws)
    print(f"({label} is wrong, at {found:,.0f} a second: a mean is off by {mean:.2g} sd, and an sd by {sd:.0%})")
    return np.nan, first


def ours(posterior, kernel=jaxmc.hmc(), number=0, **sizes):
    return jaxmc.sample(
        key(number), posterior.logdensity, posterior.init, kernel, constraints=posterior.constraints, **sizes
    )


def main(options):
    names = posteriors.NAMES if options.posteriordb else posteriors.NAMES[:1]
    has_blackjax, has_numpyro, ratios = installed("blackjax"), installed("numpyro"), []
    header(
        "Posterior",
        "Right by default",
        "jaxmc",
        "Best BlackJAX",
        "Its set-up",
        "Ratio",
        "NumPyro NUTS",
        "Compile, s",
        "BlackJAX's",
    )
    for name in names:
        posterior = posteriors.load(options.posteriordb, name) if options.posteriordb else posteriors.eight_schools()
        runs = (ours(posterior, number=number) for number in range(10))
        right = (
            f"{sum(bool(run.converged) and posterior.is_right(run.draws) for run in runs)} of 10"
            if options.posteriordb
            else "-"
        )
        a, first = rate("jaxmc", posterior, lambda: ours(posterior, num_chains=256, num_draws=200).draws, repeats=2)
        if name == "diamonds":  # the peers take minutes
            row(name, right, a, *"----", first, "-")
            continue
        flat, setups = peers.Flat(posterior), {}
        if has_blackjax:
            for metric in ("diagonal", "dense", "low-rank"):
                setups[f"NUTS, {metric}"] = peers.blackjax_nuts(flat, 2, 25_600, metric)
            for metric in ("identity", "diagonal") if name in ("eight_schools", "arK") else ("diagonal",):
                setups[f"ChEES, {metric}"] = peers.blackjax_chees(flat, 256, 200, 200, metric)
        found = {label: rate(label, posterior, run, flat.positions, 2) for label, run in setups.items()}
        best = max((label for label in found if found[label][0] > 0), key=found.get, default="-")
        b, their_first = found.get(best, (np.nan, np.nan))
        runs = [peers.numpyro_nuts(flat, 2, 25_600, metric) for metric in ("diagonal", "dense") if has_numpyro]
        c = np.nanmax([np.nan, *(rate("NumPyro", posterior, run, flat.positions, 2)[0] for run in runs)])
        ratios.append(a / b)
        row(name, right, a, b, best, a / b, c, first, their_first)
        jax.clear_caches()
    print(f"\nGeometric mean of the ratios: {np.exp(np.nanmean(np.log(ratios))):.1f}")
