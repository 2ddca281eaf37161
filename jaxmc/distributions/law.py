"""A user's distribution, or function returning one, traced so that it can be drawn for all chains at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import (
    PyTree,
    all_per_chain,
    count_chains,
    finite_chains,
    float_type,
    is_float,
    is_key,
    pytree,
    static,
)
from jaxmc.distributions.base import Distribution
from jaxmc.distributions.elementary import Normal
from jaxmc.distributions.gamma import Dirichlet, StudentT
from jaxmc.distributions.multivariate import MultivariateNormal, MultivariateStudentT
from jaxmc.distributions.wishart import InverseWishart, Wishart, determinant_rounding
from jaxmc.random.noise import Noise

KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)
_EDGELESS = Normal, StudentT, MultivariateNormal, MultivariateStudentT, Dirichlet, Wishart, InverseWishart


@pytree
class Law:
    """The distribution `fn(given, *index, *args)`. `given` has a value for each chain, or is None; `index` is shared.

    For one of our families, `source` gives the parameters, and the draw is made in bulk. For any other distribution,
    it gives the draw itself, from a key for each chain. `density` is None for one that has no `log_prob`.
    """

    source: Traced
    density: Traced | None
    family: Any = static()
    layout: Layout = static()
    _: dataclasses.KW_ONLY
    name: str = static(default="")  # for messages, if it has no density

    @staticmethod
    def of(
        fn: Callable[..., Any],
        inputs: tuple[Any, ...],
        args: Any,
        name: str,
        layout: Layout | None = None,
        needs_density: bool = True,
    ) -> "Law":
        """`inputs` is an example of (given, *index). With a `layout`, draws must fit it, and take its dtypes."""
        families: list[Any] = []
        has_density: list[bool] = []

        def source(key: jax.Array, *inputs: Any) -> Any:
            distribution = fn(*inputs)
            kind = type(distribution)
            if not (is_distribution if needs_density else can_sample)(distribution):
                raise TypeError(f"{name} must give a distribution, with sample and log_prob, not a {kind.__name__}.")
            has_density.append(is_distribution(distribution))
            if (getattr(kind, "sample", None), getattr(kind, "log_prob", None)) != (
                Distribution.sample,
                Distribution.log_prob,
            ):
                return jax.tree.map(jnp.asarray, distribution.sample(as_key(key)))
            families.append(kind)
            parameters = distribution.parameters()
            return parameters, distribution.valid(*parameters).all()

        traced = trace(source, KEY, *inputs, args=args)
        drawn = _drawn(families[0], traced.output[0]) if families else traced.output
        layout = Layout.of(drawn) if layout is None else check_fit(drawn, layout, name)
        if not has_density[0]:
            return Law(traced, None, None, layout, name=name)
        density = trace(lambda x, *inputs: log_prob(fn(*inputs), x), layout.example(), *inputs, args=args)
        return Law(traced, density, families[0] if families else None, layout)

    @staticmethod
    def fixed(distribution: Any, name: str) -> "Law":
        """A distribution that depends on nothing."""
        return Law.of(lambda _: distribution, (None,), None, name)

    @property
    def is_discrete(self) -> bool:
        return self.family.discrete if self.family else not any(map(is_float, jax.tree.leaves(self.source.output)))

    @property
    def may_have_edge(self) -> bool:
        """Whether moving one entry of a draw could take it to the end of the support."""
        return self.family not in _EDGELESS

    def rounding(self, value: PyTree) -> jax.Array:
        """For each chain, an error that any formula for the log-density has at `value`, though not at points nearby."""
        if self.family in (Wishart, InverseWishart):
            return determinant_rounding(value)
        return jnp.zeros(count_chains(value))

    def draw(self, noise: Noise, given: PyTree = None, index: tuple[Any, ...] = ()) -> tuple[PyTree, jax.Array]:
        """A draw for each chain, and whether it is sound."""
        if self.family is None:
            drawn, valid = self.source.over_chains(noise.word((2,)), given, index, shared=(2,)), True
        else:
            unused = jnp.zeros((2, 1 if given is None else noise.num_chains), jnp.uint32)
            parameters, valid = self.source.over_chains(unused, given, index, shared=(2,))
            drawn = self.family.draw(noise, *parameters)
        value, sound = cast(drawn, self.layout)
        return value, sound & valid

    def log_prob(self, value: PyTree, given: PyTree = None, index: tuple[Any, ...] = ()) -> jax.Array:
        return self._density().over_chains(value, given, index, shared=(2,))

    def log_prob_of_one(self, value: PyTree, given: PyTree = None, *index: Any) -> jax.Array:
        """With no axis of chains."""
        return self._density()(value, given, *index)

    def _density(self) -> Traced:
        if self.density is None:
            raise TypeError(f"{self.name} has no log_prob, which coupling and tempering need. Give it one.")
        return self.density


def as_key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def can_sample(candidate: Any) -> bool:
    return hasattr(candidate, "sample") and not isinstance(candidate, type)


def is_distribution(candidate: Any) -> bool:
    return can_sample(candidate) and hasattr(candidate, "log_prob")


def log_prob(distribution: Any, x: PyTree) -> jax.Array:
    """The summed `log_prob`, masked by the `support` if there is one: NumPyro stops doing so under `jit`."""
    total = sum(jnp.sum(leaf) for leaf in jax.tree.leaves(distribution.log_prob(x)))
    total = jnp.asarray(total, float_type(total))
    support = getattr(distribution, "support", None)
    return jnp.where(jnp.all(support(x)), total, -jnp.inf) if callable(support) else total


def check_fit(drawn: PyTree, layout: Layout, name: str) -> Layout:
    found = Layout.of(drawn)
    if found.structure != layout.structure:
        raise ValueError(f"{name} gives a draw with structure {found.structure}, but {layout.structure} is needed.")
    for leaf, wanted, label in zip(
        jax.tree.leaves(drawn), jax.tree.leaves(layout.example()), layout.names, strict=True
    ):
        if leaf.shape != wanted.shape:
            raise ValueError(
                f"{name} gives a draw of shape {leaf.shape}, but '{label}' has shape {wanted.shape}. Broadcast its "
                "parameters to that shape."
            )
        if is_float(leaf) and not is_float(wanted):
            raise TypeError(
                f"{name} gives floats, but '{label}' has dtype {wanted.dtype}, which would truncate them. Start it "
                "at a float, such as 1.0."
            )
    return layout


def cast(drawn: PyTree, layout: Layout) -> tuple[PyTree, jax.Array]:
    """`drawn` in the dtypes of `layout`, and which chains are finite and have lost nothing by it."""
    value = jax.tree.map(lambda leaf, like: leaf if is_key(leaf) else leaf.astype(like.dtype), drawn, layout.example())
    sound = finite_chains(value)
    for old, new in zip(jax.tree.leaves(drawn), jax.tree.leaves(value), strict=True):
        if old.dtype != new.dtype and not is_float(new):
            sound &= all_per_chain(new.astype(old.dtype) == old)
    return value, sound


@functools.lru_cache(maxsize=256)
def _drawn(family: Any, parameters: tuple[jax.ShapeDtypeStruct, ...]) -> jax.ShapeDtypeStruct:
    def draw(words: jax.Array, parameters: tuple[jax.Array, ...]) -> jax.Array:
        return family.draw(Noise.of(words, 1), *(p[..., None] for p in parameters))[..., 0]

    return jax.eval_shape(draw, KEY, parameters)
