"""Hierarchical models whose log-scales have exact means and sds, by integrating out the latents."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from scipy import special

from benchmarks.posteriors import EIGHT_SCHOOLS, Posterior, normal, student
from jaxmc import constraints as c


@dataclasses.dataclass
class Hierarchy:
    posterior: Posterior
    log_scales: Callable  # from draws, on a last axis
    exact: Callable  # their means and sds

    def errors(self, draws):
        """The worst error of a mean, in sds, and the worst relative error of an sd."""
        x, (mean, sd) = np.asarray(self.log_scales(draws), float), self.exact()
        return np.abs((x.mean((0, 1)) - mean) / sd).max(), np.abs(x.std((0, 1)) / sd - 1).max()

    def is_right(self, draws):
        mean, sd = self.errors(draws)
        return bool(mean < 0.08 and sd < 0.1)


def on_grid(log_marginal, size, points=41):
    """The mean and sd of each of `size` log-scales, by quadrature on a grid that closes in on the mass."""

    @functools.cache
    def moments():
        low, high = np.full(size, -10.0), np.full(size, 5.0)
        for _ in range(3):
            axes = np.linspace(low, high, points).T
            grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, size)
            logs = np.concatenate([log_marginal(part) for part in np.array_split(grid, len(grid) // 2000 + 1)])
            held, step = grid[logs > logs.max() - 12], (high - low) / (points - 1)
            low, high = held.min(0) - step, held.max(0) + step
        weights = special.softmax(logs)
        return weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2)

    return moments


def half_normal(logs):
    """The log-density of the logs of standard half-normals."""
    return np.sum(logs - np.exp(2 * logs) / 2, -1)


def logs_of(*names):
    return lambda draws: np.log(np.stack([draws[name] for name in names], -1))


def funnel(size, centred=True):
    """Neal's (2003), as one vector."""

    def logdensity(p):
        x = p["x"]
        return normal(x[0], 0, 3.0) + normal(x[1:], 0, jnp.exp(x[0] / 2) if centred else 1.0)

    return Hierarchy(Posterior(logdensity, {"x": jnp.zeros(size)}, {}), lambda p: p["x"][..., :1], lambda: (0, 3))


def schools(centred=True, y=EIGHT_SCHOOLS["y"], sigma=EIGHT_SCHOOLS["sigma"]):
    def logdensity(p):
        mu, tau = p["mu"], p["tau"]
        theta = p["theta"] if centred else mu + tau * p["theta"]
        prior = normal(p["theta"], *((mu, tau) if centred else (0, 1.0)))
        return prior + normal(mu, 0, 5.0) + student(tau, 1, 0, 5) + normal(y, theta, sigma)

    def log_marginal(logs):
        variance = sigma.astype(float) ** 2 + np.exp(2 * logs)
        precision, pull = (1 / variance).sum(1) + 1 / 25, (y / variance).sum(1)
        evidence = -(np.log(variance) + y**2 / variance).sum(1) + pull**2 / precision - np.log(precision)
        return evidence / 2 + logs[:, 0] - np.log1p(np.exp(2 * logs[:, 0]) / 25)

    posterior = Posterior(logdensity, {"theta": jnp.zeros(len(y)), "mu": 0.0, "tau": 1.0}, {"tau": c.positive})
    return Hierarchy(posterior, logs_of("tau"), on_grid(log_marginal, 1, 401))


def varying_slopes(group, x, y, centred=True):
    """An intercept and a slope for each group, as in the radon model of Gelman and Hill (2007)."""
    count, scales = group.max() + 1, ("sigma_a", "sigma_b", "sigma_y")

    def logdensity(p):
        total, effects = sum(normal(p[name], 0, 1.0) for name in scales), []
        for name in "ab":
            mu, sigma = p[f"mu_{name}"], p[f"sigma_{name}"]
            total += normal(mu, 0, 10.0) + normal(p[name], *((mu, sigma) if centred else (0, 1.0)))
            effects.append(p[name] if centred else mu + sigma * p[name])
        return total + normal(y, effects[0][group] + effects[1][group] * x, p["sigma_y"])

    design = np.stack([np.ones(len(x)), x], 1) * (group == np.arange(count)[:, None])[..., None]
    gram, moment = design.mT @ design, design.mT @ y

    def log_marginal(logs):
        sd, noise = np.exp(logs[:, None, :2]), np.exp(-2 * logs[:, 2, None, None])
        a, b = gram * noise[..., None], (moment * noise)[..., None]
        inner = np.eye(2) + sd[..., None] * a * sd[..., None, :]
        covariance = sd[..., None] * np.linalg.inv(inner) * sd[..., None, :]  # of a group's effects, given their means
        precision, pull = (a - a @ covariance @ a).sum(1) + np.eye(2) / 100, (b - a @ covariance @ b).sum(1)
        fit = (b.mT @ covariance @ b).sum((1, 2, 3)) + (pull.mT @ np.linalg.solve(precision, pull))[:, 0, 0]
        volume = np.linalg.slogdet(inner)[1].sum(1) + np.linalg.slogdet(precision)[1]
        squares = np.sum(y.astype(float) ** 2) * noise[:, 0, 0]
        return (fit - volume - squares) / 2 - len(y) * logs[:, 2] + half_normal(logs)

    init = {"a": jnp.zeros(count), "b": jnp.zeros(count), "mu_a": 0.0, "mu_b": 0.0} | dict.fromkeys(scales, 1.0)
    posterior = Posterior(logdensity, init, dict.fromkeys(scales, c.positive))
    return Hierarchy(posterior, logs_of(*scales), on_grid(log_marginal, 3, 33))


def radon(data, centred=True):
    return varying_slopes(data["county_idx"].astype(int) - 1, data["floor_measure"], data["log_radon"], centred)


def linear(designs, y, logdensity, init):
    """y ~ N(mu + the sum of each design times its effects, 1). Each design is named for its half-normal scale."""
    design = np.concatenate([np.ones((len(y), 1)), *designs.values()], 1)
    owner = np.repeat(np.arange(len(designs) + 1), [1, *(z.shape[1] for z in designs.values())])

    def log_marginal(logs):
        sd = np.exp(np.pad(logs, [(0, 0), (1, 0)]))[:, owner]
        inner, pull = np.eye(len(owner)) + sd[..., None] * (design.T @ design) * sd[:, None], sd * (y @ design)
        fit = np.sum(pull * np.linalg.solve(inner, pull[..., None])[..., 0], 1)
        return (fit - np.linalg.slogdet(inner)[1]) / 2 + half_normal(logs)

    def joint(p):
        return logdensity(p) + sum(normal(p[name], 0, 1.0) for name in ("mu", *designs))

    init = init | {"mu": 0.0} | dict.fromkeys(designs, 1.0)
    posterior = Posterior(joint, init, dict.fromkeys(designs, c.positive))
    return Hierarchy(posterior, logs_of(*designs), on_grid(log_marginal, len(designs)))


def crossed(rows=300, sizes=(30, 12)):
    rng = np.random.default_rng(1)
    i, j = (rng.choice(size, rows, p=rng.dirichlet(np.ones(size))) for size in sizes)
    y = rng.normal(rng.normal(0, 0.2, sizes[0])[i] + rng.normal(0, 0.15, sizes[1])[j]).astype(np.float32)

    def logdensity(p):
        prior = normal(p["a"], 0, p["sigma_a"]) + normal(p["b"], 0, p["sigma_b"])
        return prior + normal(y, p["mu"] + p["a"][i] + p["b"][j], 1.0)

    designs = {"sigma_a": np.eye(sizes[0])[i], "sigma_b": np.eye(sizes[1])[j]}
    return linear(designs, y, logdensity, {"a": jnp.zeros(sizes[0]), "b": jnp.zeros(sizes[1])})


def nested(rows=200, classes=40, schools=8):
    """Pupils in classes in schools, each centred on the level above."""
    rng = np.random.default_rng(2)
    school, room = rng.integers(schools, size=classes), rng.integers(classes, size=rows)
    y = rng.normal(rng.normal(rng.normal(0, 0.25, schools)[school], 0.25)[room]).astype(np.float32)

    def logdensity(p):
        prior = normal(p["school"], p["mu"], p["sigma_school"])
        return prior + normal(p["room"], p["school"][school], p["sigma_room"]) + normal(y, p["room"][room], 1.0)

    designs = {"sigma_room": np.eye(classes)[room], "sigma_school": np.eye(schools)[school[room]]}
    return linear(designs, y, logdensity, {"room": jnp.zeros(classes), "school": jnp.zeros(schools)})


def ridge(rows=60, size=20):
    """A regression on correlated predictors, whose coefficients share a scale."""
    rng = np.random.default_rng(3)
    x = (rng.normal(size=(rows, size)) + rng.normal(size=(rows, 1))).astype(np.float32)
    y = rng.normal(x @ rng.normal(0, 0.05, size)).astype(np.float32)

    def logdensity(p):
        return normal(p["beta"], 0, p["tau"]) + normal(y, p["mu"] + x @ p["beta"], 1.0)

    return linear({"tau": x}, y, logdensity, {"beta": jnp.zeros(size)})


def binomial(groups=30):
    """Successes in a few trials for each group, with normal log-odds."""
    rng = np.random.default_rng(4)
    trials = rng.integers(1, 25, groups)
    y = rng.binomial(trials, special.expit(rng.normal(-1, 0.4, groups)))

    def logdensity(p):
        prior = normal(p["mu"], 0, 2.0) + normal(p["tau"], 0, 1.0) + normal(p["odds"], p["mu"], p["tau"])
        return prior + jnp.sum(y * p["odds"] - trials * jnp.logaddexp(0, p["odds"]))

    def log_marginal(logs):
        (nodes, weights), mu = np.polynomial.hermite_e.hermegauss(40), np.linspace(-3, 1, 81)
        odds = (mu[:, None] + np.exp(logs)[..., None] * nodes)[..., None, :]
        each = special.logsumexp(y[:, None] * odds - trials[:, None] * np.logaddexp(0, odds), -1, weights)
        return special.logsumexp(each.sum(-1) - mu**2 / 8, -1) + half_normal(logs)

    posterior = Posterior(logdensity, {"odds": jnp.zeros(groups), "mu": 0.0, "tau": 1.0}, {"tau": c.positive})
    return Hierarchy(posterior, logs_of("tau"), on_grid(log_marginal, 1, 61))


def local_scales(size=20):
    """Each entry has a log-normal scale of its own, and is seen once with noise."""
    y = np.linspace(0, 6, size, dtype=np.float32)

    def logdensity(p):
        return normal(p["log_scale"], 0, 2.0) + normal(p["x"], 0, jnp.exp(p["log_scale"])) + normal(y, p["x"], 1.0)

    def exact():
        logs = np.linspace(-12, 12, 601)
        variance = 1 + np.exp(2 * logs)
        weights = special.softmax(-(logs**2 / 4 + np.log(variance) + y[:, None] ** 2 / variance) / 2, 1)
        return weights @ logs, np.sqrt(weights @ logs**2 - (weights @ logs) ** 2)

    init = {"x": jnp.zeros(size), "log_scale": jnp.zeros(size)}
    return Hierarchy(Posterior(logdensity, init, {}), lambda p: p["log_scale"], exact)
