"""Layers for Flax NNX.

They take Flax's arguments and defaults, and make the same parameters from the same
seed, so a checkpoint moves either way. Each adds `layout`, which describes its input
and output, and `padding_mode` and `implementation`, as in `jops.conv`. The parameters
keep Flax's shapes whatever those are.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jops.layers import conv
from jops.layers.extra import needs_flax
from jops.layers.pool import avg_pool, max_pool, min_pool
from jops.ops.activations import Activation, as_function
from jops.ops.sharding import OutSharding
from jops.shapes.arguments import PerAxis, frozen
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding

with needs_flax("jops.nnx"):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = [
    "Conv",
    "ConvTranspose",
    "DepthwiseConv",
    "FusedConv",
    "avg_pool",
    "max_pool",
    "min_pool",
]

_LECUN_NORMAL = nnx.initializers.lecun_normal()
_PER_AXIS = ("strides", "padding", "input_dilation", "kernel_dilation", "output_padding")


def _arguments(given: dict[str, Any], *own: str) -> dict[str, Any]:
    """The arguments of an `__init__` that go on to its base class."""
    arguments = {k: v for k, v in given.items() if k not in ("self", "__class__", *own)}
    # NNX takes arrays for state, but these must stay static.
    arguments |= {k: frozen(arguments[k], k) for k in _PER_AXIS if k in arguments}
    return arguments | {"kernel_size": conv.window_shape(given["kernel_size"], given["layout"])}


def _parameters(layer: Any) -> tuple[jax.Array, jax.Array | None]:
    return layer.kernel[...], None if layer.bias is None else layer.bias[...]


class Conv(nnx.Conv):
    """`flax.nnx.Conv`. The kernel is `(*kernel_size, in_features / groups, out_features)`.

    As in Flax, an integer `kernel_size` means one spatial axis, unless `layout` names
    more. A `conv_general_dilated` of your own is called in place of jops.

    Examples:
        >>> from flax import nnx
        >>> layer = jops.nnx.Conv(3, 8, 3, layout="NCHW", rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 3, 5, 5))).shape, layer.kernel.shape
        ((1, 8, 5, 5), (3, 3, 3, 8))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: PerAxis | None = 1,
        kernel_dilation: PerAxis | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        padding_mode: PaddingMode = "zeros",
        layout: str | None = None,
        implementation: str | None = None,
    ) -> None:
        arguments = _arguments(locals(), "padding_mode", "layout", "implementation")
        conv.channel_shape(in_features, out_features, feature_group_count)
        super().__init__(**arguments)
        self.layout, self.implementation = layout, implementation
        self.padding_mode = frozen(padding_mode, "padding_mode")

    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        if self.conv_general_dilated is not lax.conv_general_dilated:
            conv.refuse_padding_mode(self)
            stock = super().__call__
            return conv.channels_last(self, inputs, lambda x: stock(x, out_sharding))
        return conv.convolve(
            self,
            inputs,
            *_parameters(self),
            self.feature_group_count,
            out_sharding=out_sharding,
        )

    def stream(self, inputs: jax.Array, state: jax.Array | None = None) -> conv.Chunk:
        """One chunk of a causal layer's result, and the next state. See `jops.stream_conv`."""
        if self.conv_general_dilated is not lax.conv_general_dilated:
            raise TypeError("A layer with a `conv_general_dilated` of its own cannot stream.")
        return conv.convolve(
            self, inputs, *_parameters(self), self.feature_group_count, state=state
        )


class DepthwiseConv(Conv):
    """A `Conv` with one group per channel, each with `multiplier` outputs.

    The kernel is `(*kernel_size, 1, in_features * multiplier)`.
    """

    def __init__(
        self,
        in_features: int,
        kernel_size: PerAxis,
        strides: PerAxis | None = 1,
        *,
        multiplier: int = 1,
        padding: Padding = "SAME",
        input_dilation: PerAxis | None = 1,
        kernel_dilation: PerAxis | None = 1,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        promote_dtype: Callable[..., Any] = promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        padding_mode: PaddingMode = "zeros",
        layout: str | None = None,
        implementation: str | None = None,
    ) -> None:
        arguments = _arguments(locals(), "multiplier")
        outputs = in_features * conv.count(multiplier, "multiplier")
        super().__init__(out_features=outputs, feature_group_count=in_features, **arguments)


class FusedConv(Conv):
    """`activation(Conv(inputs) + residual)`, as `jops.fused_conv` computes it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis | None = 1,
        *,
        activation: Activation = None,
        padding: Padding = "SAME",
        input_dilation: PerAxis | None = 1,
        kernel_dilation: PerAxis | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        promote_dtype: Callable[..., Any] = promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        padding_mode: PaddingMode = "zeros",
        layout: str | None = None,
        implementation: str | None = None,
    ) -> None:
        super().__init__(**_arguments(locals(), "activation"))
        self.activation = activation

    def __call__(  # type: ignore[override]
        self,
        inputs: jax.Array,
        residual: jax.Array | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        return conv.convolve(
            self,
            inputs,
            *_parameters(self),
            self.feature_group_count,
            residual=residual,
            activation=self.activation,
            out_sharding=out_sharding,
        )

    def stream(self, inputs: jax.Array, state: jax.Array | None = None) -> conv.Chunk:
        """As `Conv.stream`, with the activation."""
        y, state = super().stream(inputs, state)
        return as_function(self.activation)(y), state


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with groups and `output_padding`.

    The kernel is `(*kernel_size, in_features / groups, out_features)`, or with
    `transpose_kernel`, `(*kernel_size, out_features / groups, in_features)`.

    With `convention="torch"` the layer is `jops.conv_transpose`, and so PyTorch's
    layer: numeric padding crops, and the kernel has the second shape above. In 2-D,
    that is PyTorch's `weight.transpose(2, 3, 1, 0)`.

    Examples:
        >>> from flax import nnx
        >>> layer = jops.nnx.ConvTranspose(
        ...     4, 2, (3, 3), 2, padding=1, output_padding=1, convention="torch",
        ...     rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 5, 5, 4))).shape
        (1, 10, 10, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis,
        strides: PerAxis | None = None,
        *,
        padding: Padding = "SAME",
        kernel_dilation: PerAxis | None = None,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        transpose_kernel: bool = False,
        promote_dtype: Callable[..., Any] = promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        feature_group_count: int = 1,
        output_padding: PerAxis = 0,
        convention: Literal["flax", "torch"] = "flax",
        padding_mode: PaddingMode = "zeros",
        layout: str | None = None,
        implementation: str | None = None,
    ) -> None:
        arguments = _arguments(
            locals(),
            "feature_group_count",
            "convention",
            "padding_mode",
            "layout",
            "implementation",
        )
        self.output_padding = arguments.pop("output_padding")
        swapped = conv.is_swapped(transpose_kernel, convention)
        channels = conv.channel_shape(in_features, out_features, feature_group_count, swapped)
        shape = (*arguments["kernel_size"], *channels)
        # Flax has no groups here, so the shape that it asks for is replaced.
        arguments["kernel_init"] = lambda key, _, dtype: kernel_init(key, shape, dtype)
        arguments["transpose_kernel"] = swapped
        super().__init__(**arguments)
        self.kernel_shape, self.feature_group_count = shape, feature_group_count
        self.convention, self.layout, self.implementation = convention, layout, implementation
        self.padding_mode = frozen(padding_mode, "padding_mode")

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return conv.convolve_transposed(self, inputs, *_parameters(self))

    def stream(self, inputs: jax.Array, state: jax.Array | None = None) -> conv.Chunk:
        """As `Conv.stream`. See `jops.stream_conv_transpose`."""
        return conv.convolve_transposed(self, inputs, *_parameters(self), state=state)
