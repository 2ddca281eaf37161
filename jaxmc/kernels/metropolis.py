"""Metropolis and Metropolis-Hastings with the user's proposal, on any state."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.target import Target
from jaxmc.core.traced import Traced, trace, with_args
from jaxmc.core.tree import PyTree, is_float, pytree, static
from jaxmc.distributions.law import KEY, as_key, cast, check_fit
from jaxmc.kernels.accept import accept
from jaxmc.kernels.base import Kernel, Setting, Targets, Values, as_leafless
from jaxmc.kernels.images import wrapped_proposal
from jaxmc.kernels.info import Info
from jaxmc.kernels.proposals import as_source, bind_law, draw_together
from jaxmc.random.noise import Noise

_LAZINESS = 16  # rare enough to cost little, and often enough to turn a domain wall round within a few sweeps

Proposal = tuple[PyTree, jax.Array, Any]  # the value, whether it is sound, and log q(x | y) - log q(y | x)


def metropolis_hastings(proposal: Any) -> Kernel:
    """Draw y from q(y | x), and accept with probability min(1, p(y) q(x | y) / (p(x) q(y | x))) (Hastings 1970).

    `proposal(x, *args)` returns the distribution q(. | x), and in a Gibbs block x is the block. A distribution alone
    gives independence Metropolis-Hastings.

    >>> kernel = jaxmc.metropolis_hastings(lambda x: dist.Gamma(4.0, 4.0 / x))
    >>> run = jaxmc.sample(key, lambda x: 2 * jnp.log(x) - x, 1.0, kernel)
    >>> round(float(run.expectation().value))
    3
    """
    return MetropolisHastings(as_source(proposal, "metropolis_hastings"))


def metropolis(move: Callable[..., PyTree], symmetric: bool = True) -> Kernel:
    """Propose y = `move(key, x, *args)`, and accept with probability min(1, p(y) / p(x)). The move must be symmetric.

    With `symmetric=False` it returns `(y, log q(x | y) - log q(y | x) + log |Jacobian|)`, and that joins the ratio
    (Green 1995). In a sweep or a block, a move that is discrete or draws nothing is refused one time in 16. It may be a
    flip, and flips in a fixed order would otherwise never reach some states.

    >>> hop = jaxmc.metropolis(lambda key, k: k + jax.random.randint(key, (), -2, 3))
    >>> jaxmc.sample(key, lambda k: -jnp.abs(k) * 1.0, 0, hop).draws.dtype
    dtype('int32')
    """
    return Metropolis(as_leafless(move, "metropolis"), bool(symmetric))


class Proposing(Kernel):
    """The state is the value and its log-density."""

    separable = True

    def propose(self, noise: Noise, targets: Targets, values: Values) -> list[Proposal]:
        raise NotImplementedError

    def start(self, target: Target, value: PyTree) -> Any:
        return value, target.logdensity(value)

    def read(self, target: Target, state: Any) -> PyTree:
        return state[0]

    def height(self, target: Target, state: Any) -> jax.Array:
        return state[1]

    def advance(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        return decide(noise, target, state, *self.propose(noise, (target,), state[:1]))

    def couple(self, noise: Noise, targets: Targets, values: Values) -> tuple[Values, Info]:
        triples = zip(targets, values, self.propose(noise, targets, values), strict=True)
        results = [decide(noise, target, self.start(target, value), new) for target, value, new in triples]
        return tuple(state[0] for state, _ in results), results[0][1]


def decide(noise: Noise, target: Target, state: Any, proposal: Proposal) -> tuple[Any, Info]:
    value, sound, log_hastings = proposal
    logdensity = jnp.where(sound, target.logdensity(value), jnp.nan)
    return accept(noise, state, (value, logdensity), logdensity, logdensity - state[1] + log_hastings)


@pytree
class MetropolisHastings(Proposing):
    law: Any

    def bind(self, setting: Setting) -> Self:
        setting.need_density("metropolis_hastings")
        return self._with(law=bind_law(self.law, (setting.space.layout.example(),), setting, "proposal"))

    def propose(self, noise: Noise, targets: Targets, values: Values) -> list[Proposal]:
        draws = draw_together(noise["proposal"], self.law, [(x, ()) for x in values])
        proposals = []
        for x, (drawn, sound) in zip(values, draws, strict=True):
            y, log_hastings = wrapped_proposal(noise["image"], self.law, targets[0].space, x, drawn, lambda x: (x, ()))
            proposals.append((y, sound, log_hastings))
        return proposals


@pytree
class NearConditional(Proposing):
    """Independence Metropolis-Hastings from `law(position, *args)`, which must not read the block that it proposes.

    If that is the block's conditional, every proposal is accepted. If it is not, the step is still exact.
    """

    law: Any

    def bind(self, setting: Setting) -> Self:
        return self._with(law=bind_law(self.law, setting.given, setting, "proposal"))

    def propose(self, noise: Noise, targets: Targets, values: Values) -> list[Proposal]:
        givens = [target.given(value) for target, value in zip(targets, values, strict=True)]
        return [
            (y, sound, self.law.log_prob(x, *given) - self.law.log_prob(y, *given))
            for x, given, (y, sound) in zip(
                values, givens, draw_together(noise["proposal"], self.law, givens), strict=True
            )
        ]


@pytree
class Metropolis(Proposing):
    mover: Any
    symmetric: bool = static(default=True)
    lazy: bool = static(default=False)

    def bind(self, setting: Setting) -> Self:
        setting.need_density("metropolis")
        layout = setting.space.layout

        def move(words: jax.Array, *inputs: Any) -> tuple[PyTree, Any]:
            result = self.mover(as_key(words), *inputs)
            if self.symmetric:
                if type(result) is tuple and type(layout.numbered()) is not tuple:
                    raise TypeError(f"The move of {setting.name} gives a tuple. With a ratio, pass symmetric=False.")
                return jax.tree.map(jnp.asarray, result), None
            if not (type(result) is tuple and len(result) == 2 and jnp.shape(result[1]) == ()):
                raise TypeError(
                    f"With symmetric=False, the move of {setting.name} must return (proposal, log ratio), and the log "
                    "ratio must be one number."
                )
            return jax.tree.map(jnp.asarray, result)

        bound = isinstance(self.mover, Traced)
        mover = with_args(self.mover, setting.args) if bound else trace(move, KEY, layout.example(), args=setting.args)
        check_fit(mover.output[0], layout, f"The move of {setting.name}")
        discrete = not any(map(is_float, jax.tree.leaves(layout.example())))
        may_flip = discrete or "random_bits" not in mover.program.primitives
        return self._with(mover=mover, lazy=setting.nested and may_flip)

    def propose(self, noise: Noise, targets: Targets, values: Values) -> list[Proposal]:
        words = noise["proposal"].word((2,))

        def propose(x: PyTree) -> Proposal:
            (y, log_ratio), space = self.mover.over_chains(words, x), targets[0].space
            y, sound = cast(y, space.layout)
            log_ratio = 0 if log_ratio is None else log_ratio
            if self.lazy:  # the cipher makes the move's draws independent of these bits of its key
                log_ratio += jnp.where(words[0] < 2**32 // _LAZINESS, -jnp.inf, 0)
            return space.wrap(y), sound, log_ratio

        return list(map(propose, values))
