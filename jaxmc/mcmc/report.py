"""A run's verdict in words, and the modes that it found."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmc.convergence.checks import CHECKS
from jaxmc.convergence.findings import Kind
from jaxmc.convergence.remedy import advice
from jaxmc.core.devices import to_host
from jaxmc.core.tree import pytree, static
from jaxmc.mcmc import ladder
from jaxmc.mcmc.summary import Mode, list_modes


@pytree
class Report:
    modes: list[Mode]
    problems: tuple[tuple[str, str], ...] = static()
    notes: tuple[str, ...] = static()

    @staticmethod
    def of(run: Any) -> "Report":
        problems = tuple(sentences(run, Kind.PROBLEM).items())
        return Report(list_modes(run.job, run.kernel, run.mode_shares), problems, tuple(_notes(run)))


def sentences(run: Any, kind: Kind) -> dict[str, str]:
    """Under the name of each check of that `kind` that found something."""
    job = run.job
    labels: dict[str, Callable[[int], str]] = {
        "rows": job.monitored.label,
        "coordinate": job.monitored_position.label,
        "rung": functools.partial(ladder.label, job),
        "leaf": lambda i: f"'{job.model.space.layout.names[i]}'",
    }
    return CHECKS.sentences(run.findings, kind, labels, advice(run.kernel, run.num_warmup > 0, run.history.standardize))


def _notes(run: Any) -> list[str]:
    notes, latents = list(sentences(run, Kind.NOTE).values()), getattr(run.kernel, "latents", None)
    if latents is not None and (members := to_host(latents).members).any():
        leaves = dict.fromkeys(map(run.job.model.space.leaf_of, np.flatnonzero(members).tolist()))
        notes.append(
            f"The warm-up found a hierarchy, and the chains moved {members.sum():,} latents, in "
            f"{', '.join(map(repr, list(leaves)[:10]))}, in standard units. standardize=False switches that off."
        )
    if run.history.undispersed:
        names = ", ".join(f"'{name}'" for name in run.history.undispersed[:10])
        notes.append(
            f"Every chain started {names} at one value. To look for other modes, give init as a function of a key."
        )
    return notes
