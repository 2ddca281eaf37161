"""Gibbs sampling of a lattice or a graph, a whole colour class at a time."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxmc._backend.launches import FULL_LAUNCH
from jaxmc._backend.tracers import is_traced, platform
from jaxmc.core.errors import whole_number
from jaxmc.core.target import Target
from jaxmc.core.traced import functions
from jaxmc.core.tree import pytree, static
from jaxmc.kernels.base import Kernel, Setting, as_leafless, check_kernel
from jaxmc.kernels.conditional import Conditional
from jaxmc.kernels.coordinatewise import Coordinatewise

_TILE = 2**16  # entries times chains that move at once on a CPU, so that all that is made from them stays in its cache
_MEMORY = 2**26  # elements of the largest array that they may make


def chromatic(kernel: Kernel, colors: Any, *, local: Callable[..., Any] | None = None) -> Kernel:
    """Like `coordinatewise`, but entries of one colour are moved at once (Gonzalez et al. 2011).

    `colors` is an integer array of the sites' shape, in which no two sites that depend on each other are equal.
    `sample` checks that. Any further axes of the variable belong to the entry. A conditional and `local` are as for
    `coordinatewise`. With neither there is only the joint, which cannot tell entries apart, so they take turns.

    >>> ring = jaxmc.conditional(lambda s, i: dist.Bernoulli(logits=0.6 * (s[i - 1] + s[(i + 1) % 8]), values=(-1, 1)))
    >>> bool(jaxmc.sample(key, None, jnp.ones(8, jnp.int8), jaxmc.chromatic(ring, jnp.arange(8) % 2)).converged)
    True
    """
    if is_traced(colors):
        raise TypeError("colors fixes the shape of each class, so it cannot be traced: build it with NumPy.")
    colors = np.asarray(colors)
    if colors.dtype.kind not in "iub" or colors.ndim == 0:
        raise TypeError(f"colors must be an array of integers, one for each entry, not {colors!r}.")
    classes = tuple(np.flatnonzero(colors == color).astype(np.int32).tobytes() for color in np.unique(colors))
    kernel, local = check_kernel(kernel, "The argument of chromatic"), local and as_leafless(local, "local")
    return Chromatic(kernel, local, None, 0, packed_classes=classes, colors_shape=colors.shape)


def color_graph(edges: Any, num_nodes: int) -> np.ndarray:
    """Colours for `chromatic` from an `(edge, 2)` array: greedily in breadth-first order, so two if two will do.

    >>> jaxmc.color_graph([(0, 1), (1, 2), (2, 3), (3, 0)], 4).tolist()
    [0, 1, 0, 1]
    """
    num_nodes, edges = whole_number("num_nodes", num_nodes), np.asarray(edges)
    if edges.size and (
        edges.shape[1:] != (2,) or edges.dtype.kind not in "iu" or edges.min() < 0 or edges.max() >= num_nodes
    ):
        raise ValueError(f"edges must be pairs of node numbers from 0 to {num_nodes - 1}.")
    neighbours: list[list[int]] = [[] for _ in range(num_nodes)]
    for a, b in edges.tolist():
        neighbours[a].append(b)
        neighbours[b].append(a)
    colors = [-1] * num_nodes
    for root in range(num_nodes):
        queue = [root]
        for node in queue:
            if colors[node] < 0:
                taken = {colors[other] for other in neighbours[node]}
                colors[node] = min(set(range(len(taken) + 1)) - taken)
                queue.extend(neighbours[node])
    return np.array(colors)


@pytree
class Chromatic(Coordinatewise):
    packed_classes: tuple[bytes, ...] = static(default=())
    colors_shape: tuple[int, ...] = static(default=())

    @property
    def classes(self) -> list[np.ndarray]:
        return [np.frombuffer(entries, np.int32) for entries in self.packed_classes]

    def bind(self, setting: Setting) -> Self:
        shapes, ndim = setting.space.layout.shapes, len(self.colors_shape)
        if len(shapes) == 1 and shapes[0][:ndim] != self.colors_shape:
            raise ValueError(f"colors has shape {self.colors_shape}, but {setting.name} has shape {shapes[0]}.")
        return Coordinatewise.bind(self._with(entry_ndim=max(len(shapes[0]) - ndim, 0)), setting)

    def moves_classes(self, target: Target) -> bool:
        own_terms = isinstance(self.kernel, Conditional) and not self.kernel.needs_joint(target)
        return (self.local is not None or own_terms) and target.heat_is_local

    def groups(self, target: Target, num_chains: int) -> np.ndarray:
        if not self.moves_classes(target):
            return super().groups(target, num_chains)
        return np.concatenate(self.tiles(num_chains))

    def tiles(self, num_chains: int) -> list[np.ndarray]:
        """Each class in rows of one length, so that one loop serves all. An entry repeats to fill the last."""
        classes, width = self.classes, max(f.width for f in functions((self.local, self.kernel)))
        at_once = min(_TILE if platform() == "cpu" else FULL_LAUNCH, _MEMORY // width, self.tapes or FULL_LAUNCH)
        most = max(at_once // num_chains, 1)
        mean = self.size / len(classes)  # rows no longer than this at most double the work
        largest = max(map(len, classes))
        size = math.ceil(largest / math.ceil(largest / min(most, math.ceil(mean))))
        return [np.pad(entries, (0, -len(entries) % size), "edge").reshape(-1, size) for entries in classes]
