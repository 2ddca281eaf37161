"""The kernels that shape their loops for an accelerator take the same steps there as on a CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import constraints
from jaxmc import distributions as dist
from jaxmc._backend import launches
from jaxmc._backend.switch import as_on_gpu
from jaxmc.core.positions import make_space
from jaxmc.core.target import Model
from jaxmc.kernels.base import Setting
from jaxmc.kernels.reference import Reference
from jaxmc.random.noise import Noise
from tests.helpers import cases, key, normal

pytestmark = pytest.mark.usefixtures("unoptimised")

CHAINS = 64
COLORS, BETAS = np.arange(6) % 2, np.linspace(1, 0.5, 6)
HEAT_BATH = jaxmc.conditional(lambda s, i: dist.Bernoulli(logits=0.6 * (s[i - 1] + s[(i + 1) % 6]), values=(-1, 1)))


def ring(s):
    return 0.3 * jnp.sum(s * jnp.roll(s, 1))


def local(s, i, value):
    return 0.3 * value * (s[i - 1] + s[(i + 1) % 6])


KERNELS = {
    "enumeration": (lambda k: -0.1 * k**2, 0, jaxmc.enumeration(range(7))),
    "tempered_sweep": (
        ring,
        np.ones(6, int),
        jaxmc.parallel_tempering(jaxmc.chromatic(HEAT_BATH, COLORS), betas=BETAS),
    ),
    "local": (ring, np.ones(6, int), jaxmc.chromatic(jaxmc.enumeration([-1, 1]), COLORS, local=local)),
    "tuned_sweep": (ring, np.zeros(6), jaxmc.chromatic(jaxmc.random_walk(), COLORS, local=local)),
    "tempered_nuts": (normal, np.ones(2), jaxmc.parallel_tempering(jaxmc.nuts(), betas=BETAS)),
}


def bind(logdensity, start, kernel, constraint=None):
    model = Model.of(logdensity, make_space(jnp.asarray(start), constraint), ())
    return kernel.bind(Setting.of(model, (), CHAINS)), model


@pytest.mark.parametrize("name", cases(KERNELS, ["enumeration", "local", "tuned_sweep", "tempered_nuts"]))
def test_a_step_is_that_of_a_cpu(name, monkeypatch):
    start, (kernel, model) = np.asarray(KERNELS[name][1]), bind(*KERNELS[name])
    monkeypatch.setattr(launches, "FULL_LAUNCH", 3 * start.size * CHAINS)  # so that there are several batches

    @jax.jit
    def step(value):
        noise, target = Noise.of(jnp.ones(2, jnp.uint32), CHAINS, np.int32(0)), model.target()
        return kernel.advance(noise, target, kernel.start(target, value))

    value = np.repeat(start[..., None], CHAINS, -1)
    wanted = step(value)
    with as_on_gpu():
        found, program = step(value), str(step.trace(value).jaxpr)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)
    assert ("while[" in program) == (name == "tempered_nuts")


def test_step_notices_a_new_target_with_no_branch_unless_that_is_costly():
    def shifted(x, centre):
        return normal(x - centre)

    def with_loop(x, centre):
        return jax.lax.fori_loop(0, 3, lambda _, total: total + shifted(x, centre), 0.0)

    kernel = jaxmc.metropolis(lambda key, x, centre: 1 - x)
    state = kernel.init(key(), shifted, 0.0, args=(0.0,))

    def step(logdensity):
        return jax.jit(lambda state, centre: kernel.step(key(), logdensity, state, args=(centre,)))

    with as_on_gpu():
        cheap = step(shifted)
        assert np.isclose(cheap(state, -1.0)[1].acceptance_probability, np.exp(-1.5))
        # A cache that is for this target is kept, whatever it holds.
        marked = dataclasses.replace(state, position=None, cache=(state.cache[0], state.cache[1] + 1))
        assert np.isclose(cheap(marked, 0.0)[1].acceptance_probability, np.exp(-1.5))
        assert "while[" not in str(cheap.trace(state, 0.0).jaxpr)
        assert "while[" in str(step(with_loop).trace(state, 0.0).jaxpr)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_tempered_periodic_conditional_takes_turns_since_it_evaluates_the_joint(periodic):
    sweep = jaxmc.chromatic(jaxmc.conditional(lambda x, i: dist.Normal(x[i - 1], 0.1)), COLORS)
    sweep, model = bind(ring, np.zeros(6), sweep, constraints.periodic(-1.0, 1.0) if periodic else None)
    tempered = model.target().towards(Reference(None, flat=True).heat(model.space, jnp.float32(0.5)))
    assert sweep.groups(model.target(), CHAINS).shape == (2, 3)
    assert sweep.groups(tempered, CHAINS).shape == ((6,) if periodic else (2, 3))
