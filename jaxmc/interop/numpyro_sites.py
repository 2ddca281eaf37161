"""What one pass through a NumPyro model shows: its sites, with their starts, supports and plates.

Run eagerly, a model would compile each of its operations. So it is traced, and only what is needed is computed.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta, Distribution, Unit, constraints
from numpyro.distributions.transforms import biject_to

from jaxmc._backend.compiled import compiled
from jaxmc._backend.tracers import is_traced
from jaxmc.core.errors import happened
from jaxmc.core.traced import Traced, trace
from jaxmc.core.tree import PyTree

Message = dict[str, Any]  # NumPyro's record of a site


@dataclasses.dataclass(frozen=True)
class Site:
    kind: str  # "latent", "summed", "observed", "deterministic" or "param"
    dims: tuple[str | None, ...]
    depth: int  # the axes that its plates span
    value: Any = None
    support: Any = None
    value_varies: bool = False  # with the latent sites
    support_varies: bool = False


def find_sites(model: Callable[[], Any]) -> dict[str, Site]:
    """A real site starts at its prior's mean, a discrete one at a draw, and others at zero in unconstrained space.

    The mean of a vague prior on a scale would be far out.
    """
    sites: dict[str, Site] = {}

    def arrays(offset: Any) -> PyTree:
        """The `offset` is zero. It marks whatever depends on a latent site."""
        messages = handlers.trace(handlers.substitute(model, substitute_fn=lambda x: _start(x, offset))).get_trace()
        kinds = {name: kind for name, message in messages.items() if (kind := _kind(message))}
        sites.update({name: Site(kind, _dims(messages[name]), _depth(messages[name])) for name, kind in kinds.items()})
        if "summed" in kinds.values():
            _check_plates(messages)
        laws = [message["fn"] for message in messages.values() if message["type"] == "sample"]
        checks = [valid for law in laws for valid in _validity(law)]
        return {name: _arrays(messages[name], kind) for name, kind in kinds.items()}, ~jnp.stack(
            checks
        ).all() if checks else False

    (values, invalid), (varying, _) = _computed(arrays)
    if happened(invalid):
        arrays(np.float32(0))  # so that NumPyro says what is wrong
    return {
        name: Site(site.kind, site.dims, site.depth, *values[name], *(any(jax.tree.leaves(x)) for x in varying[name]))
        for name, site in sites.items()
    }


def _computed(fn: Callable[[Any], PyTree]) -> tuple[PyTree, PyTree]:
    """`fn(0)`, and for each leaf whether it depends on that input. Leaves that are no tracers are left as they are."""
    found: list[Any] = []

    def tracers(offset: jax.Array) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(fn(offset))
        found[:] = [None if is_traced(leaf) else leaf for leaf in leaves], structure
        return [leaf for leaf in leaves if is_traced(leaf)]

    traced = trace(tracers, np.float32(0))
    (known, structure), values, varying = found, iter(_at_zero(traced)), iter(traced.varying)
    return (
        structure.unflatten(next(values) if leaf is None else leaf for leaf in known),
        structure.unflatten(leaf is None and next(varying) for leaf in known),
    )


@compiled(tiny=lambda _: True)
def _at_zero(fn: Traced) -> list[jax.Array]:
    return fn(np.float32(0))


def _is_latent(message: Message) -> bool:
    return message["type"] == "sample" and not message["is_observed"]


def _kind(message: Message) -> str | None:
    if _is_latent(message):
        return "summed" if message["infer"].get("enumerate") == "parallel" else "latent"
    if message["type"] == "sample":
        factor = message["infer"].get("is_auxiliary") or isinstance(message["fn"], Unit)
        return None if factor else "observed"
    return {"deterministic": "deterministic", "param": "param", "mutable": "param"}.get(message["type"])


def _arrays(message: Message, kind: str) -> tuple[Any, Any]:
    """The value and the support, where they are wanted."""
    value = message["value"]
    if kind == "observed" and not isinstance(value, jax.Array):
        value = jnp.asarray(value) if is_traced(value) else np.array(value)
    return None if kind == "deterministic" else value, _base(message["fn"].support) if kind == "latent" else None


def _base(support: Any) -> Any:
    return _base(support.base_constraint) if isinstance(support, constraints.independent) else support


def _start(message: Message, offset: Any) -> Any:
    name = message["name"]
    if message["type"] == "plate" and message["args"][1] not in (None, message["args"][0]):
        raise ValueError(f"The plate '{name}' subsamples, so the log-density would be random. Use all the data.")
    if not _is_latent(message):
        return None
    law, shape = message["fn"], message["kwargs"]["sample_shape"]
    if isinstance(law, Delta):
        raise ValueError(f"The site '{name}' has a Delta distribution. Make it a numpyro.deterministic.")
    if law.support.is_discrete:
        return jnp.asarray(law.sample(jax.random.key(zlib.crc32(name.encode()) >> 1), shape), int) + offset.astype(int)
    try:
        transform = biject_to(law.support)
    except NotImplementedError:
        raise TypeError(
            f"NumPyro has no transform to {law.support}, the support of the site '{name}'. Use its handlers.reparam."
        ) from None
    start = transform(jnp.zeros(transform.inverse_shape(shape + tuple(law.shape()))) + offset)
    if _base(law.support) == constraints.real:
        with contextlib.suppress(NotImplementedError):
            start += jnp.nan_to_num(law.mean, posinf=0, neginf=0)
    return start


def _check_plates(messages: dict[str, Message]) -> None:
    """Enumeration would take an axis that is in no plate for its own, and give a wrong sum."""
    for name, message in messages.items():
        if message["type"] == "sample":
            law, shape = message["fn"], np.shape(message["value"])
            batch = np.broadcast_shapes(tuple(law.batch_shape), shape[: len(shape) - law.event_dim])
            plated = {plate.dim for plate in message["cond_indep_stack"]}
            in_scan = message.get("_control_flow_done", False)  # whose time is the first axis
            for dim in range(in_scan - len(batch), 0):
                if batch[dim] > 1 and dim not in plated:
                    raise ValueError(
                        f"The axis {dim} of the site '{name}' is in no plate, which summing out discrete sites needs. "
                        "Put it in a numpyro.plate, or use to_event."
                    )


def _depth(message: Message) -> int:
    return max((-plate.dim for plate in message.get("cond_indep_stack", ())), default=0)


def _dims(message: Message) -> tuple[str | None, ...]:
    """The plate of each axis. A deterministic site does not say how many axes are an event: the fewest that fit."""
    if not jax.tree_util.all_leaves([message["value"]]):
        return ()
    shape, plates = np.shape(message["value"]), message.get("cond_indep_stack", ())
    for events in [message["fn"].event_dim] if message["type"] == "sample" else range(len(shape)):
        batch = shape[: len(shape) - events]
        if all(len(batch) >= -plate.dim and batch[plate.dim] == plate.size for plate in plates):
            names = {len(batch) + plate.dim: plate.name for plate in plates}
            return tuple(map(names.get, range(len(shape)))) if names else ()
    return ()


def _validity(law: Any) -> list[jax.Array]:
    """Whether each traced parameter is valid, which NumPyro cannot check, in `law` and the laws that it is made of.

    A bad scale, or a number that is not real, needs no check, since it leaves the log-density NaN.
    """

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
