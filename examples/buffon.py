"""Buffon's needle: a needle as long as the boards are wide crosses a crack with probability 2 / pi."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmc


def crosses(needle):
    offset, turn = needle  # from the crack below to its centre, and its angle in half turns
    return jnp.minimum(offset, 1 - offset) < jnp.sin(jnp.pi * turn) / 2


def main():
    chance = jaxmc.volume(jax.random.key(0), crosses, jnp.zeros(2), jnp.ones(2), 10**7)
    print(f"pi = {2 / chance.value:.4f} +- {2 * chance.stderr / chance.value**2:.4f}")

    x, y, turn = np.random.default_rng(0).random((3, 200)) * [[8], [5], [1]]
    dx, dy = np.cos(np.pi * turn) / 2, np.sin(np.pi * turn) / 2
    hit = np.asarray(crosses((y % 1, turn)))
    _, ax = plt.subplots(layout="constrained")
    for chosen, color in ((hit, "C3"), (~hit, "C0")):
        ax.plot(np.stack([x - dx, x + dx])[:, chosen], np.stack([y - dy, y + dy])[:, chosen], color=color)
    ax.hlines(range(6), -0.5, 8.5, color="black")
    ax.set(aspect="equal", title=f"{hit.sum()} of 200 needles cross")
    plt.savefig("buffon.png")
    return chance


if __name__ == "__main__":
    main()
