"""NUTS, ensembles and SMC beside their peers."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import peers, posteriors
from benchmarks.default import ours, rate
from benchmarks.measure import header, installed, key, row, timed
from jaxmc import distributions as dist


def nuts(name, posterior, chains=4, draws=5000):
    flat, setups = peers.Flat(posterior), {}
    a = rate("jaxmc", posterior, lambda: ours(posterior, jaxmc.nuts(), num_chains=chains, num_draws=draws).draws)[0]
    for metric in ("diagonal", "dense"):
        if installed("blackjax"):
            setups[f"BlackJAX, {metric}"] = peers.blackjax_nuts(flat, chains, draws, metric)
        if installed("numpyro"):
            setups[f"NumPyro, {metric}"] = peers.numpyro_nuts(flat, chains, draws, metric)
    for label, run in setups.items():
        b = rate(label, posterior, run, flat.positions)[0]
        row(f"nuts, {name}, {chains} chains", label, a, b, a / b)


def ensembles(name, posterior, walkers=256, warmup=500, draws=2000):
    """The peers start from converged draws, since from ours they often get lost."""
    flat, setups = peers.Flat(posterior), {}
    starts = jax.vmap(flat.unconstrain)(ours(posterior, num_chains=walkers).last_position)
    a = rate("jaxmc", posterior, lambda: ours(posterior, jaxmc.ensemble(), num_chains=walkers, num_draws=draws).draws)[
        0
    ]
    if installed("emcee"):
        import emcee

        batch = jax.jit(jax.vmap(lambda x: jnp.nan_to_num(flat.logdensity(x), nan=-jnp.inf, neginf=-jnp.inf)))

        def run_emcee(moves):
            np.random.seed(0)
            sampler = emcee.EnsembleSampler(
                walkers, len(flat.centre), lambda x: np.asarray(batch(x)), moves=moves, vectorize=True
            )
            sampler.run_mcmc(np.asarray(starts, float), warmup + draws)
            return sampler.get_chain(discard=warmup).swapaxes(0, 1)

        mixed = [(emcee.moves.DEMove(), 0.9), (emcee.moves.StretchMove(), 0.1)]
        setups = {"emcee, stretch": lambda: run_emcee(None), "emcee, our mix of moves": lambda: run_emcee(mixed)}
    if installed("numpyro"):
        from numpyro.infer import AIES

        kernel = AIES(potential_fn=lambda x: -flat.logdensity(x))
        setups["NumPyro AIES"] = peers.numpyro_run(kernel, walkers, warmup, draws, starts, "vectorized")
    for label, run in setups.items():
        b = rate(label, posterior, run, flat.positions)[0]
        row(f"ensemble, {name}", label, a, b, a / b)


def evidence(size=10, particles=4096, keys=16):
    """1 / (mean squared error of the log-evidence x seconds), for a conjugate regression."""
    import blackjax
    from scipy.stats import multivariate_normal

    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, size))
    y, prior = x @ rng.normal(size=size) + rng.normal(size=50), dist.Normal(jnp.zeros(size), 3.0)
    exact = multivariate_normal(np.zeros(50), 9 * x @ x.T + np.eye(50)).logpdf(y)

    def likelihood(beta):
        return dist.Normal(x @ beta, 1.0).log_prob(y).sum()

    @jax.jit
    def theirs(key, step_size, moves=3):
        settings = {"step_size": step_size, "inverse_mass_matrix": jnp.ones(size), "num_integration_steps": 10}
        sampler = blackjax.adaptive_tempered_smc(
            lambda beta: prior.log_prob(beta).sum(), likelihood, blackjax.hmc.build_kernel(), blackjax.hmc.init,
            blackjax.smc.extend_params(settings), blackjax.smc.resampling.systematic, 0.6, num_mcmc_steps=moves,
        )  # fmt: skip

        def stage(carry):
            state, info = sampler.step(jax.random.fold_in(key, carry[0]), carry[1])
            return carry[0] + 1, state, carry[2] + info.log_likelihood_increment

        first = sampler.init(prior.sample(jax.random.fold_in(key, 10**6), particles))
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, stage, (0, first, 0.0))[2]

    def merit(run):
        return 1 / timed(lambda: run(key()), 1)[0] / np.mean([(run(key(i)) - exact) ** 2 for i in range(keys)])

    a = merit(lambda key: jaxmc.smc(key, likelihood, prior, num_particles=particles).log_normalizer.value)
    b = max(merit(lambda key: theirs(key, step_size)) for step_size in (0.05, 0.1, 0.15))
    row("smc, 1 / (squared error x seconds)", "BlackJAX, best of 3 step sizes", a, b, a / b)


def main(options):
    folder = options.posteriordb
    cases = (
        {name: posteriors.load(folder, name) for name in ("eight_schools", "kidiq")}
        if folder
        else {"eight_schools": posteriors.eight_schools()}
    )
    header("Effective draws a second", "Peer", "jaxmc", "The peer", "Ratio")
    for name, posterior in cases.items():
        nuts(name, posterior)
        ensembles(name, posterior)
    if installed("blackjax"):
        evidence()
