"""Keeping batched linear algebra from hanging a CPU. This is for safety, so the plain path has it too.

Before JAX 0.12.2, a LAPACK call with enough work splits its batch over XLA's thread pool, and blocks one of the pool's
own threads until the parts are done. As many such calls as there are cores wait for each other for ever, and XLA starts
independent operations side by side even within one program. So each is cut into calls too small to be split.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxmc._backend.jaxprs import primitives, rewritten

_AFFECTED = jax.__version_info__ < (0, 12, 2)
_SPLIT_FROM = 200_000  # operations in a batch: kMinWorkPerTask in jaxlib's lapack_kernels.cc
# The operations on an n x n matrix, over n^3: more than jaxlib reckons, also for the solves in a derivative.
_COSTS = dict.fromkeys(["cholesky", "lu", "triangular_solve"], 2)
_COSTS |= dict.fromkeys(["eig", "eigh", "geqrf", "householder_product", "qr", "svd"], 40)
LAPACK = frozenset(_COSTS)


def without_blocking(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, under a trace, with no LAPACK call that could block."""
    if not _AFFECTED:
        return fn(*args)
    jitted = jax.jit(fn)
    traced = jitted.trace(*args)
    if not primitives(traced.jaxpr.jaxpr) & LAPACK:
        return jitted(*args)
    results = core.jaxpr_as_fun(rewritten(traced.jaxpr, _in_small_batches))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


def _in_small_batches(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.primitive.name not in LAPACK:
        return eqn
    avals = [var.aval for var in eqn.invars]
    batch = avals[0].shape[:-2]
    count, side = math.prod(batch), max(avals[0].shape[-2:])
    entries = max(math.prod(aval.shape[len(batch) :]) for aval in avals)
    cost = _COSTS[eqn.primitive.name] * side * entries * (3 if avals[0].dtype.kind == "c" else 1)
    if count <= 1 or count * cost < _SPLIT_FROM:
        return eqn
    size = next(n for n in range(max((_SPLIT_FROM - 1) // cost, 1), 0, -1) if count % n == 0)

    def whole(*operands: jax.Array) -> Any:
        return eqn.primitive.bind(*operands, **eqn.params)

    def in_turn(*operands: jax.Array) -> Any:
        parts = [x.reshape(count // size, size, *x.shape[len(batch) :]) for x in operands]
        return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[2:]), jax.lax.map(lambda x: whole(*x), parts))

    call = jax.jit(lambda *operands: jax.lax.platform_dependent(*operands, cpu=in_turn, default=whole))
    (new,) = jax.make_jaxpr(lambda *operands: call(*operands))(*avals).eqns
    return new.replace(invars=eqn.invars, outvars=eqn.outvars)
