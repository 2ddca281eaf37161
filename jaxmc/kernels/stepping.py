"""`init`, `refresh` and `step`: a kernel in the user's own loop, on one chain or on many."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc._backend.compiled import compiled
from jaxmc._backend.launches import FULL_LAUNCH
from jaxmc._backend.settings import standard_numerics
from jaxmc._backend.tracers import is_traced, platform
from jaxmc.core.checksum import checksum
from jaxmc.core.derivatives import refuse_gradient, stopped
from jaxmc.core.errors import whole_number
from jaxmc.core.positions import PerChain, as_position, count_positions, make_space, one_position
from jaxmc.core.target import Model
from jaxmc.core.traced import as_args, functions
from jaxmc.core.tree import PyTree, chains_first, chains_last, only_if, repeat_chains, take_chains, where
from jaxmc.kernels.base import NO_GRADIENT, Kernel, Setting, check_kernel, continuous_leaves, restart, usable
from jaxmc.kernels.faults import audit
from jaxmc.kernels.info import Info
from jaxmc.kernels.retuning import acceptances, shares_rungs, tallies
from jaxmc.kernels.state import NOT_VALID, STALE, State
from jaxmc.random.noise import Noise, check_key, seed


@standard_numerics()
def init(kernel: Kernel, key: jax.Array, logdensity: Any, start: Any, args: Any, constraints: PyTree) -> State:
    single = not isinstance(start, PerChain)
    continuous = functools.partial(continuous_leaves, check_kernel(kernel, "kernel"))
    position = as_position(start if single else start.positions, continuous)
    count = 1 if single else count_positions(position)
    space = make_space(position if single else one_position(position), constraints)
    inputs = *_bind(kernel, logdensity, space, args, count), position
    bound, model, position = stopped(inputs)
    state, key_bits = _start(bound, model, position, key, single)
    _raise_if_unusable(state)
    if is_traced(state):
        state = _with(state, sound=state.sound & ~_audit_once(model, bound, state.value, key_bits))
    else:
        audit(model, bound, state.value, key_bits)
    return refuse_gradient(state, inputs, NO_GRADIENT)


@standard_numerics()
def refresh(kernel: Kernel, logdensity: Any, state: State, args: Any) -> State:
    inputs = _inputs(kernel, logdensity, state, args)
    if not is_traced(state.sound) and not np.all(state.sound):
        raise ValueError(f"Chain {np.argmin(state.sound)} is not valid. {NOT_VALID}")
    state = _refresh(*stopped(inputs))
    _raise_if_unusable(state)
    if not is_traced((inputs, state)):  # under `jit` it is in the user's loop, where a check would cost too much
        audit(inputs[1], inputs[0], state.value, np.zeros(2, np.uint32))
    return refuse_gradient(state, inputs, NO_GRADIENT)


@standard_numerics()
def step(kernel: Kernel, key: jax.Array, logdensity: Any, state: State, args: Any, count: Any) -> tuple[State, Info]:
    inputs = _inputs(kernel, logdensity, state, args)
    result = _step(*stopped(inputs), key, whole_number("num_steps", count), shares_rungs(kernel))
    return refuse_gradient(result, inputs, NO_GRADIENT)


def _inputs(kernel: Kernel, logdensity: Any, state: State, args: Any) -> tuple[Kernel, Model, State]:
    if not isinstance(state, State):
        raise TypeError(f"state must be what kernel.init or kernel.step returned, not a {type(state).__name__}.")
    if state.sound.ndim > 1:
        raise ValueError("This state came from vmap or scan, and holds several: use it under jax.vmap, or take one.")
    return *_bind(kernel, logdensity, state.space, args, len(state.sound)), state


def _bind(kernel: Kernel, logdensity: Any, space: Any, args: Any, num_chains: int) -> tuple[Kernel, Model]:
    model = Model.of(logdensity, space, args := as_args(args))
    return kernel.bind(Setting.of(model, args, num_chains)), model


def _raise_if_unusable(state: State) -> None:
    if not is_traced(state.sound) and not np.all(state.sound):
        chain = int(np.argmin(state.sound))
        raise ValueError(
            f"The log-density, or its gradient, is not finite at the position {take_chains(state.value, chain)}"
            f"{'' if state.single else f' of chain {chain}'}. Start inside the support, and any constraints."
        )


def _with(state: State, **changes: Any) -> State:
    """`replace`, which would otherwise read the position and so move the chains to it."""
    return dataclasses.replace(state, position=None, **changes)


def _key_bits(key: jax.Array) -> jax.Array:
    """A Threefry key's own words. Encrypting them, as `seed` does, takes as long as a cheap step of 64 chains."""
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else seed(jax.random.clone(key))


@compiled(quick=True, static=(4,))
def _start(kernel: Kernel, model: Model, position: PyTree, key: jax.Array, single: bool) -> tuple[State, jax.Array]:
    """The key is not spent: only the audit draws from it."""
    value = repeat_chains(position, 1) if single else chains_last(position)
    sound = jnp.ones(jax.tree.leaves(value)[0].shape[-1], bool)
    return _refresh.fn(kernel, model, State(value, sound, None, STALE, model.space, single)), _key_bits(check_key(key))


@jax.custom_batching.custom_vmap
def _audit_once(model: Model, kernel: Kernel, value: PyTree, key_bits: jax.Array) -> jax.Array:
    """Under `vmap`, chains that share their kernel and their target share one audit."""
    return jnp.asarray(audit(model, kernel, value, key_bits))


@_audit_once.def_vmap
def _audit_batch(size: int, batched: list[Any], *inputs: Any) -> tuple[jax.Array, bool]:
    if any(jax.tree.leaves(batched[:2])):
        return jax.vmap(_audit_once.fun, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))(*inputs), True
    return _audit_once(*jax.tree.map(lambda flag, x: x[0] if flag else x, tuple(batched), inputs)), False


def _has_cache(kernel: Kernel) -> bool:
    return type(kernel).start is not Kernel.start


def _checksum(kernel: Kernel, model: Model) -> Any:
    """Of all that a cache can depend on, besides the position."""
    return checksum((model, functions(kernel), getattr(kernel, "latents", None))) if _has_cache(kernel) else STALE


@compiled(quick=True)
def _refresh(kernel: Kernel, model: Model, state: State) -> State:
    target, value = model.target(), model.space.wrap(state.value)
    cache = restart(kernel, target, value, state.cache) if _fits(kernel, model, state) else kernel.start(target, value)
    sound = state.sound & usable(kernel, target, cache) & model.space.contains(value)
    cache = cache if _has_cache(kernel) else None
    return _with(state, value=value, sound=sound, cache=cache, checksum=_checksum(kernel, model))


def _fits(kernel: Kernel, model: Model, state: State) -> bool:
    """Whether the state has a cache of the kind that this kernel keeps."""
    if state.cache is None:
        return False
    fresh = jax.eval_shape(lambda: kernel.start(model.target(), state.value))
    kinds = [(jax.tree.structure(x), [(y.shape, y.dtype) for y in jax.tree.leaves(x)]) for x in (fresh, state.cache)]
    return kinds[0] == kinds[1]


def _up_to_date(kernel: Kernel, model: Model, state: State) -> State:
    """`state`, refreshed if its cache was computed for another target or position."""
    if not _has_cache(kernel):
        return _with(state, value=model.space.wrap(state.value), cache=None, checksum=STALE)
    if not _fits(kernel, model, state):
        return _refresh(kernel, model, state)
    wanted = _checksum(kernel, model)
    stale, renew = state.checksum != wanted, functools.partial(_refresh, kernel, model)
    if platform() != "cpu" and _is_cheap(model, len(state.sound)):
        return _with(where(stale, renew(state), state), checksum=wanted)
    return _with(only_if(stale, renew, state), checksum=wanted)


def _is_cheap(model: Model, num_chains: int) -> bool:
    """Whether an accelerator evaluates it in a few short launches, which take less time than a wait by the host."""
    loops = model.density is not None and model.density.program.has_loop
    return not loops and model.width * num_chains <= FULL_LAUNCH


@compiled()
def _transition(kernel: Kernel, model: Model, noise: Noise, cache: Any) -> tuple[Any, Any]:
    """The next state, and what is added up over steps."""
    cache, info = kernel.advance(noise, model.target(), cache)
    return cache, (info.without_evidence(), acceptances(kernel, info))


@compiled(static=(4, 5))
def _step(kernel: Kernel, model: Model, state: State, key: jax.Array, count: int, coldest: bool) -> tuple[State, Info]:
    seed(key)  # checks the key, and marks it as spent
    state = _up_to_date(kernel, model, state)
    # One chain has no use for the main loop's noise, in which four share a counter.
    noise = Noise.of(_key_bits(key), len(state.sound), None if state.single else np.int32(0))["step"]
    cache = state.cache if _has_cache(kernel) else state.value

    def advance(number: Any, cache: Any) -> tuple[Any, Any]:
        return _transition(kernel, model, noise.at(number), cache)

    def add_step(number: jax.Array, carry: Any) -> Any:
        cache, new = advance(number, carry[0])
        return cache, jax.tree.map(jnp.add, carry[1], new)

    if count == 1:
        cache, (info, accepted) = advance(0, cache)
    else:
        shapes = jax.eval_shape(advance, np.int32(0), cache)[1]
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.int32 if x.dtype == bool else x.dtype), shapes)
        cache, (info, accepted) = jax.lax.fori_loop(np.int32(0), np.int32(count), add_step, (cache, zeros))

    sound = state.sound & ~info.invalid()
    info = info.over_steps(count).with_events(invalid=~sound)
    info = take_chains(info, 0) if state.single else chains_first(info)
    value = kernel.read(model.target(), cache)
    state = _with(state, value=value, sound=sound, cache=cache if _has_cache(kernel) else None)
    return state, dataclasses.replace(info, evidence=tallies(kernel, accepted, sound, coldest))
