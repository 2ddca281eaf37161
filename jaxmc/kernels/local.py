"""What a user tells a sweep, so that moving one entry need not evaluate the whole log-density."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.layout import Layout
from jaxmc.core.target import Cached, as_logdensity
from jaxmc.core.traced import Traced, trace, with_args
from jaxmc.core.tree import PyTree, is_float, pytree
from jaxmc.kernels.base import Setting, as_leafless


@pytree
class Cache:
    build: Any
    update: Any

    def bind(self, setting: Setting, index: Any, value: jax.ShapeDtypeStruct) -> "Cache":
        if isinstance(self.build, Traced):
            return with_args(self, setting.args)

        def build(position: PyTree, *args: Any) -> PyTree:
            return jax.tree.map(jnp.asarray, self.build(position, *args))

        def update(cache: PyTree, *inputs: Any) -> PyTree:
            return _like(cache, jax.tree.map(jnp.asarray, self.update(cache, *inputs)), setting.name)

        position = setting.given[0]
        built = trace(build, position, args=setting.args)
        if not jax.tree.leaves(built.output):
            raise ValueError(f"The cache of {setting.name} is empty: build must return an array, or a tree of them.")
        return Cache(built, trace(update, built.output, position, index, value, args=setting.args))


def cache(build: Callable[..., PyTree], update: Callable[..., PyTree]) -> Cache:
    """Statistics of the position, such as counts or residuals, that `coordinatewise` keeps up to date as it goes.

    `build(position, *args)` makes them at the start of each sweep. `update(cache, position, index, value, *args)` gives
    them with the entry at `index` set to `value`, while `position` still has the old value. Conditionals and `local`
    get them as the keyword `cache`.

    >>> total = jaxmc.cache(lambda s: s.sum(), lambda total, s, i, value: total + value - s[i])
    >>> spin = lambda s, i, cache: dist.Bernoulli(logits=0.04 * (cache - s[i]), values=(-1, 1))
    >>> kernel = jaxmc.coordinatewise(jaxmc.conditional(spin), cache=total)
    """
    return Cache(as_leafless(build, "cache"), as_leafless(update, "cache"))


def _like(old: PyTree, new: PyTree, name: str) -> PyTree:
    """`new` in the dtypes of `old`, if it fits them."""
    before, after = Layout.of(old), Layout.of(new)
    if (before.structure, before.shapes) != (after.structure, after.shapes) or any(
        is_float(b) and not is_float(a) for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    ):
        raise ValueError(f"The cache's update in {name} gives {after.example()}, but build gives {before.example()}.")
    return jax.tree.map(lambda a, b: b.astype(a.dtype), old, new)


def unpacking(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` of a position, as a function of what a sweep gives: that, or it and a cache."""

    def call(given: PyTree, *rest: Any) -> Any:
        if not isinstance(given, Cached):
            return fn(given, *rest)
        try:
            return fn(given.position, *rest, cache=given.cache)
        except TypeError as error:
            error.add_note("With cache=, conditionals and local get the keyword cache, after any args.")
            raise

    return call


def bind_local(local: Any, entry: Setting) -> Traced:
    if isinstance(local, Traced):
        return with_args(local, entry.args)
    scalar = as_logdensity(unpacking(local), f"local in {entry.name}")
    return trace(scalar, *entry.given, entry.space.layout.example(), args=entry.args)
