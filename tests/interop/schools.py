"""Eight schools as a NumPyro model, and its exact answers."""

import numpy as np
import numpyro
import numpyro.distributions as nd
from scipy import special, stats

from benchmarks.posteriors import EIGHT_SCHOOLS

Y, SIGMA = (np.asarray(EIGHT_SCHOOLS[name], np.float64) for name in ("y", "sigma"))
TAU = np.linspace(0.005, 200, 20_000)[:, None]


def schools(sigma, y=None, scale=5.0):
    mu, tau = numpyro.sample("mu", nd.Normal(0, scale)), numpyro.sample("tau", nd.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", nd.Normal()))
        numpyro.sample("y", nd.Normal(theta, sigma), obs=y)


def exact(scale=5.0, used=slice(None)):
    """E[mu], E[tau], E[theta[0]] and the log-evidence up to a constant, by quadrature over tau."""
    y, weights = Y[used], 1 / (SIGMA[used] ** 2 + TAU**2)
    precision, tau = weights.sum(1) + scale**-2, TAU[:, 0]
    mu = weights @ y / precision
    log_p = (np.log(weights / (2 * np.pi)).sum(1) - np.log(precision) - weights @ y**2 + precision * mu**2) / 2
    log_p += stats.halfcauchy.logpdf(tau, scale=5)
    p, first = special.softmax(log_p), mu + (y[0] - mu) * tau**2 * weights[:, 0]
    return np.array([p @ mu, p @ tau, p @ first, special.logsumexp(log_p)])


def exact_loo():
    return np.array([exact()[3] - exact(used=np.arange(8) != i)[3] for i in range(8)])
