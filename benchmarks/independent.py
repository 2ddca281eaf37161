"""Direct sampling and integration beside SciPy, NumPy, JAX and vegas."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, special, stats
from scipy.stats import sampling

import jaxmc
from benchmarks.measure import header, installed, key, raced, row, timed
from jaxmc import distributions as dist

SIZE = 10**6


class Wavy:
    def pdf(self, x):
        return np.exp(-(x**2) / 2) * (1.2 + np.sin(4 * x))


def draws():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=1000)
    table = dist.InverseCDF(lambda x: -(x**2) / 2 + jnp.log(1.2 + jnp.sin(4 * x)), -jnp.inf, jnp.inf)
    polynomial = sampling.NumericalInversePolynomial(Wavy(), random_state=rng)
    urn = sampling.DiscreteAliasUrn(special.softmax(logits), random_state=rng)
    gamma = jax.jit(lambda key: jax.random.gamma(key, 2.5, (SIZE,)))
    cases = [
        ("inversion", table, "SciPy NumericalInversePolynomial", lambda: polynomial.rvs(SIZE)),
        (
            "1,000-way categorical",
            dist.Categorical(logits=jnp.asarray(logits)),
            "SciPy DiscreteAliasUrn",
            lambda: urn.rvs(SIZE),
        ),
        ("gamma", dist.Gamma(2.5), "jax.random.gamma", lambda: gamma(key())),
        ("gamma", dist.Gamma(2.5), "NumPy", lambda: rng.standard_gamma(2.5, SIZE)),
    ]
    header("ns a draw", "Peer", "jaxmc", "The peer", "Ratio")
    for name, ours, label, theirs in cases:
        a, b = (outcome[0] for outcome in raced(lambda: ours.sample(key(), SIZE), theirs, repeats=9))
        row(name, label, a * 1e9 / SIZE, b * 1e9 / SIZE, b / a)


def peak(x, xp=jnp):
    return (100 / np.pi) ** 4 * xp.exp(-100 * xp.sum((x - 0.5) ** 2, 0))


def smooth(x, xp=jnp):
    return xp.exp(xp.sum(x, 0) / 4) * xp.cos(x[0] * x[1])


def integrals():
    def by_qmc(f):
        engine = stats.qmc.Sobol(8, rng=0)
        return integrate.qmc_quad(
            lambda x: f(x, np), np.zeros(8), np.ones(8), n_estimates=16, n_points=2**16, qrng=engine
        )[1]

    def by_vegas(f):
        import vegas

        integrator, batch = vegas.Integrator([[0, 1]] * 8), vegas.rbatchintegrand(lambda x: f(x, np))
        integrator(batch, nitn=10, neval=25_000)
        return integrator(batch, nitn=5, neval=150_000).sdev

    others = {"scipy.integrate.qmc_quad": by_qmc} | ({"vegas": by_vegas} if installed("vegas") else {})
    header("8-cube, 10^6 points", "Peer", "stderr", "ms", "The peer's stderr", "Its ms", "Ratio of stderr^2 x time")
    for f in (peak, smooth):
        a, _, estimate = timed(lambda: jaxmc.integrate(key(), f, jnp.zeros(8), jnp.ones(8), SIZE))
        for label, run in others.items():
            b, _, error = timed(lambda: run(f))
            row(
                f.__name__,
                label,
                float(estimate.stderr),
                a * 1e3,
                error,
                b * 1e3,
                float(error / estimate.stderr) ** 2 * b / a,
            )


def main(options):
    draws()
    integrals()
