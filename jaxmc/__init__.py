"""Differentiable, vectorised Monte Carlo samplers in JAX. Start with `sample`."""

from jaxmc import constraints, diagnostics, distributions, extend
from jaxmc.algorithms.coupling import Coupling, couple
from jaxmc.algorithms.fitting import fit_proposal
from jaxmc.algorithms.smc import smc
from jaxmc.averages import average
from jaxmc.checkpoint.archive import CheckpointError
from jaxmc.core.errors import SamplingWarning
from jaxmc.estimate import Estimate, gradient
from jaxmc.independent.importance import importance_sample
from jaxmc.independent.integration import integrate, volume
from jaxmc.independent.rejection import AcceptedDraws, rejection_sample
from jaxmc.independent.weighted import WeightedDraws
from jaxmc.interop.numpyro import from_numpyro
from jaxmc.interop.pymc import from_pymc
from jaxmc.kernels.chromatic import chromatic, color_graph
from jaxmc.kernels.conditional import conditional
from jaxmc.kernels.coordinatewise import coordinatewise
from jaxmc.kernels.ensemble import ensemble
from jaxmc.kernels.enumeration import enumeration
from jaxmc.kernels.gibbs import gibbs
from jaxmc.kernels.hmc import hmc
from jaxmc.kernels.local import cache
from jaxmc.kernels.mala import mala
from jaxmc.kernels.metropolis import metropolis, metropolis_hastings
from jaxmc.kernels.mixture import mixture
from jaxmc.kernels.nuts import nuts
from jaxmc.kernels.random_walk import random_walk
from jaxmc.kernels.slice import elliptical_slice, slice_sampler
from jaxmc.kernels.tempering import parallel_tempering
from jaxmc.mcmc.init import per_chain
from jaxmc.mcmc.run import Run
from jaxmc.mcmc.sample import resume, sample
from jaxmc.mcmc.storage import Moments, moments
from jaxmc.mcmc.summary import Summary
from jaxmc.saving.runs import load

__all__ = [
    "AcceptedDraws",
    "CheckpointError",
    "Coupling",
    "Estimate",
    "Moments",
    "Run",
    "SamplingWarning",
    "Summary",
    "WeightedDraws",
    "average",
    "cache",
    "chromatic",
    "color_graph",
    "conditional",
    "constraints",
    "coordinatewise",
    "couple",
    "diagnostics",
    "distributions",
    "elliptical_slice",
    "ensemble",
    "enumeration",
    "extend",
    "fit_proposal",
    "from_numpyro",
    "from_pymc",
    "gibbs",
    "gradient",
    "hmc",
    "importance_sample",
    "integrate",
    "load",
    "mala",
    "metropolis",
    "metropolis_hastings",
    "mixture",
    "moments",
    "nuts",
    "parallel_tempering",
    "per_chain",
    "random_walk",
    "rejection_sample",
    "resume",
    "sample",
    "slice_sampler",
    "smc",
    "volume",
]
