"""The steps between a convolution's sums and its result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`activation(sums + bias + residual)`. The addends that it has follow the operands.

    `activation` is the name of a function in `jax.nn`. One that `is_partial` has a wide
    result only because more steps follow, and then a rounding to the operands' dtype.
    """

    bias: bool = False
    residual: bool = False
    activation: str | None = None
    is_partial: bool = False

    @classmethod
    def of(
        cls, bias: Any, residual: Any, activation: str | None
    ) -> tuple["Epilogue", list[Any]]:
        addends = [each for each in (bias, residual) if each is not None]
        return cls(bias is not None, residual is not None, activation), addends

    def apply(self, sums: jax.Array, addends: Sequence[jax.Array]) -> jax.Array:
        for addend in addends:
            sums += jax.lax.broadcast_to_rank(addend.astype(sums.dtype), sums.ndim)
        return getattr(jax.nn, self.activation)(sums) if self.activation else sums
