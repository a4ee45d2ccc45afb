"""Reads an ONNX file, and checks all that does not depend on its inputs."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jops.compat.onnx import operators as table
from jops.compat.onnx.model import Graph, Input, Model, sources
from jops.compat.onnx.nodes import Node
from jops.compat.onnx.values import Fixed, Known, dtype_of
from jops.shapes.dtypes import is_inexact

_OLDEST_OPSET = 9


def load(
    path_or_model: str | os.PathLike[str] | bytes | IO[bytes] | Any,
    operators: Mapping[str, table.Operator] | None = None,
) -> Model:
    """A whole ONNX graph as a model that runs under `jit`, trains, freezes and quantizes.

    It needs the `onnx` extra. The opset is 9 or later, with no control flow or sequences.

    Args:
        path_or_model: A file, its bytes, or an `onnx.ModelProto`. Weights in external files
            are read from beside a path.
        operators: Your own, by `op_type` or `"domain.op_type"`, before those of jops. Each
            gets a node's inputs as arrays or None, and its attributes by name, and gives an
            array or a tuple.

    Raises:
        ValueError: The file is damaged, or has operators that are unknown. It lists them.
    """
    try:
        import onnx.inliner
    except ImportError as error:
        raise ImportError(
            'load needs the `onnx` extra: pip install ".[onnx]" in a checkout of jops.'
        ) from error
    proto = (
        path_or_model if isinstance(path_or_model, onnx.ModelProto) else _read(path_or_model)
    )
    own = dict(operators or {})
    opsets = [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")]
    if not proto.graph.output or not proto.opset_import:
        raise _damaged("it has no outputs or no opset")
    if opsets and opsets[0] < _OLDEST_OPSET:
        raise ValueError(
            f"load: the model's opset is {opsets[0]}, but the oldest that is supported is "
            f"{_OLDEST_OPSET}. Convert it with `onnx.version_converter`."
        )
    if proto.functions:
        kept = [
            (f.domain, f.name)
            for f in proto.functions
            if {f.name, f"{f.domain}.{f.name}"} & set(own)
        ]
        proto = onnx.inliner.inline_selected_functions(proto, kept, exclude=True)
    nodes = _nodes(proto.graph, own, opsets[0] if opsets else None)
    stored = {each.name: _array(each) for each in proto.graph.initializer}
    inputs = [_input(each) for each in proto.graph.input if each.name not in stored]
    outputs = [each.name for each in proto.graph.output]
    _check_order(nodes, {*stored, *(each.name for each in inputs)}, outputs)
    read = {name for node in nodes for name in node.inputs} - sources(nodes, Known, Fixed)
    # Exporters also store the scalars of formulas, such as an epsilon, as initializers.
    names = [n for n, w in stored.items() if n in read and w.ndim and is_inexact(w.dtype)]
    weights = {name: jnp.array(stored.pop(name)) for name in names}
    return Model(weights, Graph(nodes, stored, inputs, outputs))


def _damaged(reason: Any) -> ValueError:
    return ValueError(f"load: `path_or_model` is damaged, or is no ONNX model: {reason}")


def _read(source: Any) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not isinstance(source, str | os.PathLike) and not hasattr(source, "read"):
        raise TypeError(
            f"load: `path_or_model` must be a file or a model, not a {type(source).__name__}."
        )
    try:
        return onnx.load(source, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise _damaged(error) from None


def _array(tensor: Any) -> np.ndarray:
    import onnx

    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(
            f"load: the weight {tensor.name!r} is in an external file. Pass the model's path."
        )
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(f"the weight {tensor.name!r}: {error}") from None


def _input(value: Any) -> Input:
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"load: the input {value.name!r} is no tensor, which is unsupported.")
    kind = value.type.tensor_type
    sizes = (
        each.dim_value if each.dim_value > 0 else each.dim_param or None
        for each in kind.shape.dim
    )
    shape = tuple(sizes) if kind.HasField("shape") else None
    return Input(value.name, shape, dtype_of(kind.elem_type, "elem_type"))


def _nodes(graph: Any, own: Mapping[str, table.Operator], opset: int | None) -> list[Node]:
    def function(node: Any) -> Any:
        name = table.name_of(node)
        return own.get(name) or own.get(node.op_type) or table.find(name, opset)

    if missing := sorted({table.name_of(node) for node in graph.node if not function(node)}):
        raise ValueError(
            f"load: the model has operators that jops lacks: {', '.join(missing)}. Give a "
            "function for each in `operators`."
        )
    return [Node.of(node, function(node)) for node in graph.node]


def _check_order(nodes: Sequence[Node], given: set[str], outputs: Sequence[str]) -> None:
    defined = {"", *given}
    for read, written in [*((n.inputs, n.outputs) for n in nodes), (outputs, ())]:
        if missing := set(read) - defined:
            raise _damaged(f"{min(missing)!r} is read before anything gives it")
        defined.update(written)
