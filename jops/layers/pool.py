"""Flax's pooling functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jops.ops import pool
from jops.shapes.arguments import PerAxis, frozen
from jops.shapes.errors import in_terms_of
from jops.shapes.padding import Padding


def _options(
    window_shape: Any, strides: Any, padding: Any, layout: Any, implementation: Any
) -> dict[str, Any]:
    strides = frozen(strides, "strides")
    return {
        "window": window_shape,
        "strides": 1 if strides in (None, ()) else strides,
        "padding": padding,
        "layout": layout,
        "implementation": implementation,
    }


@in_terms_of("max_pool", keep_layouts=True, x="inputs", window="window_shape")
def max_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jops.max_pool` with Flax's arguments, in which strides default to 1."""
    return pool.max_pool(
        inputs, **_options(window_shape, strides, padding, layout, implementation)
    )


@in_terms_of("min_pool", keep_layouts=True, x="inputs", window="window_shape")
def min_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The minimum of each window. The arguments are those of `max_pool`."""
    return pool.min_pool(
        inputs, **_options(window_shape, strides, padding, layout, implementation)
    )


@in_terms_of("avg_pool", keep_layouts=True, x="inputs", window="window_shape")
def avg_pool(
    inputs: ArrayLike,
    window_shape: PerAxis,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jops.avg_pool` with Flax's arguments, in which strides default to 1."""
    options = _options(window_shape, strides, padding, layout, implementation)
    return pool.avg_pool(inputs, count_include_pad=count_include_pad, **options)
