"""Estimates with error bars and a verdict on them, and the same for their derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import committed, is_traced
from jaxmc.core.derivatives import stopped
from jaxmc.core.devices import on_accelerator, to_device, to_host
from jaxmc.core.errors import happened, warn
from jaxmc.core.layout import leaf_name
from jaxmc.core.tree import PyTree, namespace, pytree, static
from jaxmc.reliability import read_tail


@dataclasses.dataclass(frozen=True)
class Advice:
    """What an estimator tells its user to do about each problem. `source` is a whole explanation."""

    heavy_tail: str
    few_hits: str
    source: str = ""
    not_finite: str = "Mend f: it must be finite wherever the target has mass."
    others: tuple[tuple[str, str], ...] = ()  # the whole explanations of problems of its own

    def on(self, problem: str) -> str:
        return dict(self.others).get(problem) or getattr(self, problem)


_FEW_TERMS = 2**18  # that cross to the host, and are judged there, sooner than JAX would have compiled
_FOUND = {
    "not_finite": "The {} is not finite.",
    "heavy_tail": "The {} rests on a few large terms, from a tail so heavy that it may have no variance or no mean.",
    "few_hits": "The {} rests on under ten hits.",
}


@pytree
class Terms:
    """What an estimator hands over to be judged. Each field is a pytree like the value, and is differentiable."""

    value: PyTree
    replicates: PyTree  # independent estimates, on a leading axis
    parts: PyTree  # finer and independent shares of the value, but for a constant, on leading axes (stratum, part)
    bias: PyTree = None  # the size of an error that all replicates share


@pytree
class Estimate:
    """A Monte Carlo estimate. `value` and `stderr` are pytrees of the same shape.

    `replicates` has one more leading axis, of independent estimates whose spread gives `stderr`. `value` and
    `replicates` are differentiable. `reliable` is false if the error bar cannot be trusted, and `problems` says why.

    >>> estimate = jaxmc.integrate(key, jnp.sin, 0.0, jnp.pi, 4096)
    >>> bool(abs(estimate.value - 2) < 4 * estimate.stderr), estimate.problems
    (True, {})
    """

    terms: Terms
    stderr: PyTree
    reliable: jax.Array
    flags: dict[str, jax.Array]  # for each leaf, under the name of each problem
    hitless: jax.Array  # for each leaf: whether its error bar allows for hits that no term shows
    advice: Advice = static()
    noun: str = static()

    @staticmethod
    def of(
        terms: Terms, sound: Any, advice: Advice, varying: tuple[bool, ...] = (), one_hit: Any = (), **flags: Any
    ) -> "Estimate":
        """Judge the `terms` of a source that may not be `sound`. `flags` are problems that the estimator saw itself.

        Args:
            varying: for each leaf, whether terms that are all equal are a sign that hits were missed.
            one_hit: for each leaf that counts something, the most that one independent draw adds to it, and else 0.
        """
        count = len(jax.tree.leaves(terms.value))
        inputs, varying = stopped((terms, sound, one_hit or [0.0] * count, flags)), varying or (False,) * count
        if is_traced(inputs) or (on_accelerator(terms) and sum(map(np.size, jax.tree.leaves(terms))) > _FEW_TERMS):
            verdict = _judge(*inputs, varying)
        else:
            devices = {device for leaf in committed(inputs) for device in leaf.devices()}
            with np.errstate(all="ignore"):
                verdict = to_device(_judge.fn(*to_host(inputs), varying), devices.pop() if len(devices) == 1 else None)
        return Estimate(terms=terms, advice=advice, noun="estimate", **verdict)

    @property
    def value(self) -> PyTree:
        return self.terms.value

    @property
    def replicates(self) -> PyTree:
        return self.terms.replicates

    @property
    def problems(self) -> dict[str, str]:
        """Why `reliable` is false: a sentence, with what to do, under the name of each check that failed."""
        if is_traced(self.flags):
            raise ValueError("problems needs a finished estimate, outside jit. Inside, read reliable.")
        names = [f" of '{leaf_name(path)}'" if path else "" for path, _ in jax.tree.flatten_with_path(self.value)[0]]
        first = {name: int(np.nonzero(flags)[-1][0]) for name, flags in self.flags.items() if np.any(flags)}
        return {
            name: f"{_FOUND.get(name, '').format(self.noun + names[leaf])} {self.advice.on(name)}".strip()
            for name, leaf in first.items()
        }

    def __repr__(self) -> str:
        if is_traced(self) or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"Estimate(value={self.value}, stderr={self.stderr})"

        def show(tree: PyTree, digits: int) -> str:
            text = jax.tree.map(
                lambda x: np.array2string(np.asarray(x), formatter={"float": f"{{:.{digits}g}}".format}), tree
            )
            return str(text).replace("'", "")

        doubt = "" if np.all(self.reliable) else f", reliable=False, problems={list(self.problems)}"
        return f"Estimate(value={show(self.value, 7)}, stderr={show(self.stderr, 2)}{doubt})"


def reported(estimate: Estimate, *known: str) -> Estimate:
    """`estimate`, after a warning of its problems, but for those that the user has been warned of."""
    if any(happened(flag) for name, flag in estimate.flags.items() if name not in known):
        new = (text for name, text in estimate.problems.items() if name not in known)
        warn(f"This {estimate.noun} is unreliable. {' '.join(new)}")
    return estimate


@compiled(quick=True, static=(4,))
def _judge(terms: Terms, sound: Any, one_hit: Any, flags: dict[str, Any], varying: tuple[bool, ...]) -> Any:
    """The fields of an `Estimate`, from `stderr` to `hitless`."""
    xp = namespace(terms)
    (values, structure), replicates = jax.tree.flatten(terms.value), jax.tree.leaves(terms.replicates)
    rows = [x.reshape(*x.shape[:2], value.size) for x, value in zip(jax.tree.leaves(terms.parts), values, strict=True)]
    tail = read_tail(xp.moveaxis(xp.concatenate(rows, -1), -1, 0)) if rows else None
    ends, biases = np.cumsum([value.size for value in values]), jax.tree.leaves(terms.bias)
    stderr, verdicts = [], []
    for i, (value, varies) in enumerate(zip(values, varying, strict=True)):
        largest, few, heavy = (x[ends[i] - value.size : ends[i]].reshape(value.shape) for x in tail or ())
        error, rounding = standard_error(replicates[i]), xp.finfo(value.dtype).eps * xp.abs(value)
        floor = xp.maximum(rounding, xp.abs(biases[i])) if biases else 0
        matters, flat, finite = largest > rounding + floor, largest == 0, xp.isfinite(value).all()
        # A count's error bar can allow for hits that were not seen. Any other entry that never varied is taken to be
        # no larger than its neighbours.
        counts = xp.asarray(one_hit[i]) > 0
        floor = floor + xp.where(
            counts, xp.where(flat, one_hit[i], 2 * largest * few), varies * flat * error.max(initial=0)
        )
        few = (xp.any(few & matters) | (varies and value.size > 0) & flat.all()) & ~counts
        stderr.append(xp.hypot(error, floor).astype(error.dtype))
        verdicts.append([~finite & sound, xp.any(heavy & matters) & finite, few & finite, counts & flat.any()])
    *columns, hitless = xp.asarray(verdicts, bool).reshape(-1, 4).T
    found, clear = dict(zip(_FOUND, columns, strict=True)), xp.zeros_like(hitless)
    for name, flag in [("source", xp.logical_not(sound)), *flags.items()]:
        found[name] = found.get(name, clear) | flag
    reliable = sound & ~xp.stack(list(found.values())).any()
    return {"stderr": structure.unflatten(stderr), "reliable": reliable, "flags": found, "hitless": hitless}


def standard_error(replicates: Any) -> Any:
    """Of the mean of independent estimates, on the leading axis of a NumPy or JAX array. All error bars come here."""
    xp = namespace(replicates)
    deviations = replicates - replicates[0]  # so that equal ones have no spread
    deviations = xp.abs(deviations - deviations.mean(0))
    unit = deviations.max(0)  # so that squares neither overflow nor vanish
    scaled = deviations / xp.where(unit > 0, unit, 1)
    return unit * xp.sqrt(xp.mean(scaled**2, 0) / (len(replicates) - 1))


def gradient(fn: Callable[..., Estimate], argnums: int = 0) -> Callable[..., Estimate]:
    """Like `jax.jacobian`, for a function that returns an `Estimate`: the derivative has its own error bar and verdict.

    Apply it twice for second derivatives.

    >>> area = lambda a: jaxmc.integrate(key, lambda x: jnp.exp(a * x), 0.0, 1.0, 4096)
    >>> slope = jaxmc.gradient(area)(0.0)
    >>> bool(abs(slope.value - 0.5) < 4 * slope.stderr)
    True
    """

    @functools.wraps(fn)
    def derivative(*args: Any, **kwargs: Any) -> Estimate:
        inputs = jax.tree.leaves(args[argnums])
        forward = sum(map(np.size, inputs)) <= 64  # there are about as many replicates

        def terms(*args: Any) -> Any:
            estimate = fn(*args, **kwargs)
            if not isinstance(estimate, Estimate):
                raise TypeError("gradient needs a function that returns an Estimate: leave off `.value`.")
            own = estimate.terms
            if not forward:  # each part would cost a pass
                own = dataclasses.replace(own, parts=None)
            return own, dataclasses.replace(estimate, terms=None, stderr=None)  # type: ignore[arg-type]

        slopes, old = (jax.jacfwd if forward else jax.jacrev)(terms, argnums, has_aux=True)(*args)
        with standard_numerics():
            if not forward:
                slopes = dataclasses.replace(slopes, parts=jax.tree.map(lambda x: x[None] / len(x), slopes.replicates))
            flags = old.flags | {"few_hits": old.flags["few_hits"] | old.hitless}
            flags = {name: flag.repeat(len(inputs)) for name, flag in flags.items()}
            new = dataclasses.replace(Estimate.of(slopes, True, old.advice, **flags), noun="derivative")
            return reported(new, *(name for name, flag in old.flags.items() if happened(flag)))

    return derivative
