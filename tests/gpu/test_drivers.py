"""An accelerator's loops and drivers, run on whatever device is present, beside the CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmc
from benchmarks import hierarchies
from jaxmc._backend.jaxprs import primitives
from jaxmc._backend.switch import as_on_gpu
from jaxmc._backend.work import Work
from jaxmc.checkpoint.archive import Archive
from jaxmc.mcmc import loop, progress
from jaxmc.mcmc.fixed_chunks import FixedChunks
from jaxmc.mcmc.loop import Segment
from tests.helpers import assert_covers, assert_same, cases, key, normal, quietly, short

pytestmark = pytest.mark.usefixtures("unoptimised")


def walk(key, **options):
    """23 observations of 2 draws, and one draw over."""
    sizes = {"num_chains": 2048, "num_draws": 47, "thin": 3}
    return short(key, normal, jnp.zeros(2), jaxmc.random_walk(), **sizes | options)


def outcome(run):
    kept = run.moments.mean.value if run.job.streaming else run.draws
    return kept, run.chain_rates, {name: run.findings[name].value for name in {"chains", "drift"} & set(run.findings)}


def assert_close(a, b):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), a, b)


def chunks_of(most, monkeypatch):
    monkeypatch.setattr(
        FixedChunks, "of", lambda job, kernel, bits, _, held: FixedChunks(job, kernel, bits, held, most)
    )


@given(*(st.integers(1, n) for n in (200, 9, 9, 100)), st.integers(0, 30))
def test_chunks_that_pass_a_draw_or_an_observation_begin_at_one(draws, thin, stride, most, first):
    segment, lengths = Segment.of(loop.DRAWS, 0, first, draws, thin, stride), set()
    while (start := segment.step) < segment.length:
        stop = segment.next_stop(most)
        assert start < stop <= min(start + most, segment.length)
        assert all(start % unit == 0 or start // unit == (stop - 1) // unit for unit in (thin, thin * stride))
        segment, lengths = segment.at(stop), lengths | {stop - start}
    assert first or len(lengths) <= 3  # each is compiled


def test_the_guess_at_a_step_grows_with_its_loops_and_its_arrays():
    def scanned(x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=1000)[0]

    small, large = (jax.ShapeDtypeStruct((n, n), "float32") for n in (1, 10**5))
    assert Work.of(jnp.sin, small).operations == 1 and Work.of(scanned, small).operations == np.inf
    assert min(Work.of(scanned, small), Work.of(jnp.sin, large)).seconds > 50 * Work.of(jnp.sin, small).seconds
    assert Work.of(jnp.matmul, large, large).seconds > 1000 * Work.of(jnp.sin, large).seconds


def test_under_jit_every_loop_of_the_draws_has_a_known_length_and_the_run_is_the_same(monkeypatch):
    monkeypatch.setattr("jaxmc.mcmc.verdict.excuse_short_chains", lambda *_: {})  # whose loop comes after the draws
    with as_on_gpu():
        traced = jax.jit(lambda key: outcome(walk(key))).trace(key())
    assert "while" not in primitives(traced.jaxpr.jaxpr)
    assert_close(traced.lower().compile()(key()), outcome(walk(key())))


CHUNKS = {"within a draw": 2, "within an observation": 4, "of observations": 50}


@pytest.mark.parametrize("record", [None, pytest.param(jaxmc.moments(), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", cases(CHUNKS, exhaustive=["within an observation", "of observations"]))
def test_called_directly_in_chunks_of_any_size_the_run_is_the_same(name, record, monkeypatch):
    chunks_of(CHUNKS[name], monkeypatch)
    with as_on_gpu():
        run = walk(key(), record=record)
    assert_close(outcome(run), outcome(walk(key(), record=record)))


def test_a_run_that_is_interrupted_and_resumed_equals_the_unbroken_one(tmp_path, monkeypatch):
    def sample(path):
        options = {"num_chains": 64, "num_draws": 40, "num_warmup": 60, "checkpoint": path}
        return quietly(jaxmc.sample, key(), normal, 0.0, jaxmc.random_walk(), **options)

    def interrupted(self, parts, write=Archive.write):
        write(self, parts)
        if "chains" in parts and len(stops) < 4:  # twice in the burn-in's 20 steps, and twice in the draws
            stops.append(set(parts))
            raise KeyboardInterrupt

    stops = []
    chunks_of(10, monkeypatch)
    monkeypatch.setattr(progress, "_SAVE_EVERY", 0)
    monkeypatch.setattr(progress, "_SAVE_SHARE", np.inf)
    monkeypatch.setattr("jaxmc.mcmc.driver.buffer_shape", lambda job, chains, _: (16, chains))  # so that chunks wrap
    with as_on_gpu():
        whole = sample(None)
        monkeypatch.setattr(Archive, "write", interrupted)
        for _ in range(4):
            with pytest.raises(KeyboardInterrupt):
                sample(tmp_path / "run")
        run = sample(tmp_path / "run")
        first, again = (quietly(jaxmc.resume, run, 40).draws for _ in range(2))  # donation must spare the run's state
    assert "burn_in" in stops[0] and "clock" in stops[-1]
    assert_same(outcome(run), outcome(whole))
    assert_same(first, again)
    assert_covers(quietly(run.expectation, jnp.square), 1, at_most=0.1)


def two_modes(x, gap):
    return jnp.logaddexp(normal(x), normal((x - gap) / 2) - jnp.log(12.0))


@pytest.mark.exhaustive
def test_under_jit_and_vmap_each_run_takes_the_case_for_its_modes():
    def share(gap):
        return jaxmc.sample(key(), two_modes, jnp.zeros(2), args=(gap,)).expectation(lambda x: x[0])

    gaps = np.float32([0.1, 20])
    with as_on_gpu():
        estimates = jax.jit(jax.vmap(share))(gaps)
    assert estimates.reliable.all()
    assert_covers(estimates, gaps / 4, at_most=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["nested", "binomial"])
def test_under_jit_a_hierarchy_takes_the_case_for_its_latents(name, monkeypatch):
    def sample(key):
        model = getattr(hierarchies, name)().posterior
        run = jaxmc.sample(key, model.logdensity, model.init, constraints=model.constraints, num_chains=256)
        return run.expectation(), run.converged, run.kernel.latents.found.depth

    with as_on_gpu():
        known, converged, depth = jax.jit(lambda key: sample(key))(key())
        monkeypatch.setattr("jaxmc.mcmc.driver.cases", lambda job, kernel: [(True, kernel)])
        tested = jax.jit(lambda key: sample(key))(key())[0]
    assert converged and depth > 0
    assert_covers(known, tested.value)
