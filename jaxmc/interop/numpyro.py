"""A NumPyro model as the arguments of `sample`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import happened


def from_numpyro(model: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`logdensity`, `init` and `record` for `jaxmc.sample(key, **...)`, from `model(*args, **kwargs)`.

    Chains move in NumPyro's unconstrained space. Draws are by site name, constrained, deterministic sites included.

    >>> import numpyro
    >>> def model():
    ...     sigma = numpyro.sample("sigma", numpyro.distributions.HalfNormal())
    ...     numpyro.deterministic("variance", sigma**2)
    >>> sorted(jaxmc.sample(key, **jaxmc.from_numpyro(model)).draws)
    ['sigma', 'variance']
    """
    from numpyro import handlers
    from numpyro.distributions.transforms import biject_to
    from numpyro.infer import init_to_feasible, util

    def sites() -> dict[str, Any]:
        feasible = handlers.substitute(handlers.seed(model, 0), substitute_fn=_continuous_only(init_to_feasible))
        return handlers.trace(feasible).get_trace(*args, **kwargs)

    def outline() -> tuple[dict[str, jax.Array], list[jax.Array]]:
        found = {name: site for name, site in sites().items() if site["type"] == "sample"}
        start = {
            name: jnp.zeros(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"])))
            for name, site in found.items()
            if _is_latent(site)
        }
        return start, [valid for site in found.values() for valid in _validity(site["fn"])]

    # Run eagerly, the model would compile each of its operations. So it is run only if NumPyro will refuse it.
    start, checks = jax.eval_shape(outline)
    if checks and happened(compiled(tiny=lambda: True)(lambda: ~jnp.stack(outline()[1]).all())()):
        sites()
    init = {name: np.zeros(like.shape, like.dtype) for name, like in start.items()}
    if not init:
        raise ValueError("The model has no latent sample sites.")

    def logdensity(position: dict[str, jax.Array]) -> jax.Array:
        return -util.potential_energy(model, args, kwargs, position)

    def record(position: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return util.constrain_fn(model, args, kwargs, position, return_deterministic=True)

    return {"logdensity": logdensity, "init": init, "record": record}


def _validity(law: Any) -> list[jax.Array]:
    """Whether each traced parameter is valid, which NumPyro cannot check, in `law` and the laws that it is made of.

    A bad scale, or a number that is not real, needs no check, since it leaves the log-density NaN.
    """
    from numpyro.distributions import Distribution, constraints

    def is_part(node: Any) -> bool:
        return isinstance(node, Distribution) and node is not law

    if not isinstance(law, Distribution):
        return []
    own = [
        jnp.all(constraint(value))
        for name, value in law.get_args().items()
        if is_traced(value) and name != "scale"
        if (constraint := law.arg_constraints[name]) not in (constraints.real, constraints.real_vector)
        if not constraints.is_dependent(constraint)
    ]
    return own + [valid for part in jax.tree.leaves(law, is_part) if is_part(part) for valid in _validity(part)]


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _continuous_only(start: Any) -> Any:
    def substitute(site: dict[str, Any]) -> Any:
        if _is_latent(site) and site["fn"].support.is_discrete:
            raise TypeError(
                f"The site '{site['name']}' is discrete. Sum it out, or write the log-density and use jaxmc.gibbs."
            )
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"The plate '{site['name']}' subsamples, so the log-density would be random. Use all the data."
            )
        return start(site)

    return substitute
