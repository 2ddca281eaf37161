"""A second map around an integrand's highest peak, for the mass that lines along its axes do not show.

It is a wider peak under the first if there is one, or else the first with its axes sheared to suit its correlations, or
else just a much wider map, which reaches into the corners.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.tree import matmul, where
from jaxmc.independent.integrand import Integrand
from jaxmc.independent.peaks import Peaks, height

_FACTORS = 2.0 ** np.arange(2, 22)  # by which a wider peak may be wider
_LEAST_MASS = -7.0  # its log, over that of the narrow one
_LEAST_GAIN = 0.02  # in log-volume, for which a shear is worth its cost: that of one correlation of 0.2
MOST_SHEARED = 64  # dimensions, since the curvature takes their square in evaluations


class SecondMap(NamedTuple):
    centre: jax.Array
    widths: jax.Array
    fitted: jax.Array  # or else it is the peak's own centre and widths
    sheared: jax.Array
    shear: jax.Array  # a triangular matrix with a unit diagonal, and its inverse


def second_map_cost(dimension: int) -> int:
    """In evaluations."""
    return len(_FACTORS) + dimension * (dimension + 1) + 1


def find_second_map(integrand: Integrand, peaks: Peaks) -> SecondMap:
    top, (first, last) = peaks.heights.argmax(), integrand.reach
    centre, widths, summit = peaks.centres[:, top, None], peaks.widths[:, top, None], peaks.heights[top]
    steps, size = jnp.where(last - centre < centre - first, -widths, widths), len(centre)
    factors, unit = _FACTORS.astype(centre.dtype), np.eye(size, dtype=centre.dtype)
    reaches, pairs = 0.7 * factors, (unit[:, :, None] + unit[:, None]).reshape(size, -1)
    # A wider peak is sought along a diagonal, and is centred there, so that its own axes miss the narrow one.
    x = jnp.clip(centre + steps * np.concatenate([unit, pairs, np.tile(reaches, (size, 1))], 1), first, last)
    once, twice, far = jnp.split(height(integrand, peaks.log_units, x) - summit, [size, size * (size + 1)])
    # The quadratic through these differences, in units of the steps
    precision = once + once[:, None] - twice.reshape(size, size)
    slope = once + jnp.diag(precision) / 2
    expected = reaches * slope.sum() - reaches**2 * precision.sum() / 2

    wider = jnp.minimum(widths * factors, last - first)
    masses = jnp.where(far > expected + 2, far + jnp.log(wider / widths).sum(0), -jnp.inf)
    best, is_wider = masses.argmax(), masses.max() > _LEAST_MASS - 0.6 * size  # a peak is that far down at its width

    covariance = jnp.linalg.inv(precision)
    factor = jnp.linalg.cholesky(covariance) * steps
    middle = centre + steps * matmul(covariance, slope)[:, None]
    room = jnp.minimum(middle - first, last - middle) / jnp.linalg.norm(factor, axis=1, keepdims=True)
    gain = jnp.log(jnp.abs(jnp.diag(factor)) * jnp.sqrt(jnp.diag(precision)) / widths[:, 0]).sum()
    sheared = ~is_wider & (room.min() > 1) & (gain > _LEAST_GAIN)
    sheared &= height(integrand, peaks.log_units, jnp.clip(middle, first, last))[0] > summit - 1
    shear = jnp.where(sheared, factor / jnp.diag(factor), unit)

    fit = where(sheared, (middle[:, 0], 2**0.5 * jnp.abs(jnp.diag(factor))), (centre[:, 0], widths[:, 0]))
    chosen, spread = where(is_wider, (x[:, size * (size + 1) + best], wider[:, best]), fit)
    inverse = jax.scipy.linalg.solve_triangular(shear, unit, lower=True)
    return SecondMap(chosen, spread, is_wider | sheared, sheared, jnp.stack([shear, inverse]))
