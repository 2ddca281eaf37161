"""The names under which format version 1 stores each array. They are fixed, whatever the fields are called.

An array's name is its path, such as `.kernel.kernels[0].kernel.step_size`. Keys, indices and the fields of users'
classes and of distributions stand as they are. Other fields stand as they are listed here, and in this order. So if you
rename a class or a field, change its key here and never its value.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.traced import is_function
from jaxmc.kernels.base import Kernel


def _same(*fields: str) -> dict[str, str]:
    return {field: f".{field}" for field in fields}


_FIELDS: dict[str, dict[str, str]] = {
    # The stages
    "Pilots": _same("kernel", "state", "schedule"),
    "Schedule": _same("step", "window", "window_end", "search_end", "refinement", "quartiles", "heights", "discards")
    | _same("earlier", "origin"),
    "Weighed": _same("kernel", "state", "steps", "too_many"),
    "Discards": _same("count", "log_mass"),
    "BurnIn": {"segment": ".clock"} | _same("over", "capped", "stalled", "disagreements"),
    "Finding": _same("found", "value", "row"),
    "Segment": _same("stream", "origin", "step", "draws", "thin", "stride"),
    "Chains": _same("state", "counts", "monitor", "moments", "tally"),
    "Tally": _same("monitor", "bridges", "moments"),
    "Bridges": _same("shifts", "drawing", "counts", "sums"),
    "Info": _same("acceptance_probability", "accepted", "events", "parts", "evidence"),
    "Monitor": _same("centre", "scale", "counts", "means", "squares", "beyond"),
    "RunningMoments": _same("counts", "mean", "squares"),
    "Sum": _same("total", "lost"),
    # The kernels' states
    "Point": _same("coordinates", "logdensity", "gradient", "own"),
    "Rungs": _same("values", "rising", "heated", "parity", "excess"),
    # The kernels
    "Adaptive": _same("step_size", "metric", "tuner", "latents", "blocked", "periods"),
    "Hamiltonian": _same("target_acceptance"),
    "HMC": _same("trajectory_length") | {"substep_rate": ".caution"} | _same("centre"),
    "Ensemble": _same("stretch"),
    "Conditional": _same("law"),
    "MetropolisHastings": _same("law"),
    "NearConditional": _same("law"),
    "Metropolis": _same("mover"),
    "EllipticalSlice": _same("law", "centre"),
    "Law": _same("source", "density"),
    "Enumeration": _same("values"),
    "Wrapper": _same("kernel"),
    "Coordinatewise": _same("local", "cache"),
    "Cache": _same("build", "update"),
    "Jumping": _same("modes"),
    "JumpingHamiltonian": _same("scales"),
    "JumpingTempering": _same("unseen"),
    "Modes": _same("centres", "factors", "inverses", "log_masses", "count", "periods", "low_rank"),
    "Cycle": _same("kernels"),
    "Mixture": _same("weights"),
    "ParallelTempering": _same("betas", "reference"),
    "FixedTempering": _same("age"),
    "Reference": _same("prior", "loc", "scale"),
    "_Range": _same("lower", "upper"),
    # Tuning
    "Warmup": {"kernel": ""},
    "HMCWarmup": {"lengths": ".reach"} | _same("misfit"),
    "TrajectoryTuner": _same("direction", "variance", "share", "rough"),
    "Tuner": _same("searching", "scatter") | {"steps_since_fit": ".since", "local_scale": ".room"},
    "Scatter": _same("squares", "count", "recent"),
    "Latents": _same("centre", "sd", "half_width", "levels", "found"),
    "Usage": _same("depth", "data", "diagonal"),
    "Level": _same("members", "parents", "precision", "gradient", "floor"),
    "Metric": _same("factor", "low_rank"),
    "LowRank": _same("directions", "stretches"),
}
_EVENTS = {
    "_wall": "wall",
    "_rough": "rough",
    "_quartered": "finest",
    "_rough_when_quartered": "rough_at_finest",
    "_truncated": "cramped",
    "_skipped": "skipped",
    "_round_trip": "round_trip",
    "_never_hot": "never_hot",
}
# The ends of the names that files from 0.4.0 lack. Those arrays start from zero.
ADDED: tuple[str, ...] = ".blocked", "['_shortened']", "['_high']", "['_rough_when_high']", "['rough']"
ADDED += ".earlier", ".schedule.origin", ".stalled", ".disagreements"
ADDED += ".state.excess", ".bridges.shifts", ".bridges.drawing", ".bridges.counts", ".sums.total", ".sums.lost"
ADDED += tuple(
    f".tally.monitor.{x}" for x in ("centre", "scale", "counts", "means[0]", "means[1]", "squares", "beyond")
)
# The classes by whose names a run's identity describes its kernel and its constraints.
_CLASSES = {
    name: name
    for names in (
        ("RandomWalk", "MALA", "HMC", "NUTS", "Slice", "EllipticalSlice", "Ensemble", "Metropolis"),
        ("MetropolisHastings", "Conditional", "Enumeration", "Block", "Gibbs", "RandomScan", "Mixture"),
        ("Coordinatewise", "Chromatic", "ParallelTempering", "Bounded", "Simplex", "Ordered", "CorrCholesky"),
        ("JumpingHamiltonian", "JumpingTempering", "FixedTempering", "NearConditional"),
        ("Periodic", "PositiveDefinite", "Bijection"),
    )
    for name in names
} | {"AroundZero": "Bounded"}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("jaxmc.")


def class_name(node: Any) -> str:
    return _CLASSES[type(node).__name__] if is_ours(type(node)) else type(node).__name__


def map_named[T](fn: Callable[[str, Any], Any], node: T, name: str = "") -> T:
    """`node`, with `fn(name, leaf)` in place of each leaf, in the format's order. Traced functions are skipped."""
    if is_function(node):
        return node
    if jax.tree_util.all_leaves([node]):
        return fn(name, node)
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    children = [child for _, child in pairs]
    for i, suffix in _suffixes(node, [key for (key,), _ in pairs], name):
        children[i] = map_named(fn, children[i], name + suffix)
    return structure.unflatten(children)


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_named(leaves.setdefault, tree)
    return leaves


def _suffixes(node: Any, keys: list[Any], name: str) -> list[tuple[int, str]]:
    """Each child's place, and what it adds to the name."""
    if isinstance(node, dict) and name.endswith(".events"):
        # A user's "wall" gets the same stored name as our "_wall". Ours sorts first, so it is the one that is kept,
        # and nothing reads the count of the other.
        return [(i, f"[{_EVENTS.get(key.key, key.key)!r}]") for i, key in enumerate(keys)]
    listed: dict[str, str] = {}
    for kind in filter(is_ours, reversed(type(node).__mro__)):
        listed |= _FIELDS.get(kind.__name__, {})
    fields = [getattr(key, "name", None) for key in keys]
    others = [(i, str(key)) for i, key in enumerate(keys) if fields[i] not in listed]
    if others and is_ours(type(node)) and isinstance(node, Kernel):
        raise NotImplementedError(f"The checkpoint format has no name for {type(node).__name__}{others[0][1]}.")
    return [(fields.index(field), suffix) for field, suffix in listed.items()] + others
