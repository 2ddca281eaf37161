"""The statistics of each draw: which of them the main loop stores, and how they are read back.

They are the rows of one more pack of the draws. What can be worked out from stored positions is not stored.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.target import Target
from jaxmc.core.tree import namespace
from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.combinator import uses_gradient
from jaxmc.kernels.info import Info
from jaxmc.kernels.jumping import without_jumps
from jaxmc.kernels.leapfrog import Hamiltonian


def stored_names(kernel: Kernel, needs_lp: bool) -> tuple[str, ...]:
    """An energy is one of the whole position, so the blocks of a combinator have none."""
    wanted = {
        "lp": needs_lp,
        "divergences": uses_gradient(kernel),
        "energy": isinstance(without_jumps(kernel), Hamiltonian),
    }
    return tuple(name for name, exists in wanted.items() if exists)


def measure(names: tuple[str, ...], kernel: Kernel, target: Target, state: Any, counts: Info, energy: Any) -> jax.Array:
    """A `(statistic, chain)` matrix. The divergences are a running total, so that none is lost to thinning."""
    rows = {"divergences": counts.total("divergent"), "energy": energy}
    if "lp" in names:
        rows["lp"] = _logdensity(kernel, target, state)
    return jnp.stack([rows[name].astype(target.space.dtype) for name in names])


def _logdensity(kernel: Kernel, target: Target, state: Any) -> jax.Array:
    """The user's own, with no Jacobian."""
    if isinstance(own := without_jumps(kernel), Adaptive) and own.latents is None:
        return kernel.height(target, state) - target.space.constrain(state.coordinates)[1]
    return target.logdensity(kernel.read(target, state))


def unpack(names: tuple[str, ...], pack: Any) -> dict[str, Any]:
    """`(chain, draw)` arrays from the `(chain, draw, statistic)` pack."""
    stats = {name: pack[..., i] for i, name in enumerate(names)}
    if "divergences" in stats:
        total = stats.pop("divergences")
        stats["diverging"] = namespace(total).diff(total, axis=-1, prepend=0) > 0
    return stats
