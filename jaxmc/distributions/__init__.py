"""Distributions that are drawn for all chains at once.

Anywhere that jaxmc takes a distribution, any object with `sample(key, sample_shape=())` and `log_prob(x)` will do.
These are faster, and careful in the tails.
"""

from jaxmc.distributions.binomial import Binomial
from jaxmc.distributions.discrete import Bernoulli, Categorical, Poisson
from jaxmc.distributions.elementary import Exponential, Normal, Uniform
from jaxmc.distributions.gamma import Beta, Dirichlet, Gamma, InverseGamma, StudentT
from jaxmc.distributions.inverse_cdf import InverseCDF
from jaxmc.distributions.multivariate import MultivariateNormal, MultivariateStudentT
from jaxmc.distributions.polya_gamma import PolyaGamma
from jaxmc.distributions.truncated import TruncatedNormal
from jaxmc.distributions.wishart import InverseWishart, Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "InverseCDF",
    "InverseGamma",
    "InverseWishart",
    "MultivariateNormal",
    "MultivariateStudentT",
    "Normal",
    "Poisson",
    "PolyaGamma",
    "StudentT",
    "TruncatedNormal",
    "Uniform",
    "Wishart",
]
