"""Normal draws from random bits, to float32 precision in few operations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# z = (1 - t) P(w) / Q(w) with w = -log(t (2 - t)) is the normal quantile whose two-sided tail is t. The coefficients
# are a minimax fit on 2**-32 <= t < 1, with a relative error of 1.1e-7. The variable w is from Giles (2010).
_P = (2.9289495e-05, 0.00099931658, 0.0118742381, 0.0898258443, 0.452381172, 1.25331428)
_Q = (1.00849808e-06, 0.000169782577, 0.00227949597, 0.0326700942, 0.099151327, 1.0)
# -log(1 + m) = m L(m), within 2.1e-7 where 1 + m lies between the square roots of 1/2 and 2.
_L = (-0.118274777, 0.189019864, -0.20604676, 0.248813388, -0.33303298, 0.500019652, -1.00000325)
# sin(pi x / 2) = x S(x^2) and cos(pi x / 2) = C(x^2), within 5e-8 where |x| <= 1.
_S = (0.00015082056, -0.00467222791, 0.0796884805, -0.64596336, 1.57079629)
_C = (0.000858190594, -0.0208106275, 0.253650745, -1.23369821, 0.999999953)
_ROOT_HALF = np.float32(0.5**0.5).view(np.int32)


def beyond_which(tail: Any) -> Any:
    """The z with P(|Z| > z) = `tail`, for a float32 array of NumPy or JAX."""
    w = _minus_log(tail * (2 - tail))
    return (1 - tail) * _polynomial(_P, w) / _polynomial(_Q, w)


@jax.jit
def standard_normal(word: jax.Array) -> jax.Array:
    """A float32 normal from 32 random bits, by inversion: exactly symmetric, and reaching 6.2 standard deviations."""
    signed = (lax.bitcast_convert_type(word, jnp.int32) | 1).astype(jnp.float32) * 2.0**-31
    size = beyond_which(jnp.abs(signed))
    return lax.select(signed < 0, -size, size)


def box_muller(words: list[jax.Array], member: jax.Array) -> jax.Array:
    """One of four independent normals from four words (Box and Muller 1958): exactly symmetric, and reaching 6.5."""
    length, angle = (lax.select(member < 2, a, b) for a, b in zip(words[:2], words[2:], strict=True))
    radius = lax.sqrt(2 * _minus_log((length >> 1 | 1).view(np.int32).astype(np.float32) * 2.0**-31))
    x = (angle.view(np.int32) >> 1 | 1).astype(np.float32) * 2.0**-30  # half the circle, and the last bit says which
    cosine = (_polynomial(_C, x * x).view(np.uint32) ^ angle << 31).view(np.float32)
    return radius * lax.select(member & 1 == 0, cosine, x * _polynomial(_S, x * x))


def _minus_log(x: Any) -> Any:
    """Of a positive float32, so with no special cases to look out for."""
    bits = x.view(np.int32) - _ROOT_HALF
    m = ((bits & 0x7FFFFF) + _ROOT_HALF).view(np.float32) - 1
    return m * _polynomial(_L, m) - (bits >> 23).astype(np.float32) * math.log(2)


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, coefficients)
