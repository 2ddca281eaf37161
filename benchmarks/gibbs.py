"""Gibbs sampling beside plain JAX, NumPy, THRML and NumPyro."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks.measure import header, installed, key, row, timed, worst_ess
from benchmarks.walk import under_vmap
from examples import change_point, ising, mixture
from examples import pump_failures as pumps


def pump_failures(chains=4096, steps=200):
    shapes = pumps.ALPHA + pumps.failures, 0.01 + 10 * pumps.ALPHA

    def sweep(key, state):
        first, second = jax.random.split(key)
        rates = jax.random.gamma(first, shapes[0]) / (state[0][10] + pumps.hours)
        return (jnp.append(rates, jax.random.gamma(second, shapes[1]) / (1 + rates.sum())),)

    def in_numpy():
        rng, draws = np.random.default_rng(0), np.ones((steps + 1, chains, 11), np.float32)
        for old, new in itertools.pairwise(draws):
            new[:, :10] = rng.standard_gamma(shapes[0], (chains, 10)) / (old[:, 10:] + pumps.hours)
            new[:, 10] = rng.standard_gamma(shapes[1], chains) / (1 + new[:, :10].sum(1))

    init, plain = {"rates": jnp.ones(10), "beta": 1.0}, under_vmap(lambda x: (x,), sweep, steps, 1)
    sizes = {"num_chains": chains, "num_draws": steps, "num_warmup": 0}
    a = timed(lambda: jaxmc.sample(key(), pumps.logdensity, init, pumps.kernel, **sizes).draws)
    unit = 1e9 / chains / steps
    for name, b in (
        ("vmap of jax.random.gamma", timed(lambda: plain(key(), jnp.ones((chains, 11))))),
        ("NumPy", timed(in_numpy)),
    ):
        row("pump failures, ns a sweep", name, a[0] * unit, b[0] * unit, b[0] / a[0], a[1], b[1])


def lattice(side=32, chains=1024, sweeps=200):
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    grid = np.array([SpinNode() for _ in range(side**2)]).reshape(side, side)
    edges = [pair for axis in (0, 1) for pair in zip(grid.flat, np.roll(grid, 1, axis).flat, strict=True)]
    model = IsingEBM(list(grid.flat), edges, jnp.zeros(side**2), jnp.ones(len(edges)), jnp.array(ising.CRITICAL))
    blocks = [Block(list(grid[np.indices(grid.shape).sum(0) % 2 == color])) for color in (0, 1)]
    program, schedule = IsingSamplingProgram(model, blocks, []), SamplingSchedule(sweeps, 1, 1)
    theirs = jax.jit(
        jax.vmap(lambda key, state: sample_states(key, program, schedule, state, [], [Block(list(grid.flat))]))
    )
    start, sizes = (
        jnp.ones((side, side), jnp.int8),
        {"num_chains": chains, "num_draws": 1, "thin": sweeps, "num_warmup": 0},
    )
    a = timed(
        lambda: jaxmc.sample(key(), ising.logdensity, start, ising.kernel(side), args=(ising.CRITICAL,), **sizes).draws
    )
    b = timed(lambda: theirs(jax.random.split(key(), chains), [jnp.ones((chains, side**2 // 2), bool)] * 2))
    unit = 1e9 / chains / sweeps / side**2
    row("32 x 32 Ising, ns a site", "THRML", a[0] * unit, b[0] * unit, b[0] / a[0], a[1], b[1])


def latent_models():
    import numpyro
    import numpyro.distributions as nd
    from numpyro.infer import NUTS, DiscreteHMCGibbs, HMCGibbs

    from benchmarks.peers import numpyro_run

    y, counts = jnp.asarray(mixture.simulate(200)), jnp.asarray(change_point.counts)

    def mixture_model():
        weights = numpyro.sample("weights", nd.Dirichlet(jnp.ones(2)))
        means = numpyro.sample("means", nd.Normal(0, 10).expand([2]))
        numpyro.deterministic("watched", jnp.sort(means))
        with numpyro.plate("data", len(y)):
            numpyro.sample("y", nd.Normal(means[numpyro.sample("labels", nd.Categorical(weights))]), obs=y)

    def change_model():
        rates = numpyro.sample("rates", nd.Gamma(2.0, 1.0).expand([2]))
        change = numpyro.sample("change", nd.Categorical(logits=jnp.zeros(len(counts))))
        numpyro.deterministic("watched", jnp.append(rates, change))
        numpyro.sample("counts", nd.Poisson(jnp.where(jnp.arange(len(counts)) < change, *rates)), obs=counts)

    def labels(rng_key, gibbs_sites, hmc_sites):
        return {
            "labels": jax.random.bernoulli(rng_key, jax.nn.sigmoid(mixture.labels(hmc_sites, y).logits)).astype(int)
        }

    def change(rng_key, gibbs_sites, hmc_sites):
        logits = jax.vmap(lambda k: change_point.logdensity(hmc_sites | {"change": k}, counts))(jnp.arange(len(counts)))
        return {"change": jax.random.categorical(rng_key, logits)}

    sizes = {"num_chains": 256, "num_draws": 200}
    ours = {
        "mixture": lambda: mixture.sample(key(), y, **sizes).draws,
        "change point": lambda: (
            jaxmc.sample(
                key(), change_point.logdensity, change_point.init, change_point.kernel, args=(counts,), **sizes
            ).draws
        ),
    }
    for (name, run), model, exact, site in zip(
        ours.items(), (mixture_model, change_model), (labels, change), ("labels", "change"), strict=True
    ):
        a = timed(run)
        rate, peers = worst_ess(a[2]) / a[0], {}
        for label, kernel in (
            ("HMCGibbs", HMCGibbs(NUTS(model), exact, [site])),
            ("DiscreteHMCGibbs", DiscreteHMCGibbs(NUTS(model))),
        ):
            b = timed(numpyro_run(kernel, 2, 500, 5000 if label == "HMCGibbs" else 1000))
            peers[label] = worst_ess(b[2]["watched"]) / b[0], b[1]
        best = max(peers, key=peers.get)
        row(
            f"{name}, effective draws a second",
            f"NumPyro {best}",
            rate,
            peers[best][0],
            rate / peers[best][0],
            a[1],
            peers[best][1],
        )


def main(options):
    header("Work", "Peer", "jaxmc", "The peer", "Ratio", "Compile, s", "The peer's")
    pump_failures()
    if installed("thrml"):
        lattice()
    if installed("numpyro"):
        latent_models()
