"""A run as ArviZ data."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import arviz
import jax
import numpy as np
import xarray

from jaxmc.core.devices import to_host
from jaxmc.mcmc.pointwise import pointwise
from jaxmc.mcmc.run import Run

_LEAST_JOINED = 4  # chains, as R-hat needs


def to_arviz(run: Run, log_likelihood: Any, coords: Mapping[str, Any], dims: Mapping[str, Any], pool: bool) -> Any:
    """A `DataTree`, or for ArviZ 0.23 an `InferenceData`."""
    shape = run.job.plan.num_chains, run.num_draws
    rates = {name: np.broadcast_to(x[:, None], shape) for name, x in to_host(run.chain_rates).items()}
    by_draw = {
        "log_likelihood": pointwise(run, log_likelihood),
        "posterior": dict(zip(run.shown()[0].names, to_host(jax.tree.leaves(run.draws)), strict=True)),
        "sample_stats": to_host(run.stats) | rates,
    }
    join = _joining(run) if pool else lambda x: x
    groups = {group: {name: join(x) for name, x in arrays.items()} for group, arrays in by_draw.items()}
    groups["observed_data"] = to_host(run.sites.observed)
    if unknown := [name for name in dims if not any(name in arrays for arrays in groups.values())]:
        raise ValueError(f"dims names {unknown}, but the variables are {[*groups['posterior']][:20]}.")
    dims = dict(run.sites.dims) | {name: [own] if isinstance(own, str) else own for name, own in dims.items()}
    given, own = coords, {name: np.array(labels).astype(dtype) for name, dtype, labels in run.sites.coords}
    coords = own | dict(given)

    legal = _legal_names([name for arrays in groups.values() for name in arrays])
    axes = _legal_names(
        [dim for names in dims.values() for dim in names if dim is not None] + [*coords], legal.values()
    )
    sources = {
        group: {
            "data": {legal[name]: x for name, x in arrays.items()},
            "dims": {
                legal[name]: _dims_of(legal[name], x.ndim - 2 * (group in by_draw), [axes.get(d) for d in dims[name]])
                for name, x in arrays.items()
                if name in dims and group != "sample_stats"
            },
            "coords": {axes[name]: labels for name, labels in coords.items()},
        }
        for group, arrays in groups.items()
        if arrays
    }
    data = _assembled(sources)
    if unknown := [name for name in given if not any(axes[name] in data[group].dims for group in sources)]:
        raise ValueError(f"coords names {unknown}, but the dims are {[*data['posterior'].dims][2:20]}.")
    data["posterior"].attrs.update(
        inference_library="jaxmc",
        converged=int(run.converged),
        problems=" ".join(run.problems.values()),
        num_warmup=int(run.num_warmup),
    )
    return data


def _assembled(sources: dict[str, dict[str, Any]]) -> Any:
    old = arviz.__version__.startswith("0.")
    no_draws: dict[str, Any] = {"default_dims" if old else "sample_dims": []}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(More chains|chain dimension to be longer)")
        sets = {
            group: arviz.dict_to_dataset(**source, **(no_draws if group == "observed_data" else {}))
            for group, source in sources.items()
        }
    return arviz.InferenceData(**sets) if old else xarray.DataTree.from_dict(sets)


def _joining(run: Run) -> Callable[[np.ndarray], np.ndarray]:
    """Lays each group's chains end to end. Chains that had starts of their own stay apart, for R-hat to compare.

    If the groups differ in size, the draws are cut into fewer pieces that are equal. Only where no number of pieces
    divides them are the last few left out.
    """
    if (groups := run.groups) is None:
        return lambda x: x
    total, most, order = len(groups) * run.num_draws, int(groups.max()) + 1, np.argsort(groups, kind="stable")
    count = next((n for n in range(most, _LEAST_JOINED - 1, -1) if total % n == 0), _LEAST_JOINED)
    length = total // count
    return lambda x: x[order].reshape(total, *x.shape[2:])[: count * length].reshape(count, length, *x.shape[2:])


def _dims_of(name: str, ndim: int, dims: list[str | None]) -> list[str]:
    """A log-likelihood lacks the last axes of its observation, if those are one event."""
    return [dim or f"{name}_dim_{i}" for i, dim in enumerate(dims[:ndim])]


def _legal_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[Any, str]:
    """xarray takes a slash for a path, and `chain` and `draw` are ArviZ's own axes. No two names may become one."""
    legal: dict[str, str] = {}
    used = {"chain", "draw", *taken}
    for name in sorted(dict.fromkeys(names), key=lambda name: "/" in name):
        new = name.replace("/", ".")
        while new in used:
            new += "_"
        legal[name] = new
        used.add(new)
    return legal
