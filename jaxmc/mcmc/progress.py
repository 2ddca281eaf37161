"""Cutting a run into chunks, between which it can show progress, be saved, or be interrupted."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.devices import agreed

_CHUNK = 1.0  # seconds: short enough for Ctrl-C, and long enough to hide the work between chunks
_BAR_AFTER, _SAVE_EVERY = 2.0, 2.0  # seconds
_SAVE_SHARE = 0.04  # the most of a run's time that saving may take
_BAR, _COUNT = "{l_bar}{bar}| {n}/{total} steps [{elapsed}{postfix}]", "{desc}: {n} steps [{elapsed}{postfix}]"


class Pacer:
    """`progress` is True, False, or None for a bar in a terminal or notebook once the run has taken a while.

    The clock decides only where chunks end, which changes no result.
    """

    def __init__(self, progress: bool | None, mesh: Any) -> None:
        self._progress, self._mesh = progress, mesh
        self._stage, self._chunks, self._bar = "", 0, None
        self._began = self._saved = time.perf_counter()
        self._took = self._save_cost = 0.0
        self.budget = 8  # steps in the next chunk
        self.patience = 1.0  # how many times the usual time a chunk should take

    def time(self, stage: str, work: Callable[[], Any]) -> Any:
        """The result of `work`, which is one chunk."""
        if stage != self._stage:
            self.close()
            self._stage, self._chunks = stage, 0
        self._chunks += 1
        began = time.perf_counter()
        result = jax.block_until_ready(work())
        self._took = float(agreed(time.perf_counter() - began, self._mesh))
        return result

    def did(self, steps: int, done: int, total: int | None, left: int) -> None:
        """Note that the last chunk took that many `steps`, and set the next budget by it.

        The stage has `done` so many of its `total`, and the whole run has about as much `left` as so many such steps.
        """
        affordable = self.patience * _CHUNK * max(steps, 1) / max(self._took, 1e-6)
        self.budget = int(min(max(affordable, self.budget / 2, 1), 2**30))
        waited = time.perf_counter() - self._began > _BAR_AFTER
        if self._bar is None and (self._progress or (self._progress is None and waited)) and jax.process_index() == 0:
            from tqdm.auto import tqdm

            disable = False if self._progress else None
            self._bar = tqdm(
                desc=self._stage,
                total=total,
                initial=done,
                disable=disable,
                leave=bool(self._progress),
                bar_format=_BAR if total else _COUNT,
            )
        if self._bar is not None:
            self._bar.total = total
            if self._chunks > 1:  # the first may include compiling
                seconds = self._bar.format_interval(left * self._took / max(steps, 1))
                self._bar.set_postfix_str(f"about {seconds} left", refresh=False)
            self._bar.update(done - self._bar.n)

    def save(self, write: Callable[[], None], now: bool = False) -> None:
        """Call `write` every couple of seconds, but less often if it is slow."""
        began = time.perf_counter()
        if now or agreed(began - self._saved >= max(_SAVE_EVERY, self._save_cost / _SAVE_SHARE), self._mesh):
            write()
            self._saved = time.perf_counter()
            self._save_cost = min(self._saved - began, 2 * self._save_cost + 0.1)  # the first may include compiling

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
