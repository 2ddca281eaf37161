"""Dealing chains into groups, whose means are independent and so give error bars."""

import dataclasses

import jax
import numpy as np

from jaxmc.core.tree import namespace

MAX_GROUPS, MIN_GROUPS = 64, 16  # an error bar from 64 independent means is good to 9%, and from 16 to 18%


@dataclasses.dataclass(frozen=True)
class Groups:
    """Chain c is in group c % count, or with a `run`, in group c // run, the last group taking what is left over."""

    num_chains: int
    count: int
    run: int | None = None

    @property
    def members(self) -> np.ndarray:
        """Each chain's group."""
        chains = np.arange(self.num_chains)
        return chains % self.count if self.run is None else np.minimum(chains // self.run, self.count - 1)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.members)

    def sum(self, values: jax.Array) -> jax.Array:
        """Reduce the last axis from chains to groups."""
        if self.run is not None:
            whole = self.count * self.run
            sums = values[..., :whole].reshape(*values.shape[:-1], self.count, self.run).sum(-1)
            return sums + namespace(values).where(
                np.arange(self.count) == self.count - 1, values[..., whole:].sum(-1)[..., None], 0
            )
        if missing := -self.num_chains % self.count:
            values = namespace(values).pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)])
        return values.reshape(*values.shape[:-1], values.shape[-1] // self.count, self.count).sum(-2)

    def mean(self, values: jax.Array) -> jax.Array:
        return self.sum(values) / self.sizes.astype(values.dtype)
