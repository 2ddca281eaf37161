"""A bound on the distance from the target at each step, and unbiased estimates, from pairs of chains that meet."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc.algorithms.pairs import Pairs, run_pairs
from jaxmc.averages import is_count, trace_averaged, values_seen
from jaxmc.core.derivatives import influence, refuse_gradient, stopped
from jaxmc.core.errors import check_positive, happened, warn, whole_number
from jaxmc.core.groups import Groups
from jaxmc.core.positions import make_space
from jaxmc.core.precision import check_precision
from jaxmc.core.target import Model
from jaxmc.core.traced import as_args
from jaxmc.core.tree import PyTree, chains_first, nan_where, pytree
from jaxmc.estimate import Advice, Estimate, Terms, reported
from jaxmc.kernels.base import Kernel, Setting, check_kernel
from jaxmc.kernels.faults import audit
from jaxmc.mcmc.init import Starts, complaint
from jaxmc.random.noise import seed
from jaxmc.reliability import as_parts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NO_GRADIENT = "Coupled chains have no derivative. Differentiate the expectation(f) of jaxmc.sample."
_ADVICE = Advice(
    heavy_tail="Raise lag, so that fewer pairs need a correction, or average something bounded.",
    few_hits="Raise num_pairs or lag.",
    source="Some pairs never met, or the kernel was faulty.",
)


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


@standard_numerics()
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
    given, key_bits, args = args, seed(key), as_args(args)
    count, max_steps = whole_number("num_pairs", num_pairs, 16), whole_number("max_steps", max_steps)
    check_positive("tolerance", tolerance)
    starts = Starts.of(init, check_kernel(kernel, "kernel"), disperse=False)
    if starts.count is not None:
        raise TypeError(
            "Both chains of a pair must start from one law: give init as one position, or a function of a key."
        )
    model = Model.of(logdensity, make_space(starts.example(), constraints), args)
    traced, dtypes = trace_averaged(f, model.space.layout.example())
    inputs = model, kernel.bind(Setting.of(model, args, count)), starts, traced
    model, kernel, starts, traced = stopped(inputs)
    pairs = run_pairs(
        model,
        kernel,
        starts,
        traced,
        key_bits,
        np.int32(0 if lag is None else whole_number("lag", lag)),
        np.int32(max_steps),
        count,
    )
    if happened(~pairs.usable):
        raise ValueError(complaint(kernel, model.target(), pairs.behind, pairs.usable))
    if happened(pairs.invalid):
        raise ValueError("A conditional had no valid draw: its parameters were invalid or NaN.")
    wrong = audit(model, kernel, chains_first(pairs.ahead), key_bits, settled=True)
    if model.density is not None:
        wrong |= check_precision(model.density, logdensity, given, lambda: (chains_first(pairs.ahead),), "logdensity")
    result = _conclude(pairs, wrong, tolerance, max_steps, dtypes, () if f is None else traced.varying)
    if happened(result.num_unmet > 0):
        warn(
            f"{result.num_unmet} of {count} pairs did not meet in {max_steps} steps, so the bound and the estimate are "
            "unknown. Raise max_steps, or use a tuned kernel such as run.kernel. Separated modes never meet."
        )
    reported(result.estimate, "source")
    return refuse_gradient(result, influence(inputs), _NO_GRADIENT)


@compiled(quick=True, static=(3, 4, 5))
def _conclude(
    pairs: Pairs, wrong: jax.Array, tolerance: Any, max_steps: int, dtypes: tuple[Any, ...], varying: tuple[bool, ...]
) -> Coupling:
    times = jnp.where(pairs.times > max_steps, -1, pairs.times)
    broken = jnp.any(times < 0) | pairs.invalid | wrong

    def bound_at(step: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.mean(jnp.maximum(-((step - times) // pairs.lag), 0)), 1)

    bound = nan_where(broken, jax.lax.map(bound_at, jnp.arange(max_steps + 1), batch_size=64))
    groups = Groups(len(times), min(len(times), 64))
    value = jax.tree.map(lambda x: x.mean(-1), pairs.estimates)
    replicates = chains_first(jax.tree.map(groups.mean, pairs.estimates))
    parts = jax.tree.map(lambda x: as_parts(x[..., None, :], jnp.ones((1, len(times)), x.dtype)), pairs.estimates)
    leaves = zip(dtypes, jax.tree.leaves(pairs.estimates), strict=True)
    one_hit = [is_count(dtype, not varying, *values_seen(x)) / len(times) for dtype, x in leaves]
    estimate = Estimate.of(nan_where(broken, Terms(value, replicates, parts)), ~broken, _ADVICE, varying, one_hit)
    burn_in = jnp.where(broken, -1, jnp.argmax(bound <= tolerance))
    return Coupling(bound, burn_in, times, jnp.sum(times < 0), pairs.lag, estimate)
