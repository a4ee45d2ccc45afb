"""Elementary functions of float32 vectors, each within a few units in the last place."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jops.codegen.values import (
    FLOAT,
    INT32,
    Value,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    pinned,
    select,
)

# The first part has so few bits that its product with any exponent is exact.
_LOG_2 = (0.693359375, math.log(2) - 0.693359375)
_ROUNDING = 1.5 * 2**23


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term is first. Steps are pinned, or LLVM would undo their interleaving."""
    *others, total = map(x.like, map(float, coefficients))
    for coefficient in reversed(others):
        total = pinned(multiply_add(total, x, coefficient))
    return total


@functools.cache
def _fitted(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _past_linear(r: float) -> float:
    return (math.expm1(r) - r) / r**2 if r else 0.5


def _reduced(x: Value) -> tuple[Value, Value]:
    """`(n, e)`, such that `exp(x) = 2**n * (1 + e)`. A NaN stays in `e`."""
    x = minimum(89.0, maximum(-104.0, x))
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDING)
    n = shifted - _ROUNDING
    r = multiply_add(n, -_LOG_2[1], multiply_add(n, -_LOG_2[0], x))
    e = multiply_add(r * r, _polynomial(r, _fitted(_past_linear, -0.347, 0.347, 4)), r)
    return shifted.view(INT32) - int(np.float32(_ROUNDING).view(np.int32)), e


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(FLOAT)


def _times_power_of_two(value: Value, n: Value) -> Value:
    """In two halves, since the power alone may be out of range."""
    return value * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp(x: Value) -> Value:
    n, e = _reduced(x)
    return _times_power_of_two(e + 1.0, n)


def _quick_exp(x: Value) -> Value:
    """It is zero for a result that is not normal, and infinite from 2**127.5 on."""
    n, e = _reduced(x)
    return (e + 1.0) * _power_of_two(maximum(n, -127))


def expm1(x: Value) -> Value:
    n, e = _reduced(x)
    return select(n.equals(0), e, _times_power_of_two(e + 1.0, n) - 1.0)


def logistic(x: Value) -> Value:
    return x.like(1.0) / (_quick_exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    e = expm1(abs(x) * -2.0)
    return intrinsic("copysign", e / (e + 2.0), x)


def _scaled_tail(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _tail(x: Value) -> Value:
    """`erfc(abs(x))`. It shares most steps of its exponential with that of its slope."""
    t = x.like(2.0) / (abs(x) + 2.0)
    scaled = t * _polynomial(t - 0.5, _fitted(_tail_near_half, 2 / 13 - 0.5, 0.5, 9))
    return scaled * _quick_exp(-(x * x))


def _tail_near_half(offset: float) -> float:
    return _scaled_tail(0.5 + offset)


def erfc(x: Value) -> Value:
    tail = _tail(x)
    return select(x < 0, 2.0 - tail, tail)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def erf(x: Value) -> Value:
    near = x * _polynomial(x * x, _fitted(_erf_over_x, 0.0, 0.5625, 5))
    return select(abs(x) < 0.75, near, intrinsic("copysign", 1.0 - _tail(x), x))
