"""Kernels as a user would write them, from `jaxmc.extend` alone."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc.extend import Adaptive, Kernel, accept, pytree
from tests.helpers import assert_covers, key, normal, short

pytestmark = pytest.mark.usefixtures("no_search_for_modes")


@pytree
class Walk(Kernel):
    """It tunes its width, by a warm-up of another class."""

    width: float = 1.0
    moves_continuously = True

    def advance(self, noise, target, x):
        new = x + self.width * noise["step"].normal(x.shape[:-1])
        height = target.logdensity(new)
        return accept(noise, x, new, height, height - target.logdensity(x))

    def begin_tuning(self, num_chains):
        return WalkWarmup(jnp.float32(self.width))


@pytree
class WalkWarmup(Walk):
    def update(self, info, phase):
        return WalkWarmup(self.width * jnp.exp(info.acceptance_probability.mean() - 0.44))

    def freeze(self):
        return Walk(self.width)


def test_it_is_tuned_for_each_entry():
    sd = np.array([0.01, 100], np.float32)
    run = jaxmc.sample(key(), lambda x: normal(x / sd), jnp.zeros(2), jaxmc.coordinatewise(Walk()))
    np.testing.assert_allclose(run.kernel.kernel.width, 2.4 * sd, rtol=0.3)
    assert_covers(run.expectation(lambda x: (x / sd) ** 2), np.ones(2), 0.02)


def test_it_is_tuned_for_each_rung():
    run = jaxmc.sample(key(), lambda x: normal(x / 0.1), 0.0, jaxmc.parallel_tempering(Walk(), num_rungs=6))
    assert run.kernel.kernel.width[0] > 10 and run.kernel.kernel.width[-1] == pytest.approx(0.24, rel=0.3)


EVENTS = "round_trip", "never_hot", "finest", "cramped", "skipped", "wall"


@pytree
class Noisy(Adaptive):
    """It reports events, and counts them in a field of its own beside the usual tuning."""

    seen: object = 0

    def default_step(self, dimension):
        return 1.0

    def goal(self):
        return 0.4

    def advance(self, noise, target, state):
        new = self.evaluate(target, state.coordinates + self.step_size * self.metric.displace(noise.normal((1,))))
        point, info = accept(noise, state, new, new.logdensity, new.logdensity - state.logdensity)
        return self.reporting(point, info.with_events(**dict.fromkeys(EVENTS, True)))

    def update(self, info, phase):
        return dataclasses.replace(super().update(info, phase), seen=self.seen + info.events["round_trip"].all())


def test_its_events_reach_only_its_own_update():
    run = jaxmc.sample(key(), normal, 0.0, Noisy())
    assert run.kernel.seen > 25 and 0.3 < run.acceptance_rate < 0.5 and not run.summary().notes


def test_its_events_are_saved_beside_those_of_tempering(tmp_path):
    kernel = jaxmc.parallel_tempering(Noisy(), num_rungs=3)
    first, again = (short(key(), normal, 0.0, kernel, checkpoint=tmp_path / "run") for _ in range(2))
    assert first.summary().notes == again.summary().notes and first.problems == again.problems
