"""The default kernel for a model with discrete sites: a Gibbs block for each of those, and `hmc` for the rest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.derivatives import stopped
from jaxmc.core.positions import make_space
from jaxmc.core.space import Space
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import chains_first, repeat_chains
from jaxmc.distributions.discrete import Categorical
from jaxmc.kernels.base import Kernel, as_leafless
from jaxmc.kernels.coordinatewise import coordinatewise
from jaxmc.kernels.enumeration import enumeration
from jaxmc.kernels.gibbs import gibbs
from jaxmc.kernels.hmc import hmc
from jaxmc.kernels.metropolis import NearConditional, metropolis
from jaxmc.mcmc.sites import Values

Range = range | None  # which holds all the values of a site, if they are known to be bounded
Terms = Callable[[Values], Values]  # arrays that add up to the log-density

_MOST_VALUES = 256  # that are enumerated
_TRIALS = 256  # positions at which the entries of an array are seen to be independent
_LONGEST_STEP = 2**20


def gibbs_for(init: Values, constraints: Values, ranges: dict[str, Range], terms: Terms | None) -> Kernel:
    blocks: dict[Any, Kernel] = {}
    for name, values in ranges.items():
        few = values is not None and len(values) <= _MOST_VALUES
        kernel = enumeration(values) if few else metropolis(_integer_step)
        if init[name].ndim:
            whole = _all_at_once(name, init, constraints, ranges, terms) if few and terms else None
            kernel = whole or coordinatewise(kernel)
        blocks[name] = kernel
    continuous = tuple(name for name in init if name not in ranges)
    return gibbs(blocks | {continuous: hmc()} if continuous else blocks)


def tied_together(name: str) -> TypeError:
    return TypeError(
        f"The entries of the discrete site '{name}' are tied together, so none can move alone. Write it as several "
        "sites, or give the log-density to jaxmc.gibbs with a move of your own."
    )


def _integer_step(key: jax.Array, k: jax.Array) -> jax.Array:
    """Symmetric, and at least n long with probability 1 / sqrt(n), so that it suits any scale."""
    length, sign = jax.random.uniform(key, (2,), jnp.float32)
    return k + (jnp.where(sign < 0.5, -1, 1) * jnp.floor(jnp.minimum(length**-2, _LONGEST_STEP))).astype(k.dtype)


def _all_at_once(name: str, init: Values, constraints: Values, ranges: dict[str, Any], terms: Terms) -> Kernel | None:
    """A draw of the whole array, if its entries look conditionally independent, as a mixture's labels are.

    That takes time in proportion to their number, and a sweep in proportion to its square. They are looked at in only
    some positions, so the draw is a proposal, which keeps it exact wherever they are not.
    """
    shape, values = init[name].shape, ranges[name]
    traced = trace(lambda own: terms(init | {name: own}), init[name])
    varying = jax.tree.structure(traced.output).unflatten(traced.varying)
    axes = {term: _other_axes(like.shape, shape) for term, like in traced.output.items() if varying[term]}
    if None in axes.values() or values.start < 0 or values.stop > _MOST_VALUES or len(values) < 2:
        return None

    def by_entry(position: Values) -> jax.Array:
        found = terms(position)
        return functools.reduce(jnp.add, (found[term].sum(others) for term, others in axes.items()))

    def law(position: Values) -> Categorical:
        def logits(value: jax.Array) -> jax.Array:
            return by_entry(position | {name: jnp.full(shape, value, init[name].dtype)})

        return Categorical(logits=jax.vmap(logits, out_axes=-1)(jnp.arange(values.stop)))

    rng, continuous = np.random.default_rng(0), {site: x for site, x in init.items() if site not in ranges}
    trials = {site: _trials(rng, own, init[site]) for site, own in ranges.items()}
    shifts = rng.integers(1, len(values), trials[name].shape)
    changed = values.start + (trials[name] - values.start + shifts) % len(values)
    space = make_space(continuous, constraints) if continuous else None
    inputs = stopped((trace(by_entry, init), space, continuous, trials, changed))
    if is_traced(apart := _are_apart(name, *inputs)) or not apart:
        return None
    return NearConditional(as_leafless(law, name))


def _other_axes(term: tuple[int, ...], site: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of a term that are left over if its last ones, or else its first, are the site's."""
    extra = len(term) - len(site)
    if extra >= 0 and term[extra:] == site:
        return tuple(range(extra))
    return tuple(range(len(site), len(term))) if term[: len(site)] == site else None


def _trials(rng: np.random.Generator, values: Range, start: Any) -> Any:
    """Values for a site, on a leading axis. Each entry takes all of them, if they are few."""
    numbers = np.broadcast_to(np.arange(_TRIALS).reshape(-1, *[1] * start.ndim), (_TRIALS, *start.shape))
    numbers = rng.permuted(numbers, axis=0)
    return start + numbers % 9 - 4 if values is None else values.start + numbers % len(values)


@compiled(quick=True, static=(0,))
def _are_apart(
    name: str, by_entry: Traced, space: Space | None, continuous: Values, trials: Values, changed: Any
) -> Any:
    """Whether, at each trial position, each entry's terms stay the same when other entries change.

    Those that change are picked by each bit of their index in turn, which parts every pair both ways.
    """
    if space is not None:
        free = space.unconstrain(repeat_chains(continuous, _TRIALS))
        steps = jax.random.normal(jax.random.key(0), free.shape, free.dtype) * np.geomspace(0.1, 4, _TRIALS, dtype="f4")
        continuous = chains_first(space.constrain(free + steps)[0])
    index = np.arange(changed[0].size).reshape(changed.shape[1:])
    bits = range(index.size.bit_length())
    masks = np.array([index < 0] + [(index >> bit) % 2 == side for bit in bits for side in (0, 1)])

    def are_apart(position: Values, changed: jax.Array) -> jax.Array:
        found = jax.lax.map(lambda mask: by_entry(position | {name: jnp.where(mask, changed, position[name])}), masks)
        return jnp.all(masks | (found == found[0]) | (jnp.isnan(found) & jnp.isnan(found[0])))

    return jax.lax.map(lambda trial: are_apart(*trial), (continuous | trials, changed)).all()
