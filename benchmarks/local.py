"""Local moves beside a hand-written `vmap` and `scan`, and how their time grows with the size of the array."""

import jax
import numpy as np

import jaxmc
from benchmarks import local_models as models
from benchmarks.measure import header, key, raced, row, timed

# Each model, and the moves of all chains together in one call, which take the hand-written loop about two seconds.
WORK = {
    "phi^4, 32 x 32": (models.phi4, 2**26),
    "XY, 32 x 32": (models.xy, 2**25),
    "Potts, 32 x 32, heat bath": (models.potts, 2**27),
    "Potts, 32 x 32, `metropolis`": (models.potts_by_metropolis, 2**26),
    "144 particles": (models.particles, 2**20),
    "LDA, 4,000 tokens": (models.lda, 2**25),
}
SIZES = {
    "phi^4, ns a site": (models.phi4, [(32, 32), (56, 56), (102, 102)], 1),
    "particles, ns a pair": (models.particles, [144, 441, 1444], 2),
    "LDA, ns a token": (models.lda, [4000, 12_000, 40_000], 1),
}


def stepper(model, chains, sweeps):
    starts = jaxmc.per_chain(np.broadcast_to(model.start, (chains, *model.start.shape)))
    state = model.kernel.init(key(), model.logdensity, starts)
    return state, lambda key, state: model.kernel.step(key, model.logdensity, state, num_steps=sweeps)[0].position


def race(name, model, chains, moves):
    sweeps = max(moves // chains // model.entries, 1)
    state, step = stepper(model, chains, sweeps)

    def sample(key):
        sizes = {"num_chains": chains, "num_draws": 1, "thin": sweeps, "num_warmup": 0}
        return jaxmc.sample(key, model.logdensity, model.start, model.kernel, **sizes).last_position

    def chain(key):
        keys = jax.random.split(key, sweeps)
        return jax.lax.scan(lambda state, key: (model.sweep(key, state), None), model.carried(model.start), keys)[0][0]

    by_hand, jit_step, jit_sample = jax.jit(jax.vmap(chain)), jax.jit(step), jax.jit(sample)
    peer, *ours = raced(
        lambda: by_hand(jax.random.split(key(), chains)),
        lambda: jit_step(key(), state),
        lambda: step(key(), state),
        lambda: jit_sample(key()),
        lambda: sample(key()),
        repeats=2,
    )
    theirs, *found = (np.asarray(jax.vmap(model.statistic)(result[2])) for result in (peer, *ours))
    assert all(abs(x.mean() - theirs.mean()) < 5 * theirs.std() * (2 / chains) ** 0.5 for x in found), name
    row(name, chains, peer[0] * 1e9 / (sweeps * chains * model.entries), *(peer[0] / result[0] for result in ours))


def cost(model, power, chains=64):
    sweeps = max(2**17 * 100 ** (power - 1) // model.entries**power, 1)
    state, step = stepper(model, chains, sweeps)
    return timed(lambda: step(key(), state), 2)[0] * 1e9 / (sweeps * chains * model.entries**power)


def main(options):
    header("Work", "Chains", "By hand, ns a move", "`step`, `jit`", "`step`", "`sample`, `jit`", "`sample`")
    for name, (make, moves) in WORK.items():
        for chains in (64, 1024):
            race(name, make(), chains, moves)
    header("Work", "At that size", "3 times", "10 times")
    for name, (make, sizes, power) in SIZES.items():
        row(name, *(cost(make(size), power) for size in sizes))
