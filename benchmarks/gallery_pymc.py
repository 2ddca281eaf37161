"""Models of the kinds in PyMC's gallery, written as its users write them, on simulated data."""

import numpy as np
import pymc as pm

from benchmarks.gallery_numpyro import CLUSTERS, COUNTS, GRADES, GROUP, SERIES, X, Y

rng = np.random.default_rng(1)
DISASTERS = rng.poisson(np.repeat([3.1, 0.9], [40, 71])).astype(float)
DISASTERS[[39, 83]] = np.nan
LIVES = np.minimum(2 * rng.weibull(1.5, 80), 2.5)


def correlated_effects():
    with pm.Model(coords={"group": list("abcdefghijkl"), "term": ["intercept", "slope"]}) as model:
        factor, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
        z = pm.Normal("z", dims=("group", "term"))
        lines = pm.Deterministic("lines", pm.Normal("centre", 0, 3, dims="term") + z @ factor.T, dims=("group", "term"))
        mean = lines[GROUP, 0] + lines[GROUP, 1] * pm.Data("x", X)
        pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.HalfNormal("sigma"), observed=Y)
    return model


def change_point():
    """With a discrete change point, and two missing counts that are imputed."""
    with pm.Model() as model:
        switch, early, late = (
            pm.DiscreteUniform("switch", 0, 110),
            pm.Exponential("early", 1),
            pm.Exponential("late", 1),
        )
        pm.Poisson("y", pm.math.switch(switch >= np.arange(111), early, late), observed=DISASTERS)
    return model


def marginal_mixture():
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        centres = pm.Normal("centres", 0, 3, shape=2, transform=ordered, initval=[-1, 1])
        weights, scales = pm.Dirichlet("weights", np.ones(2)), pm.HalfNormal("scales", shape=2)
        pm.NormalMixture("y", weights, centres, scales, observed=CLUSTERS)
    return model


def marginal_process():
    with pm.Model() as model:
        covariance = pm.HalfNormal("size", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 3, 3))
        t = np.linspace(0, 6, 25)[:, None]
        pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", t, SERIES[:25], pm.Gamma("noise", 4, 6))
    return model


def censored_survival():
    with pm.Model() as model:
        law = pm.Weibull.dist(pm.TruncatedNormal("shape", 1, 2, lower=0.2), pm.LogNormal("scale"))
        pm.Censored("y", law, lower=None, upper=2.5, observed=LIVES)
    return model


def volatility():
    with pm.Model() as model:
        path = pm.GaussianRandomWalk("path", sigma=pm.Gamma("step", 4, 20), init_dist=pm.Normal.dist(), shape=80)
        pm.Normal("y", 0, pm.math.exp(path), observed=SERIES)
    return model


def counts_and_grades():
    """With effects that sum to zero, a potential, and a bound that is another variable."""
    with pm.Model() as model:
        effects, top = pm.ZeroSumNormal("effects", 0.3, shape=12), pm.HalfNormal("top", 2)
        slope = pm.Uniform("slope", 0, top)
        pm.Potential("pull", -((slope - 1) ** 2))
        rate = pm.math.exp(pm.Normal("intercept") + slope * X[:150] + effects[GROUP[:150]])
        pm.ZeroInflatedNegativeBinomial("y", pm.Beta("kept", 2, 2), rate, pm.Gamma("alpha", 5, 1), observed=COUNTS)
        cuts = pm.Normal("cuts", [-1, 0, 1], 2, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("grade", slope * X[:150], cuts, observed=GRADES, compute_p=False)
    return model


MODELS = [
    *(correlated_effects, change_point, marginal_mixture, marginal_process),
    *(censored_survival, volatility, counts_and_grades),
]
