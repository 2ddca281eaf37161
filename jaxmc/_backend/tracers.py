"""Whether values are being traced, and where a computation on them would run."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmc._backend.switch import is_as_on_gpu

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def staging() -> bool:
    """Whether the caller is inside `jit`, `scan` or the like, where even constants give traced results."""
    return get_opaque_trace_state() != _UNTRACED and is_traced(jax.device_put(np.int32(0)))


def committed(tree: Any) -> list[jax.Array]:
    """The arrays that are tied to their devices, and so decide where a computation runs."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    return [x for x in arrays if x.committed]


def platform(tree: Any = None) -> str:
    """Where a computation on `tree` runs, such as "cpu" or "gpu"."""
    if is_as_on_gpu():
        return "gpu"
    for array in committed(tree):
        return next(iter(array.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)
