"""R-hat, effective sample size and Monte Carlo standard error, after Vehtari et al. (2021).

A diagnostic that cannot be computed is NaN: for draws that are constant or not finite, or fewer than 4 to a chain.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.thread_pool import parallel_map
from jaxmc._backend.tracers import is_traced
from jaxmc.core.devices import accelerator_memory, on_accelerator, to_host
from jaxmc.core.errors import whole_number
from jaxmc.core.tiles import Room
from jaxmc.core.tree import PyTree, namespace
from jaxmc.diagnostics import scale_reduction
from jaxmc.diagnostics.ranks import Array, normal_scores

_WORKSPACE = 100  # bytes for each draw of a series, in sorts and spectra: see tests/gpu/check_memory.py


def rhat(draws: PyTree) -> PyTree:
    """Rank-normalised split R-hat: the larger of that of the draws and that of their distances from the median.

    >>> bool(jaxmc.diagnostics.rhat(jax.random.normal(key, (4, 1000))) < 1.01)
    True
    """
    return _diagnose(Series.rhat, draws)


def nested_rhat(draws: PyTree, groups: Any) -> PyTree:
    """Nested R-hat (Margossian et al. 2024), for groups of chains that share a start. One draw to a chain will do.

    `groups` is each chain's group, such as `run.groups`, or a number of equal groups of consecutive chains.
    It is computed on ranks, as `rhat` is. With M chains to a group, converged chains give at most sqrt(1 + 1/M).

    >>> bool(jaxmc.diagnostics.nested_rhat(jax.random.normal(key, (1024, 1)), 16) < 1.03)
    True
    """
    chains = np.shape(jax.tree.leaves(draws)[0])[0]
    if np.ndim(groups) == 0:
        if chains % whole_number("groups", groups, 2):
            raise ValueError(f"{chains} chains do not make {groups} equal groups: give each chain's group instead.")
        groups = np.arange(chains) // (chains // groups)
    if np.shape(groups) != (chains,):
        raise ValueError(f"groups must have an entry for each of the {chains} chains, not shape {np.shape(groups)}.")
    return _diagnose(_NestedRhat(tuple(np.asarray(groups).tolist())), draws)


def ess_bulk(draws: PyTree) -> PyTree:
    """The effective sample size of the rank-normalised draws.

    >>> bool(jaxmc.diagnostics.ess_bulk(jax.random.normal(key, (4, 1000))) > 3000)
    True
    """
    return _diagnose(Series.ess_bulk, draws)


def ess_tail(draws: PyTree) -> PyTree:
    """The smaller of the effective sample sizes for the 5% and 95% quantiles.

    >>> bool(jaxmc.diagnostics.ess_tail(jax.random.normal(key, (4, 1000))) > 3000)
    True
    """
    return _diagnose(Series.ess_tail, draws)


def mcse(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the mean, from the draws' autocorrelation.

    >>> round(float(jaxmc.diagnostics.mcse(jax.random.normal(key, (4, 2500)))), 2)
    0.01
    """
    return _diagnose(Series.mcse, draws)


class Series:
    """One quantity's `(chain, draw)` array, with the ranks that its diagnostics share."""

    def __init__(self, x: Array) -> None:
        self.x, self.xp = x, namespace(x)

    @functools.cached_property
    def quantiles(self) -> Array:
        """At 5%, 50% and 95%."""
        return self.xp.quantile(self.x, self.xp.array([0.05, 0.5, 0.95])).astype(self.x.dtype)

    @functools.cached_property
    def scores(self) -> Array:
        return normal_scores(self.x)

    @functools.cached_property
    def folded_scores(self) -> Array:
        return normal_scores(self.xp.abs(self.x - self.quantiles[1]))

    def rhat(self) -> Array:
        return self._defined(lambda: self.xp.fmax(_split_rhat(self.scores), _split_rhat(self.folded_scores)))

    def nested_rhat(self, groups: np.ndarray) -> Array:
        return self._defined(lambda: self.xp.fmax(_nested(self.scores, groups), _nested(self.folded_scores, groups)), 1)

    def ess_bulk(self) -> Array:
        return self._defined(lambda: _ess(self.scores))

    def ess_tail(self) -> Array:
        return self._defined(lambda: self.xp.fmin(*(_ess((self.x <= q).astype(q.dtype)) for q in self.quantiles[::2])))

    def mcse(self) -> Array:
        offset = self.x - self.x[0, 0]
        unit = self.xp.abs(offset).max()
        return self._defined(lambda: unit * (offset / unit).std(ddof=1) / self.xp.sqrt(_ess(offset / unit)))

    def _defined(self, compute: Callable[[], Array], least: int = 4) -> Array:
        if self.x.shape[1] < least:
            return self.xp.asarray(math.nan)
        return self.xp.where(self.xp.isfinite(self.x).all() & (self.x.max() > self.x.min()), compute(), math.nan)


@dataclasses.dataclass(frozen=True)
class _NestedRhat:
    """A statistic that equals another for the same groups, and so is compiled once."""

    groups: tuple[Any, ...]

    def __call__(self, series: Series) -> Array:
        return series.nested_rhat(np.array(self.groups))


def each_series(statistic: Callable[..., Array], draws: Array, entries: Any = None, *settings: np.ndarray) -> Array:
    """`statistic(series, *its settings)` of the `entries`, or all, of a `(chain, draw, entry)` array.

    An accelerator works it out, unless it has no room for even one series. On a CPU, NumPy sorts faster than XLA.
    """
    entries, size = np.arange(draws.shape[-1]) if entries is None else entries, math.prod(draws.shape[:2])
    on_device = is_traced(draws) or on_accelerator(draws)
    if on_device:
        room = Room.of(draws)
        batch = 1 if room.is_cpu else max(room.enough // size, 1)
        if is_traced(draws):
            return _in_batches(statistic, batch, draws, (entries, *settings))
        if size < 2**31 and _WORKSPACE * size + 2 * draws.nbytes < (accelerator_memory(draws) or math.inf):
            with jax.enable_x64(True):  # as in NumPy, for large integers and for long sums
                return to_host(_in_batches(statistic, batch, draws, (entries, *settings)))
    source = draws if on_device else to_host(draws)

    def one(k: int) -> Array:
        x = np.ascontiguousarray(to_host(source[..., entries[k]]), np.promote_types(draws.dtype, np.float32))
        with np.errstate(all="ignore"):
            return statistic(Series(x), *(setting[k] for setting in settings))

    return np.array(parallel_map(one, range(len(entries)), None if size > 2**14 and not on_device else 1))


@compiled(static=(0, 1))
def _in_batches(statistic: Callable[..., Array], batch: int, draws: jax.Array, columns: tuple[Any, ...]) -> jax.Array:
    """`columns` holds the entries, and their settings. The last batch is filled up, so that all share one program."""
    count, dtype = len(columns[0]), jax.dtypes.canonicalize_dtype(np.promote_types(draws.dtype, np.float32))
    batches = -(-count // batch)
    batch = -(-count // batches)

    def one(entry: jax.Array, *settings: jax.Array) -> jax.Array:
        return statistic(Series(draws[..., entry].astype(dtype)), *settings)

    padded = [jnp.pad(x, (0, batches * batch - count), "edge") for x in columns]
    return jax.lax.map(lambda x: one(*x), padded, batch_size=batch if batch > 1 else None)[:count]


@standard_numerics()
def _diagnose(statistic: Callable[[Series], Array], draws: PyTree) -> PyTree:
    def leaf(x: Array) -> jax.Array:
        if np.ndim(x) < 2 or np.size(x) == 0:
            raise ValueError(f"Draws must be arrays shaped (chain, draw, ...), not {np.shape(x)}.")
        return jnp.asarray(each_series(statistic, x.reshape(*x.shape[:2], -1)).reshape(x.shape[2:]))

    return jax.tree.map(leaf, draws)


def _halves(x: Array) -> Array:
    half = x.shape[1] // 2
    return namespace(x).concatenate([x[:, :half], x[:, -half:]])


def _split_rhat(x: Array) -> Array:
    x = _halves(x)
    return scale_reduction.split_rhat(x.mean(1).var(ddof=1), x.var(1, ddof=1).mean(), x.shape[1])


def _nested(x: Array, groups: np.ndarray) -> Array:
    return scale_reduction.nested_rhat(x.mean(1), x.var(1, ddof=min(x.shape[1] - 1, 1)), groups)


def _ess(x: Array) -> Array:
    """From the autocorrelations of the split chains, cut off by Geyer's initial monotone sequence."""
    xp, x = namespace(x), _halves(x)
    n, means = x.shape[1], x.mean(1)
    spectrum = xp.fft.rfft(x - means[:, None], 1 << (2 * n - 1).bit_length())
    covariance = xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(0))[:n] / n
    lag = xp.arange(n)
    rho = xp.where(lag == 0, 1, 1 - (covariance[0] * n / (n - 1) - covariance) / (covariance[0] + means.var(ddof=1)))
    count = max((n - 1) // 2, 1)
    pairs = rho[0 : 2 * count : 2] + rho[1 : 2 * count : 2]
    used = xp.cumprod(pairs[:-1] > 0).sum()
    monotone = np.minimum.accumulate(pairs) if xp is np else jax.lax.cummin(pairs)
    time = 2 * xp.where(lag[:count] < used, monotone, 0).sum() - 1 + xp.maximum(rho[2 * used], 0)
    # Chains too short for even one pair have only the variance between them to go by.
    time = time if count > 1 else xp.maximum(2 * pairs[0] - 1, 1)
    return xp.where(covariance[0] > 0, x.size / xp.maximum(time, 1 / math.log10(x.size)), math.nan)
