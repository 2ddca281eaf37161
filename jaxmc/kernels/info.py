"""What a transition reports, and its totals over many transitions."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.tree import pytree, static


@pytree
class Info:
    """One value for each chain. `events` flags what happened, such as `"nan"` or `"divergent"`.

    A combinator's has one of `parts` for each child. `evidence` is what the kernel's own tuning needs, and `energy` the
    Hamiltonian at the point that it chose. Events whose names begin with an underscore are the library's own.

    >>> walk, normal = jaxmc.random_walk(), lambda x: -x**2 / 2
    >>> state, info = walk.step(key, normal, walk.init(key, normal, 0.0))
    >>> bool(0 <= info.acceptance_probability <= 1), bool(info.events["nan"])
    (True, False)
    """

    acceptance_probability: Any
    accepted: Any
    events: dict[str, jax.Array]
    parts: tuple["Info", ...] = ()
    evidence: Any = None
    names: tuple[Any, ...] | None = static(default=None)  # of the parts, if they are Gibbs blocks
    energy: Any = None

    @staticmethod
    def certain(num_chains: int, events: dict[str, jax.Array]) -> "Info":
        return Info(jnp.ones(num_chains, jnp.float32), jnp.ones(num_chains, bool), events)

    def with_events(self, **events: Any) -> "Info":
        more = {name: jnp.broadcast_to(flag, self.accepted.shape) for name, flag in events.items()}
        return dataclasses.replace(self, events=self.events | more)

    def only(self, chosen: jax.Array) -> "Info":
        """As if the chains that were not `chosen` had been skipped."""
        events = {name: flag & chosen for name, flag in self.events.items()}
        events["_skipped"] = self.events.get("_skipped", False) | ~chosen
        parts = tuple(part.only(chosen) for part in self.parts)
        return dataclasses.replace(self, accepted=self.accepted * chosen, events=events, parts=parts)

    def without_evidence(self) -> "Info":
        parts = tuple(part.without_evidence() for part in self.parts)
        return dataclasses.replace(self, parts=parts, evidence=None, energy=None)

    def counted(self) -> "Info":
        """Only what is worth adding up, as numbers."""
        kept = Info(None, self.accepted, self.events, tuple(part.counted() for part in self.parts), None, self.names)
        return jax.tree.map(lambda x: x.astype(jnp.int32) if x.dtype == bool else x, kept)

    def over_steps(self, count: int) -> "Info":
        """From totals over `count` steps: the mean acceptance, and whether each public event happened at all."""
        events = {name: total > 0 for name, total in self.events.items() if not name.startswith("_")}
        parts = tuple(part.over_steps(count) for part in self.parts)
        if count == 1:
            return dataclasses.replace(self, events=events, parts=parts)
        tried = jnp.maximum(count - self.events.get("_skipped", 0), 1).astype(jnp.float32)
        return Info(self.acceptance_probability / count, self.accepted / tried, events, parts, None, self.names)

    def innermost(self, name: Any = None) -> Iterator[tuple[Any, "Info"]]:
        """The infos that have no parts, each with the name of its innermost block."""
        if not self.parts:
            yield name, self
        for i, part in enumerate(self.parts):
            yield from part.innermost(name if self.names is None else self.names[i])

    def all_events(self) -> Iterator[tuple[str, jax.Array]]:
        yield from self.events.items()
        for part in self.parts:
            yield from part.all_events()

    def total(self, event: str) -> jax.Array:
        """Each chain's count of that event, over all the parts."""
        return sum((flag for name, flag in self.all_events() if name == event), jnp.zeros_like(self.accepted))

    def invalid(self) -> jax.Array:
        """Which chains had an exact update with no valid draw."""
        return self.total("invalid") > 0

    def rate(self, steps: jax.Array) -> Any:
        """The acceptance rate, from totals over `steps`: by block, if there are blocks."""
        if self.names is not None:
            return collections.OrderedDict(zip(self.names, (part.rate(steps) for part in self.parts), strict=True))
        return self.accepted.mean(dtype="float32") / (steps - self.events.get("_skipped", 0)).mean(dtype="float32")
