"""Cutting a run into chunks, between which it can show progress, be saved, or be interrupted."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jaxmc.chains.devices import agreed

_CHUNK, _PATIENCE, _SAVE_EVERY, _SAVE_SHARE = 0.5, 2.0, 2.0, 0.04  # seconds, but for the last


class Pacer:
    """`progress` is True, False, or None for a bar in a terminal or notebook once the run has taken a while."""

    def __init__(self, progress: bool | None, mesh: Any) -> None:
        self._progress, self._mesh = progress, mesh
        self._stage, self._bar = "", None
        self._began = self._saved = time.perf_counter()
        self._save_cost, self.budget, self.pace = 0.0, 8, 0.0
        self.stretch = 1.0  # how many times the usual time a chunk should take

    def chunk(self, stage: str, work: Callable[[], Any]) -> Any:
        """Time `work`, which takes up to `budget` steps, and set the next budget by it."""
        if stage != self._stage:
            self.close()
            self._stage = stage
        began = time.perf_counter()
        result = jax.block_until_ready(work())
        self._took = float(agreed(time.perf_counter() - began, self._mesh))
        return result

    def fit(self, pace: float) -> None:
        """Set the budget for a `pace` in steps a second."""
        self.pace, self.budget = pace, int(min(max(self.stretch * _CHUNK * pace, self.budget / 2, 1), 2**30))

    def did(self, steps: int, done: int, total: int | None) -> None:
        self.fit(max(steps, 1) / max(self._took, 1e-6))
        waited = time.perf_counter() - self._began > _PATIENCE
        if self._bar is None and (self._progress or (self._progress is None and waited)) and jax.process_index() == 0:
            from tqdm.auto import tqdm

            disable = False if self._progress else None
            self._bar = tqdm(
                desc=self._stage, total=total, initial=done, unit="step", disable=disable, leave=bool(self._progress)
            )
        if self._bar is not None:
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
