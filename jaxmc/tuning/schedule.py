"""The course of tuning: a search in growing windows until the pilots stop drifting, and then a short refinement."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import either, namespace, pytree
from jaxmc.tuning.culling import Discards, cull

_SHORT_REFINEMENT = np.int32(12)  # steps, in which the step size alone settles
_SEEN = 256  # pilots whose quartiles are taken
# How far an interquartile range may change, and a median move in units of it, in a window that counts as steady. Both
# are several times the sampling error of 64 pilots.
_STEADY_RATIO, _STEADY_SHIFT = 2.7, 0.75


@pytree
class Phase:
    """What a kernel's `update` is told.

    >>> def update(self, info, phase: jaxmc.extend.Phase):
    ...     gain = jnp.where(phase.searching, 1.0, 0.2)
    ...     return dataclasses.replace(self, width=self.width * jnp.exp(gain * (info.accepted.mean() - 0.44)))
    """

    step: jax.Array
    searching: jax.Array  # invariance does not matter yet: only getting there
    refit: jax.Array  # whether a metric may be fitted anew now
    parents: jax.Array  # the pilot that each one is now a copy of


@pytree
class Schedule:
    step: jax.Array
    window: jax.Array
    window_end: jax.Array
    search_end: jax.Array  # the latest possible, until the search has ended
    refinement: jax.Array
    quartiles: jax.Array  # of each row, and then each pilot's log-density, when the window began
    heights: jax.Array
    discards: Discards
    earlier: jax.Array  # each pilot's other rows at that time
    origin: jax.Array  # the same rows, at the user's start

    @staticmethod
    def start(rows: jax.Array, window: Any, search: Any, refinement: Any) -> "Schedule":
        """The last of the `rows` is the log-density."""
        zero, unknown = jnp.int32(0), jnp.full((3, len(rows)), jnp.nan, rows.dtype)
        discards = Discards(zero, jnp.array(-jnp.inf, rows.dtype))
        return Schedule(zero, window, window, search, refinement, unknown, rows[-1], discards, rows[:-1], rows[:-1, 0])

    def again(self, rows: jax.Array, window: Any, search: Any, refinement: Any) -> "Schedule":
        """A new search from this step on, which must still end by the step `search`."""
        new = Schedule.start(rows, window, search, refinement)
        return dataclasses.replace(
            new, step=self.step, window_end=self.step + window, discards=self.discards, origin=self.origin
        )

    @property
    def centre(self) -> jax.Array:
        """Each row's median when the window began, or in the first window its value at the start."""
        xp = namespace(self.origin)
        return xp.where(xp.isnan(self.quartiles[1]), xp.pad(self.origin, (0, 1)), self.quartiles[1])

    def goes_on(self, until: Any, refine: Any) -> Any:
        return (self.step < until) & (self.step < self.search_end + refine * self.refinement)

    def cut_short(self) -> "Schedule":
        """In NumPy: for pilots that are known to have arrived, and whose metric is known to fit."""
        end = self.step + np.int32(1)
        return dataclasses.replace(
            self, window_end=end, search_end=end, refinement=np.minimum(self.refinement, _SHORT_REFINEMENT)
        )

    def least_left(self) -> int:
        """In NumPy: the steps to come, if the search ends with this window."""
        return max(int(min(self.window_end, self.search_end) + self.refinement - self.step), 0)

    def count_step(
        self,
        picks: Callable[[], jax.Array],
        measure: Callable[[], tuple[jax.Array, jax.Array | None]],
        least_spread: Any,
        patient: Any,
    ) -> tuple["Schedule", Phase]:
        """`measure()` gives the rows and the log-volumes. A spread under a row's `least_spread` counts as that.

        A search that is `patient` does not end while any pilot is low. `picks()` is for `cull`.
        """
        xp = namespace(self.step)
        now = dataclasses.replace(self, step=self.step + 1)
        themselves = xp.arange(len(self.heights), dtype=np.int32)

        def end_window() -> tuple[Schedule, jax.Array]:
            rows, log_volume = measure()
            seen = xp.sort(rows[:, :_SEEN], -1)
            quartiles = xp.stack([seen[:, k * seen.shape[1] // 4] for k in (1, 2, 3)])
            old, new = (xp.maximum(q[2] - q[0], least_spread) for q in (self.quartiles, quartiles))
            shift = xp.abs(quartiles[1] - self.quartiles[1])
            spread_out = xp.all(new[:-1] <= _STEADY_RATIO * old[:-1])  # until then, no pilot's volume can be told
            steady = xp.all(
                (new <= _STEADY_RATIO * old) & (old <= _STEADY_RATIO * new) & (shift <= _STEADY_SHIFT * new)
            )
            parents, discards = themselves, self.discards
            if log_volume is not None:
                offsets = 2 * xp.abs(rows[:-1] - quartiles[1, :-1, None]) + new[:-1, None] / 2
                gain = xp.where(spread_out, rows[-1] - self.heights, np.inf)
                parents, climbing, discards = cull(picks(), rows[-1], gain, log_volume, offsets, discards, patient)
                steady &= ~climbing
            window = self.window + self.window // 5
            search_end = xp.where(steady, now.step, self.search_end)
            times, kept = (now.step, window, now.step + window, search_end, self.refinement), rows[:, parents]
            return Schedule(*times, quartiles, kept[-1], discards, kept[:-1], self.origin), parents

        due = (now.step == self.window_end) & (now.step <= self.search_end)
        after, parents = either(due, lambda due: end_window() if due else (now, themselves))
        refined, third = after.step - after.search_end, xp.maximum(self.refinement // 3, 1)
        refit = (refined <= 0) | (refined == third) | (refined == 2 * third)
        return after, Phase(after.step, refined < 0, refit, parents)
