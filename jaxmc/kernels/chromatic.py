"""Gibbs sampling of a lattice or a graph, a whole colour class at a time."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import whole_number
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, pytree, static
from jaxmc.kernels.base import Kernel, Setting, Targets, Values, check_kernel
from jaxmc.kernels.conditional import Conditional
from jaxmc.kernels.coordinatewise import Coordinatewise, over_entries
from jaxmc.kernels.info import Info
from jaxmc.random.noise import Noise


def chromatic(kernel: Kernel, colors: Any) -> Kernel:
    """Like `coordinatewise`, but entries of one colour are drawn at once (Gonzalez et al. 2011).

    `colors` is an integer array of the variable's shape, in which no two entries that depend on each other are
    equal. `sample` checks that. The conditional is `fn(position, index, *args)`, as for `coordinatewise`. Any other
    kernel sees only the joint, which cannot tell a class's entries apart, so it takes them in turn.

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
    return Chromatic(check_kernel(kernel, "The argument of chromatic"), None, classes, colors.shape)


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
    packed_classes: tuple[bytes, ...] = static()
    colors_shape: tuple[int, ...] = static()

    @property
    def classes(self) -> list[np.ndarray]:
        return [np.frombuffer(entries, np.int32) for entries in self.packed_classes]

    def bind(self, setting: Setting) -> Self:
        bound = super().bind(setting)
        if bound.shape != self.colors_shape:
            raise ValueError(f"colors has shape {self.colors_shape}, but {setting.name} has shape {bound.shape}.")
        return bound

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        if not isinstance(self.kernel, Conditional) or not self.kernel.is_local(targets[0]):
            return super().move(noise, targets, values)
        invalid = jnp.zeros(noise.num_chains, bool)
        for entries in self.classes:
            values, info = self._draw_class(noise, targets, values, entries)
            invalid |= info.events["invalid"]
        return values, Info.certain(noise.num_chains, {"invalid": invalid})

    def _draw_class(self, noise: Noise, targets: Targets, arrays: Values, entries: np.ndarray) -> tuple[Values, Info]:
        new, infos = jax.vmap(lambda entry: self.visit(noise, targets, arrays, entry, self.kernel))(entries)
        index = np.unravel_index(entries, self.colors_shape)
        moved = tuple(
            array.at[index].set(x, unique_indices=True, indices_are_sorted=True)
            for array, x in zip(arrays, new, strict=True)
        )
        return moved, over_entries(infos)

    def audit(self, noise: Noise, target: Target, value: PyTree) -> dict[str, jax.Array]:
        faults = super().audit(noise, target, value)
        if not isinstance(self.kernel, Conditional):
            return faults
        law = self.kernel.law

        def log_probs(array: jax.Array, entries: np.ndarray, drawn: jax.Array) -> jax.Array:
            position = target.given(array)[0]
            return jax.vmap(lambda i: law.log_prob(drawn[self.index(i)], position, (self.index(i),)))(entries)

        tied = jnp.array(False)
        for entries in self.classes:  # redrawing a class must leave each member's conditional as it was
            (drawn,), _ = self._draw_class(noise["colors"], (target,), (value,), entries)
            before, after = (log_probs(array, entries, drawn) for array in (value, drawn))
            tied |= jnp.any(jnp.abs(after - before) > 3e-4 * (1 + jnp.minimum(jnp.abs(before), jnp.abs(after))))
        message = (
            f"The colouring of {self.kernel.name} draws entries together that depend on each other. Give neighbours "
            "different colours: jaxmc.color_graph does. A periodic lattice with an odd side needs three."
        )
        return faults | {message: tied}
