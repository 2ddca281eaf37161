"""The few directions in which a target is much wider or narrower than a diagonal metric says.

A dense metric takes d^2 operations a step, and more draws to fit than a warm-up has. This one takes 2 d k for k
directions. Like nutpie's (Seyboldt et al.), it minimises the Fisher divergence within the span of those directions.
"""

from typing import Any

import numpy as np

from jaxmc.core.tree import matmul, namespace, pytree
from jaxmc.tuning import linalg

RANK = 16
_WORTH = 2.0  # a ratio of variances. The fits to a round target that is not Gaussian stay under it.
_RIDGE = 1e-5  # added to variances of about 1, which bounds a stretch where float32 would give way
_POWER_STEPS = 3


@pytree
class LowRank:
    """The symmetric map I + U diag(s - 1) U^T, for orthonormal `directions` U and `stretches` s."""

    directions: Any
    stretches: Any

    @staticmethod
    def identity(size: int, rank: int, dtype: Any) -> "LowRank":
        return LowRank(np.zeros((size, rank), dtype), np.ones(rank, dtype))

    def times(self, z: Any, power: int = 1) -> Any:
        return z + matmul(self.directions * (self.stretches**power - 1), matmul(self.directions.T, z))

    def trimmed(self) -> "LowRank | None":
        """In NumPy: without the directions that are not stretched. Multiples of 8 keep most runs to one program."""
        rank = -(-np.count_nonzero(self.stretches != 1) // 8) * 8
        return LowRank(self.directions[:, :rank], self.stretches[:rank]) if rank else None

    @staticmethod
    def fit(positions: Any, gradients: Any, rank: int) -> "LowRank":
        """To `(coordinate, draw)` contrasts, scaled by the diagonal and by the root of their number.

        Even draws find the directions and odd ones measure them, or in many dimensions noise would pass for structure.
        The narrow directions are those of the largest gradients. The most stretched come first.
        """
        xp = namespace(positions)
        basis = xp.linalg.qr(xp.hstack([_leading(x[:, ::2], rank) for x in (gradients, positions)]))[0]
        x, g = (matmul(basis.T, x[:, 1::2]) for x in (positions, gradients))
        spread, stiffness = (2 * matmul(y, y.T) + _RIDGE * xp.eye(len(y), dtype=y.dtype) for y in (x, g))
        squares, vectors = linalg.eigh(linalg.geometric_mean(spread, stiffness))
        # Var(x) Var(g) >= 1 for a smooth density, and this floor on it keeps a flat direction from stretching for ever.
        squares = xp.minimum(squares, 2 * (vectors * matmul(spread, vectors)).sum(0))
        strength = xp.nan_to_num(abs(xp.log(squares)), nan=0, posinf=0)
        order = xp.argsort(-strength)[:rank]
        used = strength[order] > np.log(_WORTH)
        return LowRank(xp.where(used, matmul(basis, vectors[:, order]), 0), xp.where(used, squares[order] ** 0.5, 1))


def _leading(draws: Any, rank: int) -> Any:
    """Nearly the leading principal directions, by subspace iteration from some of the draws (Halko et al. 2011)."""
    xp = namespace(draws)
    basis = draws[:, :rank]
    for _ in range(_POWER_STEPS):
        basis = xp.linalg.qr(matmul(draws, matmul(draws.T, basis)))[0]
    return basis
