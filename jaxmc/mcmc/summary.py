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
from jaxmc.core.layout import Layout, leaf_name, spans
from jaxmc.core.tree import namespace, take_chains
from jaxmc.diagnostics.mixing import Series, each_series
from jaxmc.estimate import standard_error
from jaxmc.mcmc.job import Job, Plan
from jaxmc.mcmc.storage import Moments

_SHOWN = 30  # rows, up to which a table is printed whole
# In a longer one: the first entries of each array, the most of its others that have a problem, and the most leaves.
_FIRST, _DOUBTFUL, _LEAVES = 3, 5, 100
_HIGH_RHAT, _LOW_ESS = 1.01, 100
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

    Printed, a long table shows the scalars, and of each array the first few entries and any that have a problem.
    `rhat` is nested R-hat if groups shared a start, else split R-hat.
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
    leaves: list[str]  # the one that each entry belongs to

    def __getitem__(self, name: str) -> dict[str, float]:
        if name not in self.names:
            raise KeyError(f"{name!r} is no entry. They are {self.names[:_SHOWN]}.")
        return {column: float(values[self.names.index(name)]) for column, values in self.columns.items()}

    def to_pandas(self) -> Any:
        """The whole table as a `DataFrame`, indexed by `names`."""
        import pandas

        return pandas.DataFrame(self.columns, self.names)

    def worst_first(self) -> np.ndarray:
        """Rows that are not finite, then those with a high R-hat, and then by effective sample size."""
        ess, rhat = self._mixing()
        return np.lexsort((ess, -np.where(rhat > _HIGH_RHAT, rhat, 0), np.isfinite(self.columns["mean"])))

    def _mixing(self) -> tuple[np.ndarray, np.ndarray]:
        ess = np.fmin.reduce([values for name, values in self.columns.items() if name.startswith("ess")])
        return ess, self.columns.get("rhat", np.full(len(ess), np.nan))

    def __repr__(self) -> str:
        rows, remarks = self._cells()
        widths = [max(map(len, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([self.title, *lines, *remarks])

    def _repr_html_(self) -> str:
        rows, remarks = self._cells()
        tags = ["th"] + ["td"] * (len(rows) - 1)
        body = "".join(
            "<tr>" + "".join(f'<{t} colspan="{len(rows[0]) // len(row)}">{html.escape(x)}</{t}>' for x in row) + "</tr>"
            for t, row in zip(tags, rows, strict=True)
        )
        return f"<table><caption>{html.escape(self.title)}</caption>{body}</table>" + "".join(
            f"<p>{html.escape(x)}</p>" for x in remarks
        )

    def _cells(self) -> tuple[list[list[str]], list[str]]:
        parts = self._shortened() if len(self.names) > _SHOWN else range(len(self.names))
        rows = [["", *self.columns]] + [
            [part] if isinstance(part, str) else [self.names[part], *(self._cell(name, part) for name in self.columns)]
            for part in parts
        ]
        shortened = any(len(row) == 1 for row in rows)
        remarks = ["summary.to_pandas() and summary.columns have every entry."] * shortened
        remarks += [f"Mode {number}: {mode}" for number, mode in enumerate(self.modes, 1)]
        return rows, remarks + [f"Problem: {text}" for text in self.problems] + [f"Note: {text}" for text in self.notes]

    def _shortened(self) -> Iterator[int | str]:
        """The rows to show, and after each array a line on those that are left out."""
        (ess, rhat), places = self._mixing(), np.argsort(self.worst_first())
        doubtful = ~np.isfinite(self.columns["mean"]) | (rhat > _HIGH_RHAT) | (ess < _LOW_ESS)
        by_leaf: dict[str, list[int]] = {}
        for row, leaf in enumerate(self.leaves):
            by_leaf.setdefault(leaf, []).append(row)

        def rest(rows: Any, where: str) -> str:
            text = f"... {len(rows):,} more {where}: ESS from {np.fmin.reduce(ess[rows]):.0f}"
            text += f", R-hat up to {np.fmax.reduce(rhat[rows]):.3f}" * ("rhat" in self.columns)
            return text + f", {doubtful[rows].sum():,} with problems" * bool(doubtful[rows].any())

        def priority(leaf: str) -> tuple[bool, bool]:
            return not doubtful[by_leaf[leaf]].any(), len(by_leaf[leaf]) > 1

        kept = set(sorted(by_leaf, key=priority)[:_LEAVES])
        for leaf, rows in by_leaf.items():
            if leaf in kept:
                worst = sorted((row for row in rows[_FIRST:] if doubtful[row]), key=places.__getitem__)[:_DOUBTFUL]
                hidden = np.setdiff1d(rows[_FIRST:], worst)
                yield from rows if len(hidden) < 2 else rows[:_FIRST] + sorted(worst)
                if len(hidden) >= 2:
                    yield rest(hidden, f"of {leaf}")
        if others := [row for leaf, rows in by_leaf.items() if leaf not in kept for row in rows]:
            yield rest(others, f"in {len(by_leaf) - len(kept):,} other leaves")

    def _cell(self, column: str, row: int) -> str:
        value = self.columns[column][row]
        if column.startswith("ess") or column in ("rhat", "stderr", "sd"):
            return format(value, {"rhat": ".3f", "stderr": ".2g", "sd": ".4g"}.get(column, ".0f"))
        with np.errstate(all="ignore"):  # enough digits to show the spread
            digits = np.nan_to_num(np.log10(np.abs(value) / self.columns["sd"][row]), posinf=0, neginf=0)
        return f"{value:.{int(np.clip(digits + 4, 4, 10))}g}"


def summarize(
    job: Job, layout: Layout, kept: Any, chosen: list[np.ndarray] | None, num_draws: int, num_warmup: int, report: Any
) -> Summary:
    """Of the `chosen` entries, or all, of what is `kept`: the packs that `layout` describes, or `Moments`."""
    entries = np.arange(layout.size) if chosen is None else np.array(list(dict.fromkeys(np.concatenate(chosen))))
    labels, problems, notes = layout.labels(), [text for _, text in report.problems], list(report.notes)
    names, leaves = [labels[i] for i in entries], [layout.names[i] for i in layout.owners()[entries]]
    table = _of_moments(job, kept) if isinstance(kept, Moments) else _of_draws(job, layout, kept, entries)
    columns = {name: values[entries] for name, values in table.items()}
    constant = [name for name, sd in zip(names, columns["sd"], strict=True) if sd == 0]
    if constant:
        more = f" and {len(constant) - 8:,} more" if len(constant) > 8 else ""
        notes = [*notes, f"Constant in every draw, so with no ESS or R-hat: {', '.join(constant[:8])}{more}."]
    if job.model.space.is_periodic and not job.keeps_positions:
        notes = [*notes, "What record= keeps is summarised on a line: for an angle, record its cosine and sine."]
    if num_draws < 4:
        notes = [*notes, "ESS is NaN: it needs at least 4 draws from each chain."]
    verdict = "NOT converged" if problems else "converged"
    title = f"{job.plan.num_chains:,} chains x {num_draws:,} draws after {num_warmup:,} warm-up steps: {verdict}"
    return Summary(title, names, columns, problems, notes, report.modes, leaves)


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
def _of_draws(job: Job, layout: Layout, packs: tuple[jax.Array, ...], entries: np.ndarray) -> dict[str, np.ndarray]:
    """Rows that are not among the `entries` are left empty."""
    table, parts = np.empty((layout.size, len(_COLUMNS))), spans(pack.shape[-1:] for pack in packs)
    lows, periods = _circles(job, layout)
    for pack, part in zip(packs, parts, strict=True):
        own = entries[(entries >= part.start) & (entries < part.stop)]
        if (linear := own[np.isnan(periods[own])]).size:
            table[linear] = each_series(_Row(job.plan), pack, linear - part.start)
        if (periodic := own[~np.isnan(periods[own])]).size:
            table[periodic] = each_series(
                _Row(job.plan), pack, periodic - part.start, lows[periodic], periods[periodic]
            )
    return dict(zip(_COLUMNS, table.T, strict=True))


def _circles(job: Job, layout: Layout) -> np.ndarray:
    """The lower bound and the period of each entry, or NaN if it is not periodic."""
    circles, space = np.full((2, layout.size), np.nan), to_host(job.model.space)
    for name, shape, constraint in zip(space.layout.names, space.layout.shapes, space.constraints, strict=True):
        if job.record is None and isinstance(constraint, Periodic) and name in layout.names:
            own = layout.owners() == layout.names.index(name)
            circles[:, own] = [np.full(shape, x).ravel() for x in (constraint.lower, constraint.period)]
    return circles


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
