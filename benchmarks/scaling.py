"""Time and peak memory against the size of the job, each in a fresh process."""

from benchmarks.measure import header, row
from benchmarks.overheads import fresh

CODE = """
import resource, jax, jax.numpy as jnp, jaxmc
from benchmarks.measure import key, timed
seconds = timed(lambda: {}, 1)[0]
print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
WALK = "jaxmc.sample(key(), lambda x: -x @ x / 2, jnp.zeros(10), jaxmc.random_walk(0.75), num_warmup=0, {})"


def main(options):
    header("Random walk, d = 10", "Chains", "Steps", "ns a step", "Peak MB")
    for chains, steps in [(10**power, 1000) for power in range(2, 7)] + [(10**5, 10_000)]:
        call = WALK.format(f"num_chains={chains}, num_draws={steps}, record=jaxmc.moments()") + ".moments"
        seconds, peak = fresh(CODE.format(call))
        row("moments", chains, steps, seconds * 1e9 / chains / steps, peak)
    for chains in (4096, 40_960):
        seconds, peak = fresh(CODE.format(WALK.format(f"num_chains={chains}, num_draws=1000") + ".draws"))
        row(f"{chains * 4e-2:,.0f} MB of draws", chains, 1000, seconds * 1e6 / chains, peak)
    seconds, peak = fresh(
        CODE.format("jaxmc.integrate(key(), lambda x: jnp.exp(-x @ x), jnp.zeros(3), 1.0, 10**9).value")
    )
    print(f"\nAn integral over the 3-cube by 10^9 points: {seconds:.1f} s, {peak:,.0f} MB")
