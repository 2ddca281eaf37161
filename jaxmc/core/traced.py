"""A user's function as a pytree: what it computes is structure, and the arrays that it reads are leaves.

`jit` caches by a function's identity, so it recompiles for a fresh lambda, and returns a stale answer after a global
changes. Tracing the function on every call, and caching by the trace, avoids both. It also turns traced values that
the function closes over into ordinary leaves, which can be differentiated and returned from `jit`.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmc._backend.cost import Cost
from jaxmc._backend.program import Program, cost_of, tape_of
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import to_host
from jaxmc.core.layout import Layout
from jaxmc.core.snapshot import Snapshot
from jaxmc.core.tree import PyTree, is_inexact, pytree, static
from jaxmc.core.variables import Opaque

_taking_snapshots = contextvars.ContextVar("taking_snapshots", default=False)


@pytree
class Traced(Opaque):
    constants: tuple[jax.Array, ...]  # what the function closes over
    args: tuple[jax.Array, ...]  # the numbers and arrays in the user's `args`
    program: Program = static()
    args_structure: Hashable = static()  # everything else in `args`, or None if the function takes none
    fixed_ints: bool = static()  # whether Python ints in `args` are part of the program, and not among the numbers
    snapshot: Snapshot | None = static(default=None)  # if it is kept for later calls

    def __call__(self, *inputs: PyTree) -> Any:
        return self.program((*self.constants, *self.args), jax.tree.leaves(inputs))

    def over_chains(self, *inputs: PyTree, shared: tuple[int, ...] = ()) -> Any:
        """The results for all chains, which lie on the last axis of every input but those numbered `shared`."""
        leaves = [(leaf, i not in shared) for i, tree in enumerate(inputs) for leaf in jax.tree.leaves(tree)]
        return self.program.over_chains([*((x, False) for x in (*self.constants, *self.args)), *leaves])

    @property
    def output(self) -> PyTree:
        return self.program.output

    @property
    def width(self) -> int:
        """The number of elements in the largest array that is computed from the inputs."""
        return self.program.width

    @property
    def tape(self) -> int:
        """The bytes that reverse mode keeps for one set of inputs."""
        return tape_of(self.program, len(self.constants) + len(self.args), False)

    @property
    def cost(self) -> Cost:
        return cost_of(self.program, len(self.constants) + len(self.args))

    @property
    def full_tape(self) -> int:
        """The same for a derivative in what it closes over, and in its `args`, too."""
        return tape_of(self.program, len(self.constants) + len(self.args), True)

    @property
    def varying(self) -> tuple[bool, ...]:
        """For each leaf of the output, whether it is computed from the inputs."""
        return self.program.varying(len(self.constants) + len(self.args))

    def may_have_scale(self, size: int) -> bool:
        return self.program.may_have_scale(len(self.constants) + len(self.args), size)

    def without_data(self, size: int) -> "Traced":
        return dataclasses.replace(self, program=self.program.without_data(len(self.constants) + len(self.args), size))

    def with_args(self, args: tuple[Any, ...]) -> "Traced":
        """The same function of new `args`, which must be shaped like the old."""
        if self.args_structure is None:
            return self
        arrays, structure, _ = _split(args, self.fixed_ints)
        alike = structure == self.args_structure and all(
            new.shape == old.shape and (new.dtype == old.dtype or is_inexact(old))
            for new, old in zip(arrays, self.args, strict=True)
        )
        if not alike or self._may_overflow(args):
            raise ValueError(
                "The new args differ from those of the earlier run in structure, shape or dtype, or in an int that "
                "sets a length or outgrows 32 bits. For other data, call sample with "
                "jaxmc.per_chain(run.last_position) and a kernel made afresh."
            )
        cast = (
            new if new.dtype == old.dtype else new.astype(old.dtype) for new, old in zip(arrays, self.args, strict=True)
        )
        return dataclasses.replace(self, args=tuple(cast))

    def _may_overflow(self, args: tuple[Any, ...]) -> bool:
        given = [leaf for leaf in jax.tree.leaves(args) if _is_input(leaf, self.fixed_ints)]
        sizes = [abs(int(leaf)) if is_plain_int(leaf) else None for leaf in given]
        return self.program.may_overflow([*[None] * len(self.constants), *sizes])


@pytree
class Absent:
    """In a loaded run, what takes the place of a user's function. For `record`, it still says what that returned."""

    layout: Layout | None = static(default=None)
    varying: tuple[bool, ...] = static(default=())

    @property
    def output(self) -> PyTree:
        assert self.layout is not None
        return self.layout.example()


def trace(fn: Callable[..., Any], *inputs: PyTree, args: tuple[Any, ...] | None = None) -> Traced:
    """Trace `fn(*inputs, *args)`, of whose inputs only the shapes and dtypes matter.

    Python ints in `args` are traced too, so that new values compile nothing, unless that would fail, could overflow, or
    would leave a loop without the fixed length that reverse mode needs.
    """
    if not any(map(is_plain_int, jax.tree.leaves(args))):
        return _trace(fn, inputs, args, False)
    try:
        traced = _trace(fn, inputs, args, False)
    except Exception:  # a real mistake is raised again
        traced = None
    if traced is None or traced._may_overflow(args or ()):
        return _trace(fn, inputs, args, True)
    if traced.program.has_open_loop:
        with contextlib.suppress(Exception):  # the function may use them as arrays
            if not (fixed := _trace(fn, inputs, args, True)).program.has_open_loop:
                return fixed
    return traced


def _trace(fn: Callable[..., Any], inputs: PyTree, args: tuple[Any, ...] | None, fixed_ints: bool) -> Traced:
    inputs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)
    arrays, structure, rebuild = _split(args or (), fixed_ints)
    examples = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in arrays)

    def program_of(arrays: tuple[Any, ...]) -> tuple[Program, tuple[jax.Array, ...]]:
        with snapshots(False):  # of functions that `fn` itself has traced
            return Program.of(lambda a, x: fn(*x, *rebuild(a)), arrays, inputs, _own)

    def is_current() -> bool:
        with jax.core.eval_context():
            new, values = program_of(examples)
            return new == program and all(
                a.tobytes() == b.tobytes() for a, b in zip(to_host(values), to_host(constants), strict=True)
            )

    program, constants = program_of(arrays)
    snapshot = Snapshot(fn, None if is_traced(constants) else is_current, rebuild) if _taking_snapshots.get() else None
    return Traced(constants, arrays, program, None if args is None else structure, fixed_ints, snapshot)


@contextlib.contextmanager
def snapshots(taken: bool = True) -> Iterator[None]:
    """For tracing functions that later calls will use, and so must `check_current`."""
    token = _taking_snapshots.set(taken)
    try:
        yield
    finally:
        _taking_snapshots.reset(token)


def check_current(tree: PyTree) -> None:
    """Refuse any function in `tree` that would now be traced otherwise, since something that it reads has changed."""
    unchanged: set[Any] = set()
    for function in functions(tree):
        if function.snapshot is not None:
            function.snapshot.check(unchanged)


def with_snapshots[T](tree: T, source: PyTree) -> T:
    """`tree` with the snapshots of the `source` that it was made from. `jit` returns those of its first call."""
    left = functions(source)

    def restore(node: Any) -> Any:
        if not is_function(node):
            return node
        original = next((f for f in left if f.program == node.program), node)
        left.sort(key=lambda f: f is original)  # equal programs are paired in order
        return dataclasses.replace(node, snapshot=original.snapshot)

    return jax.tree.map(restore, tree, is_leaf=is_function) if left else tree


def functions(tree: PyTree) -> list[Traced]:
    return nodes(tree, Traced)


def nodes[T](tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost nodes of that class."""
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def is_function(node: Any) -> bool:
    """For `is_leaf=`: a traced function, whose leaves are the user's data."""
    return isinstance(node, Traced)


def with_args(tree: PyTree, args: tuple[Any, ...]) -> PyTree:
    """Hand new `args` to every traced function in `tree`, which an earlier call made."""
    check_current(tree)
    return jax.tree.map(lambda node: node.with_args(args) if is_function(node) else node, tree, is_leaf=is_function)


def args_in(tree: PyTree) -> tuple[Any, ...]:
    """The `args` that the functions in `tree`, which an earlier call made, now have."""
    holders = (f for f in functions(tree) if f.args_structure is not None)
    return next((f.snapshot.rebuild(f.args) for f in holders if f.snapshot is not None), ())


def as_args(args: Any) -> tuple[Any, ...]:
    """Check `args`, and copy its arrays to the device once. Python ints and complex numbers stay as they are."""
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(data,).")
    if type(args) is not tuple:
        raise TypeError(f"args is spread over the function's parameters: write args=({type(args).__name__}(...),).")
    return jax.tree.map(lambda x: _own(x) if _is_input(x, True) and type(x) is not complex else x, args)


def _split(args: tuple[Any, ...], fixed_ints: bool) -> tuple[tuple[jax.Array, ...], Hashable, Callable[[Any], Any]]:
    """Part the numbers and arrays in `args` from the rest, such as strings, flags and functions."""
    leaves, structure = jax.tree.flatten(args)
    numeric = [_is_input(leaf, fixed_ints) for leaf in leaves]
    others = [None if used else leaf for leaf, used in zip(leaves, numeric, strict=True)]

    def rebuild(arrays: Any) -> Any:
        supply = iter(arrays)
        return structure.unflatten(next(supply) if used else leaf for leaf, used in zip(others, numeric, strict=True))

    arrays = tuple(_own(leaf) for leaf, used in zip(leaves, numeric, strict=True) if used)
    rest = tuple(
        None if used else leaf if isinstance(leaf, int | np.int64 | str) else id(leaf)
        for leaf, used in zip(leaves, numeric, strict=True)
    )
    return arrays, (structure, rest), rebuild


def is_plain_int(leaf: Any) -> bool:
    """Whether `leaf` is a single integer whose own arithmetic is wider than JAX's usual 32 bits."""
    return type(leaf) in (int, np.int64)


def _is_input(leaf: Any, fixed_ints: bool) -> bool:
    if is_plain_int(leaf):
        return not fixed_ints and abs(leaf) <= np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    return not isinstance(leaf, bool) and isinstance(leaf, int | float | complex | np.ndarray | np.number | jax.Array)


def _own(value: Any) -> jax.Array:
    """`value` as a JAX array that no later change to a NumPy array can reach."""
    if isinstance(value, jax.Array):
        return value
    with jax.core.eval_context(), np.errstate(over="ignore"):  # known even under `jit`, for `check_precision`
        owned = jax.device_put(value if isinstance(value, int | float | complex) else np.array(value))
    if np.asarray(value).dtype.kind in "iu" and np.any(np.asarray(value).astype(owned.dtype) != value):
        raise ValueError(
            f"An integer array does not fit in {owned.dtype}. Subtract an offset in NumPy first, pass it as floats, or "
            "turn on jax_enable_x64."
        )
    return owned
