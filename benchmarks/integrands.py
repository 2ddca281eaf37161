"""Integrands with exact integrals, in families. Each takes a point and then its parameters, and works in NumPy too."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc

INF = np.inf


class Case(NamedTuple):
    f: Any  # f(x, xp, *parameters), with the coordinates of x on its last axis
    lower: np.ndarray
    upper: np.ndarray
    parameters: tuple
    exact: float


def oscillatory(x, xp, c, w):
    return xp.cos(2 * np.pi * w[0] + x @ c)


def product_peak(x, xp, c, w):
    return xp.prod(1 / (1 + (c * (x - w)) ** 2), -1)


def corner_peak(x, xp, c, w):
    return (1 + x @ c) ** -(len(c) + 1.0)


def gaussian(x, xp, c, w):
    return xp.exp(-xp.sum((c * (x - w)) ** 2, -1))


def continuous(x, xp, c, w):
    return xp.exp(-xp.abs(x - w) @ c)


def discontinuous(x, xp, c, w):
    return xp.all(x[..., :2] < w[:2], -1) * xp.exp(x @ c)


def _corner_integral(c, w):
    """(1 + c.x)^-(d + 1) is a gamma integral of exponentials, which a Gauss-Laguerre rule sums without cancellation."""
    t, weights = special.roots_genlaguerre(150, len(c))
    return weights @ np.prod(-np.expm1(-np.outer(t, c)) / np.outer(t, c), 1) / special.factorial(len(c))


def _step_integral(c, w):
    return np.prod(np.expm1(c * np.where(np.arange(len(c)) < 2, w, 1)) / c)


# Genz's (1984) six, each with its integral and the sum of c, which sets how hard it is.
GENZ = {
    oscillatory: (lambda c, w: np.real(np.exp(2j * np.pi * w[0]) * np.prod(np.expm1(1j * c) / (1j * c))), 15),
    product_peak: (lambda c, w: np.prod((np.arctan(c * (1 - w)) + np.arctan(c * w)) / c), 30),
    corner_peak: (_corner_integral, 6),
    gaussian: (lambda c, w: np.prod(np.pi**0.5 / (2 * c) * (special.erf(c * (1 - w)) + special.erf(c * w))), 30),
    continuous: (lambda c, w: np.prod((2 - np.exp(-c * w) - np.exp(-c * (1 - w))) / c), 30),
    discontinuous: (_step_integral, 8),
}


def _exactly(*arrays):
    """Parameters that float32 holds, so that every library integrates the same function."""
    return tuple(np.asarray(x, np.float32).astype(float) for x in arrays)


def genz(f):
    def case(rng, d):
        c, w = rng.uniform(0.1, 1, d), rng.uniform(0.05, 0.95, d)
        c, w = _exactly(c * GENZ[f][1] / c.sum(), w)
        return Case(f, np.zeros(d), np.ones(d), (c, w), GENZ[f][0](c, w))

    return case


def normals(x, xp, centres, sds):
    z = (x[..., None, :] - centres) / sds
    return xp.sum(xp.exp(-xp.sum(z**2, -1) / 2) / xp.prod(sds * (2 * np.pi) ** 0.5, -1), -1)


def _normals(lower, upper, centres, sds):
    centres, sds = _exactly(centres, sds)
    masses = special.ndtr((upper - centres) / sds) - special.ndtr((lower - centres) / sds)
    return Case(normals, lower, upper, (centres, sds), masses.prod(1).sum())


def _peak_between(lower, upper):
    def case(rng, d):
        """Of any width from 0.03 to 30, some widths from the origin."""
        sds = 10 ** rng.uniform(-1.5, 1.5) * rng.uniform(0.5, 2, (1, d))
        return _normals(np.full(d, lower), np.full(d, upper), rng.normal(0, 6 / d**0.5, (1, d)) * sds, sds)

    return case


def several_peaks(rng, d):
    return _normals(np.zeros(d), np.ones(d), rng.uniform(0.1, 0.9, (3, d)), rng.uniform(0.03, 0.08, (3, d)))


def pole(x, xp, a, w):
    return xp.prod(xp.abs(x - w) ** -a, -1)


def _poles(least, most):
    def case(rng, d):
        """On each axis at 0, at 1 or in between."""
        a, w = _exactly(rng.uniform(least, most, d), np.clip(rng.uniform(-1, 2, d), 0, 1))
        return Case(pole, np.zeros(d), np.ones(d), (a, w), np.prod((w ** (1 - a) + (1 - w) ** (1 - a)) / (1 - a)))

    return case


def power_tail(x, xp, a, scale):
    return xp.prod((1 + x / scale) ** -a, -1)


def _tails(least, most):
    def case(rng, d):
        a, scale = _exactly(rng.uniform(least, most, d), 10 ** rng.uniform(-2, 2, d))
        return Case(power_tail, np.zeros(d), np.full(d, INF), (a, scale), np.prod(scale / (a - 1)))

    return case


# Each family's maker of a case, and its dimensions. Under even points, the last two have no variance.
FAMILIES = {
    **{f"Genz {f.__name__.replace('_', ' ')}": (genz(f), (1, 2, 4, 6, 10)) for f in GENZ},
    "a peak on +-10^4": (_peak_between(-1e4, 1e4), (1, 2, 4)),
    "a peak on all space": (_peak_between(-INF, INF), (1, 2, 4)),
    "three peaks": (several_peaks, (1, 2, 4, 6)),
    "poles, powers -0.1 to -0.45": (_poles(0.1, 0.45), (1, 2, 4)),
    "tails, powers -1.6 to -4": (_tails(1.6, 4), (1, 2, 4)),
    "poles, powers -0.5 to -0.95": (_poles(0.5, 0.95), (1, 2)),
    "tails, powers -1.05 to -1.5": (_tails(1.05, 1.5), (1, 2)),
}


def integrate(key, case, num_points):
    """By `jaxmc.integrate` under `jit`, with one program for all the families, which saves minutes of compiling."""
    which = _ONE_ROW.index(case.f) if case.f in _ONE_ROW else len(_ONE_ROW) + (len(case.parameters[0]) > 1)
    rows = (np.broadcast_to(x, (3, len(case.lower))) for x in case.parameters)
    return _integrate(key, case.lower, case.upper, num_points, which, *rows)


_ONE_ROW = [*GENZ, pole, power_tail]


@functools.partial(jax.jit, static_argnums=3)
def _integrate(key, lower, upper, num_points, which, a, b):
    choices = [lambda x, f=f: f(x, jnp, a[0], b[0]) for f in _ONE_ROW]
    choices += [lambda x, n=n: normals(x, jnp, a[:n], b[:n]) for n in (1, 3)]
    return jaxmc.integrate(key, lambda x: jax.lax.switch(which, choices, x), lower, upper, num_points)
