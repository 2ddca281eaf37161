"""The default call on targets with separated modes: is it right, and how soon beside parallel tempering?"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import posteriors
from benchmarks.default import ours
from benchmarks.measure import header, key, row, timed

SHAPES = [(2, 2), (6, 2), (3, 5), (4, 10), (2, 20), (6, 20)]  # modes, dimensions
TEMPERED_KEYS = 3


@dataclasses.dataclass
class Mixture:
    """Correlated normals whose widths span a factor of 10, with random weights, 15 to 60 of the widest sd apart."""

    weights: np.ndarray
    centres: np.ndarray
    whiteners: np.ndarray

    @staticmethod
    def random(modes, size, seed=0):
        rng = np.random.default_rng([seed, modes, size])
        centres = rng.normal(size=(modes, size))
        centres *= 15 / np.min([np.linalg.norm(a - b) for i, a in enumerate(centres) for b in centres[:i]])
        rotations = np.linalg.qr(rng.normal(size=(modes, size, size)))[0]
        widths = rng.permutation(np.geomspace(0.1, 1, modes))[:, None] * rng.uniform(0.5, 1, (modes, size))
        return Mixture(rng.dirichlet(np.full(modes, 3)), centres, rotations / widths[..., None])

    @property
    def args(self):
        heights = np.log(self.weights) + np.linalg.slogdet(self.whiteners)[1]
        return tuple(np.float32(x) for x in (heights, self.centres, self.whiteners))

    def sample(self, key, kernel=jaxmc.hmc(), **options):
        centres = jnp.asarray(self.centres, "float32")
        return jaxmc.sample(
            key, logdensity, lambda key: jax.random.choice(key, centres), kernel, args=self.args, **options
        )

    def estimate(self, run):
        args = self.args
        return run.expectation(lambda x: jax.nn.softmax(terms(x, *args)))


def terms(x, heights, centres, whiteners):
    return heights - jnp.sum(jnp.einsum("kij,kj->ki", whiteners, x - centres) ** 2, -1) / 2


def logdensity(x, *args):
    return jax.nn.logsumexp(terms(x, *args))


def score(mixture, kernel, keys):
    """How many runs are right and converged, the weights' errors and error bars, and the seconds of a call."""
    results = []
    for number in range(keys):
        run = mixture.sample(key(number), kernel)
        estimate = mixture.estimate(run)
        error = np.abs(estimate.value - mixture.weights)
        results.append((bool(run.converged) and error.max() < 0.03, error, estimate.stderr))
    right, errors, stderrs = map(np.array, zip(*results, strict=True))
    return right.sum(), errors, stderrs, timed(lambda: mixture.sample(key(), kernel).draws, 1)[0]


def main(options):
    columns = "Right", "Worst error", "Seconds"
    header("Modes", "Dimensions", *columns, "Within 2 stderr", *(f"{x}, tempering" for x in columns), "Ratio")
    for modes, size in SHAPES:
        mixture = Mixture.random(modes, size)
        right, errors, stderrs, seconds = score(mixture, jaxmc.hmc(), 10)
        their_right, their_errors, _, theirs = score(mixture, jaxmc.parallel_tempering(jaxmc.hmc()), TEMPERED_KEYS)
        ratio = theirs * np.mean(their_errors**2) / (seconds * np.mean(errors**2))  # of the times for the same error
        tempering = f"{their_right} of {TEMPERED_KEYS}", their_errors.max(), theirs
        row(
            modes,
            size,
            f"{right} of 10",
            errors.max(),
            seconds,
            f"{np.mean(errors < 2 * stderrs):.0%}",
            *tempering,
            ratio,
        )
        jax.clear_caches()
    if options.posteriordb:
        posterior = posteriors.with_reference(
            options.posteriordb, "hudson_lynx_hare-lotka_volterra", posteriors.lotka_volterra
        )
        runs = [ours(posterior, number=number) for number in range(10)]
        right = sum(bool(run.converged) and posterior.is_right(run.draws) for run in runs)
        steps = [int(run.num_warmup) for run in runs]
        print(f"\nLotka-Volterra: {right} keys of 10 are right, after {min(steps)} to {max(steps)} warm-up steps")
