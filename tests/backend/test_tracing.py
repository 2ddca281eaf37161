import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxmc._backend.fingerprint import has_own_rules
from jaxmc.core.tiles import Tiling
from jaxmc.core.traced import trace

DATA = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def awkward(x):
    def step(carry, row):
        return jnp.tanh(carry + row @ x), carry

    path = jax.lax.scan(step, 0.0, DATA)[1]
    branch = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x[1])
    solved = jnp.linalg.solve(jnp.eye(3) * 3 + jnp.outer(x, x), DATA[0])
    mixed = jnp.logaddexp(DATA @ x, DATA[:, 0]) * jnp.where(path > 0, x[2], 2) + jnp.sort(x)[jnp.argmax(x)]
    return jnp.sum(mixed**2) + branch + solved.sum() + jax.nn.relu(x).max(), DATA.sum()


def test_keeping_chains_last_equals_vmap_in_values_and_gradients():
    x = np.random.default_rng(1).normal(size=(3, 5)).astype(np.float32)
    ours, theirs = trace(awkward, x[:, 0]).over_chains, jax.vmap(awkward, -1, -1)
    a, b = (jax.jit(lambda x, f=f: (f(x), jax.grad(lambda x: f(x)[0].sum())(x)))(x) for f in (ours, theirs))
    jax.tree.map(lambda p, q: np.testing.assert_allclose(p, q, rtol=1e-4, atol=1e-5), a, b)


@pytest.mark.parametrize(("chains", "size", "shards"), [(10, 4, 1), (16, 4, 1), (22, 4, 2)])
def test_tiles_change_nothing(chains, size, shards):
    x = np.arange(2.0 * chains).reshape(2, chains)
    np.testing.assert_array_equal(jax.jit(lambda x: Tiling(size, shards).map(lambda x: x * x[0], x))(x), x * x[0])


def test_traces_are_equal_exactly_when_they_compute_the_same():
    def program(c):
        return trace(lambda x: jnp.logaddexp(x, c), np.float32(0)).program

    assert program(1.0) == program(1.0) != program(2.0)


@pytest.mark.parametrize("function", [lambda x: x * 1, jnp.sin], ids=["the user's function", "JAX's"])
@pytest.mark.parametrize("how", ["defjvp", "defjvps", "defvjp"])
def test_a_changed_derivative_rule_is_a_different_program(function, how):
    def program(slope):
        f = (jax.custom_vjp if how == "defvjp" else jax.custom_jvp)(function)
        rules = {
            "defjvp": [lambda p, t: (p[0], slope * t[0])],
            "defjvps": [lambda t, y, x: slope * t],
            "defvjp": [lambda x: (x, None), lambda _, g: (slope * g,)],
        }
        getattr(f, how)(*rules[how])
        return trace(f, np.float32(0)).program

    assert program(1.0) == program(1.0) != program(2.0)


def test_jaxs_own_derivative_rules_need_no_second_look():
    assert not has_own_rules(jax.make_jaxpr(lambda x: jax.nn.relu(jax.nn.softplus(x)))(1.0).jaxpr)


def test_an_array_changed_in_place_does_not_reach_a_later_function_of_its_old_value():
    def traced(scale):
        return trace(jax.jit(lambda x: jnp.sum(x * scale)), np.float32(0))

    scale = np.full(2, 3, np.float32)
    traced(scale)
    scale += 4
    assert traced(np.full(2, 3, np.float32))(np.float32(1)) == 6


def test_our_logaddexp_stands_in_for_jaxs_with_its_values_and_derivatives():
    edges = np.array([-np.inf, -1e30, -200, -3, -1e-3, 0, 1e-3, 3, 200, 1e30, np.inf, np.nan], np.float32)
    x = np.tile(np.stack(np.meshgrid(edges, edges)).reshape(2, -1), 30)

    def f(x):
        return jnp.logaddexp(x[0], x[1])

    ours = trace(f, x[:, 0]).over_chains
    assert "platform_index" in str(jax.make_jaxpr(ours)(x))
    np.testing.assert_array_equal(jax.jit(ours)(x), f(x))

    def slopes(f):
        first = jax.grad(lambda x: f(x).sum())
        return jax.jit(lambda x: [first(x), *(jax.grad(lambda x, i=i: first(x)[i].sum())(x) for i in (0, 1))])

    def exact(x):
        p, q = special.expit(x[0] - x[1]), special.expit(x[1] - x[0])
        return [[p, q], [p * q, -p * q], [-p * q, p * q]]

    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(slopes(ours)(x), exact(x.astype(float)), rtol=1e-5, atol=1e-30)


def test_another_function_named_logaddexp_is_left_alone():
    @jax.custom_jvp
    def logaddexp(a, b):
        return a * b

    logaddexp.defjvp(lambda p, t: (logaddexp(*p), t[0] * p[1] + p[0] * t[1]))
    assert trace(lambda x: logaddexp(x, x), np.float32(0)).over_chains(np.full(1, 3, np.float32)) == 9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_jit_made_inside_the_function_sees_a_change_in_place(dtype):
    scale = np.ones(2, dtype)

    def f(x):
        inner = jax.jit(lambda x: jnp.sum(x * scale))
        return inner(x) + jax.lax.scan(lambda y, _: (inner(y), None), x, length=1)[0]

    one = np.float32(1)
    before = trace(f, one)
    scale += 1
    assert (before(one), trace(f, one)(one), f(one)) == (4, 8, 8)


WITH_AN_INT = {
    "a product": lambda x, n: x * (n * n / 1e9),
    "a power": lambda x, n: x * (n**3 / 1e14) + 2.0 ** -(n // 50_000) + 2 ** -(n // 50_000),
    "after a division": lambda x, n: x * (n // 2 * (n - 1) / 1e9),
    "in a loop": lambda x, n: jax.lax.fori_loop(0, 2, lambda _, y: y + n * n / 1e9, x),
    "in a branch": lambda x, n: jax.lax.cond(x > 0, lambda: x * (n * n / 1e9), lambda: x),
    "a shape": lambda x, n: (x + jnp.ones(n)[: n // 2]).mean() + sum(range(n // 25_000)),
}


@pytest.mark.parametrize("name", WITH_AN_INT)
def test_a_python_int_in_args_behaves_as_in_python(name):
    f, x = WITH_AN_INT[name], np.float32(1.5)
    np.testing.assert_allclose(trace(f, x, args=(100_000,))(x), f(x, 100_000), rtol=1e-5)


def test_an_int_stays_an_input_while_it_fits_and_is_refused_later_if_it_does_not():
    f, x = WITH_AN_INT["a product"], np.float32(1e9)
    small = trace(f, x, args=(3,))
    assert small.program == trace(f, x, args=(4,)).program and small.with_args((5,))(x) == pytest.approx(25)
    assert trace(f, x, args=(10**12,))(x) == pytest.approx(1e24)
    with pytest.raises(ValueError, match="outgrows 32 bits"):
        small.with_args((100_000,))


def test_the_width_is_seen_through_loops_and_ignores_what_all_chains_share():
    def f(x):
        return jax.lax.fori_loop(0, 100, lambda _, x: jnp.outer(x, x).sum(0), x) + jnp.ones(1000).sum()

    assert trace(f, np.zeros(5, np.float32)).width == 25


def test_a_numpy_int_does_not_overflow_a_loops_length_is_fixed_and_a_bound_of_randint_stays_an_input():
    x = np.float32(1)
    assert trace(WITH_AN_INT["a product"], x, args=(np.int64(100_000),))(x) == pytest.approx(10)
    assert jax.grad(trace(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: 2 * y, x), x, args=(3,)))(x) == 8
    assert not trace(lambda x, n: x + jax.random.randint(jax.random.key(0), (), 0, n), x, args=(10,)).fixed_ints


def test_a_rule_that_refuses_does_not_keep_the_value_from_being_used():
    assert trace(equinox.internal.nondifferentiable, np.float32(0)).over_chains(np.ones(1, np.float32)) == 1


def test_a_mutable_array_is_read_as_it_is_now_and_writing_to_it_is_refused():
    scale, one = jax.new_ref(jnp.ones(2)), np.ones(1, np.float32)
    before = trace(lambda x: x * scale[0], one[0])
    scale[0] = 3.0
    assert (before.over_chains(one), trace(lambda x: x * scale[0], one[0]).over_chains(one)) == (1, 3)
    with pytest.raises(ValueError, match="must not write"):
        trace(lambda x: jax.ref.swap(scale, 0, x), one[0])
