"""Flax's pooling functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jops.ops import pool
from jops.shapes.arguments import PerAxis, frozen
from jops.shapes.errors import in_terms_of
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding


def _options(window_shape: Any, strides: Any, **others: Any) -> dict[str, Any]:
    strides = frozen(strides, "strides")
    x = others.pop("inputs")
    return {
        "x": x,
        "window": window_shape,
        "strides": 1 if strides in (None, ()) else strides,
        **others,
    }


@in_terms_of("max_pool", keep_layouts=True, x="inputs", window="window_shape")
def max_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jops.max_pool` with Flax's arguments, in which strides default to 1."""
    return pool.max_pool(**_options(**locals()))


@in_terms_of("min_pool", keep_layouts=True, x="inputs", window="window_shape")
def min_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The minimum of each window. The arguments are those of `max_pool`."""
    return pool.min_pool(**_options(**locals()))


@in_terms_of("avg_pool", keep_layouts=True, x="inputs", window="window_shape")
def avg_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jops.avg_pool` with Flax's arguments, in which strides default to 1."""
    return pool.avg_pool(**_options(**locals()))
