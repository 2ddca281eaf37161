"""What stays the same throughout a run: the model, what is recorded, and how the chains are arranged."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxmc.convergence.monitor import Monitored
from jaxmc.core.groups import MAX_GROUPS, MIN_GROUPS, Groups
from jaxmc.core.layout import Layout, spans
from jaxmc.core.space import Space
from jaxmc.core.target import Model
from jaxmc.core.tiles import power_of_two
from jaxmc.core.traced import Traced, functions
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, continuous_leaves, leaves_under

_COSTLY = 5e-7  # seconds for a gradient, at which a default run takes about half a second
_MIN_CLONES = 4  # of each pilot, to compare the variance between groups with that within them
# What an accelerator can have for nothing: pilots; the elements in an array that it handles in the time of a launch,
# going by an H100's bandwidth; and the pilots' coordinates, which a direct call also examines in NumPy.
_FREE_PILOTS, _FREE_ELEMENTS, _FREE_COORDINATES = 1024, 2**19, 2**16


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the chains are arranged."""

    num_chains: int
    padded_chains: int  # those that are run: a multiple of the devices
    num_pilots: int
    num_groups: int  # chain c is a clone of pilot c % num_groups, or with 0 has a start of its own
    ensemble_size: int
    own_starts: bool  # given by the user
    continuous: tuple[int, ...]  # leaves
    rejecting: tuple[int, ...]  # leaves whose kernel may leave them where they are
    mesh: Mesh | None

    @staticmethod
    def of(
        kernel: Kernel, space: Space, num_chains: int, mesh: Mesh | None, warm: bool, own_starts: bool, pilots: int
    ) -> "Plan":
        """A warm-up gets that many `pilots`, or more if it needs them."""
        chains, traits, numbered = padded(num_chains, mesh), kernel.traits(), space.layout.numbered()
        groups, size = min(MAX_GROUPS, chains // _MIN_CLONES), traits.ensemble_size
        if size > 1:  # one ensemble is cloned whole, so that what moves a whole ensemble moves all groups alike
            groups = size if chains >= _MIN_CLONES * size else 0
        if not warm or own_starts or groups < MIN_GROUPS:
            groups = 0
        pilots = max(groups or chains, traits.num_pilots, pilots) if warm else chains
        rejecting = tuple(sorted(leaves_under(kernel, lambda part: part.traits().may_reject, numbered)))
        continuous = continuous_leaves(kernel, numbered)
        return Plan(num_chains, chains, pilots, groups, size, own_starts, continuous, rejecting, mesh)

    @property
    def shared_starts(self) -> Groups | None:
        return Groups(self.padded_chains, self.num_groups) if self.num_groups else None

    def independent(self, chains: int) -> Groups:
        """The first `chains`, in sets that are independent of each other."""
        if self.ensemble_size > 1:
            return Groups(chains, max(chains // self.ensemble_size, 1), min(self.ensemble_size, chains))
        return Groups(chains, self.num_groups or min(chains, MAX_GROUPS))

    @property
    def replicates(self) -> Groups:
        """Those behind every error bar."""
        return self.independent(self.num_chains)

    @property
    def batches(self) -> int:
        """The pieces that each chain is cut into in time, to make up for too few replicates."""
        return math.ceil(MIN_GROUPS / self.replicates.count)


def free_pilots(kernel: Kernel, model: Model, num_chains: int, platform: str) -> int:
    """How many pilots take no longer than one. None is free in a loop, which may keep each turn in memory.

    They never outnumber the chains, since under `vmap` a small run may be one of thousands.
    """
    traits, programs, size = kernel.traits(), [f.program for f in functions((model, kernel))], model.space.layout.size
    if platform == "cpu" or not traits.tunes or traits.ensemble_size > 1 or any(p.has_loop for p in programs):
        return 0
    width = max([size, *(program.width for program in programs)])
    return power_of_two(min(_FREE_PILOTS, num_chains, _FREE_ELEMENTS // width, _FREE_COORDINATES // size))


def padded(num_chains: int, mesh: Mesh | None) -> int:
    return num_chains + (0 if mesh is None else -num_chains % mesh.size)


@pytree
class Job:
    model: Model
    record: Traced | None
    plan: Plan = static()
    streaming: bool = static()  # only moments are kept
    ladder: Any = None  # in a tempered run, the kernel as it was bound, without the one that it wraps
    stats: tuple[str, ...] = static(default=())  # that are stored with each draw

    @property
    def keeps_positions(self) -> bool:
        return self.record is None and not self.streaming

    @property
    def kept_rungs(self) -> int:
        return self.ladder.size if self.ladder is not None and self.ladder.keep_rungs else 1

    @property
    def pack_sizes(self) -> list[tuple[Any, int]]:
        """The dtype and size of each pack of a draw: those of `layout`, of any hot rungs together, and of any stats."""
        sizes, hot = list(self.layout.pack_sizes.items()), self.kept_rungs - 1
        stats = [(self.model.space.dtype, len(self.stats))] if self.stats else []
        return sizes + [(dtype, hot * size) for dtype, size in sizes if hot] + stats

    def split_packs(self, packs: Any) -> tuple[Any, Any, Any]:
        """The packs of the draws and of the hot rungs, and the one of the stats."""
        if packs is None:
            return None, None, None
        cold, end = len(self.layout.packs), len(packs) - bool(self.stats)
        return packs[:cold], packs[cold:end], packs[-1] if self.stats else None

    @property
    def layout(self) -> Layout:
        """Of what is recorded."""
        return self.model.space.layout if self.record is None else Layout.of(self.record.output)

    def is_tiny(self, chains: int) -> bool:
        """Whether even unoptimised code evaluates the model for that many chains in a few milliseconds."""
        loops = self.model.density is not None and self.model.density.program.has_loop
        return not loops and chains * max(self.model.width, 16 * self.model.space.layout.size) <= 2**19

    @property
    def is_costly(self) -> bool:
        """Whether a run takes so long that some milliseconds for each stage, or a millisecond a step, do not matter."""
        return self.model.cost >= _COSTLY

    def is_slight(self, chains: int) -> bool:
        """Whether unoptimised code that only reads the states of that many chains adds little to a run."""
        return self.is_tiny(chains) or (self.is_costly and chains * self.model.space.layout.size <= 2**17)

    def output(self, value: PyTree) -> PyTree:
        return value if self.record is None else self.record.over_chains(value)

    @property
    def monitored_position(self) -> Monitored:
        return Monitored(self.model.space, self.plan.continuous)

    @property
    def monitored(self) -> Monitored:
        """What is recorded, as the convergence checks see it."""
        if self.record is None:
            return self.monitored_position
        return Monitored(Space((None,) * len(self.layout.names), self.layout), ())

    def rows(self, kernel: Kernel, state: Any, centre: jax.Array | None = None) -> jax.Array:
        """The `monitored` rows of each chain."""
        target = self.model.target()
        return self.monitored.rows(self.output(kernel.read(target, state)), kernel.height(target, state), centre)

    def rows_of(self, chosen: jax.Array) -> jax.Array:
        """Which `monitored` rows stand for the `chosen` coordinates. What is recorded goes by the names of leaves."""
        if self.record is None:
            return jnp.append(chosen, False)
        space = self.model.space
        leaves = {
            name: chosen[span].any() for name, span in zip(space.layout.names, spans(space.free_shapes), strict=True)
        }
        return jnp.append(
            jnp.concatenate([jnp.full(size, leaves.get(name, False)) for name, size in self.monitored.sizes]), False
        )
