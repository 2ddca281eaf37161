"""Models of the kinds in NumPyro's gallery, written as its users write them, on simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

rng = np.random.default_rng(0)
GROUP, X = rng.integers(0, 12, 240), rng.normal(size=240)
LINES = rng.multivariate_normal([1, -0.5], [[0.5, 0.2], [0.2, 0.3]], 12)
Y = LINES[GROUP, 0] + LINES[GROUP, 1] * X + 0.5 * rng.normal(size=240)
CLUSTERS = np.concatenate([rng.normal(-2, 0.7, 60), rng.normal(1.5, 1, 90)])
SERIES = np.convolve(rng.normal(size=80), 0.7 ** np.arange(20))[:80]
REGIMES = np.repeat([0, 1, 0, 1, 0], [15, 10, 12, 13, 10]) * 2.5 + rng.normal(size=60)
GRADES = np.digitize(1.2 * X[:150] + rng.logistic(size=150), [-1.5, 0, 1])
DESIGN = rng.normal(size=(80, 8))
SPARSE = DESIGN[:, :2] @ [1.5, -1] + rng.normal(size=80)
COUNTS = rng.poisson(np.exp(0.8 + 0.5 * X[:150])) * (rng.random(150) > 0.3)
ANGLES, SERIALS = rng.vonmises(2.9, 3, 40), rng.uniform(0, 7, 12)


def varying_slopes():
    centre = numpyro.sample("centre", nd.Normal(0, 3).expand([2]))
    scales, factor = numpyro.sample("scales", nd.Exponential(1).expand([2])), numpyro.sample("L", nd.LKJCholesky(2, 2))
    with numpyro.plate("group", 12):
        z = numpyro.sample("z", nd.Normal().expand([2]).to_event(1))
        lines = numpyro.deterministic("lines", centre + scales * (z @ factor.T))
    sigma = numpyro.sample("sigma", nd.HalfNormal())
    with numpyro.plate("row", len(Y)):
        numpyro.sample("y", nd.Normal(lines[GROUP, 0] + lines[GROUP, 1] * X, sigma), obs=Y)


def mixture(infer=None):
    weights = numpyro.sample("weights", nd.Dirichlet(np.ones(2)))
    ordered = nd.TransformedDistribution(nd.Normal(0, 2).expand([2]), nd.transforms.OrderedTransform())
    centres, scale = numpyro.sample("centres", ordered), numpyro.sample("scale", nd.LogNormal())
    with numpyro.plate("row", len(CLUSTERS)):
        label = numpyro.sample("label", nd.Categorical(weights), infer=infer)
        numpyro.sample("y", nd.Normal(centres[label], scale), obs=CLUSTERS)


def summed_mixture():
    mixture({"enumerate": "parallel"})


def hidden_markov():
    stay = numpyro.sample("stay", nd.Beta(4, 1).expand([2]).to_event(1))
    low, gap = numpyro.sample("low", nd.Normal()), numpyro.sample("gap", nd.Gamma(6, 2))

    def step(state, y):
        chance = jnp.where(state == 1, stay[1], 1 - stay[0])
        state = numpyro.sample("state", nd.Bernoulli(chance), infer={"enumerate": "parallel"})
        numpyro.sample("y", nd.Normal(low + gap * state), obs=y)
        return state, None

    scan(step, 0, REGIMES)


def state_space():
    rho, scale = numpyro.sample("rho", nd.Uniform(-1, 1)), numpyro.sample("scale", nd.HalfNormal(2))

    def step(level, y):
        level = numpyro.sample("level", nd.Normal(rho * level, scale))
        numpyro.sample("y", nd.Normal(level, 0.4), obs=y)
        return level, None

    scan(step, 0.0, SERIES)


def ordinal():
    slope = numpyro.sample("slope", nd.Normal(0, 2))
    cuts = numpyro.sample("cuts", nd.ImproperUniform(nd.constraints.ordered_vector, (), (3,)))
    numpyro.sample("y", nd.OrderedLogistic(slope * X[:150], cuts), obs=GRADES)


def gaussian_process():
    size, length, noise = (numpyro.sample(name, nd.LogNormal(0, 0.7)) for name in ("size", "length", "noise"))
    t = np.linspace(0, 6, 25)
    covariance = size * jnp.exp(-(((t[:, None] - t) / length) ** 2) / 2) + (noise**2 + 1e-4) * np.eye(25)
    numpyro.sample("y", nd.MultivariateNormal(0, covariance), obs=SERIES[:25])


def shrinkage():
    overall = numpyro.sample("overall", nd.HalfNormal(0.5))
    with numpyro.plate("feature", 8), handlers.reparam(config={"beta": LocScaleReparam(0)}):
        beta = numpyro.sample("beta", nd.Normal(0, overall * jnp.sqrt(numpyro.sample("own", nd.Exponential()))))
    numpyro.sample("y", nd.Normal(DESIGN @ beta, numpyro.sample("sigma", nd.HalfNormal(2))), obs=SPARSE)


def zero_inflated():
    """With effects that sum to zero, a scope, and a `param` that has an initialiser."""
    with handlers.scope(prefix="rate"):
        intercept, slope = numpyro.sample("intercept", nd.Normal()), numpyro.sample("slope", nd.Normal())
        effects = numpyro.sample("effects", nd.ZeroSumNormal(0.3, (12,)))
    offset = numpyro.param("offset", lambda key: 0 * jax.random.normal(key))
    rate = jnp.exp(offset + intercept + slope * X[:150] + effects[GROUP[:150]])
    numpyro.sample("y", nd.ZeroInflatedPoisson(numpyro.sample("gate", nd.Beta(1, 1)), rate), obs=COUNTS)


def supports():
    """An angle, and a site whose bound is another site."""
    direction, strength = numpyro.sample("direction", nd.VonMises(0, 0.1)), numpyro.sample("strength", nd.Gamma(2, 1))
    numpyro.sample("angles", nd.VonMises(direction, strength), obs=ANGLES)
    top = numpyro.sample("top", nd.Pareto(SERIALS.max(), 12))
    numpyro.sample("y", nd.Normal(numpyro.sample("inner", nd.Uniform(0, top))), obs=6.5)


MODELS = [
    *(varying_slopes, mixture, summed_mixture, hidden_markov, state_space),
    *(ordinal, gaussian_process, shrinkage, zero_inflated, supports),
]
