"""Noticing that a global or closed-over value has changed since a function was traced.

Its variables are compared first, which is quick. Only if one differs is it traced again, to see whether that matters.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxmc.core.variables import SCALARS, Opaque, Variable, as_numbers, checksum, variables


class Snapshot(Opaque):
    """What a function could read when it was traced. All are equal, so that none is a reason to compile again.

    `is_current` traces the function again, and says whether it computes the same. It is None for a function that
    closes over tracers, which cannot be called once they are dead. `rebuild` makes its `args` from their arrays.
    """

    def __init__(self, fn: Callable[..., Any], is_current: Callable[[], bool] | None, rebuild: Any = None) -> None:
        self.rebuild = rebuild
        found, traced = variables(fn)
        self._states = [(variable, checksum(variable.value)) for variable in found if not variable.holds_tracer]
        self._again = None if traced or is_current is None else (fn, is_current)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot)

    def __hash__(self) -> int:
        return 0

    def check(self, unchanged: set[Any]) -> None:
        """Raise if the function is out of date. Checks at one time share `unchanged`, to read each array once."""
        changed = dict.fromkeys(variable.name for variable, old in self._states if _differs(variable, old, unchanged))
        if not changed:
            return
        if self._again is not None:
            with contextlib.suppress(Exception):  # such as a variable that is gone
                if self._again[1]():
                    self._states = Snapshot(*self._again)._states
                    return
        raise ValueError(
            f"The value of {', '.join(map(repr, list(changed)[:4]))} has changed since the run that traced a function "
            "which reads it, and the run and its kernel hold the old value. Restore it, or pass what changes in args=. "
            "In a loop, bind it, as in `lambda x, data=data:`. To go on with the new value, call sample with "
            "jaxmc.per_chain(run.last_position) and a kernel made afresh."
        )


def _differs(variable: Variable, old: Any, unchanged: set[Any]) -> bool:
    try:
        value = variable.read()
    except (ValueError, LookupError, AttributeError):  # deleting it, to free its memory, leaves no other value to use
        return False
    if value is not variable.value and (old is None or as_numbers(value) is None):
        return not (type(value) is type(variable.value) and isinstance(value, SCALARS) and value == variable.value)
    if (id(value), old) not in unchanged and checksum(value) != old:
        return True
    if value is variable.value:  # which is kept alive, so that no other object can take its id
        unchanged.add((id(value), old))
    return False
