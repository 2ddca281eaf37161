"""A traced function's code, as a value: two traces that compute the same are equal."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxmc._backend import jaxprs, literals, terms
from jaxmc._backend.batching import Value, evaluate_for_chains, with_chains
from jaxmc._backend.cost import Cost
from jaxmc._backend.fingerprint import describe, fingerprint, has_own_rules
from jaxmc._backend.overflow import Bound, may_overflow
from jaxmc._backend.primitives import INTERPRETABLE
from jaxmc._backend.switch import is_plain
from jaxmc._backend.tape import tape_bytes


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr of data, which all chains share, and then of one chain's inputs."""

    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    output: Any = dataclasses.field(compare=False, repr=False)  # a tree of shapes and dtypes
    code: Hashable = dataclasses.field(hash=False, repr=False)
    digest: int  # of the code, which would be slow to hash again and again
    structures: tuple[Any, Any]  # of the inputs and the output
    width: int  # the elements in the largest array that is computed from the inputs
    primitives: frozenset[str]  # those of any derivative rules too

    @staticmethod
    def of(
        fn: Callable[[Any, Any], Any], data: tuple[jax.Array, ...], inputs: Any, own: Callable[[Any], jax.Array]
    ) -> tuple["Program", tuple[jax.Array, ...]]:
        """Trace `fn(data, inputs)`. The arrays that it closes over are returned as `own` copies, and precede `data`."""
        chosen = jax.config.jax_default_matmul_precision
        with contextlib.nullcontext() if chosen else jax.default_matmul_precision("highest"):
            closed, output = jax.make_jaxpr(fn, return_shape=True)(data, inputs)
            closed = _with_values_for_refs(closed)
            constants = tuple(map(own, closed.consts))
            # No NumPy array may stay in the jaxpr, or in a `jit` inside it. JAX reuses its conversion of one for as
            # long as any jaxpr holds that, which would hide a later change in place.
            jaxpr = jaxprs.rewritten(closed, constant=lambda x: x if isinstance(x, jax.Array) else np.array(x))
            if constants:
                inner, leaves = jaxpr.jaxpr, (*data, *jax.tree.leaves(inputs))
                jaxpr = jax.make_jaxpr(lambda c, x: jax.core.eval_jaxpr(inner, c, *x))(constants, leaves)
            rules, in_rules = _derivative(jaxpr) if has_own_rules(jaxpr.jaxpr) else (None, frozenset())
        code, structures = (fingerprint(jaxpr.jaxpr), rules), (jax.tree.structure(inputs), jax.tree.structure(output))
        width = jaxprs.width(jaxpr.jaxpr, len(constants) + len(data))
        primitives = jaxprs.primitives(jaxpr.jaxpr) | in_rules
        return Program(jaxpr, output, code, hash(code), structures, width, primitives), constants

    def __call__(self, data: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.output), core.jaxpr_as_fun(self.jaxpr)(*data, *inputs))

    def over_chains(self, operands: Sequence[Value]) -> Any:
        """The results for all chains, from the data and the inputs, each with whether it has chains on a last axis."""
        if is_plain() or not self.primitives <= INTERPRETABLE:
            axes = [-1 if batched else None for _, batched in operands]
            return jax.vmap(lambda *x: self((), x), axes, -1)(*(x for x, _ in operands))
        arrays, batched = zip(*operands, strict=True)
        return _interpreter(self, batched)(*arrays)

    def inputs(self, num_data: int) -> Any:
        """The tree of the inputs' shapes and dtypes."""
        return self.structures[0].unflatten(self.jaxpr.in_avals[num_data:])

    def values(self) -> list[Any]:
        """The literals and constants that are part of the code."""
        found: list[Any] = []

        def note(value: Any) -> Any:
            found.append(value)
            return value

        literals.edited(self.jaxpr, note)
        return found

    def edited(self, value: Callable[[Any], Any] = lambda x: x, conversion: Any = None) -> "Program":
        """See `literals.edited`."""
        jaxpr = literals.edited(self.jaxpr, value, conversion)
        code = self.code if jaxpr is self.jaxpr else (fingerprint(jaxpr.jaxpr), self.code)
        return dataclasses.replace(self, jaxpr=jaxpr, code=code, digest=hash(code))

    @property
    def has_loop(self) -> bool:
        return self.has_open_loop or "scan" in self.primitives

    @property
    def has_open_loop(self) -> bool:
        """Whether the length of some loop is not known until it runs."""
        return "while" in self.primitives

    @property
    def may_raise(self) -> bool:
        """Whether it loops and calls back to Python, as a solver does that reports its failures."""
        return self.has_open_loop and "pure_callback" in self.primitives

    def varying(self, num_data: int) -> tuple[bool, ...]:
        """For each output, whether it is computed from the inputs."""
        jaxpr = self.jaxpr.jaxpr
        reached = {var for eqn in jaxprs.dependent(jaxpr, num_data) for var in eqn.outvars} | {*jaxpr.invars[num_data:]}
        return tuple(not isinstance(var, core.Literal) and var in reached for var in jaxpr.outvars)

    def may_have_scale(self, num_data: int, size: int) -> bool:
        """Whether one of the `size` entries of the inputs may set the scale of another."""
        return terms.may_have_scale(self.jaxpr.jaxpr, num_data, size)

    def without_data(self, num_data: int, size: int) -> "Program":
        """With constants for the terms that are wider than `size`."""
        return _without_data(self, num_data, size)

    def may_overflow(self, bounds: list[Bound]) -> bool:
        """Given the size of each item of data that stands for a Python int, and None for the others."""
        jaxpr = self.jaxpr.jaxpr
        return any(bounds) and may_overflow(jaxpr, bounds + [None] * (len(jaxpr.invars) - len(bounds)))


@functools.lru_cache(maxsize=128)
def _interpreter(program: Program, batched: tuple[bool, ...]) -> Callable[..., Any]:
    """Under `jit`, so that the stages of a run share its traces, and those of its derivatives."""

    def model(*arrays: Any) -> Any:
        operands, (outputs, structure) = list(zip(arrays, batched, strict=True)), jax.tree.flatten(program.output)
        chains = next(x.shape[-1] for x, own in operands if own)
        results = evaluate_for_chains(program.jaxpr, operands, chains)
        return structure.unflatten(with_chains(x, like.shape, chains) for x, like in zip(results, outputs, strict=True))

    return jax.jit(model)


@functools.lru_cache(maxsize=128)
def _without_data(program: Program, num_data: int, size: int) -> Program:
    jaxpr, code = terms.without_data(program.jaxpr, num_data, size), (program.code, "without data", size)
    return dataclasses.replace(program, jaxpr=jaxpr, code=code, digest=hash((program.digest, size)))


@functools.lru_cache(maxsize=128)
def tape_of(program: Program, num_data: int, of_data: bool) -> int:
    """As `tape_bytes`. A function is traced anew at each call, and measured only at the first."""
    return tape_bytes(program.jaxpr, num_data, of_data)


@functools.lru_cache(maxsize=128)
def cost_of(program: Program, num_data: int) -> Cost:
    return Cost.of(program.jaxpr.jaxpr, num_data)


def _with_values_for_refs(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A jaxpr that closes over the present contents of any mutable arrays, in place of those arrays."""
    if not any(isinstance(x, jax.Ref) for x in closed.consts):
        return closed
    if jaxprs.primitives(closed.jaxpr) & {"swap", "addupdate"}:
        raise ValueError(
            "A function that closes over a jax.Ref must not write to any, since it is evaluated for many chains in no "
            "set order. Pass it the contents, ref[...], instead."
        )
    values = [x[...] if isinstance(x, jax.Ref) else x for x in closed.consts]

    def evaluate(*inputs: jax.Array) -> Any:
        constants = [jax.new_ref(y) if y is not x else x for x, y in zip(closed.consts, values, strict=True)]
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *inputs)

    return jax.make_jaxpr(evaluate)(*closed.in_avals)


def _derivative(jaxpr: core.ClosedJaxpr) -> tuple[Hashable, frozenset[str]]:
    """The fingerprint of the jaxpr's derivative, which shows what its custom rules do, and its primitives."""

    def floating(*inputs: jax.Array) -> list[jax.Array]:
        return [y for y in core.jaxpr_as_fun(jaxpr)(*inputs) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def pulled_back(*inputs: jax.Array) -> Any:
        outputs, pull = jax.vjp(floating, *inputs)
        return [y for y in pull([jnp.ones_like(y) for y in outputs]) if y.dtype != jax.dtypes.float0]

    try:
        derivative = jax.make_jaxpr(pulled_back)(*jaxpr.in_avals)
    except Exception:  # a rule may refuse in any way, and the function may never need it
        return object(), frozenset({"unknown"})  # equal to nothing, which costs a compilation and is never wrong
    return describe(derivative), jaxprs.primitives(derivative.jaxpr)
