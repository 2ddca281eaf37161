"""The year in which a Poisson rate changed: counts ~ Poisson(rates[year >= change]), rates ~ Gamma(2, 1)."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln, softmax

import jaxmc
from jaxmc import distributions as dist

counts = np.random.default_rng(0).poisson(np.where(np.arange(100) < 40, 3.0, 1.5))
init = {"change": 50, "rates": jnp.ones(2)}


def totals(change, counts):
    """The events and the years before the change, and from it on."""
    running = jnp.cumulative_sum(counts, include_initial=True)
    return jnp.stack([running[change], running[-1] - running[change]], -1), jnp.stack(
        [change, len(counts) - change], -1
    )


def logdensity(p, counts):
    events, years = totals(p["change"], counts)
    return jnp.sum((events + 1) * jnp.log(p["rates"]) - (years + 1) * p["rates"])


def rates(p, counts):
    events, years = totals(p["change"], counts)
    return dist.Gamma(2.0 + events, 1.0 + years)


kernel = jaxmc.gibbs({"change": jaxmc.enumeration(range(len(counts))), "rates": jaxmc.conditional(rates)})


def exact():
    events, years = map(np.asarray, totals(np.arange(len(counts)), counts))
    return softmax(np.sum(gammaln(2 + events) - (2 + events) * np.log(1 + years), 1))


def main():
    run = jaxmc.sample(jax.random.key(0), logdensity, init, kernel, args=(counts,))
    found = np.bincount(np.ravel(run.draws["change"]), minlength=len(counts)) / run.draws["change"].size
    print(run.summary(), f"\nTotal variation from the exact answer: {abs(found - exact()).sum() / 2:.4f}")
    return found


if __name__ == "__main__":
    main()
