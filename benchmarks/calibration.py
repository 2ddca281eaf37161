"""How often an integral that calls itself reliable is over 4 of its own standard errors off, beside vegas and SciPy."""

import numpy as np
from scipy import integrate, stats

from benchmarks import integrands
from benchmarks.measure import header, installed, key, row

KEYS, SIZES = 100, (10**4, 10**5, 10**6)


def on_cube(case):
    """For the peers, which need finite limits. Infinite ones are reached as by `method="sobol"`."""

    def f(u):
        if np.isfinite(case.upper).all():
            x, slopes = case.lower + (case.upper - case.lower) * u, case.upper - case.lower
        else:
            below = np.isinf(case.lower)
            x = np.where(below, (u - 1) / u, case.lower) + u / (1 - u)
            slopes = below / u**2 + 1 / (1 - u) ** 2
        return case.f(x, np, *case.parameters) * np.prod(slopes, -1)

    return f


def by_jaxmc(number, case, size):
    estimate = integrands.integrate(key(number), case, size)
    return float(estimate.value), float(estimate.stderr), bool(estimate.reliable)


def by_vegas(number, case, size):
    """A quarter of the points adapt it. It is taken to be reliable if its iterations agree, with Q over 0.05."""
    import vegas

    integrator = vegas.Integrator([[0, 1]] * len(case.lower), ran_array_generator=np.random.default_rng(number).random)
    f = vegas.lbatchintegrand(on_cube(case))
    try:
        integrator(f, nitn=10, neval=size // 40)
        result = integrator(f, nitn=5, neval=size * 3 // 20)
    except (ValueError, ZeroDivisionError):  # for an integrand that is NaN, or zero everywhere
        return np.nan, np.nan, False
    return result.mean, result.sdev, result.Q > 0.05


def by_scipy(number, case, size):
    """It makes no judgement, so all that are finite count as reliable."""
    f, d = on_cube(case), len(case.lower)
    options = {"n_estimates": 16, "n_points": 2 ** round(np.log2(size / 16)), "qrng": stats.qmc.Sobol(d, rng=number)}
    value, error = integrate.qmc_quad(lambda u: f(u.T), np.zeros(d), np.ones(d), **options)
    return value, error, np.isfinite(value)


def main(options):
    methods = {"jaxmc": by_jaxmc, "qmc_quad": by_scipy} | ({"vegas": by_vegas} if installed("vegas") else {})
    header("Family", *(f"{name}: reliable, wrong, relative stderr" for name in methods))
    for family, (make, dimensions) in integrands.FAMILIES.items():
        rng = np.random.default_rng(0)
        runs = [(make(rng, dimensions[i % len(dimensions)]), size) for size in SIZES for i in range(KEYS)]
        exact, cells = np.array([case.exact for case, _ in runs]), []
        for method in methods.values():
            value, error, reliable = np.array([method(i, *run) for i, run in enumerate(runs)], float).T
            wrong = (reliable > 0) & ~(np.abs(value - exact) <= 4 * error)
            cells.append(f"{reliable.sum():.0f}, {wrong.sum()}, {np.nanmedian(error / np.abs(exact)):.0e}")
        row(family, *cells)
