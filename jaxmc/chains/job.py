"""What stays the same throughout a run: the model, what is recorded, and how the chains are arranged."""

import dataclasses
import math

from jax.sharding import Mesh

from jaxmc.chains.starts import continuous_leaves
from jaxmc.chains.watch import Watch
from jaxmc.core.groups import Groups
from jaxmc.core.layout import Layout
from jaxmc.core.space import Space
from jaxmc.core.target import Model
from jaxmc.core.traced import Traced
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, Needs

_GROUPS, _LEAST_REPLICATES = 64, 16


@dataclasses.dataclass(frozen=True)
class Plan:
    num_chains: int
    lanes: int  # the chains that are run: a multiple of the devices
    pilots: int
    starts: int  # chain c is a clone of pilot c % starts, or with 0 has a start of its own
    own_starts: bool  # given by the user
    continuous: tuple[int, ...]  # leaves
    rejecting: tuple[int, ...]  # leaves whose kernel may leave them where they are
    needs: Needs
    mesh: Mesh | None

    @staticmethod
    def of(kernel: Kernel, space: Space, num_chains: int, mesh: Mesh | None, warm: bool, own_starts: bool) -> "Plan":
        lanes, needs = lanes_for(num_chains, mesh), kernel.needs()
        starts = min(_GROUPS, lanes // 4)
        # One ensemble is cloned whole, so that what moves a whole ensemble moves all groups alike.
        if needs.company > 1:
            starts = needs.company if lanes >= 4 * needs.company else 0
        starts = starts if warm and starts >= 16 and not own_starts else 0
        pilots = max(starts or lanes, needs.pilots) if warm else lanes
        rejecting = tuple(sorted(kernel.leaves_under(lambda part: part.may_reject, space.numbered())))
        return Plan(
            num_chains,
            lanes,
            pilots,
            starts,
            own_starts,
            continuous_leaves(kernel, space.layout),
            rejecting,
            needs,
            mesh,
        )

    @property
    def replicates(self) -> Groups:
        """Sets of chains that are independent of each other."""
        if self.needs.company > 1:
            return Groups(
                self.num_chains, max(self.num_chains // self.needs.company, 1), min(self.needs.company, self.num_chains)
            )
        return Groups(self.num_chains, self.starts or min(self.num_chains, _GROUPS))

    @property
    def batches(self) -> int:
        """Stretches of time, to make up for too few independent sets."""
        return math.ceil(_LEAST_REPLICATES / self.replicates.count)


def lanes_for(num_chains: int, mesh: Mesh | None) -> int:
    return num_chains + (0 if mesh is None else -num_chains % mesh.size)


@pytree
class Job:
    model: Model
    record: Traced | None
    plan: Plan = static()
    streaming: bool = static()  # only moments are kept

    @property
    def layout(self) -> Layout:
        """Of what is recorded."""
        return self.model.space.layout if self.record is None else Layout.of(self.record.output)

    def work(self, chains: int | None = None) -> int:
        """Roughly, the values that one evaluation touches in that many chains, or in all."""
        return (chains or self.plan.lanes) * max(self.model.width, 16 * self.model.space.layout.size)

    def output(self, value: PyTree) -> PyTree:
        return value if self.record is None else self.record.over_chains(value)

    @property
    def position_watch(self) -> Watch:
        return Watch(self.model.space, self.plan.continuous)

    @property
    def watch(self) -> Watch:
        return (
            self.position_watch
            if self.record is None
            else Watch(Space((None,) * len(self.layout.names), self.layout), ())
        )
