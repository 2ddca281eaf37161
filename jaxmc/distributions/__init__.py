"""Distributions that are drawn for all chains at once.

Anywhere that jaxmc takes a distribution, any object with `sample(key, sample_shape=())` and `log_prob(x)` will do.
These are faster, and careful in the tails.
"""

from jaxmc.distributions.discrete import Bernoulli, Categorical, Poisson
from jaxmc.distributions.elementary import Exponential, Normal, Uniform
from jaxmc.distributions.gamma import Beta, Dirichlet, Gamma, InverseGamma, StudentT
from jaxmc.distributions.inverse_cdf import InverseCDF
from jaxmc.distributions.multivariate import MultivariateNormal, MultivariateStudentT
from jaxmc.distributions.truncated import TruncatedNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "InverseCDF",
    "InverseGamma",
    "MultivariateNormal",
    "MultivariateStudentT",
    "Normal",
    "Poisson",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
]
