"""Functions of a 3-vector that use every kind of operation. Each is bounded or grows slowly, as a tilt of a normal."""

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

DATA = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def spd(x):
    return jnp.eye(3) * (1 + jnp.arange(3.0)) + jnp.outer(jnp.tanh(x), jnp.tanh(x)) / 2


def linear_algebra(x):
    matrix = spd(x)
    solved = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), DATA[0])
    return solved.sum() + jnp.linalg.solve(matrix, DATA[1])[0] + jnp.linalg.slogdet(matrix)[1]


def decompositions(x):
    matrix = spd(x)
    spectra = jnp.linalg.eigvalsh(matrix)[-1] + jnp.linalg.svd(matrix, compute_uv=False)[-1]
    return spectra + jnp.abs(jnp.linalg.qr(matrix)[1][0, 0]) + jax.scipy.linalg.expm(-matrix).sum()


def fft(x):
    signal = jnp.tanh(DATA @ x)
    return jnp.fft.irfft(jnp.fft.rfft(signal) ** 2, 7)[1] / 4 + jnp.convolve(signal, DATA[:3, 0], "same")[2]


def sorts_and_gathers(x):
    scores = DATA @ x
    ranked = jnp.sort(x)[0] + jax.lax.top_k(scores, 2)[0][1] + jnp.median(scores) + scores[jnp.argsort(scores)[2]]
    totals = jax.ops.segment_sum(scores, np.arange(7) % 3, 3)
    looked_up = jnp.interp(x[1], jnp.arange(-3.0, 4.0), DATA[:, 0].cumsum() / 3) + jnp.cumsum(totals)[1]
    return (ranked + looked_up + jnp.zeros(3).at[jnp.argmax(x)].set(x.max()).sum()) / 4


def loops_and_branches(x):
    def step(carry, row):
        count, state = carry  # the count is the same in every chain
        state = jax.lax.cond(count % 2 == 0, jnp.tanh, jnp.sin, state / 2 + row @ x / 3)
        return (count + 1, state), state

    (count, _), path = jax.lax.scan(step, (0, 0.0), DATA)
    root = jax.lax.fori_loop(0, 5, lambda _, y: (y + (1 + x[0] ** 2) / y) / 2, 2.0)
    branch = jax.lax.switch((x[1] > 0).astype(int), [jnp.sin, jnp.tanh], x[1])
    return path[count - 2] - root + branch + jax.lax.associative_scan(jnp.add, jnp.sin(x))[-1] / 2


@jax.custom_vjp
def soft(x):
    return jnp.sin(x)


soft.defvjp(lambda x: (jnp.sin(x), x), lambda x, weight: (weight * jnp.cos(x),))


@jax.custom_jvp
def bump(x):
    return jnp.exp(-(x**2))


bump.defjvps(lambda dx, y, x: -2 * x * y * dx)


def custom_rules(x):
    mixed = jnp.logaddexp(DATA @ x, DATA[:, 0]).mean() + jax.nn.relu(x[2]) / 2 + jax.checkpoint(jnp.cos)(x[2])
    return soft(x[0]) + bump(x[1]) - mixed


def implicit(x):
    def newton(f, y):
        return jax.lax.fori_loop(0, 30, lambda _, y: y - f(y) / (3 * y**2 + 1), y)

    root = jax.lax.custom_root(lambda y: y**3 + y - x[0], 0.0, newton, lambda g, y: y / g(1.0))
    return root + jax.scipy.sparse.linalg.cg(lambda v: spd(x) @ v, jnp.asarray(DATA[0]), tol=1e-7, maxiter=6)[0].sum()


def references(x):
    scratch = jax.new_ref(jnp.zeros(2))
    scratch[0] = jnp.sin(x[0])
    scratch[1] = scratch[0] * jnp.cos(x[1])
    return scratch[...].sum()


MLP = equinox.nn.MLP(3, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))


def with_equinox(x):
    return MLP(equinox.error_if(x, x > 1e6, "too large"))


def with_diffrax(x):
    term = diffrax.ODETerm(lambda t, y, x: x[1] - y * jax.nn.sigmoid(x[0]))
    return -((diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, x[2], x).ys[0] - 1) ** 2) / 2


DENSE = linen.Sequential([linen.Dense(4), linen.LayerNorm(epsilon=1.0), linen.gelu, linen.Dense(1)])
WEIGHTS = DENSE.init(jax.random.key(0), DATA[0])


def with_flax(x):
    return DENSE.apply(WEIGHTS, x)[0]


def special_functions(x):
    noise = jax.random.normal(jax.random.key(1), (3,))
    special = jax.scipy.special.gammaln(2 + jnp.tanh(x[0])) + jax.scipy.special.log_ndtr(x[1])
    return special + jnp.exp(1j * x[2]).real + noise @ x / 3 + jnp.einsum("i,ji->j", jnp.sin(x), DATA).mean()


def tables(x):
    """Indices that differ between chains, some of them negative or out of range, and indices that do not."""
    i, j = jnp.floor(3 * x[0]).astype(int), jnp.floor(2 * x[1]).astype(jnp.int8)
    table = (DATA * x).at[i, j].add(x[2]).at[i].multiply(jnp.cos(x), unique_indices=True).at[:, j].set(x[0])
    table = table.at[jnp.stack([i, 2]), 1:].max(x[:2], mode="clip").at[np.array([4, 4, 9])].add(jnp.sin(x))
    reads = (
        table[i, j] + table[i] @ x + table[jnp.int32(3), 1:].sum() + jax.lax.dynamic_slice(table, (i, i), (2, 2))[1, 0]
    )
    return jnp.tanh(reads + jnp.sum(table * DATA) / 9)


def keys(x):
    key = jax.random.fold_in(jax.random.key(1), jnp.floor(jnp.abs(x[0])).astype(int))
    first, second = jax.random.split(key)
    draws = jax.random.normal(jax.random.fold_in(first, 7), (2, 3))[1] + jax.random.randint(second, (), 0, 3)
    return draws @ jnp.sin(x) / 3 + jax.random.bits(jax.random.split(key, (2, 2))[1, 0], dtype=jnp.uint8) / 256


TARGETS = {
    f.__name__: f
    for f in (
        *(linear_algebra, decompositions, fft, sorts_and_gathers, loops_and_branches, custom_rules, implicit),
        *(references, with_equinox, with_diffrax, with_flax, special_functions, tables, keys),
    )
}
