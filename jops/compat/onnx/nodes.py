"""Runs one ONNX node."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jops.compat.attributes import refuse_unknown
from jops.compat.onnx import convolutions, pools, quantization
from jops.ops import adaptive, conv, layout
from jops.ops.dispatch import as_array
from jops.shapes.errors import in_terms_of

_NAMES: dict[str, Any] = {
    **{"x": "X", "y": "X", "w": "W", "bias": "B", "indices": "I"},
    **{"window": "kernel_shape", "padding": "pads", "dilation": "dilations", "groups": "group"},
    "output_size": "output_shape",
}
# By the numbers of `AttributeProto.AttributeType`.
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 7: "ints"}


def run_node(node: Any, *inputs: Any) -> tuple[jax.Array, ...]:
    """Runs one `onnx.NodeProto`, and gives one array per output that it names.

    The operators are Conv, ConvTranspose, ConvInteger, QLinearConv, MaxPool,
    AveragePool, LpPool, GlobalMaxPool, GlobalAveragePool, GlobalLpPool, MaxUnpool,
    Transpose, QuantizeLinear and DequantizeLinear. Ceil mode follows opset 22.

    Args:
        node: The node.
        *inputs: Its inputs in order. One that the node leaves unnamed may be None,
            or left out. MaxUnpool's `output_shape` must not be traced.
    """
    op = node.op_type
    if op not in OPERATORS or node.domain not in ("", "ai.onnx"):
        raise TypeError(f"run_node: the operator `{op}` of `node` is unsupported.")
    named = [name for name in node.input if name]
    if len(inputs) == len(named):
        given = iter(inputs)
        inputs = tuple(next(given) if name else None for name in node.input)
    elif len(inputs) != len(node.input):
        raise TypeError(f"{op}: `node` has the inputs {named}, but got {len(inputs)} `inputs`.")
    function = OPERATORS[op]
    parameters = inspect.signature(function).parameters
    known = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
    refuse_unknown(op, [a.name for a in node.attribute], known)
    attributes = {a.name: _attribute_value(op, a) for a in node.attribute}
    arrays: list[Any] = [
        x if x is None or isinstance(x, np.ndarray) else as_array(x, "inputs") for x in inputs
    ]
    if op == "MaxPool":
        arrays.append(any(node.output[1:]))
    with in_terms_of(op, **_NAMES):
        results = function(*arrays, **attributes)
    return results if isinstance(results, tuple) else (results,)


def _attribute_value(op: str, attribute: Any) -> Any:
    if attribute.type not in _ATTRIBUTE_FIELDS:
        raise TypeError(f"{op}: the attribute `{attribute.name}` has an unsupported type.")
    value = getattr(attribute, _ATTRIBUTE_FIELDS[attribute.type])
    if isinstance(value, bytes):
        return value.decode()
    return value if isinstance(value, int | float) else tuple(value)


def _transpose(x: Any, *, perm: Any = None) -> jax.Array:
    return layout.transpose(x, tuple(reversed(range(x.ndim))) if perm is None else perm)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": convolutions.with_attributes(conv.conv),
    "ConvInteger": convolutions.with_attributes(convolutions.conv_integer),
    "QLinearConv": convolutions.with_attributes(convolutions.qlinear_conv, weight=3),
    "ConvTranspose": convolutions.conv_transpose,
    "MaxPool": pools.max_pool,
    "AveragePool": pools.average_pool,
    "LpPool": pools.lp_pool,
    "GlobalMaxPool": functools.partial(pools.global_pool, adaptive.global_max_pool),
    "GlobalAveragePool": functools.partial(pools.global_pool, adaptive.global_avg_pool),
    "GlobalLpPool": pools.global_lp_pool,
    "MaxUnpool": pools.max_unpool,
    "Transpose": _transpose,
    "QuantizeLinear": quantization.quantize_linear,
    "DequantizeLinear": quantization.dequantize_linear,
}
