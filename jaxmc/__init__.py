"""Differentiable, vectorised Monte Carlo samplers in JAX."""

from jaxmc import constraints, diagnostics, distributions, extend
from jaxmc.chains.archive import CheckpointError
from jaxmc.chains.run import Run
from jaxmc.chains.sample import resume, sample
from jaxmc.chains.starts import per_chain
from jaxmc.chains.stores import moments
from jaxmc.core.errors import SamplingWarning
from jaxmc.estimate import Estimate, gradient
from jaxmc.kernels.chromatic import chromatic, color_graph
from jaxmc.kernels.conditional import conditional
from jaxmc.kernels.coordinatewise import coordinatewise
from jaxmc.kernels.ensemble import ensemble
from jaxmc.kernels.enumeration import enumeration
from jaxmc.kernels.gibbs import gibbs
from jaxmc.kernels.hmc import hmc
from jaxmc.kernels.mala import mala
from jaxmc.kernels.metropolis import metropolis, metropolis_hastings
from jaxmc.kernels.mixture import mixture
from jaxmc.kernels.nuts import nuts
from jaxmc.kernels.random_walk import random_walk
from jaxmc.kernels.slice import elliptical_slice, slice_sampler
from jaxmc.kernels.tempering import parallel_tempering
