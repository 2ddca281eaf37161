"""A model from a modelling library, whose variables, or sites, have names, and what a run keeps of one."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.positions import PerChain
from jaxmc.core.traced import Absent, Traced, trace
from jaxmc.core.tree import PyTree, is_float, namespace, pytree, static
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.derived import fits
from jaxmc.mcmc.storage import Streaming, moments

Values = dict[str, Any]  # by the names of sites


def free_name(site: str) -> str:
    """The leaf that holds a site whose support depends on other sites, which no constraint on one leaf can express."""
    return f"{site}_unconstrained"


@pytree
class Sites:
    """`view` turns a position into every latent and deterministic site, and is None if there is nothing to add."""

    view: Traced | None = None
    log_likelihood: Traced | None = None
    observed: Values = dataclasses.field(default_factory=dict)
    dims: tuple[tuple[str, tuple[str | None, ...]], ...] = static(default=())  # each site's names for its axes
    coords: tuple[tuple[str, str, tuple[Any, ...]], ...] = static(default=())  # each dim's dtype and labels


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SiteModel:
    """A log-density of the latent sites. `sample` also reads the rest of it, and any other caller need not."""

    logdensity: Callable[[Values], Any]
    init: Values
    constraints: Values
    view: Callable[[Values], Values] | None
    log_likelihood: Callable[[Values], Values] | None
    described: Sites  # with no functions yet
    unconstrain: dict[str, Callable[[Values, Any], Any]]  # for each site with a `free_name`: of a position and a value
    kernel: Callable[[], Kernel] | None  # if `hmc` cannot move every site
    as_in_0_4: Callable[[], tuple[Any, Any, Any]] | None = None  # the log-density, start and record of its checkpoints
    _x64: bool | None = None

    def __call__(self, position: Values, *args: Any) -> Any:
        if args:
            raise TypeError("This model has its data already. Give them to from_numpyro or to PyMC, and not as args=.")
        if self._x64 and not jax.config.jax_enable_x64:
            raise TypeError("This model is in float64. Make this call inside `with jax.enable_x64(True):`.")
        if not isinstance(position, dict) or position.keys() != self.init.keys():
            found = list(position) if isinstance(position, dict) else type(position).__name__
            raise ValueError(f"A position of this model is a dict of {list(self.init)}, not {found}.")
        return self.logdensity(position)

    def arguments(self) -> dict[str, Any]:
        if not self.init:
            raise ValueError("The model has no latent sample sites.")
        return {"logdensity": self, "init": dict(self.init), "constraints": dict(self.constraints)}

    def completed(self, init: Any, kernel: Any, constraints: PyTree, record: Any) -> tuple[Any, Any, PyTree, Any]:
        """Those arguments of `sample`, with the model's own for any that are None, and `record` taking a position."""
        if kernel is None and self.kernel is not None:
            kernel = self.kernel()
        if isinstance(record, Streaming):
            record = Streaming(seeing(self.view, record.f))
        elif record is not None:
            record = seeing(self.view, record)
        return self._start(init), kernel, self.constraints if constraints is None else constraints, record

    def call_in_0_4(self, init: Any, record: Any) -> tuple[Any, Any, Any]:
        """What the same call gave `sample` in 0.4.0. A start or a record of the user's own was unconstrained then."""
        assert self.as_in_0_4 is not None
        logdensity, zeros, all_sites = self.as_in_0_4()
        if isinstance(init, dict):
            init = zeros | {name: value for name, value in init.items() if value is not self.init.get(name)}
        return logdensity, init, all_sites if record is None else record

    def _start(self, given: Any) -> Any:
        """A dict of values for some sites is completed. Those for deterministic sites are left out."""
        if isinstance(given, PerChain) and isinstance(given.positions, dict):
            whole = given.positions.keys() == self.init.keys()
            return given if whole else PerChain(jax.vmap(self._start)(given.positions))
        if not isinstance(given, dict):
            return (lambda key: self._start(given(key))) if callable(given) else given
        if unknown := given.keys() - self.init.keys() - self.unconstrain.keys():
            unknown -= jax.eval_shape(self.view, self.init).keys() if self.view else set()
        if unknown:
            raise ValueError(f"init names {sorted(unknown)}, but the latent sites are {list(self.init)}.")
        position = {name: _like(name, given.get(name, own), own) for name, own in self.init.items()}
        for name, unconstrain in self.unconstrain.items():
            if name in given:
                position[free_name(name)] = unconstrain(position, jnp.asarray(given[name], float))
        return position

    def traced(self, position: PyTree, keeps_positions: bool) -> Sites:
        functions = self.view, self.log_likelihood
        view, terms = (trace(fn, position) if fn and keeps_positions else None for fn in functions)
        return dataclasses.replace(self.described, view=view, log_likelihood=terms)


def seeing(view: Any, f: Any) -> Any:
    """A function of the sites, or None for the sites themselves, as one of the position.

    An `f` that is no such function is left for the caller to refuse.
    """
    if view is None or isinstance(view, Absent) or not (f is None or callable(f)) or f is moments:
        return f
    return lambda position: view(position) if f is None else f(view(position))


def _like(name: str, value: Any, own: Any) -> Any:
    xp = namespace(value)
    value = xp.asarray(value)
    if not is_float(own) and is_float(value) and (xp is not np or np.any(value % 1)):
        raise TypeError(f"The site '{name}' is discrete, so it must start at whole numbers.")
    try:
        return xp.broadcast_to(value.astype(own.dtype), own.shape)
    except ValueError:
        raise ValueError(f"The site '{name}' has shape {own.shape}, but its init has {value.shape}.") from None


def sites_that_fit(view: Traced, latent: Collection[str], num_draws: int) -> list[str]:
    """All of them, less the largest deterministic ones if their draws would not fit in memory."""
    sizes = {
        name: num_draws * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(like))
        for name, like in view.output.items()
    }
    for name in sorted(sizes.keys() - latent, key=lambda name: (-sizes[name], name)):
        if not fits(sum(sizes.values())):
            del sizes[name]
    return list(sizes)


def narrowed(view: Traced, position: PyTree, names: Collection[str]) -> Traced:
    if len(names) == len(view.output):
        return view
    return trace(lambda x: {name: value for name, value in view(x).items() if name in names}, position)
