"""The steps between a convolution's sums and its results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jops.shapes.formula import IDENTITY, Formula


class Operands(NamedTuple):
    """`a` and `b` are those of the pass."""

    a: Any
    b: Any
    bias: Any = None
    zero_point: Any = None
    extras: Sequence[Any] = ()

    def flat(self) -> list[Any]:
        return [*(x for x in self[:-1] if x is not None), *self.extras]


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The results are those of `formula(sums + bias, *extras)`.

    An extra has the shape of the sums, or else ones before its last axis.

    Attributes:
        zero_point: Whether one int32 is taken from the bytes of the first operand.
        dtypes: Those of the results. With none, the one result has that of the problem.
        is_partial: Whether a wide result is only for further steps, after which it will
            be rounded to the dtype of the operands.
    """

    bias: bool = False
    zero_point: bool = False
    formula: Formula = IDENTITY
    dtypes: tuple[np.dtype, ...] = ()
    is_partial: bool = False

    def named(self, operands: Sequence[Any]) -> Operands:
        a, b, *others = operands
        bias, zero_point = (
            others.pop(0) if has else None for has in (self.bias, self.zero_point)
        )
        return Operands(a, b, bias, zero_point, others)


def is_whole(extra: Any) -> bool:
    """Whether it has the shape of the sums."""
    return any(n != 1 for n in extra.shape[:-1])


def with_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return sums
    return sums + jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)
