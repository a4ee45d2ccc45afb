"""Convolution and pooling for JAX: any layout, checked shapes, fast gradients."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jops.ops.adaptive import (
    adaptive_avg_pool,
    adaptive_max_pool,
    global_avg_pool,
    global_max_pool,
)
from jops.ops.batch_norm import fold_batch_norm
from jops.ops.conv import conv, conv_transpose, depthwise_conv, fused_conv
from jops.ops.deform import deform_conv
from jops.ops.general import conv_general_dilated
from jops.ops.layout import convert_layout, kernel_shape, transpose
from jops.ops.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from jops.ops.pool import avg_pool, lp_pool, max_pool, min_pool, sum_pool
from jops.ops.quantize import dequantize, fake_quantize, quantize
from jops.ops.quantized_conv import quantized_conv
from jops.ops.resize import resize
from jops.ops.stream import stream_conv, stream_conv_transpose
from jops.ops.unpool import max_unpool
from jops.programs.accelerate import accelerate
from jops.programs.freeze import freeze
from jops.programs.quantizing import quantize_model
from jops.programs.summary import summary
from jops.shapes.errors import ShapeError

if TYPE_CHECKING:
    from jops import compat as compat
    from jops import linen as linen
    from jops import nnx as nnx

__all__ = [
    # Convolution
    "conv",
    "conv_transpose",
    "deform_conv",
    "depthwise_conv",
    "fused_conv",
    "stream_conv",
    "stream_conv_transpose",
    # Pooling
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "global_avg_pool",
    "global_max_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "min_pool",
    "sum_pool",
    # Resampling
    "fold",
    "pixel_shuffle",
    "pixel_unshuffle",
    "resize",
    "unfold",
    # Quantization
    "dequantize",
    "fake_quantize",
    "fold_batch_norm",
    "quantize",
    "quantized_conv",
    # Layouts
    "convert_layout",
    "kernel_shape",
    "transpose",
    # Whole programs
    "accelerate",
    "conv_general_dilated",
    "freeze",
    "quantize_model",
    "summary",
    # Errors
    "ShapeError",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use, so that `import jops` does not import Flax.
    if name in ("compat", "linen", "nnx"):
        return importlib.import_module(f"jops.{name}")
    raise AttributeError(f"module 'jops' has no attribute {name!r}")
