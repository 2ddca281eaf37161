"""Posteriors from posteriordb (stan-dev/posteriordb), read from a clone of it."""

import dataclasses
import json
import pathlib
import zipfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc import constraints as c

EIGHT_SCHOOLS = {  # Rubin (1981)
    "y": np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32),
    "sigma": np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32),
}
FRACTION = c.interval(0.0, 1.0)


def normal(x, loc, scale):
    return jnp.sum(-0.5 * ((x - loc) / scale) ** 2 - jnp.log(scale))


def student(x, df, loc, scale):
    return -(df + 1) / 2 * jnp.log1p(((x - loc) / scale) ** 2 / df)


@dataclasses.dataclass
class Posterior:
    logdensity: Callable
    init: dict
    constraints: dict
    variables: Callable = lambda p: p  # the reference's variables, from one position
    reference: dict = None

    def errors(self, draws):
        """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
        found = jax.vmap(jax.vmap(self.variables))(draws)
        means, sds = [], []
        for name, reference in self.reference.items():
            base, _, index = name.rstrip("]").partition("[")
            x = np.asarray(found[base][..., int(index) - 1] if index else found[base], np.float64)
            means.append(abs(x.mean() - reference.mean()) / reference.std())
            sds.append(abs(x.std() / reference.std() - 1))
        return np.max(means), np.max(sds)

    def is_right(self, draws):
        mean, sd = self.errors(draws)
        return bool(mean < 0.06 and sd < 0.08)


def eight_schools(d=EIGHT_SCHOOLS):
    def logdensity(p):
        prior = normal(p["z"], 0, 1.0) + normal(p["mu"], 0, 5.0) + student(p["tau"], 1, 0, 5)
        return prior + normal(d["y"], p["mu"] + p["tau"] * p["z"], d["sigma"])

    init = {"z": jnp.zeros(8), "mu": 0.0, "tau": 1.0}
    return Posterior(logdensity, init, {"tau": c.positive}, lambda p: p | {"theta": p["mu"] + p["tau"] * p["z"]})


def line(x, y, prior):
    def logdensity(p):
        return prior(p["sigma"]) + normal(y, p["beta"][0] + p["beta"][1] * x, p["sigma"])

    return Posterior(logdensity, {"beta": jnp.zeros(2), "sigma": 1.0}, {"sigma": c.positive})


def kidiq(d):
    return line(d["mom_iq"], d["kid_score"], lambda sigma: student(sigma, 1, 0, 2.5))


def earnings(d):
    return line(d["height"], d["earn"], lambda sigma: 0)


def sblrc(d):
    def logdensity(p):
        return normal(p["beta"], 0, 10.0) + normal(p["sigma"], 0, 10.0) + normal(d["y"], d["X"] @ p["beta"], p["sigma"])

    return Posterior(logdensity, {"beta": jnp.zeros(5), "sigma": 1.0}, {"sigma": c.positive})


def ar_k(d):
    order, y = int(d["K"]), d["y"]
    lags = np.stack([y[order - k : len(y) - k] for k in range(1, order + 1)], 1)

    def logdensity(p):
        prior = normal(p["alpha"], 0, 10.0) + normal(p["beta"], 0, 10.0) + student(p["sigma"], 1, 0, 2.5)
        return prior + normal(y[order:], p["alpha"] + lags @ p["beta"], p["sigma"])

    return Posterior(logdensity, {"alpha": 0.0, "beta": jnp.zeros(order), "sigma": 1.0}, {"sigma": c.positive})


def gauss_mix(d):
    def logdensity(p):
        mu, sigma, theta = p["mu"], p["sigma"], p["theta"]
        first, second = (-0.5 * ((d["y"] - mu[k]) / sigma[k]) ** 2 - jnp.log(sigma[k]) for k in (0, 1))
        prior = normal(mu, 0, 2.0) + normal(sigma, 0, 2.0) + 4 * jnp.log(theta) + 4 * jnp.log1p(-theta)
        return prior + jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum()

    init = {"mu": jnp.array([0.0, 1.0]), "sigma": jnp.ones(2), "theta": 0.5}
    return Posterior(logdensity, init, {"mu": c.ordered, "sigma": c.positive, "theta": FRACTION})


def garch(d):
    def variables(p):  # beta1 lies below 1 - alpha1
        return p | {"beta1": p["share"] * (1 - p["alpha1"])}

    def logdensity(p):
        p = variables(p)

        def step(variance, y):
            return p["alpha0"] + p["alpha1"] * (y - p["mu"]) ** 2 + p["beta1"] * variance, variance

        variances = jax.lax.scan(step, jnp.float32(d["sigma1"] ** 2), d["y"])[1]
        return normal(d["y"], p["mu"], jnp.sqrt(variances)) + jnp.log1p(-p["alpha1"])

    init = {"mu": 0.0, "alpha0": 1.0, "alpha1": 0.5, "share": 0.5}
    return Posterior(logdensity, init, {"alpha0": c.positive, "alpha1": FRACTION, "share": FRACTION}, variables)


def diamonds(d):
    x = d["X"][:, 1:] - d["X"][:, 1:].mean(0)

    def logdensity(p):
        prior = normal(p["b"], 0, 1.0) + student(p["Intercept"], 3, 8, 10) + student(p["sigma"], 3, 0, 10)
        return prior + normal(d["Y"], p["Intercept"] + x @ p["b"], p["sigma"])

    return Posterior(logdensity, {"b": jnp.zeros(24), "Intercept": 0.0, "sigma": 1.0}, {"sigma": c.positive})


def lotka_volterra(d):
    """Predator and prey, by three RK4 steps a year on the logs. It has many local modes, all of them negligible."""
    observed = np.log(np.concatenate([d["y_init"][None], d["y"]]))

    def logdensity(p):
        theta, start, sigma, h = p["theta"], jnp.log(p["z_init"]), p["sigma"], 1 / 3

        def slope(z):
            return jnp.stack([theta[0] - theta[1] * jnp.exp(z[1]), theta[3] * jnp.exp(z[0]) - theta[2]])

        def step(z, _):
            a = slope(z)
            b = slope(z + h / 2 * a)
            c = slope(z + h / 2 * b)
            z += h / 6 * (a + 2 * b + 2 * c + slope(z + h * c))
            return z, z

        path = jnp.concatenate([start[None], jax.lax.scan(step, start, length=3 * len(d["y"]))[1][2::3]])
        prior = normal(theta[::2], 1, 0.5) + normal(theta[1::2], 0.05, 0.05) + normal(start, np.log(10), 1.0)
        return (
            prior - start.sum() + normal(jnp.log(sigma), -1, 1.0) - jnp.log(sigma).sum() + normal(observed, path, sigma)
        )

    return Posterior(logdensity, {"theta": jnp.ones(4), "z_init": jnp.ones(2), "sigma": jnp.ones(2)}, c.positive)


MODELS = {
    "eight_schools-eight_schools_noncentered": eight_schools,
    "kidiq-kidscore_momiq": kidiq,
    "arK-arK": ar_k,
    "sblrc-blr": sblrc,
    "earnings-earn_height": earnings,
    "garch-garch11": garch,
    "low_dim_gauss_mix-low_dim_gauss_mix": gauss_mix,
    "diamonds-diamonds": diamonds,
}
NAMES = [name.partition("-")[0] for name in MODELS]


def read(folder, path):
    with zipfile.ZipFile(pathlib.Path(folder, "posterior_database", f"{path}.json.zip")) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def data(folder, name):
    return {key: np.asarray(x, np.float32) for key, x in read(folder, f"data/data/{name}").items()}


def load(folder, name):
    full = list(MODELS)[NAMES.index(name)]
    return with_reference(folder, full, MODELS[full])


def with_reference(folder, full, model):
    posterior = model(data(folder, full.partition("-")[0]))
    chains = read(folder, f"reference_posteriors/draws/draws/{full}")
    posterior.reference = {key: np.concatenate([chain[key] for chain in chains]) for key in chains[0]}
    return posterior
