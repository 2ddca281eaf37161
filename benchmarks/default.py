"""The default sampler on real posteriors: effective draws a second, warm-up included, from 51,200 draws."""

import jax
import numpy as np

import jaxmc
from benchmarks import peers, posteriors
from benchmarks.measure import header, installed, key, row, timed, worst_ess


def rate(posterior, run, convert=lambda draws: draws, repeats=1):
    """Effective draws a second, or 0 for a wrong answer, and the time to compile."""
    seconds, first, draws = timed(run, repeats)
    draws = convert(draws)
    return worst_ess(draws) / seconds if posterior.reference is None or posterior.is_right(draws) else 0, first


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
        a, first = rate(posterior, lambda: ours(posterior, num_chains=256, num_draws=200).draws, repeats=2)
        flat, found = peers.Flat(posterior), {"-": (np.nan, np.nan)}
        if name == "diamonds":  # the peers take minutes
            row(name, right, a, *"----", first, "-")
            continue
        if has_blackjax:
            setups = {
                f"NUTS, {metric}": peers.blackjax_nuts(flat, 2, 25_600, metric)
                for metric in ("diagonal", "dense", "low-rank")
            }
            if name in ("eight_schools", "arK", "garch"):  # elsewhere it is wrong, after minutes
                setups["ChEES"] = peers.blackjax_chees(flat, 256, 200)
            found = {label: rate(posterior, run, flat.positions, 2) for label, run in setups.items()}
        best = max(found, key=found.get)
        c = rate(posterior, peers.numpyro_nuts(flat, 2, 25_600), flat.positions, 2)[0] if has_numpyro else np.nan
        ratios.append(a / found[best][0] if found[best][0] else np.nan)
        row(name, right, a, found[best][0], best, ratios[-1], c or "wrong", first, found[best][1])
        jax.clear_caches()
    print(f"\nGeometric mean of the ratios: {np.exp(np.nanmean(np.log(ratios))):.1f}")
