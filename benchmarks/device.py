"""Correctness and speed on whatever backend is present, from 10^3 to 10^6 chains, in a few minutes."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import peers, posteriors, walk
from benchmarks.default import ours, rate
from benchmarks.measure import header, installed, key, raced, row
from examples import pump_failures as pumps
from jaxmc import distributions as dist


def check(name, estimate, truth):
    errors = np.abs(estimate.value - truth) / estimate.stderr
    row(name, float(np.max(errors)), "pass" if np.max(errors) < 5 and estimate.reliable else "FAIL")
    return bool(np.max(errors) < 5 and estimate.reliable)


def correctness():
    header("Check", "Worst error, in stderr", "Verdict")
    x = np.random.default_rng(0).normal(100, 15, (400, 3)).astype(np.float32)  # ten bits of precision would not do

    def regression(beta):
        return -0.5 * jnp.sum((x @ (beta - 1)) ** 2)

    def third_moment(mu):
        return jaxmc.sample(key(), lambda z: -((z - mu) ** 2) / 2, 0.0, jaxmc.random_walk()).expectation(lambda z: z**3)

    gibbs = jaxmc.sample(key(), pumps.logdensity, pumps.init, pumps.kernel)
    evidence = jaxmc.smc(key(), lambda z: dist.Normal(z, 1.0).log_prob(2.0), dist.Normal()).log_normalizer
    return all(
        [
            check("hmc, a regression", jaxmc.sample(key(), regression, jnp.zeros(3)).expectation(regression), -1.5),
            check("Gibbs, pump failures", gibbs.expectation(lambda p: p["beta"]), pumps.exact()[0]),
            check("random_walk, a gradient", jaxmc.gradient(third_moment)(1.0), 6),
            check("smc, an evidence", evidence, -1 - np.log(4 * np.pi) / 2),
            check(
                "integrate",
                jaxmc.integrate(key(), lambda z: jnp.exp(-z @ z), jnp.zeros(4), jnp.inf, 10**6),
                np.pi**2 / 16,
            ),
        ]
    )


def plain_step(key, state):
    first, second = jax.random.split(key)
    y = state[0] + 0.75 * jax.random.normal(first, state[0].shape)
    height = walk.normal(y)
    accepted = jnp.log(jax.random.uniform(second)) < height - state[1]
    return jnp.where(accepted, y, state[0]), jnp.where(accepted, height, state[1])


def main(options):
    on_cpu = jax.default_backend() == "cpu"
    header("Random walk, d = 10: chains", "jaxmc, ns a step", "A plain vmap loop", "Ratio")
    for chains in (10**3, 10**4, 10**5, 10**6):
        steps, starts = min(2000, 4 * 10**7 // chains) if on_cpu else 2000, jnp.zeros((chains, 10))
        plain = walk.under_vmap(lambda x: (x, walk.normal(x)), plain_step, steps, steps // 10)
        calls = lambda: walk.ours(key(), starts, walk.normal, 0.75, steps, steps // 10), lambda: plain(key(), starts)
        a, b = (outcome[0] for outcome in raced(*calls, repeats=2))
        row(chains, a * 1e9 / chains / steps, b * 1e9 / chains / steps, b / a)
    passed = correctness()

    schools, has_numpyro = posteriors.eight_schools(), installed("numpyro")
    flat = peers.Flat(schools)
    header("Eight schools: chains", "jaxmc, effective draws a second", "NumPyro NUTS, vectorised", "Ratio")
    for chains in (10**3,) if on_cpu else (10**3, 10**4):
        a = rate("jaxmc", schools, lambda: ours(schools, num_chains=chains).draws)[0]
        b = (
            rate(
                "NumPyro", schools, peers.numpyro_nuts(flat, chains, 100, "diagonal", 200, "vectorized"), flat.positions
            )[0]
            if has_numpyro
            else np.nan
        )
        row(chains, a, b, a / b)
    if not passed:
        raise SystemExit("A correctness check failed.")
