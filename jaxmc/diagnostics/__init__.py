"""Convergence diagnostics for any array, or pytree of arrays, shaped `(chain, draw, ...)`."""

from jaxmc.diagnostics.mixing import ess_bulk, ess_tail, mcse, nested_rhat, rhat
from jaxmc.diagnostics.pareto import pareto_k, pareto_smooth

__all__ = ["ess_bulk", "ess_tail", "mcse", "nested_rhat", "pareto_k", "pareto_smooth", "rhat"]
