"""A NumPyro model as a log-density of its sites, with jaxmc's constraints for their supports."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.distributions import MaskedDistribution
from numpyro.distributions import constraints as supports
from numpyro.distributions.transforms import biject_to
from numpyro.infer import util
from numpyro.primitives import Messenger

from jaxmc import constraints
from jaxmc._backend.tracers import is_traced
from jaxmc.core.bijection import Bijection
from jaxmc.core.space import Constraint
from jaxmc.core.traced import trace
from jaxmc.interop.discrete import Range, gibbs_for, tied_together
from jaxmc.interop.numpyro_sites import Message, Site, find_sites
from jaxmc.mcmc.sites import SiteModel, Sites, Values, free_name

_SHAPED = (
    (supports.simplex, constraints.simplex),
    (supports.ordered_vector, constraints.ordered),
    (supports.corr_cholesky, constraints.corr_cholesky),
    (supports.positive_definite, constraints.positive_definite),
)


class _FixedKey(Messenger):
    """`prng_key()` gives one key, as under NumPyro's own samplers, or the log-density would be random."""

    def process_message(self, message: Message) -> None:
        if message["type"] == "prng_key" and message["value"] is None:
            message["value"] = jax.random.key(0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Bound:
    """A model with its data. Sites that are `free` are unconstrained in a position, under their `free_name`."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sites: dict[str, Site] = dataclasses.field(default_factory=dict)
    free: tuple[str, ...] = ()

    def __call__(self) -> Any:
        with _FixedKey(), handlers.substitute(data=self.starts("param")):
            return self.model(*self.args, **self.kwargs)

    def starts(self, kind: str) -> Values:
        return {name: site.value for name, site in self.sites.items() if site.kind == kind}

    @property
    def discrete(self) -> list[str]:
        return [name for name in self.starts("latent") if self.sites[name].support.is_discrete]

    def logdensity(self, position: Values) -> jax.Array:
        model: Any = self
        if summed := bool(self.starts("summed")):
            from numpyro.contrib.funsor import enum

            model = enum(self, -1 - max(site.depth for site in self.sites.values()))
        with handlers.trace() as messages:
            energy = util.potential_energy(handlers.substitute(model, position), (), {}, self._free(position), summed)
        for name in self.starts("observed"):
            if name.endswith("_observed") and (partner := name.removesuffix("observed") + "unobserved") in position:
                energy -= _filling(messages[partner]["fn"], self.sites[partner], position[partner])
        inside = [jnp.all(messages[name]["fn"].support(position[name])) for name in self.discrete]
        return jnp.where(jnp.stack(inside).all(), -energy, -jnp.inf) if inside else -energy

    def messages(self, position: Values, summed: Values | None = None) -> dict[str, Message]:
        model = handlers.substitute(self, position | (summed or self.starts("summed")))
        with handlers.trace() as messages:
            util.constrain_fn(model, (), {}, self._free(position))
        return messages

    def values(self, names: list[str], position: Values, summed: Values | None = None) -> Values:
        messages = self.messages(position, summed)
        return {name: jax.tree.map(jnp.asarray, messages[name]["value"]) for name in names}

    def log_probs(self, names: list[str], position: Values, summed: Values | None = None) -> Values:
        messages = self.messages(position, summed)
        return {name: messages[name]["fn"].log_prob(messages[name]["value"]) for name in names}

    def terms(self, position: Values) -> Values:
        """Arrays that add up to the log-density, if no site is summed or free."""
        terms, messages = util.compute_log_probs(self, (), {}, position, sum_log_prob=False)
        inside = {name: messages[name]["fn"].support(position[name]) for name in self.discrete}
        return terms | {name: jnp.where(inside[name], terms[name], -jnp.inf) for name in inside}

    def unconstrain(self, name: str, position: Values, value: Any) -> jax.Array:
        message = self.messages(position)[name]
        return biject_to(message["fn"].support).inv(jnp.broadcast_to(value, message["value"].shape))

    def unaffected(self, fn: Callable[..., Values], names: list[str], position: Values) -> list[str]:
        """Those `names` for which `fn` does not depend on a summed site, which has no value."""
        if not (summed := self.starts("summed")):
            return names
        traced = trace(functools.partial(fn, names, position), summed)
        varying = jax.tree.structure(traced.output).unflatten(traced.varying)
        return [name for name in names if not any(jax.tree.leaves(varying[name]))]

    def as_in_0_4(self) -> tuple[Any, Values, Any]:
        call = self.model, self.args, self.kwargs
        return (
            lambda position: -util.potential_energy(*call, position),
            {name: _free_zeros(self.sites[name]) for name in self.starts("latent")},
            lambda position: util.constrain_fn(*call, position, return_deterministic=True),
        )

    def _free(self, position: Values) -> Values:
        return {name: position[free_name(name)] for name in self.free}


def site_model(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> SiteModel:
    if not callable(model):
        raise TypeError(f"from_numpyro takes a model's function, not {type(model).__name__}.")
    sites = find_sites(_Bound(model, args, kwargs))
    latent = {name: site for name, site in sites.items() if site.kind == "latent"}
    free = tuple(name for name, site in latent.items() if _must_be_free(site))
    bound, own = _Bound(model, args, kwargs, sites, free), {n: site for n, site in latent.items() if n not in free}
    init = {name: site.value for name, site in own.items()} | {free_name(n): _free_zeros(sites[n]) for n in free}
    found = {name: constraint for name, site in own.items() if (constraint := _constraint(site)) is not None}

    shown = bound.unaffected(bound.values, [*latent, *bound.starts("deterministic")], init)
    observed = bound.starts("observed")
    pointwise = observed and bound.unaffected(bound.log_probs, list(observed), init) == list(observed)
    ranges = {name: _range(name, sites[name]) for name in bound.discrete}
    terms = None if free or bound.starts("summed") else bound.terms
    return SiteModel(
        logdensity=bound.logdensity,
        init=init,
        constraints=found,
        view=functools.partial(bound.values, shown) if shown != list(own) else None,
        log_likelihood=functools.partial(bound.log_probs, list(observed)) if pointwise else None,
        described=Sites(
            observed={name: value for name, value in observed.items() if not sites[name].value_varies},
            dims=tuple((name, site.dims) for name, site in sites.items() if site.dims),
        ),
        unconstrain={name: functools.partial(bound.unconstrain, name) for name in free},
        kernel=functools.partial(gibbs_for, init, found, ranges, terms) if ranges else None,
        as_in_0_4=bound.as_in_0_4,
    )


def _filling(law: Any, site: Site, value: jax.Array) -> Any:
    """`obs_mask` makes a latent entry for each observed one too, which nothing reads and which has no density.

    Those would drift off, so they get a standard normal around their unconstrained starts.
    """
    used, events = None, law.event_dim
    while law is not None:
        used, law = law._mask if isinstance(law, MaskedDistribution) else used, getattr(law, "base_dist", None)
    if used is None or site.support.is_discrete or site.support.event_dim:
        return 0
    transform = biject_to(site.support)
    free = transform.inv(value)
    terms = norm.logpdf(free, transform.inv(site.value)) - transform.log_abs_det_jacobian(free, value)
    used = jnp.reshape(used, np.shape(used) + (1,) * events)
    return jnp.where(used, 0, terms).sum()


def _must_be_free(site: Site) -> bool:
    """Bounds may be traced, and so be differentiated, but the parameters of other supports may not."""
    bounded = isinstance(site.support, supports.greater_than | supports.less_than | supports.interval)
    return not site.support.is_discrete and (site.support_varies or (is_traced(site.support) and not bounded))


def _free_zeros(site: Site) -> np.ndarray:
    return np.zeros(biject_to(site.support).inverse_shape(site.value.shape), site.value.dtype)


def _constraint(site: Site) -> Constraint | None:
    support = site.support
    if support.is_discrete or isinstance(support, type(supports.real)):
        return None
    if isinstance(support, type(supports.circular)):
        return constraints.periodic(support.lower_bound, support.upper_bound)
    if isinstance(support, supports.greater_than | supports.less_than | supports.interval):
        return constraints.interval(getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf))
    for theirs, ours in _SHAPED:
        if type(support) is type(theirs) and site.value.shape[-1] > 1:
            return ours
    transform = biject_to(support)
    return Bijection.of(lambda u: (x := transform(u), transform.log_abs_det_jacobian(u, x)), transform.inv, site.value)


def _range(name: str, site: Site) -> Range:
    support = site.support
    if support.event_dim:
        raise tied_together(name)
    if isinstance(support, type(supports.boolean)):
        return range(2)
    if isinstance(support, supports.integer_interval) and not site.support_varies and not is_traced(support):
        return range(int(np.min(support.lower_bound)), int(np.max(support.upper_bound)) + 1)
    return None
