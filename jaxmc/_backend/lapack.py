"""Keeping batched linear algebra from hanging a CPU. This is for safety, so the plain path has it too.

Before JAX 0.12.2, a LAPACK call with enough work splits its batch over XLA's thread pool, and blocks one of the pool's
own threads until the parts are done. As many such calls as there are cores wait for each other for ever, and XLA starts
independent operations side by side even within one program. So each is cut into calls too small to be split.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmc._backend.jaxprs import inner_jaxprs, primitives, rewritten

Function = Callable[..., Any]

_AFFECTED = jax.__version_info__ < (0, 12, 2)
_SPLIT_FROM = 200_000  # operations in a batch: kMinWorkPerTask in jaxlib's lapack_kernels.cc
# The operations for each entry of the largest operand and each row of the matrix: more than jaxlib reckons.
_COSTS = dict.fromkeys(["cholesky", "lu", "triangular_solve"], 2)
_COSTS |= dict.fromkeys(["eig", "eigh", "hessenberg", "schur", "svd", "tridiagonal", "tridiagonal_solve"], 40)
_COSTS |= dict.fromkeys(["geqp3", "geqrf", "householder_product", "ormqr", "qr"], 40)
LAPACK = frozenset(_COSTS)


def without_blocking(fn: Function, args: tuple[Any, ...], transformable: bool) -> Any:
    """`fn(*args)`, under a trace, with no LAPACK call that could block.

    If it is `transformable`, that holds even after a `vmap`, which enlarges batches, or a derivative, which adds calls.
    """
    if not _AFFECTED:
        return fn(*args)
    jitted = jax.jit(fn)
    traced = jitted.trace(*args)
    if not primitives(traced.jaxpr.jaxpr) & LAPACK:
        return jitted(*args)
    jaxpr = rewritten(traced.jaxpr, _guarded if transformable else _cut, skip={"custom_vmap_call"})
    results = core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


def _cut(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """On a CPU, a loop over parts of the batch."""
    if eqn.primitive.name not in LAPACK:
        return eqn
    shapes = [var.aval.shape for var in eqn.invars]
    batch = max(shapes, key=len)[:-2]
    count, entries = math.prod(batch), max(1, *(math.prod(shape[len(batch) :]) for shape in shapes))
    side = 1 if eqn.primitive.name == "tridiagonal_solve" else max(*shapes[0][-2:], 1)
    cost = _COSTS[eqn.primitive.name] * side * entries * (3 if eqn.invars[0].aval.dtype.kind == "c" else 1)
    size = next(n for n in range(max(min((_SPLIT_FROM - 1) // cost, count), 1), 0, -1) if count % n == 0)
    if size >= count:
        return eqn
    whole = _as_function(eqn)

    def in_turn(*operands: jax.Array) -> Any:
        parts = [x.reshape(count // size, size, *x.shape[len(batch) :]) for x in operands]
        return [y.reshape(*batch, *y.shape[2:]) for y in jax.lax.map(lambda x: whole(*x), parts)]

    return _replaced(eqn, lambda *operands: jax.lax.platform_dependent(*operands, cpu=in_turn, default=whole))


def _guarded(eqn: core.JaxprEqn) -> core.JaxprEqn:
    name, whole = eqn.primitive.name, _as_function(eqn)
    if name in _PRODUCTS:
        return _replaced(eqn, _as_linear_solve(whole, functools.partial(_PRODUCTS[name], **eqn.params)))
    if name in LAPACK:
        return _replaced(eqn, _with_guarded_derivative(_cut_after_vmap(whole), whole))
    if name == "custom_jvp_call" and any(primitives(inner) & LAPACK for inner in inner_jaxprs(eqn)):  # as in `slogdet`
        return _replaced(eqn, _with_guarded_derivative(whole, whole))
    return eqn


def _cut_after_vmap(fn: Function) -> Function:
    cut = jax.custom_batching.custom_vmap(lambda *operands: without_blocking(fn, operands, False))

    @cut.def_vmap
    def over_axis(size: int, batched: list[bool], *operands: jax.Array) -> Any:
        results = _cut_after_vmap(jax.vmap(fn, [0 if flag else None for flag in batched]))(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return cut


def _with_guarded_derivative(safely: Function, whole: Function) -> Function:
    def pushed(primals: tuple[Any, ...], tangents: dict[int, Any]) -> Any:
        moving = {i: primals[i] for i in tangents}
        return jax.jvp(lambda new: whole(*(new.get(i, x) for i, x in enumerate(primals))), (moving,), (tangents,))

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        return without_blocking(pushed, (primals, moving), True)

    differentiable = jax.custom_jvp(lambda *operands: safely(*operands))
    differentiable.defjvp(rule, symbolic_zeros=True)
    # Reverse mode of a `scan` would discard the rule, which the next derivative needs, but does not look inside this.
    return jax.checkpoint(differentiable, prevent_cse=False, policy=jax.checkpoint_policies.everything_saveable)


def _as_linear_solve(whole: Function, product: Function) -> Function:
    """Solves are applied to tangents too, so reverse mode must transpose them, which `custom_vmap` alone forbids."""

    def transposed(*operands: jax.Array) -> Any:
        return jax.linear_transpose(lambda b: whole(*operands[:-1], b), operands[-1])([operands[-1]])

    def solve(*operands: jax.Array) -> Any:
        *matrix, b = operands
        solvers = (lambda _, b, fn=fn: _cut_after_vmap(fn)(*matrix, b)[0] for fn in (whole, transposed))
        return [jax.lax.custom_linear_solve(functools.partial(product, *matrix), b, *solvers)]

    return solve


def _triangular_product(a: jax.Array, x: jax.Array, **options: bool) -> jax.Array:
    a = jnp.tril(a) if options["lower"] else jnp.triu(a)
    a = jnp.where(jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=bool), a.shape), 1, a) if options["unit_diagonal"] else a
    a = a.conj() if options["conjugate_a"] else a
    a = a.mT if options["transpose_a"] else a
    return jnp.matmul(*((a, x) if options["left_side"] else (x, a)), precision="highest")


def _tridiagonal_product(lower: jax.Array, main: jax.Array, upper: jax.Array, x: jax.Array, **_: bool) -> jax.Array:
    y = (main[..., None] * x).at[..., 1:, :].add(lower[..., 1:, None] * x[..., :-1, :])
    return y.at[..., :-1, :].add(upper[..., :-1, None] * x[..., 1:, :])


_PRODUCTS: dict[str, Function] = {"triangular_solve": _triangular_product, "tridiagonal_solve": _tridiagonal_product}


def _as_function(eqn: core.JaxprEqn) -> Function:
    """It returns a list."""

    def apply(*operands: jax.Array) -> list[jax.Array]:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return list(results) if eqn.primitive.multiple_results else [results]

    return apply


def _replaced(eqn: core.JaxprEqn, fn: Function) -> core.JaxprEqn:
    (new,) = jax.make_jaxpr(lambda *operands: jax.jit(fn)(*operands))(*(var.aval for var in eqn.invars)).eqns
    return new.replace(invars=eqn.invars, outvars=eqn.outvars)
