"""A run as ArviZ data."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc.core.devices import to_host
from jaxmc.core.target import Model
from jaxmc.core.tree import PyTree, chains_last


def to_arviz(run: Any) -> Any:
    """The draws, with `lp` as a sample statistic where the positions were kept, and each chain's rates of events."""
    import arviz

    job, draws = run.job, run.draws
    shape = job.plan.num_chains, run.num_draws
    stats = {name: np.broadcast_to(x[:, None], shape) for name, x in to_host(run.chain_rates).items()}
    if job.record is None and job.model.density is not None:
        stats["lp"] = to_host(_logdensities(job.model, draws)).T
    names = [f"{name}_" if name in ("chain", "draw") else name for name in job.layout.names]  # ArviZ's own axes
    groups = {
        "posterior": dict(zip(names, to_host(jax.tree.leaves(draws)), strict=True)),
        "sample_stats": stats,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(More chains|chain dimension to be longer)")
        data = arviz.from_dict(groups)
    data.posterior.attrs.update(inference_library="jaxmc", converged=int(run.converged), num_warmup=int(run.num_warmup))
    return data


@compiled()
def _logdensities(model: Model, draws: PyTree) -> jax.Array:
    by_draw = jax.tree.map(lambda x: x.swapaxes(0, 1), draws)
    return jax.lax.map(lambda x: model.target().logdensity(chains_last(x)), by_draw)
