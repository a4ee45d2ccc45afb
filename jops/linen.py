"""Layers for Flax Linen.

They are the layers of `jops.nnx`, with `features` in place of `in_features` and
`out_features`, and they make the same parameters as Flax's from the same seed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from jops.layers import conv
from jops.layers.extra import needs_flax
from jops.layers.pool import avg_pool, max_pool, min_pool
from jops.ops.activations import Activation, as_function
from jops.shapes.arguments import PerAxis
from jops.shapes.margins import PaddingMode

with needs_flax("jops.linen"):
    from flax import linen

__all__ = [
    "Conv",
    "ConvTranspose",
    "DepthwiseConv",
    "FusedConv",
    "avg_pool",
    "max_pool",
    "min_pool",
]


def _parameters(
    layer: Any, channels: tuple[int, ...], features: int
) -> tuple[jax.Array, jax.Array | None]:
    shape = (*conv.window_shape(layer.kernel_size, layer.layout), *channels)
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    if not layer.use_bias:
        return kernel, None
    return kernel, layer.param("bias", layer.bias_init, (features,), layer.param_dtype)


@conv.in_layer_terms
def _check_stored(layer: Any, inputs: jax.Array, features: Callable[[int, int], int]) -> None:
    """Linen would blame the stored kernel for an input in another layout.

    `features` gives the input's channels from the kernel's last two sizes.
    """
    if layer.has_variable("params", "kernel"):
        *_, rows, columns = linen.meta.unbox(layer.get_variable("params", "kernel")).shape
        conv.check_input(layer, inputs, features(rows, columns))


def _convolve(layer: Any, inputs: jax.Array, features: int, groups: int, **further: Any) -> Any:
    _check_stored(layer, inputs, lambda rows, _: rows * groups)
    channels = conv.channel_shape(conv.input_features(layer, inputs), features, groups)
    return conv.convolve(
        layer, inputs, *_parameters(layer, channels, features), groups, **further
    )


def _has_hook(layer: Any) -> bool:
    return (layer.conv_general_dilated, layer.conv_general_dilated_cls) != (None, None)


def _refuse_hook(layer: Any) -> None:
    if _has_hook(layer):
        raise TypeError(f"{type(layer).__name__} takes no `conv_general_dilated`. Use Conv.")


class Conv(linen.Conv):
    """`flax.linen.Conv`, with `layout`. See `jops.nnx.Conv`.

    Examples:
        >>> layer = jops.linen.Conv(8, (3, 3))
        >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 5, 5, 3)))
        >>> variables["params"]["kernel"].shape
        (3, 3, 3, 8)
    """

    padding_mode: PaddingMode = dataclasses.field(default="zeros", kw_only=True)
    layout: str | None = dataclasses.field(default=None, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.layout is not None:
            self.kernel_size = conv.window_shape(self.kernel_size, self.layout)
        super().__post_init__()

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if _has_hook(self):
            conv.refuse_padding_mode(self)
            return conv.channels_last(self, inputs, super().__call__)
        return _convolve(self, inputs, *self._sizes(inputs))

    @linen.compact
    def stream(self, inputs: jax.Array, state: jax.Array | None = None) -> conv.Chunk:
        """One chunk of a causal layer's result, and the next state. See `jops.stream_conv`."""
        if _has_hook(self):
            raise TypeError("A layer with a `conv_general_dilated` of its own cannot stream.")
        y, following = _convolve(self, inputs, *self._sizes(inputs), state=state)
        return as_function(getattr(self, "activation", None))(y), following

    @linen.nowrap
    def _sizes(self, inputs: jax.Array) -> tuple[int, int]:
        """The features and the groups."""
        return self.features, self.feature_group_count


class DepthwiseConv(Conv):  # type: ignore[misc]
    """A `Conv` with one group per channel, each with `multiplier` outputs.

    Its first argument is `kernel_size`; the input sets `features` and the groups.
    """

    features: int = dataclasses.field(default=0, init=False, repr=False)
    feature_group_count: int = dataclasses.field(default=1, init=False, repr=False)
    multiplier: int = dataclasses.field(default=1, kw_only=True)

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        _refuse_hook(self)
        return _convolve(self, inputs, *self._sizes(inputs))

    @linen.nowrap
    def _sizes(self, inputs: jax.Array) -> tuple[int, int]:
        channels = conv.input_features(self, inputs)
        multiplier = conv.count(self.multiplier, "multiplier")
        _check_stored(self, inputs, lambda _, columns: columns // multiplier)
        return channels * multiplier, channels


class FusedConv(Conv):
    """`activation(Conv(inputs) + residual)`, as `jops.fused_conv` computes it."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)

    @linen.compact
    def __call__(self, inputs: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        _refuse_hook(self)
        return _convolve(
            self,
            inputs,
            self.features,
            self.feature_group_count,
            residual=residual,
            activation=self.activation,
        )


class ConvTranspose(linen.ConvTranspose):
    """`flax.linen.ConvTranspose`, with more arguments. See `jops.nnx.ConvTranspose`."""

    _: dataclasses.KW_ONLY
    feature_group_count: int = 1
    output_padding: PerAxis = 0
    convention: Literal["flax", "torch"] = "flax"
    padding_mode: PaddingMode = "zeros"
    layout: str | None = None
    implementation: str | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self._convolve(inputs)

    @linen.compact
    def stream(self, inputs: jax.Array, state: jax.Array | None = None) -> conv.Chunk:
        """As `Conv.stream`. See `jops.stream_conv_transpose`."""
        return self._convolve(inputs, state=state)

    @linen.nowrap
    def _convolve(self, inputs: jax.Array, **further: Any) -> Any:
        groups = self.feature_group_count
        swapped = conv.is_swapped(self.transpose_kernel, self.convention)
        _check_stored(self, inputs, lambda rows, columns: columns if swapped else rows * groups)
        channels = conv.channel_shape(
            conv.input_features(self, inputs), self.features, groups, swapped
        )
        return conv.convolve_transposed(
            self, inputs, *_parameters(self, channels, self.features), **further
        )
