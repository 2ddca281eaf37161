"""Latent Dirichlet allocation by collapsed Gibbs sampling (Griffiths and Steyvers 2004), with cached counts.

The corpus is so small that the answer can be summed over every assignment of topics.
"""

import itertools

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

import jaxmc
from jaxmc import distributions as dist

TOPICS, VOCABULARY, ALPHA, ETA = 2, 5, 0.8, 0.5
doc = jnp.repeat(jnp.arange(3), 4)
word = jnp.array([0, 0, 1, 2, 2, 3, 4, 4, 0, 1, 3, 4])


def build(z):
    by_word = jnp.zeros((VOCABULARY, TOPICS)).at[word, z].add(1)
    return jnp.zeros((3, TOPICS)).at[doc, z].add(1), by_word, by_word.sum(0)


def update(counts, z, i, new):
    change = jax.nn.one_hot(new, TOPICS) - jax.nn.one_hot(z[i], TOPICS)
    by_doc, by_word, total = counts
    return by_doc.at[doc[i]].add(change), by_word.at[word[i]].add(change), total + change


def topic(z, i, cache):
    """The counts include token i, which has to be left out."""
    by_doc, by_word, total = (n - jax.nn.one_hot(z[i], TOPICS) for n in (cache[0][doc[i]], cache[1][word[i]], cache[2]))
    return dist.Categorical(logits=jnp.log((by_doc + ALPHA) * (by_word + ETA) / (total + VOCABULARY * ETA)))


def logdensity(z):
    by_doc, by_word, total = build(z)
    return gammaln(by_doc + ALPHA).sum() + gammaln(by_word + ETA).sum() - gammaln(total + VOCABULARY * ETA).sum()


def with_first(z):
    """Which tokens share the first one's topic. Unlike a topic's number, that has a meaning."""
    return z[1:] == z[0]


def main():
    kernel = jaxmc.coordinatewise(jaxmc.conditional(topic), cache=jaxmc.cache(build, update))
    run = jaxmc.sample(jax.random.key(0), logdensity, jnp.zeros(len(word), int), kernel)
    every = jnp.array(list(itertools.product(range(TOPICS), repeat=len(word))))
    exact = jax.jit(lambda z: jax.nn.softmax(jax.vmap(logdensity)(z)) @ jax.vmap(with_first)(z))(every)
    estimate = run.expectation(with_first)
    print("sampled", estimate.value.round(3), "\nexact  ", exact.round(3))
    return estimate, exact


if __name__ == "__main__":
    main()
