"""Runs one ONNX node."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jops.compat.attributes import refuse_unknown
from jops.compat.onnx import operators
from jops.compat.onnx.values import Fixed, Known, in_jax, is_known
from jops.ops.dispatch import as_array
from jops.primitives.base import standard_promotion
from jops.shapes.arguments import frozen
from jops.shapes.errors import in_terms_of

_NAMES: dict[str, Any] = {
    **{"x": "X", "y": "X", "w": "W", "bias": "B", "indices": "I", "offsets": "offset"},
    **{"window": "kernel_shape", "padding": "pads", "dilation": "dilations", "groups": "group"},
    **{"output_size": "output_shape", "factor": "blocksize", "padding_mode": "mode"},
}
# By the numbers of `AttributeProto.AttributeType`.
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 6: "floats", 7: "ints", 8: "strings"}


def run_node(node: Any, *inputs: Any) -> tuple[jax.Array, ...]:
    """Runs one `onnx.NodeProto` as the newest opset defines it.

    Args:
        node: The node. Its operator is any that `load` knows.
        *inputs: Its inputs in order. One that the node leaves unnamed may be None,
            or left out. One that sets a shape must not be traced.

    Returns:
        One array for each output of the node.
    """
    op = operators.name_of(node)
    if (function := operators.find(op)) is None:
        raise TypeError(f"run_node: the operator `{op}` of `node` is unsupported.")
    named = [name for name in node.input if name]
    if len(inputs) == len(named):
        given = iter(inputs)
        inputs = tuple(next(given) if name else None for name in node.input)
    elif len(inputs) != len(node.input):
        raise TypeError(f"{op}: `node` has the inputs {named}, but got {len(inputs)} `inputs`.")
    arrays = [x if is_known(x) else as_array(x, "inputs") for x in inputs]
    return tuple(map(in_jax, Node.of(node, function)(*arrays)))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A node with its attributes read and checked."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: operators.Operator
    attributes: dict[str, Any]

    @classmethod
    def of(cls, node: Any, function: operators.Operator) -> "Node":
        op, outputs = operators.name_of(node), list(node.output)
        while outputs and not outputs[-1]:
            outputs.pop()
        attributes = {a.name: _attribute_value(op, a) for a in node.attribute}
        signature = inspect.signature(function)
        parameters = signature.parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            refuse_unknown(op, attributes, parameters)
        if "outputs" in parameters:
            attributes["outputs"] = len(outputs)
        try:
            signature.bind(*node.input, **attributes)
        except TypeError as error:
            raise TypeError(f"{op}: `node` does not fit its operator: {error}.") from None
        return cls(op, node.name, tuple(node.input), tuple(outputs), function, attributes)

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        """That of each input."""
        every = inspect.signature(self.function).parameters.values()
        own = [p for p in every if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        return [own[min(i, len(own) - 1)] for i in range(len(self.inputs))]

    def inputs_that_are(self, *kinds: Any) -> list[str]:
        each = zip(self.inputs, self._parameters, strict=True)
        return [name for name, p in each if name and p.annotation in kinds]

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        each = list(zip(arrays, self._parameters, strict=True))
        data = [x for x, p in each if p.annotation != Known]
        stays_known = self.op in operators.ON_KNOWN_VALUES and all(map(is_known, data))

        def argument(x: Any, parameter: inspect.Parameter) -> Any:
            if x is None:
                return None if parameter.default is parameter.empty else parameter.default
            if parameter.annotation == Known:
                return frozen(x, parameter.name)
            is_plain = is_known(x) and x.dtype not in (object, np.int64, np.float64)
            # An operator may look at the values of a scalar or a fixed input.
            keeps = is_plain and (x.ndim == 0 or parameter.annotation == Fixed)
            return x if stays_known or (keeps and x is not arrays[0]) else in_jax(x)

        typed = {"dtype": arrays[0].dtype} if self.op == "Range" else {}
        with in_terms_of(self.op, **_NAMES), standard_promotion(), np.errstate(all="ignore"):
            results = self.function(
                *(argument(*pair) for pair in each), **self.attributes, **typed
            )
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) < len(self.outputs):
            raise TypeError(
                f"{self.op}: `node` has {len(self.outputs)} outputs, but its operator gives "
                f"{len(results)}."
            )
        return [
            y if isinstance(y, jax.Array) else np.asarray(y)
            for y in results[: len(self.outputs)]
        ]


def _attribute_value(op: str, attribute: Any) -> Any:
    field = _ATTRIBUTE_FIELDS.get(attribute.type)
    if field is None:
        raise TypeError(f"{op}: the attribute `{attribute.name}` has an unsupported type.")
    value = getattr(attribute, field)
    if field == "t":
        return importlib.import_module("onnx.numpy_helper").to_array(value)
    if field in ("s", "strings"):
        return value.decode() if field == "s" else tuple(each.decode() for each in value)
    return value if field in ("f", "i") else tuple(value)
