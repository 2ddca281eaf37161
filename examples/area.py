"""The area of an irregular region, by the share of random points that hit it."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmc

EXACT = np.pi * (1 + 0.3**2 / 2 + 0.15**2 / 2)


def inside(point):
    angle = jnp.arctan2(point[1], point[0])
    return jnp.hypot(*point) < 1 + 0.3 * jnp.sin(3 * angle) + 0.15 * jnp.cos(7 * angle)


def main():
    area = jaxmc.volume(jax.random.key(0), inside, jnp.full(2, -1.5), 1.5, 10**6)
    print(area, f"exact {EXACT:.4f}")

    points = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 6000))
    _, ax = plt.subplots(layout="constrained")
    ax.scatter(*points, s=4, c=np.where(inside(points), "C0", "lightgrey"))
    ax.set(aspect="equal", title=f"area {area.value:.3f} +- {area.stderr:.3f}")
    plt.savefig("area.png")
    return area


if __name__ == "__main__":
    main()
