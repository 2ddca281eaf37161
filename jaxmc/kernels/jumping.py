"""Metropolis jumps between separated modes (Pompe, Holmes and Latuszynski 2020). The warm-up adds them to a kernel.

Each step gives a chain at x a label k, with the probability r(k | x) that `Modes.log_claims` gives. The pair then has
the density p(x) r(k | x), whose marginal is p however poor the fits are. A jump proposes the label j with probability
q(j), and the point that lies in that mode as x does in its own:

    y = centre_j + F_j F_k^-1 (x - centre_k),    accepted by    p(y) r(j | y) q(k) |F_j| / (p(x) r(k | x) q(j) |F_k|).

For j = k it proposes a fresh draw from the fit instead. Then the kernel that it wraps takes a step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.devices import to_host
from jaxmc.core.target import Target
from jaxmc.core.tree import PyTree, only_if, pytree, where
from jaxmc.distributions.discrete import Categorical
from jaxmc.kernels.accept import accept
from jaxmc.kernels.adaptive import Point
from jaxmc.kernels.base import Kernel, Setting, Targets, Traits, Values, restart
from jaxmc.kernels.combinator import Wrapper
from jaxmc.kernels.info import Info
from jaxmc.kernels.leapfrog import Hamiltonian
from jaxmc.random.noise import Noise
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.modes import MAX_SIZE, Modes

_EVEN = 0.1  # the share of proposals that ignore the estimated weights, which may be far off


class Labelled(NamedTuple):
    state: Any
    label: jax.Array
    log_claim: jax.Array  # of that mode on the chain
    jumped: jax.Array


@pytree
class Jumping(Wrapper):
    """It has the state of `kernel`, and shows that kernel's settings as its own."""

    kernel: Any
    modes: Modes

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        modes, zeros = self.modes, jnp.zeros(noise.num_chains, jnp.int32)
        chain = Labelled(state, zeros, zeros.astype(modes.centres.dtype), zeros > 0)
        chain = only_if(modes.is_several, lambda chain: self._jump(noise["jump"], target, chain.state), chain)
        state, info = self._move_locally(noise, target, chain)
        inside = jnp.arange(len(modes.centres))[:, None] == chain.label
        events = info.events | {"_in_mode": inside, "_entered": inside & chain.jumped}
        return state, dataclasses.replace(info, events=events)

    def _jump(self, noise: Noise, target: Target, state: Any) -> Labelled:
        modes, old = self.modes, self._point(target, state)
        claims = modes.log_claims(old.coordinates)
        log_q = jnp.log((1 - _EVEN) * modes.weights + _EVEN * modes.in_use / modes.size).astype(claims.dtype)
        k, j = Categorical.draw(noise["label"], claims), Categorical.draw(noise["choice"], log_q[:, None])
        z = modes.whiten(k, old.coordinates)
        fresh = jnp.where(j == k, noise["fresh"].normal(z.shape[:1], z.dtype), z)
        new = self.evaluate(target, y := modes.restore(j, fresh))
        old_claim, new_claim = _pick(claims, k), _pick(modes.log_claims(new.coordinates), j)
        terms = (modes.log_volumes - log_q)[:, None]
        log_hastings = _pick(terms, j) - _pick(terms, k) + jnp.sum(fresh**2 - z**2, 0) / 2
        log_ratio = new.logdensity - old.logdensity + (new_claim - old_claim + log_hastings)
        log_ratio = jnp.where(modes.reaches(j, y), log_ratio, -jnp.inf)
        stay, go = Labelled(old, k, old_claim, k != k), Labelled(new, j, new_claim, j != k)
        chain, info = accept(noise, stay, go, new.logdensity, log_ratio)
        return chain._replace(state=self._place(target, state, chain.state, info.accepted))

    def trimmed(self) -> Kernel:
        """Outside a trace: with no room for more modes than there are, which runs faster. One mode needs no jumps."""
        count, rest = int(self.modes.count), self._with(kernel=None, modes=dataclasses.replace(self.modes, count=None))
        return self.kernel if count == 1 else jax.tree.map(lambda x: x[:count], to_host(rest))._with(kernel=self.kernel)

    def _point(self, target: Target, state: Any) -> Point:
        raise NotImplementedError

    def evaluate(self, target: Target, coordinates: jax.Array) -> Point:
        raise NotImplementedError

    def _place(self, target: Target, state: Any, point: Point, moved: jax.Array) -> Any:
        raise NotImplementedError

    def _move_locally(self, noise: Noise, target: Target, chain: Labelled) -> tuple[Any, Info]:
        raise NotImplementedError

    def start(self, target: Target, value: PyTree) -> Any:
        return self.kernel.start(target, value)

    def restart(self, target: Target, value: PyTree, old: Any) -> Any:
        return restart(self.kernel, target, value, old)

    def read(self, target: Target, state: Any) -> PyTree:
        return self.kernel.read(target, state)

    def height(self, target: Target, state: Any) -> jax.Array:
        return self.kernel.height(target, state)

    def move(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        if len(values) == 2:
            return self.kernel.couple(noise, targets, values)
        state, info = self.advance(noise, targets[0], self.start(targets[0], values[0]))
        return (self.read(targets[0], state),), info

    def bind(self, setting: Setting) -> Any:
        """The modes are those of one whole target, so a kernel whose target changes has no use for them."""
        if setting.nested:
            return self.kernel.bind(setting)
        return jax.tree.map(jnp.asarray, self._with(kernel=None))._with(kernel=self.kernel.bind(setting))

    def begin_tuning(self, num_chains: int) -> Any:
        return self.kernel.begin_tuning(num_chains)

    def traits(self) -> Traits:
        inner = self.kernel.traits()
        return dataclasses.replace(inner, cost=lambda: inner.cost() + (self.modes.size > 1))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "kernel":
            raise AttributeError(name)
        return getattr(self.kernel, name)


@pytree
class JumpingHamiltonian(Jumping):
    """Each chain's trajectory has the metric of its mode, times that mode's entry of `scales`."""

    scales: jax.Array

    def _point(self, target: Target, state: Point) -> Point:
        return state

    def evaluate(self, target: Target, coordinates: jax.Array) -> Point:
        return self.kernel.evaluate(target, coordinates)

    def _place(self, target: Target, state: Point, point: Point, moved: jax.Array) -> Point:
        return point

    def _move_locally(self, noise: Noise, target: Target, chain: Labelled) -> tuple[Point, Info]:
        """The kernel is reversible for p, so a second test, of r alone, makes it so for p r (Christen and Fox 2005)."""
        local = self.kernel._with(metric=_ByMode(self.modes, self.scales, chain.label))

        def keep_label(moved: tuple[Point, Info]) -> tuple[Point, Info]:
            new, info = moved
            log_ratio = _pick(self.modes.log_claims(new.coordinates), chain.label) - chain.log_claim
            point, second = accept(noise["label"], chain.state, new, new.logdensity, log_ratio)
            return point, dataclasses.replace(info, accepted=info.accepted * second.accepted)

        return only_if(self.modes.is_several, keep_label, local.advance(noise, target, chain.state))


@pytree
class JumpingTempering(Jumping):
    """The coldest rung jumps. The kernel was tuned without the `unseen` modes, so its moves there are not judged."""

    unseen: jax.Array

    def _point(self, target: Target, state: Any) -> Point:
        return self.evaluate(target, target.space.unconstrain(self.read(target, state)))

    def evaluate(self, target: Target, coordinates: jax.Array) -> Point:
        return Point(coordinates, target.free_logdensity(coordinates))

    def _place(self, target: Target, state: Any, point: Point, moved: jax.Array) -> Any:
        value = where(moved, target.space.constrain(point.coordinates)[0], self.read(target, state))
        return state.with_cold(value)

    def _move_locally(self, noise: Noise, target: Target, chain: Labelled) -> tuple[Any, Info]:
        state, info = self.kernel.advance(noise, target, chain.state)
        return state, info.only(~self.unseen[chain.label])


@dataclasses.dataclass(frozen=True)
class _ByMode:
    """What a `Hamiltonian` uses of a `Metric`, with a factor for each chain."""

    modes: Modes
    scales: jax.Array
    labels: jax.Array

    @property
    def dimension(self) -> int:
        return self.modes.centres.shape[1]

    def displace(self, z: jax.Array) -> jax.Array:
        return self.modes.by_label(self.labels, lambda k: self._of(k).displace(z))

    def force(self, gradient: jax.Array) -> jax.Array:
        return self.modes.by_label(self.labels, lambda k: self._of(k).force(gradient))

    def _of(self, k: Any) -> Metric:
        metric = self.modes.metric(k)
        return Metric(self.scales[k] * metric.factor, metric.low_rank)


def may_jump(kernel: Kernel) -> bool:
    """Whether the warm-up of this bound kernel sends scouts, and may make it a `JumpingHamiltonian`."""
    return isinstance(kernel, Hamiltonian) and "metric" not in kernel.fixed and kernel.dimension <= MAX_SIZE


def without_jumps(kernel: Kernel) -> Kernel:
    return kernel.kernel if isinstance(kernel, Jumping) else kernel


def _pick(rows: jax.Array, labels: jax.Array) -> jax.Array:
    """Each chain's entry in the row that its label names."""
    return jnp.sum(jnp.where(jnp.arange(len(rows))[:, None] == labels, rows, 0), 0)
