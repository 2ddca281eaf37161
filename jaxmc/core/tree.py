"""Frozen pytree classes, and operations on trees whose leaves carry chains on their last axis."""

import dataclasses
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.tracers import is_traced

PyTree = Any


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field of a `pytree` class that is part of its structure, not one of its leaves.

    >>> @jaxmc.extend.pytree
    ... class Steps:
    ...     count: int = jaxmc.extend.static()
    >>> jax.tree.leaves(Steps(3))
    []
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can flatten.

    >>> @jaxmc.extend.pytree
    ... class Jump:
    ...     size: float
    ...     name: str = jaxmc.extend.static(default="jump")
    >>> jax.tree.leaves(Jump(2.0))
    [2.0]
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = [field for field in dataclasses.fields(made) if field.init]
    dynamic, fixed = ([f.name for f in fields if f.metadata.get("static", False) is kind] for kind in (False, True))
    keys, names = list(map(jax.tree_util.GetAttrKey, dynamic)), dynamic + fixed

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in dynamic], tuple([getattr(node, name) for name in fixed])

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, settings = flatten(node)
        return list(zip(keys, children, strict=True)), settings

    def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
        return made(**dict(zip(names, (*children, *settings), strict=True)))

    # Not `register_dataclass`: under it, two classes with like fields have equal tree definitions, so `jit` can run
    # one's program for the other.
    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return made


def where[T](condition: jax.Array, chosen: T, otherwise: T) -> T:
    """Choose between two trees, chain by chain."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def either[T](flag: Any, fn: Callable[[bool], T]) -> T:
    """`fn(True)` or `fn(False)`, by a flag that may be traced."""
    if isinstance(flag, jax.Array):
        return jax.lax.cond(flag, lambda: fn(True), lambda: fn(False))
    return fn(bool(flag))


def while_loop[T](going: Callable[[T], Any], step: Callable[[T], T], carry: T, traced: bool) -> T:
    """JAX's loop if `traced`, and otherwise Python's, so that `step` is compiled only if it is needed."""
    if traced:
        return jax.lax.while_loop(going, step, carry)
    while going(carry):
        carry = step(carry)
    return carry


def only_if[T](flag: Any, fn: Callable[[T], T], value: T) -> T:
    """`fn(value)` or `value`. It is a loop of at most one turn, since under `vmap` a `cond` would always call `fn`."""
    return while_loop(lambda carry: carry[0], lambda carry: (False, fn(carry[1])), (flag, value), is_traced(flag))[1]


def take_chains[T](tree: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[..., index], tree)


def repeat_chains[T](tree: T, num_chains: int) -> T:
    """Give one position a chain axis."""
    return jax.tree.map(
        lambda leaf: jnp.broadcast_to(jnp.asarray(leaf)[..., None], (*jnp.shape(leaf), num_chains)), tree
    )


def chains_first[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def chains_last[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def count_chains(tree: PyTree) -> int:
    return jax.tree.leaves(tree)[0].shape[-1]


def has_chain_axis(tree: PyTree) -> PyTree:
    """`tree` with True for each leaf, but False for the fields that a class names as `_shared` by all chains."""

    def shared(node: Any) -> dict[str, bool]:
        return dict.fromkeys(getattr(node, "_shared", ()), False)

    def mark(node: Any) -> Any:
        return dataclasses.replace(jax.tree.map(lambda _: True, node), **shared(node)) if shared(node) else True

    return jax.tree.map(mark, tree, is_leaf=lambda node: bool(shared(node)))


def over_chains(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of one chain's values into a function of all chains' values."""
    return jax.vmap(fn, in_axes=-1, out_axes=-1)


def each_result[T](fn: Callable[[T], Any], result: T, flag: Any) -> Any:
    """`fn(result)`, or if `vmap` made the result, and so gave its scalar `flag` axes, `fn` of each one in it."""
    for _ in range(np.ndim(flag)):
        fn = jax.vmap(fn)
    return fn(result)


def all_per_chain(mask: jax.Array) -> jax.Array:
    return jnp.all(mask, axis=tuple(range(mask.ndim - 1)))


def finite_chains(tree: PyTree) -> jax.Array:
    """Which chains have only finite values."""
    finite = [all_per_chain(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return jnp.stack(finite).all(0) if finite else jnp.ones(count_chains(tree), bool)


def is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def is_inexact(value: Any) -> bool:
    """Whether it is real or complex floating point, and so can have a derivative."""
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def float_type(*values: Any) -> Any:
    """The float type that holds all `values`: at least float32."""
    dtype = jnp.result_type(*values, float)
    return jnp.promote_types(dtype, jnp.float32)


def nan_where[T](broken: jax.Array, tree: T) -> T:
    """Make every floating leaf NaN where `broken`, and its derivatives too."""

    def leaf(x: jax.Array) -> jax.Array:
        return x * jnp.where(broken, jnp.nan, 1).astype(x.dtype) if is_inexact(x) else x

    return jax.tree.map(leaf, tree)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product at full precision: a GPU's default keeps ten bits."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def namespace(*trees: PyTree) -> Any:
    """NumPy if the trees hold no JAX array. Outside `jit`, JAX would compile each small operation on its own."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def mean_where(x: Any, chosen: Any, axis: int | None = None) -> Any:
    """The mean of the `chosen` entries, or NaN if there are none, which NumPy's own mean would warn of."""
    xp = namespace(x, chosen)
    return xp.where(chosen, x, 0).sum(axis) / chosen.sum(axis).astype(x.dtype)
