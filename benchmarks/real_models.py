"""Models of the size that people fit, each as a plain log-density and as a NumPyro model.

The data of the first three are from posteriordb, and the rest are simulated.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import posteriors
from benchmarks.posteriors import Posterior, normal, student
from jaxmc import constraints as c


@dataclasses.dataclass
class Real:
    posterior: Posterior
    sites: Callable  # of NumPyro's `sample` and its `distributions`

    def numpyro_model(self):
        import numpyro

        self.sites(numpyro.sample, numpyro.distributions)


def real(logdensity, sites, shapes, scales=()):
    """Every leaf starts at zero, and each of the `scales` at one."""
    init = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | dict.fromkeys(scales, 1.0)
    return Real(Posterior(logdensity, init, dict.fromkeys(scales, c.positive)), sites)


def bernoulli(y, logits):
    return jnp.sum(y * logits - jax.nn.softplus(logits))


def log_normal(x, scale):
    return normal(jnp.log(x), 0, scale) - jnp.log(x).sum()


def radon(folder):
    """Varying intercepts and slopes, non-centred."""
    d = posteriors.data(folder, "radon_mn")
    county, floor, y, size = d["county_idx"].astype(np.int32) - 1, d["floor_measure"], d["log_radon"], int(d["J"])
    scales = "sigma_a", "sigma_b", "sigma_y"

    def mean(p):
        a, b = p["mu_a"] + p["sigma_a"] * p["a"], p["mu_b"] + p["sigma_b"] * p["b"]
        return a[county] + b[county] * floor

    def logdensity(p):
        prior = sum(normal(p[name], 0, 1.0) for name in ("a", "b", *scales))
        return prior + normal(p["mu_a"], 0, 10.0) + normal(p["mu_b"], 0, 10.0) + normal(y, mean(p), p["sigma_y"])

    def sites(sample, dist):
        p = {name: sample(name, dist.Normal(0, 10)) for name in ("mu_a", "mu_b")}
        p |= {name: sample(name, dist.HalfNormal(1)) for name in scales}
        p |= {name: sample(name, dist.Normal().expand([size])) for name in "ab"}
        sample("y", dist.Normal(mean(p), p["sigma_y"]), obs=y)

    return real(logdensity, sites, {"a": size, "b": size, "mu_a": (), "mu_b": ()}, scales)


def item_response(folder):
    y = posteriors.data(folder, "irt_2pl")["y"]
    (items, people), scales = y.shape, ("s_theta", "s_a", "s_b")

    def logits(p):
        return p["a"][:, None] * (p["theta"] - p["b"][:, None])

    def logdensity(p):
        prior = sum(student(p[name], 1, 0, 2) for name in scales) + normal(p["mu_b"], 0, 5.0)
        prior += (
            normal(p["theta"], 0, p["s_theta"]) + log_normal(p["a"], p["s_a"]) + normal(p["b"], p["mu_b"], p["s_b"])
        )
        return prior + bernoulli(y, logits(p))

    def sites(sample, dist):
        p = {name: sample(name, dist.HalfCauchy(2)) for name in scales} | {"mu_b": sample("mu_b", dist.Normal(0, 5))}
        p["theta"] = sample("theta", dist.Normal(0, p["s_theta"]).expand([people]))
        p["a"] = sample("a", dist.LogNormal(0, p["s_a"]).expand([items]))
        p["b"] = sample("b", dist.Normal(p["mu_b"], p["s_b"]).expand([items]))
        sample("y", dist.Bernoulli(logits=logits(p)), obs=y)

    model = real(logdensity, sites, {"theta": people, "b": items, "mu_b": ()}, (*scales, "a"))
    model.posterior.init["a"] = np.ones(items, np.float32)
    return model


def election(folder):
    d = posteriors.data(folder, "election88")
    groups = {name: d[name].astype(np.int32) - 1 for name in ("age", "edu", "age_edu", "state", "region_full")}
    sizes, y = {name: int(d[f"n_{name}"]) for name in groups}, d["y"]
    x = np.stack([np.ones_like(y), d["black"], d["female"], d["v_prev_full"], d["black"] * d["female"]], 1)
    scales = [f"sigma_{name}" for name in groups]

    def logits(p):
        return x @ p["beta"] + sum((p[f"sigma_{name}"] * p[name])[index] for name, index in groups.items())

    def logdensity(p):
        prior = normal(p["beta"], 0, 5.0) + sum(normal(p[name], 0, 1.0) for name in (*groups, *scales))
        return prior + bernoulli(y, logits(p))

    def sites(sample, dist):
        p = {name: sample(name, dist.Normal().expand([size])) for name, size in sizes.items()}
        p |= {name: sample(name, dist.HalfNormal(1)) for name in scales}
        p["beta"] = sample("beta", dist.Normal(0, 5).expand([5]))
        sample("y", dist.Bernoulli(logits=logits(p)), obs=y)

    return real(logdensity, sites, sizes | {"beta": 5}, scales)


def logistic(_=None, rows=100_000, size=20):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, size), np.float32)
    x[:, 0] = 1
    y = (rng.logistic(size=rows) < x @ rng.normal(0, 0.5, size)).astype(np.float32)

    def sites(sample, dist):
        sample("y", dist.Bernoulli(logits=x @ sample("beta", dist.Normal(0, 2.5).expand([size]))), obs=y)

    return real(lambda p: normal(p["beta"], 0, 2.5) + bernoulli(y, x @ p["beta"]), sites, {"beta": size})


def latent_gp(_=None, size=30):
    x = np.linspace(-5, 5, size, dtype=np.float32)
    squares, y = (x[:, None] - x) ** 2, np.random.default_rng(0).poisson(np.exp(1 + np.sin(x))).astype(np.float32)

    def log_rates(p):
        factor = jnp.linalg.cholesky(jnp.exp(-squares / (2 * p["rho"] ** 2)) + 1e-4 * jnp.eye(size))
        return p["alpha"] * (factor @ p["z"])

    def logdensity(p):
        prior = -6 * jnp.log(p["rho"]) - 8 / p["rho"] + normal(p["alpha"], 0, 2.0) + normal(p["z"], 0, 1.0)
        return prior + jnp.sum(y * (f := log_rates(p)) - jnp.exp(f))

    def sites(sample, dist):
        p = {"rho": sample("rho", dist.InverseGamma(5, 8)), "alpha": sample("alpha", dist.HalfNormal(2))}
        p["z"] = sample("z", dist.Normal().expand([size]))
        sample("y", dist.Poisson(jnp.exp(log_rates(p))), obs=y)

    return real(logdensity, sites, {"z": size}, ("rho", "alpha"))


def counts(_=None, rows=20_000, groups=300, size=6):
    """A Poisson regression, with a centred intercept for each of many groups of unequal size."""
    rng = np.random.default_rng(1)
    x, group = rng.standard_normal((rows, size), np.float32), rng.choice(groups, rows, p=rng.dirichlet(np.ones(groups)))
    rates = np.exp(x @ rng.normal(0, 0.2, size) + rng.normal(1, 0.5, groups)[group])
    y = rng.poisson(rates).astype(np.float32)

    def logdensity(p):
        prior = normal(p["beta"], 0, 1.0) + normal(p["mu"], 0, 2.0) + normal(p["tau"], 0, 1.0)
        log_rates = x @ p["beta"] + p["a"][group]
        return prior + normal(p["a"], p["mu"], p["tau"]) + jnp.sum(y * log_rates - jnp.exp(log_rates))

    def sites(sample, dist):
        mu, tau = sample("mu", dist.Normal(0, 2)), sample("tau", dist.HalfNormal(1))
        a, beta = sample("a", dist.Normal(mu, tau).expand([groups])), sample("beta", dist.Normal().expand([size]))
        sample("y", dist.Poisson(jnp.exp(x @ beta + a[group])), obs=y)

    return real(logdensity, sites, {"a": groups, "beta": size, "mu": ()}, ("tau",))


def wide(_=None, rows=1_500, size=400, factors=6):
    """A Student-t regression on many predictors, which share a few strong factors."""
    rng = np.random.default_rng(2)
    x = (rng.normal(size=(rows, factors)) @ rng.normal(0, 0.6, (factors, size)) + rng.normal(size=(rows, size))) / 2
    x, y = x.astype(np.float32), (x @ rng.normal(0, 0.2, size) + rng.standard_t(4, rows)).astype(np.float32)

    def logdensity(p):
        likelihood = jnp.sum(student(y, 4, x @ p["beta"], p["sigma"]) - jnp.log(p["sigma"]))
        return normal(p["beta"], 0, 0.2) + normal(p["sigma"], 0, 2.0) + likelihood

    def sites(sample, dist):
        beta, sigma = sample("beta", dist.Normal(0, 0.2).expand([size])), sample("sigma", dist.HalfNormal(2))
        sample("y", dist.StudentT(4, x @ beta, sigma), obs=y)

    return real(logdensity, sites, {"beta": size}, ("sigma",))


def survival(_=None, rows=30_000, size=12):
    """A Weibull regression, in which a third of the lifetimes are censored."""
    rng = np.random.default_rng(3)
    x = rng.standard_normal((rows, size), np.float32)
    lives, ends = np.exp(x @ rng.normal(0, 0.3, size)) * rng.weibull(1.5, rows), rng.exponential(2.5, rows)
    log_times, died = np.log(np.minimum(lives, ends)).astype(np.float32), (lives < ends).astype(np.float32)

    def likelihood(beta, shape):
        log_hazards = shape * (log_times - x @ beta)  # cumulative
        return jnp.sum(died * (jnp.log(shape) + log_hazards) - jnp.exp(log_hazards))

    def sites(sample, dist):
        beta, shape = sample("beta", dist.Normal().expand([size])), sample("shape", dist.HalfNormal(2))
        sample("y", dist.Unit(likelihood(beta, shape)), obs=np.empty(0))

    def logdensity(p):
        return normal(p["beta"], 0, 1.0) + normal(p["shape"], 0, 2.0) + likelihood(**p)

    return real(logdensity, sites, {"beta": size}, ("shape",))


FROM_POSTERIORDB = {model.__name__: model for model in (radon, item_response, election)}
MODELS = FROM_POSTERIORDB | {model.__name__: model for model in (logistic, latent_gp, counts, wide, survival)}
