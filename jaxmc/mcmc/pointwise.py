"""The pointwise log-likelihood of a run's draws, which model comparison needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.settings import standard_numerics
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout, leaf_name
from jaxmc.core.traced import Traced, args_in, trace
from jaxmc.mcmc.derived import at_draws
from jaxmc.mcmc.run import Run

_REMEDY = "Leave it out with log_likelihood=False, give a function that returns fewer terms, or keep fewer draws."


@standard_numerics()
def pointwise(run: Run, log_likelihood: Any) -> dict[str, np.ndarray]:
    """`(chain, draw, ...)` arrays by name: of the user's function, for None of the model's own, and for False none."""
    if log_likelihood is False:
        return {}
    terms, layout, packs = run.sites.log_likelihood, run.job.layout, run.store
    if log_likelihood is None or log_likelihood is True:
        if run.saved_log_likelihood:
            return to_host(run.saved_log_likelihood)
        if not isinstance(terms, Traced):
            if log_likelihood:
                raise ValueError("This run has no log-likelihood of its own. Give log_likelihood a function.")
            return {}
    else:
        _check(run, log_likelihood)
        if run.precomputed is None:
            view, args = run.sites.view, args_in((run.job, run.kernel))
        else:
            view, args, (layout, packs) = None, run.precomputed.args or (), run.shown()
        terms = trace(_by_name(log_likelihood, view), layout.example(), args=args)
    return Layout.of(terms.output).unpack(at_draws(terms, layout, packs, "The log-likelihood", _REMEDY))


def _check(run: Run, log_likelihood: Any) -> None:
    if not callable(log_likelihood):
        raise TypeError(f"log_likelihood must be a function of one position, or False, not {log_likelihood!r}.")
    if not run.job.keeps_positions:
        raise ValueError("log_likelihood is a function of the position, and this run kept only what record= gave.")
    if run.precomputed is not None and run.precomputed.args is None:
        raise ValueError("log_likelihood needs the run's args, which could not be saved. Give jaxmc.load the model.")


def _by_name(log_likelihood: Callable[..., Any], view: Traced | None) -> Callable[..., dict[str, jax.Array]]:
    def named(position: Any, *args: Any) -> dict[str, jax.Array]:
        pairs = jax.tree.leaves_with_path(log_likelihood(position if view is None else view(position), *args))
        if not any(jnp.ndim(terms) for _, terms in pairs):
            raise ValueError("log_likelihood must return a term for each observation. Leave out the sum.")
        return {leaf_name(path) if path else "y": jnp.asarray(terms, float) for path, terms in pairs}

    return named
