"""The table of operators.

An operator is a function of its inputs, and of its attributes by name. What was an attribute
in an older opset and is an input now has one parameter. `outputs` gets the count of those.
"""

import functools
from collections.abc import Callable
from typing import Any

from jops.compat.onnx import (
    convolutions,
    elementwise,
    indexing,
    norms,
    pools,
    quantization,
    reductions,
    resampling,
)
from jops.ops import adaptive, conv

Operator = Callable[..., Any]

ON_KNOWN_VALUES = elementwise.ARITHMETIC | reductions.REDUCTIONS | indexing.INDEXING
"""These give NumPy's arrays if they get only those."""

OPERATORS: dict[str, Operator] = {
    "Conv": convolutions.with_attributes(conv.conv),
    "ConvInteger": convolutions.with_attributes(convolutions.conv_integer),
    "QLinearConv": convolutions.with_attributes(convolutions.qlinear_conv, weight=3),
    "ConvTranspose": convolutions.conv_transpose,
    "DeformConv": convolutions.deform_conv,
    "MaxPool": pools.max_pool,
    "AveragePool": pools.average_pool,
    "LpPool": pools.lp_pool,
    "GlobalMaxPool": functools.partial(pools.global_pool, adaptive.global_max_pool),
    "GlobalAveragePool": functools.partial(pools.global_pool, adaptive.global_avg_pool),
    "GlobalLpPool": pools.global_lp_pool,
    "MaxUnpool": pools.max_unpool,
    **quantization.QUANTIZED,
    **ON_KNOWN_VALUES,
    **elementwise.ACTIVATIONS,
    **reductions.OTHERS,
    **norms.NORMS,
    **resampling.RESAMPLING,
}
_OLDER = elementwise.OLDER | resampling.OLDER
"""The opset in which an operator changed its meaning, and what it did before."""


def name_of(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def find(name: str, opset: int | None = None) -> Operator | None:
    if opset is not None and name in _OLDER and opset < _OLDER[name][0]:
        return _OLDER[name][1]
    return OPERATORS.get(name)
