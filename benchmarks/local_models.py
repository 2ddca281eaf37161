"""Lattices, particles and count tables: each for jaxmc, and as one chain's sweep written by hand.

The hand-written sweeps evaluate the same local terms. They draw a sweep's random numbers in one call, update half a
lattice at a time, and carry their counts from sweep to sweep.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import jaxmc
from jaxmc import distributions as dist


@dataclasses.dataclass
class Model:
    logdensity: Callable
    start: Any
    kernel: Any
    sweep: Callable  # (key, state) -> state, by hand
    statistic: Callable  # on which the two must agree
    carried: Callable = lambda x: (x,)  # the hand-written state, with the position first

    @property
    def entries(self):
        return int(np.prod(self.start.shape[: self.start.ndim - self.kernel.entry_ndim]))


def lattice(shape, start, terms, bond, kernel, update, draw):
    """`terms(value, neighbours)` is a site's part of the log-density, of which `bond` is for one neighbour."""
    colors = np.indices(shape).sum(0) % 2

    def logdensity(x):
        return jnp.sum(terms(x, []) + bond(x, jnp.roll(x, 1, 0)) + bond(x, jnp.roll(x, 1, 1)))

    def local(x, index, value):
        (i, j), (m, n) = index, shape
        return terms(value, [x[i - 1, j], x[(i + 1) % m, j], x[i, j - 1], x[i, (j + 1) % n]])

    def sweep(key, state):
        (x,), noise = state, draw(key)
        for color in (0, 1):
            around = [jnp.roll(x, shift, axis) for axis in (0, 1) for shift in (1, -1)]
            x = jnp.where(colors == color, update(x, around, noise), x)
        return (x,)

    def statistic(x):
        return bond(x, jnp.roll(x, 1, 0)).mean()

    return Model(logdensity, start, jaxmc.chromatic(kernel, colors, local=local), sweep, statistic)


def by_metropolis(shape, own, bond, step):
    def terms(x, around):
        return own(x) + sum(bond(x, other) for other in around)

    def draw(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, shape), jnp.log(jax.random.uniform(second, shape))

    def update(x, around, noise):
        y = x + step * noise[0]
        return jnp.where(noise[1] < terms(y, around) - terms(x, around), y, x)

    return lattice(shape, jnp.zeros(shape), terms, bond, jaxmc.random_walk(step), update, draw)


def phi4(shape=(32, 32)):
    return by_metropolis(shape, lambda x: -(x**2) - 0.02 * (x**2 - 1) ** 2, lambda x, y: 0.4 * x * y, 1.5)


def xy(shape=(32, 32)):
    return by_metropolis(shape, lambda x: 0, lambda x, y: 0.7 * jnp.cos(x - y), 1.5)


def potts(shape=(32, 32), q=4):
    def bond(x, y):
        return 0.8 * (x == y)

    def terms(x, around):
        return sum(bond(x, other) for other in around)

    def update(x, around, u):
        ends = [0]
        for k in range(q):
            ends.append(ends[-1] + jnp.exp(terms(k, around)))
        return sum(u * ends[-1] > end for end in ends[1:-1]).astype(x.dtype)

    start, kernel = jnp.zeros(shape, jnp.int8), jaxmc.enumeration(range(q))
    return lattice(shape, start, terms, bond, kernel, update, lambda key: jax.random.uniform(key, shape))


def particles(count=144, step=0.15):
    """Lennard-Jones discs in a periodic square, at a density of 0.6 and a temperature of 1."""
    side, box = int(np.ceil(count**0.5)), (count / 0.6) ** 0.5

    def energies(gaps, others):
        gaps -= box * jnp.round(gaps / box)
        inverse = jnp.where(others, jnp.sum(gaps**2, -1), 1) ** -3
        return jnp.sum(4 * inverse * (inverse - 1))

    def logdensity(x):
        return -energies(x[:, None] - x, ~jnp.eye(count, dtype=bool)) / 2

    def local(x, i, value):
        return -energies(x - value, jnp.arange(count) != i)

    def sweep(key, state):
        def move(x, item):
            i, z, level = item
            y = x[i] + step * z
            return x.at[i].set(jnp.where(level < local(x, i, y) - local(x, i, x[i]), y, x[i])), None

        first, second = jax.random.split(key)
        noise = jax.random.normal(first, (count, 2)), jnp.log(jax.random.uniform(second, (count,)))
        return jax.lax.scan(move, state[0], (jnp.arange(count), *noise))[:1]

    start = jnp.asarray((np.indices((side, side)).reshape(2, -1).T[:count] + 0.5) * box / side)
    kernel = jaxmc.coordinatewise(jaxmc.random_walk(step), local=local, entry_ndim=1)
    return Model(logdensity, start, kernel, sweep, lambda x: logdensity(x) / count)


def lda(tokens=4000, topics=10, vocabulary=500, alpha=0.5, eta=0.1):
    rng, documents = np.random.default_rng(0), tokens // 80
    doc, word = jnp.arange(tokens) % documents, jnp.asarray(rng.integers(vocabulary, size=tokens))

    def build(z):
        by_word = jnp.zeros((vocabulary, topics)).at[word, z].add(1)
        return jnp.zeros((documents, topics)).at[doc, z].add(1), by_word, by_word.sum(0)

    def add(counts, i, k, amount):
        by_doc, by_word, total = counts
        return by_doc.at[doc[i], k].add(amount), by_word.at[word[i], k].add(amount), total.at[k].add(amount)

    def logdensity(z):
        by_doc, by_word, total = build(z)
        return gammaln(by_doc + alpha).sum() + gammaln(by_word + eta).sum() - gammaln(total + vocabulary * eta).sum()

    def weights(counts, i, own=0):
        by_doc, by_word, total = counts
        return (by_doc[doc[i]] - own + alpha) * (by_word[word[i]] - own + eta) / (total - own + vocabulary * eta)

    def topic(z, i, cache):
        return dist.Categorical(logits=jnp.log(weights(cache, i, jnp.arange(topics) == z[i])))

    def sweep(key, state):
        def redraw(counts, item):
            i, old, u = item
            counts = add(counts, i, old, -1)
            ends = jnp.cumsum(weights(counts, i))
            new = jnp.sum(ends[:-1] < u * ends[-1])
            return add(counts, i, new, 1), new

        counts, z = jax.lax.scan(redraw, state[1], (jnp.arange(tokens), state[0], jax.random.uniform(key, (tokens,))))
        return z, counts

    counts = jaxmc.cache(build, lambda counts, z, i, new: add(add(counts, i, z[i], -1), i, new, 1))
    kernel, start = jaxmc.coordinatewise(jaxmc.conditional(topic), cache=counts), rng.integers(topics, size=tokens)
    return Model(
        logdensity,
        jnp.asarray(start),
        kernel,
        sweep,
        lambda z: logdensity(z) / tokens,
        carried=lambda z: (z, build(z)),
    )


def potts_by_metropolis(shape=(32, 32), q=8):
    def bond(x, y):
        return 1.1 * (x == y)

    def terms(x, around):
        return sum(bond(x, other) for other in around)

    def draw(key):
        first, second = jax.random.split(key)
        return jax.random.randint(first, shape, 0, q), jnp.log(jax.random.uniform(second, shape))

    def update(x, around, noise):
        """Like jaxmc's, it refuses one move in 16, here at no further draw."""
        change = terms(noise[0], around) - terms(x, around)
        return jnp.where(noise[1] < jnp.minimum(change, 0) + np.log(15 / 16), noise[0], x)

    kernel = jaxmc.metropolis(lambda key, x: jax.random.randint(key, (), 0, q))
    return lattice(shape, jnp.zeros(shape, int), terms, bond, kernel, update, draw)
