"""Pictures of thousands of chains, and of the burn-in bound."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxmc.core.devices import to_host
from jaxmc.diagnostics.mixing import Series
from jaxmc.mcmc import stats

_SHOWN = 6
_MARKED = 500  # divergences, beyond which they would hide the draws


def plot_run(run: Any, kind: str, names: Any) -> Figure:
    series = _chosen(run, names)
    if kind == "pairs":
        return _pairs(series, stats.unpack(run.job.stats, to_host(run.stats_store)).get("diverging"))
    painters = {"trace": _trace, "marginal": _marginal, "convergence": lambda ax, x: _convergence(ax, x, run.groups)}
    if kind not in (*painters, "overview"):
        raise ValueError(f"kind must be one of {['overview', 'pairs', *painters]}, not {kind!r}.")
    columns = list(painters.values()) if kind == "overview" else [painters[kind]]
    size = 2 + 3 * len(columns), 0.7 + 1.6 * len(series)
    figure, axes = plt.subplots(len(series), len(columns), figsize=size, squeeze=False, layout="constrained")
    for row, (name, x) in zip(axes, series.items(), strict=True):
        for ax, paint in zip(row, columns, strict=True):
            paint(ax, x)
        row[0].set_ylabel(name, parse_math=False)
    for ax in axes[1:].flat:
        ax.set_title("")
    for ax in axes[:-1].flat:
        ax.set_xlabel("")
    return figure


def plot_bound(coupling: Any) -> Figure:
    if coupling.num_unmet:
        raise ValueError(f"There is no bound to draw: {coupling.num_unmet} pairs did not meet.")
    bound = np.asarray(coupling.tv_bound)
    figure, ax = plt.subplots(figsize=(5, 3), layout="constrained")
    ax.plot(bound[bound > 0], drawstyle="steps-post")
    ax.axvline(int(coupling.burn_in), color="C1", linestyle="--", label=f"burn-in: {coupling.burn_in} steps")
    ax.set(yscale="log", xlabel="step", ylabel="total variation, upper bound")
    ax.legend()
    return figure


def _chosen(run: Any, names: Any) -> dict[str, np.ndarray]:
    """The entries, or the entries of the leaves, that are named: by default the first few."""
    names = names if names is None or isinstance(names, str) else list(names)
    layout, packs = run.shown(names)
    labels = layout.labels()
    found = [range(min(len(labels), _SHOWN))] if names is None else layout.find(names)
    columns = [pack[..., i] for pack in to_host(packs) for i in range(pack.shape[-1])]
    return {labels[i]: columns[i].astype(float) for places in found for i in places[: 2 * _SHOWN]}


def _trace(ax: Axes, x: np.ndarray) -> None:
    low, lower, median, upper, high = np.quantile(x, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    for band in ((low, high), (lower, upper)):
        ax.fill_between(np.arange(x.shape[1]), *band, color="C0", alpha=0.25, linewidth=0)
    for chain, color in zip(x, ("C1", "C2", "C3"), strict=False):
        ax.plot(chain, color=color, linewidth=0.5, alpha=0.7)
    ax.plot(median, color="C0")
    ax.set(title="50% and 90% of chains, and three", xlabel="draw")


def _bins(x: np.ndarray, count: int) -> np.ndarray:
    low, high = np.quantile(x, [0.001, 0.999])
    whole = np.all(x == np.round(x)) and high - low < 200
    return np.arange(np.floor(low) - 0.5, high + 1) if whole else np.histogram_bin_edges(x, count, (low, high))


def _marginal(ax: Axes, x: np.ndarray) -> None:
    ax.hist(x.ravel(), _bins(x, 60).tolist(), density=True, histtype="stepfilled", color="C0", alpha=0.7)
    ax.set(title="marginal", yticks=[])


def _convergence(ax: Axes, x: np.ndarray, groups: np.ndarray | None) -> None:
    steps = np.unique(np.geomspace(min(4 if groups is None else 1, x.shape[1]), x.shape[1], 16).round().astype(int))
    with np.errstate(all="ignore"):
        rhat = [Series(x[:, :n]).rhat() if groups is None else Series(x[:, :n]).nested_rhat(groups) for n in steps]
    ax.plot(steps, rhat, marker=".")
    ax.axhline(1.01, color="grey", linestyle=":")
    ax.set(title="split R-hat" if groups is None else "nested R-hat", xlabel="draws used", xscale="log")


def _pairs(series: dict[str, np.ndarray], diverging: np.ndarray | None) -> Figure:
    count, divergent = len(series), np.flatnonzero([] if diverging is None else diverging)
    marked = divergent[:: len(divergent) // _MARKED + 1]
    figure, axes = plt.subplots(
        count, count, figsize=(1 + 1.6 * count,) * 2, squeeze=False, sharex="col", layout="constrained"
    )
    for i, (name, y) in enumerate(series.items()):
        for j, x in enumerate(series.values()):
            if j < i:
                axes[i, j].hist2d(x.ravel(), y.ravel(), (_bins(x, 40), _bins(y, 40)), cmap="Blues")
                if marked.size:
                    axes[i, j].autoscale()  # since they may lie beyond the histogram
                    axes[i, j].scatter(x.ravel()[marked], y.ravel()[marked], 6, "C3", alpha=0.7, linewidths=0)
                axes[i, j].tick_params(labelleft=j == 0)
            axes[i, j].set_visible(j <= i)
        _marginal(axes[i, i], y)
        axes[i, i].set_title("")
        axes[i, 0].set_ylabel(name, parse_math=False)
        axes[-1, i].set_xlabel(name, parse_math=False)
    if marked.size and count > 1:
        share = "" if len(marked) == len(divergent) else f"{len(marked):,} of "
        figure.legend(axes[1, 0].collections[-1:], [f"divergences: {share}{len(divergent):,}"], markerscale=3)
    return figure
