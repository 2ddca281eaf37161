"""The table that `Run.summary` returns."""

import dataclasses
import html
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc.constraints import Periodic
from jaxmc.core.circle import circular_mean, unwrap
from jaxmc.core.devices import to_host
from jaxmc.core.layout import leaf_name, spans
from jaxmc.core.tree import namespace, take_chains
from jaxmc.diagnostics.mixing import Series, each_series
from jaxmc.estimate import standard_error
from jaxmc.mcmc.job import Job, Plan
from jaxmc.mcmc.storage import Moments

_SHOWN = 30
_COLUMNS = ("mean", "sd", "5%", "50%", "95%", "stderr", "ess_bulk", "ess_tail", "rhat")


class Mode(NamedTuple):
    weight: float
    stderr: float
    position: Any  # at its centre

    def __str__(self) -> str:
        pairs = jax.tree.leaves_with_path(self.position)
        shown = [f"{leaf_name(path)} = {np.array2string(x, precision=4, threshold=6)}" for path, x in pairs[:6]]
        place = " ".join(", ".join(shown + ["..."] * (len(pairs) > 6)).split())
        return f"weight {self.weight:.3g} +- {self.stderr:.1g}, around {place}"


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """`columns` holds an array for each statistic, over the entries `names`. `summary[name]` is one row, as a dict.

    Printed, a long table shows its worst rows. `rhat` is nested R-hat if groups shared a start, else split R-hat.
    `modes` lists those that the chains jumped between, if there are several, the heaviest first.
    For a periodic entry, `mean` and `sd` are circular, and the rest is measured around that mean.

    >>> summary = jaxmc.sample(key, lambda p: -jnp.sum(p["a"] ** 2) / 2, {"a": jnp.zeros(2)}).summary()
    >>> summary.names, round(summary["a[1]"]["sd"])
    (['a[0]', 'a[1]'], 1)
    """

    title: str
    names: list[str]
    columns: dict[str, np.ndarray]
    problems: list[str]
    notes: list[str]
    modes: list[Mode]

    def __getitem__(self, name: str) -> dict[str, float]:
        if name not in self.names:
            raise KeyError(f"{name!r} is no entry. They are {self.names[:_SHOWN]}.")
        return {column: float(values[self.names.index(name)]) for column, values in self.columns.items()}

    def worst_first(self) -> np.ndarray:
        """Rows that are not finite, then those with a high R-hat, and then by effective sample size."""
        ess = np.fmin.reduce([values for name, values in self.columns.items() if name.startswith("ess")])
        rhat = np.nan_to_num(self.columns.get("rhat", np.ones(len(ess))))
        return np.lexsort((ess, -np.where(rhat > 1.01, rhat, 0), np.isfinite(self.columns["mean"])))

    def __repr__(self) -> str:
        rows, remarks = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([self.title, *lines, *remarks])

    def _repr_html_(self) -> str:
        rows, remarks = self._cells()
        tags = ["th"] + ["td"] * (len(rows) - 1)
        body = "".join(
            "<tr>" + "".join(f"<{t}>{html.escape(x)}</{t}>" for x in row) + "</tr>"
            for t, row in zip(tags, rows, strict=True)
        )
        return f"<table><caption>{html.escape(self.title)}</caption>{body}</table>" + "".join(
            f"<p>{html.escape(x)}</p>" for x in remarks
        )

    def _cells(self) -> tuple[list[list[str]], list[str]]:
        hidden = len(self.names) - _SHOWN
        order = self.worst_first()[:_SHOWN] if hidden > 0 else range(len(self.names))
        rows = [
            ["", *self.columns],
            *([self.names[i], *(self._cell(column, i) for column in self.columns)] for i in order),
        ]
        remarks = [f"These are the worst {_SHOWN}. The other {hidden:,} are in summary.columns."] if hidden > 0 else []
        remarks += [f"Mode {number}: {mode}" for number, mode in enumerate(self.modes, 1)]
        return rows, remarks + [f"Problem: {text}" for text in self.problems] + [f"Note: {text}" for text in self.notes]

    def _cell(self, column: str, row: int) -> str:
        value = self.columns[column][row]
        if column.startswith("ess") or column in ("rhat", "stderr", "sd"):
            return format(value, {"rhat": ".3f", "stderr": ".2g", "sd": ".4g"}.get(column, ".0f"))
        with np.errstate(all="ignore"):  # enough digits to show the spread
            digits = np.nan_to_num(np.log10(np.abs(value) / self.columns["sd"][row]), posinf=0, neginf=0)
        return f"{value:.{int(np.clip(digits + 4, 4, 10))}g}"


def summarize(
    job: Job,
    kept: Any,
    num_draws: int,
    num_warmup: int,
    problems: list[str],
    notes: list[str],
    modes: list[Mode],
) -> Summary:
    names = job.layout.labels()
    columns = _of_moments(job, kept) if isinstance(kept, Moments) else _of_draws(job, kept)
    constant = [name for name, sd in zip(names, columns["sd"], strict=True) if sd == 0]
    if constant:
        more = f" and {len(constant) - 8:,} more" if len(constant) > 8 else ""
        notes = [*notes, f"Constant in every draw, so with no ESS or R-hat: {', '.join(constant[:8])}{more}."]
    if job.model.space.is_periodic and (job.streaming or job.record is not None):
        notes = [*notes, "What record= keeps is summarised on a line: for an angle, record its cosine and sine."]
    if num_draws < 4:
        notes = [*notes, "ESS is NaN: it needs at least 4 draws from each chain."]
    verdict = "NOT converged" if problems else "converged"
    title = f"{job.plan.num_chains:,} chains x {num_draws:,} draws after {num_warmup:,} warm-up steps: {verdict}"
    return Summary(title, names, columns, problems, notes, modes)


def list_modes(job: Job, kernel: Any, shares: Any) -> list[Mode]:
    """From each replicate's `shares` of its time. With too few of those, the error bars are NaN."""
    if shares is None or (count := int(kernel.modes.size)) == 1:
        return []
    shares, centres = np.asarray(shares, np.float64)[:count], to_host(_centres(job, kernel))
    with np.errstate(all="ignore"):
        modes = [Mode(float(x.mean()), float(standard_error(x)), take_chains(centres, k)) for k, x in enumerate(shares)]
    return sorted(modes, key=lambda mode: -mode.weight)


@compiled(quick=True)
def _centres(job: Job, kernel: Any) -> Any:
    target = job.model.target()
    return target.space.constrain(kernel.evaluate(target, kernel.modes.centres.T).free)[0]


@dataclasses.dataclass(frozen=True)
class _Row:
    """The `_COLUMNS` of one entry, in NumPy or in JAX. A periodic entry comes with its lower bound and its period."""

    plan: Plan

    def __call__(self, series: Series, *circle: Any) -> Any:
        return series.xp.stack(self._circular(series, *circle) if circle else self._linear(series))

    def _linear(self, series: Series) -> list[Any]:
        x, starts = series.x.astype(np.float64), self.plan.shared_starts
        # Measured from one draw, a constant has no spread however its mean is rounded.
        sd, stderr, ess = (x - x[0, 0]).std(), self._error(x), [series.ess_bulk(), series.ess_tail()]
        if self.plan.ensemble_size > 1:  # walkers are not independent chains
            ess = [series.xp.minimum(size, (sd / stderr) ** 2) for size in ess]
        rhat = series.rhat() if starts is None else series.nested_rhat(starts.members[: len(x)])
        return [x.mean(), sd, *series.quantiles, stderr, *ess, rhat]

    def _circular(self, series: Series, low: Any, period: Any) -> list[Any]:
        """With R the length of the mean unit vector, sd = sqrt(-2 log R) in radians (Mardia and Jupp 2000)."""
        xp, flat, periods = series.xp, series.x.reshape(1, -1).astype(np.float64), period[None]
        mean, radian = circular_mean(flat, periods), period / (2 * math.pi)
        x = unwrap(flat, periods, mean).reshape(series.x.shape)
        angles, cells = (x - mean) / radian, self._linear(Series(x))
        length = xp.cos(angles).mean()
        centre, *quantiles = (low + (cell - low) % period for cell in (mean[0], *cells[2:5]))
        sd, stderr = radian * xp.sqrt(2 * xp.log(1 / length)), radian * self._error(xp.sin(angles)) / length
        return [centre, sd, *quantiles, stderr, *cells[6:]]

    def _error(self, x: Any) -> Any:
        xp = namespace(x)
        batches = xp.array_split(x, min(self.plan.batches, x.shape[1]), axis=1)
        return standard_error(self.plan.replicates.mean(xp.stack([batch.mean(1) for batch in batches])).ravel())


@standard_numerics()
def _of_draws(job: Job, packs: tuple[jax.Array, ...]) -> dict[str, np.ndarray]:
    tables = []
    for pack, circles in zip(packs, _circles(job), strict=True):
        table, periodic = np.empty((pack.shape[-1], len(_COLUMNS))), np.array(list(circles), int)
        if (linear := np.delete(np.arange(len(table)), periodic)).size:
            table[linear] = each_series(_Row(job.plan), pack, linear)
        if circles:
            table[periodic] = each_series(_Row(job.plan), pack, periodic, *np.array(list(circles.values()), float).T)
        tables.append(table)
    return dict(zip(_COLUMNS, np.concatenate(tables).T, strict=True))


def _circles(job: Job) -> Iterator[dict[int, tuple[float, float]]]:
    """For each pack, the lower bound and the period of its entries that are periodic."""
    layout, space = job.layout, to_host(job.model.space)
    for members in layout.packs.values():
        circles: dict[int, tuple[float, float]] = {}
        for i, span in zip(members, spans(layout.real.shapes[i] for i in members), strict=True):
            if job.record is None and isinstance(constraint := space.constraints[i], Periodic):
                lows, periods = (np.full(layout.shapes[i], x).ravel() for x in (constraint.lower, constraint.period))
                circles |= dict(enumerate(zip(lows, periods, strict=True), span.start))
        yield circles


def _of_moments(job: Job, moments: Moments) -> dict[str, np.ndarray]:
    def flat(tree: Any) -> np.ndarray:
        leaves = jax.tree.leaves(to_host(tree))
        return np.concatenate([leaves[i].ravel() for members in job.layout.packs.values() for i in members])

    variance, stderr = flat(moments.variance.value), flat(moments.mean.stderr)
    with np.errstate(all="ignore"):
        return {
            "mean": flat(moments.mean.value),
            "sd": np.sqrt(variance),
            "stderr": stderr,
            "ess": variance / stderr**2,
        }
