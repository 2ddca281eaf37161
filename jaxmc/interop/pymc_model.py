"""A PyMC model as a log-density of its variables, through PyTensor's JAX back end.

`pymc.sampling.jax` is not used, since importing it gives the process a hundred CPU devices, and it drops the checks on
distributions' parameters.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pymc
import pytensor
import pytensor.tensor as pt
from pymc.backends.arviz import find_observations
from pymc.logprob import transforms
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile import SharedVariable, mode
from pytensor.graph import FunctionGraph, ancestors, clone_replace, graph_inputs
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.link.utils import fgraph_to_python
from pytensor.scalar import Clip
from pytensor.tensor.random.type import RandomType

from jaxmc import constraints
from jaxmc._backend.fusion import computed_once
from jaxmc.core.bijection import Bijection
from jaxmc.core.space import Constraint
from jaxmc.interop.discrete import Range, gibbs_for, tied_together
from jaxmc.mcmc.sites import SiteModel, Sites, Values, free_name

Variable = Any  # of PyTensor's graphs

_CONSTRAINTS = {
    transforms.LogTransform: constraints.positive,
    transforms.LogOddsTransform: constraints.interval(0, 1),
    transforms.CircularTransform: constraints.periodic(-np.pi, np.pi),
    transforms.SimplexTransform: constraints.simplex,
}


def _to_jax(inputs: dict[str, Variable], outputs: dict[str, Variable], checks: bool = True) -> Callable[[Any], Values]:
    """A function from dict to dict. With `checks`, an invalid parameter gives a log-density of -inf."""
    shared = [x for x in graph_inputs(outputs.values()) if isinstance(x, SharedVariable)]
    if any(isinstance(x.type, RandomType) for x in shared):
        raise ValueError("The model's log-density is random, as with a Minibatch or a Simulator. Use all the data.")
    graphs = clone_replace(list(outputs.values()), {x: pt.constant(x.get_value()) for x in shared})
    graph = FunctionGraph(list(inputs.values()), graphs, clone=True)
    rule = "local_check_parameter_to_ninf_switch" if checks else "local_remove_check_parameter"
    mode.JAX.including(rule).optimizer.rewrite(graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping .* as JAX tracing would remove it")  # assertions, mostly on shapes
        try:
            fn = fgraph_to_python(graph, _translate, type_conversion_fn=jax_typify)
        except NotImplementedError as error:
            raise TypeError(f"PyTensor cannot translate this model into JAX. It said: {error}") from error
    names, results = list(inputs), list(outputs)
    return lambda values: dict(
        zip(results, map(jnp.asarray, fn(*(jnp.asarray(values[n]) for n in names))), strict=True)
    )


def _translate(op: Any, **context: Any) -> Callable[..., Any]:
    """A Gaussian process clips its squared distances at zero, where the diagonal is all rounding error. The gradient
    there is a sum of large terms, which cancel only if they all see the same error.
    """
    fn = jax_funcify(op, **context)
    if isinstance(getattr(op, "scalar_op", None), Clip) and context["node"].inputs[0].ndim > 1:
        return lambda x, *bounds: fn(computed_once(x), *bounds)
    return fn


@dataclasses.dataclass(frozen=True)
class _Graphs:
    """The model's variables in terms of a position. Those that are `free` keep PyMC's transform."""

    model: Any
    free: list[Variable]

    @functools.cached_property
    def leaves(self) -> dict[Variable, Variable]:
        return {
            rv: self.model.rvs_to_values[rv].type(free_name(rv.name)) if rv in self.free else rv.type(rv.name)
            for rv in self.model.free_RVs
        }

    @property
    def _replacements(self) -> dict[str, Any]:
        kept = {rv: self.model.rvs_to_transforms[rv] if rv in self.free else None for rv in self.model.basic_RVs}
        return {"rvs_to_values": dict(self.model.rvs_to_values) | self.leaves, "rvs_to_transforms": kept}

    def function(self, outputs: dict[str, Variable], /, **more: Variable) -> Callable[[Values], Values]:
        """Of a position, with any `more` inputs beside its leaves."""
        graphs = replace_rvs_by_values(list(outputs.values()), **self._replacements)
        inputs = {leaf.name: leaf for leaf in self.leaves.values()} | more
        return _to_jax(inputs, dict(zip(outputs, graphs, strict=True)), self.model.check_bounds)

    def terms(self) -> Callable[[Values], Values]:
        rvs = self.model.basic_RVs
        logps = dict(zip(_by_name(rvs), transformed_conditional_logp(rvs, **self._replacements), strict=True))
        return self.function(logps | _by_name(self.model.potentials))

    def unconstrain(self, rv: Variable, shape: tuple[int, ...], position: Values, value: Any) -> jax.Array:
        given, transform = rv.type(), self.model.rvs_to_transforms[rv]
        inverse = self.function({"u": transform.forward(given, *rv.owner.inputs)}, **{rv.name: given})
        return inverse(position | {rv.name: jnp.broadcast_to(value, shape)})["u"]


def site_model(model: Any) -> SiteModel:
    if not (model is None or isinstance(model, pymc.Model)):
        raise TypeError(f"from_pymc takes a pymc.Model, not {type(model).__name__}.")
    model, x64 = pymc.modelcontext(model), pytensor.config.floatX == "float64" or None
    with jax.enable_x64(x64 or jax.config.jax_enable_x64):
        return _site_model(model, x64)


def _site_model(model: Any, x64: bool | None) -> SiteModel:
    graphs = _Graphs(model, [rv for rv in model.free_RVs if _is_random(model, _transformed(model, rv))])
    point, starts = _starts(model)
    own = [rv for rv in model.free_RVs if rv not in graphs.free]
    init = {rv.name: starts[rv.name] for rv in own}
    init |= {free_name(rv.name): point[model.rvs_to_values[rv].name] for rv in graphs.free}
    found = {rv.name: constraint for rv in own if (constraint := _constraint(model, rv, init[rv.name])) is not None}
    ranges = {rv.name: _range(graphs, rv, init) for rv in own if rv.dtype not in pymc.vartypes.continuous_types}
    terms, observed = graphs.terms(), list(_by_name(model.observed_RVs))

    def log_likelihood(position: Values) -> Values:
        return {name: term for name, term in terms(position).items() if name in observed}

    return SiteModel(
        logdensity=lambda position: sum(map(jnp.sum, terms(position).values())),
        init=init,
        constraints=found,
        view=graphs.function(_by_name(model.unobserved_RVs)) if graphs.free or model.deterministics else None,
        log_likelihood=log_likelihood if observed else None,
        described=Sites(
            observed={name: np.array(data) for name, data in find_observations(model).items()},
            dims=tuple((name, tuple(dims)) for name, dims in model.named_vars_to_dims.items()),
            coords=tuple((dim, *_labels(labels)) for dim, labels in model.coords.items() if labels is not None),
        ),
        unconstrain={rv.name: functools.partial(graphs.unconstrain, rv, starts[rv.name].shape) for rv in graphs.free},
        kernel=functools.partial(gibbs_for, init, found, ranges, None if graphs.free else terms) if ranges else None,
        _x64=x64,
    )


def _by_name(variables: list[Variable]) -> dict[str, Variable]:
    return {variable.name: variable for variable in variables}


def _is_random(model: Any, graphs: list[Variable]) -> bool:
    return not set(model.basic_RVs).isdisjoint(ancestors(graphs))


def _transformed(model: Any, rv: Variable) -> list[Variable]:
    """The variable and its log-Jacobian, in terms of its unconstrained value. Nothing, if it has no transform."""
    transform, inputs = model.rvs_to_transforms[rv], (model.rvs_to_values[rv], *rv.owner.inputs)
    return [] if transform is None else [transform.backward(*inputs), transform.log_jac_det(*inputs)]


def _starts(model: Any) -> tuple[Values, Values]:
    """PyMC's initial point, and the same constrained."""
    point, values = model.initial_point(random_seed=0), model.replace_rvs_by_values(model.free_RVs)
    constrain = _to_jax(_by_name(model.value_vars), dict(zip(_by_name(model.free_RVs), values, strict=True)))
    with jax.core.eval_context():
        return point, jax.device_get(jax.jit(constrain)(point))


def _constraint(model: Any, rv: Variable, start: np.ndarray) -> Constraint | None:
    transform = model.rvs_to_transforms[rv]
    if transform is None or type(transform) in _CONSTRAINTS:
        return _CONSTRAINTS.get(type(transform))
    if isinstance(transform, transforms.IntervalTransform):
        lower, upper = map(pt.as_tensor, transform.get_a_and_b(rv.owner.inputs)[:2])
        with jax.core.eval_context():
            bounds = jax.device_get(list(_to_jax({}, {"lower": lower, "upper": upper})({}).values()))
        finite = [np.isfinite(bound).mean() for bound in bounds]
        if set(finite) <= {0, 1}:  # in every entry or in none
            return constraints.interval(*bounds) if any(finite) else None
    value = rv.type()
    constrained, log_jacobian = _transformed(model, rv)
    forward = _to_jax({"u": model.rvs_to_values[rv]}, {"x": constrained, "log_jacobian": log_jacobian})
    inverse = _to_jax({"x": value}, {"u": transform.forward(value, *rv.owner.inputs)})
    return Bijection.of(lambda u: tuple(forward({"u": u}).values()), lambda x: inverse({"x": x})["u"], start)


def _range(graphs: _Graphs, rv: Variable, init: Values) -> Range:
    op = rv.owner.op
    if getattr(op, "ndim_supp", 0):
        raise tied_together(rv.name)
    if isinstance(op, pymc.Bernoulli.rv_type):
        return range(2)
    if isinstance(op, pymc.Categorical.rv_type):
        return range(jax.eval_shape(graphs.function({"p": op.dist_params(rv.owner)[0]}), init)["p"].shape[-1])
    if isinstance(op, pymc.DiscreteUniform.rv_type):
        lower, upper = op.dist_params(rv.owner)
    elif isinstance(op, pymc.Binomial.rv_type | pymc.BetaBinomial.rv_type):
        lower, upper = pt.constant(0), op.dist_params(rv.owner)[0]
    else:
        return None
    if _is_random(graphs.model, [lower, upper]):
        return None
    with jax.core.eval_context():
        bounds = _to_jax({}, {"lower": lower.min(), "upper": upper.max()})({})
        return range(int(bounds["lower"]), int(bounds["upper"]) + 1)


def _labels(labels: Any) -> tuple[str, tuple[Any, ...]]:
    """A dtype, and values that can be hashed and saved. Objects that NumPy has no dtype for become their text."""
    array = pandas.Index(labels).to_numpy()
    array = np.array(list(map(str, array))) if array.dtype.hasobject else array
    return array.dtype.str, tuple((array.astype(np.int64) if array.dtype.kind in "Mm" else array).tolist())
