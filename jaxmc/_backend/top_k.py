"""`lax.top_k`, in a form that compiles for a GPU."""

import jax


def top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` largest along the last axis, and where they are.

    Without the barrier, XLA in JAX 0.12 merges a slice into the GPU's library call, and then fails to compile it.
    """
    return jax.lax.top_k(jax.lax.optimization_barrier(x), k)
