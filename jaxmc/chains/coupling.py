"""A bound on the distance from the target at each step, and unbiased estimates, from pairs of chains that meet."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.averages import as_float_tree
from jaxmc.chains.starts import Starts, complaint
from jaxmc.core.compiled import compiled
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import check_positive, happened, warn, whole_number
from jaxmc.core.groups import Groups
from jaxmc.core.noise import Noise, seed
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.core.traced import Traced, as_args, trace
from jaxmc.core.tree import PyTree, all_per_chain, poison, pytree, where
from jaxmc.estimate import Estimate
from jaxmc.kernels.base import Kernel, Setting, check_kernel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NO_GRADIENT = "Coupled chains have no derivative. Differentiate the expectation(f) of jaxmc.sample."


@pytree
class Coupling:
    """What `couple` found. If any pair never met, the bound and the estimate are NaN, and `burn_in` is -1.

    Attributes:
        tv_bound: at each step from 0, an estimated upper bound on the total-variation distance from the target.
        burn_in: the first step at which the bound is within the tolerance.
        meeting_times: for each pair, the steps that it took to meet once both were moving, or -1.
        estimate: the mean of `f` under the target, with no bias from the start.

    >>> pairs = jaxmc.couple(key, lambda x: -x**2 / 2, 5.0, jaxmc.random_walk(2.0))
    >>> int(pairs.num_unmet), bool(pairs.tv_bound[pairs.burn_in] <= 0.01)
    (0, True)
    """

    tv_bound: jax.Array
    burn_in: jax.Array
    meeting_times: jax.Array
    num_unmet: jax.Array
    lag: jax.Array
    estimate: Estimate

    def plot(self) -> "Figure":
        """The bound against the step."""
        from jaxmc.interop.plots import plot_bound

        return plot_bound(self)


def couple(
    key: jax.Array,
    logdensity: Callable[..., Any] | None,
    init: Any,
    kernel: Kernel,
    *,
    f: Callable[[PyTree], PyTree] | None = None,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    num_pairs: int = 1024,
    lag: int | None = None,
    tolerance: float = 0.01,
    max_steps: int = 10_000,
) -> Coupling:
    """Bound the burn-in of `kernel`, as it is, from `init`: one position exactly, or a function of a key.

    One chain of each pair starts `lag` steps ahead, and they are coupled so as to meet, at a time tau. Then
    TV(step t) <= E[max(0, ceil((tau - lag - t) / lag))] (Biswas, Jacob and Vanetti 2019), and their differences
    remove the bias of an average of `f` (Jacob, O'Leary and Atchade 2020). A trial run chooses the lag by default.

    >>> pairs = jaxmc.couple(key, lambda x: -x**2 / 2, 20.0, jaxmc.random_walk(2.0))
    >>> bool(abs(pairs.estimate.value) < 4 * pairs.estimate.stderr)
    True
    """
    words, args = seed(key), as_args(args)
    count, max_steps = whole_number("num_pairs", num_pairs, 16), whole_number("max_steps", max_steps)
    check_positive("tolerance", tolerance)
    starts = Starts.of(init, check_kernel(kernel, "kernel"), disperse=False)
    if starts.count is not None:
        raise TypeError(
            "Both chains of a pair must start from one law: give init as one position, or a function of a key."
        )
    model = Model.of(logdensity, make_space(starts.example(), constraints), args)
    traced = trace(lambda x: as_float_tree(x if f is None else f(x)), model.space.layout.example())
    inputs = model, kernel.bind(Setting.of(model, args, count)), starts, traced
    given = np.int32(0 if lag is None else whole_number("lag", lag))
    result, values, usable, invalid = _couple(*stopped(inputs), words, given, tolerance, count, max_steps)
    if happened(~usable):
        raise ValueError(complaint(stopped(inputs[1]), stopped(model).target(), values, usable))
    if happened(invalid):
        raise ValueError("A conditional had no valid draw: its parameters were invalid or NaN.")
    if happened(result.num_unmet > 0):
        warn(
            f"{result.num_unmet} of {count} pairs did not meet in {max_steps} steps, so the bound and the estimate are "
            "unknown. Raise max_steps, or use a tuned kernel such as run.kernel. Separated modes never meet."
        )
    return refuse_gradient(result, influence(inputs), _NO_GRADIENT)


@compiled(static=(7, 8))
def _couple(
    model: Model,
    kernel: Kernel,
    starts: Starts,
    f: Traced,
    words: jax.Array,
    given: jax.Array,
    tolerance: Any,
    count: int,
    max_steps: int,
) -> Any:
    target, root = model.target(), Noise.of(words, count)

    def pairs(lag: jax.Array, turn: jax.Array) -> Any:
        """Meeting times, and the estimator that averages steps `lag` to 3 `lag`."""
        noise, first, last = root.at(turn), lag, 3 * lag
        (_, x, usable), (_, y, also) = (starts.place(noise[name], kernel, target) for name in "xy")

        def step(carry: Any) -> Any:
            t, x, y, times, sums, invalid = carry
            (x, moved), info = kernel.move(noise["move"].at(t), (target, target), (x, y))
            t += 1
            y = where(times >= 0, x, where(t > lag, moved, y))
            equal = jnp.stack([all_per_chain(a == b) for a, b in zip(*map(jax.tree.leaves, (x, y)), strict=True)]).all(
                0
            )
            times = jnp.where((times < 0) & equal & (t >= lag), t - lag, times)
            weight = jnp.where(t >= first + lag, (t - first) // lag + -jnp.maximum(lag, t - last) // lag + 1, 0)
            inside = (t >= first) & (t <= last)
            sums = jax.tree.map(
                lambda s, a, b: s + jnp.where(inside, a, 0) + jnp.where(weight > 0, weight * (a - b), 0),
                sums,
                *map(f.over_chains, (x, y)),
            )
            return t, x, y, times, sums, invalid | info.invalid().any()

        def going(c: Any) -> jax.Array:
            return ((c[0] < last) | ((c[3] < 0).any() & (c[0] < lag + max_steps))) & (usable & also).all() & ~c[5]

        zeros = jax.tree.map(lambda leaf: jnp.zeros((*leaf.shape, count), leaf.dtype), f.output)
        *_, times, sums, invalid = jax.lax.while_loop(
            going, step, (jnp.int32(0), x, y, jnp.full(count, -1, jnp.int32), zeros, jnp.array(False))
        )
        return (
            lag,
            times,
            jax.tree.map(lambda s: s / (last - first + 1), sums),
            where(usable, y, x),
            usable & also,
            invalid,
        )

    def rerun(turn: jax.Array, previous: Any) -> Any:
        """A short lag gives a loose bound, so the lag grows until nine meetings in ten take less."""
        times = jnp.where(previous[1] < 0, max_steps, previous[1])
        return pairs(
            jnp.where(given > 0, given, jnp.clip(2 * jnp.sort(times)[9 * count // 10], 2 * previous[0], max_steps)),
            turn,
        )

    def short(carry: Any) -> jax.Array:
        turn, (lag, times, *_) = carry
        covered = (jnp.mean(times > lag) < 0.1) | (times < 0).any() | (lag >= max_steps)
        return (turn == 0) | ((given == 0) & ((turn == 1) | ~covered) & (times >= 0).all())

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(pairs, given, given))
    begin = jnp.int32(0), (jnp.int32(4), *nothing[1:])
    _, (lag, times, sums, values, usable, invalid) = jax.lax.while_loop(short, lambda c: (c[0] + 1, rerun(*c)), begin)
    unmet = jnp.sum(times < 0)
    broken = (unmet > 0) | invalid
    bound = jax.lax.map(
        lambda t: jnp.mean(jnp.maximum(-((t - times) // lag), 0)), jnp.arange(max_steps + 1), batch_size=64
    )
    bound = poison(broken, jnp.minimum(bound, 1))
    groups = Groups(count, min(count, 64))
    value, parts = (
        jax.tree.map(lambda s: s.mean(-1), sums),
        jax.tree.map(lambda s: jnp.moveaxis(groups.mean(s), -1, 0), sums),
    )
    estimate = Estimate.of(*poison(broken, (value, parts)), ~broken)
    return (
        Coupling(bound, jnp.where(broken, -1, jnp.argmax(bound <= tolerance)), times, unmet, lag, estimate),
        values,
        usable,
        invalid,
    )
