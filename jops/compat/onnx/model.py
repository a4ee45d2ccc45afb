"""A whole graph, as a callable pytree of its trainable weights."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jops.compat.onnx.nodes import Node
from jops.compat.onnx.values import Known, in_jax
from jops.ops.dispatch import as_array
from jops.programs.interception import intercepted
from jops.shapes.dtypes import is_inexact
from jops.shapes.errors import ShapeError


class Input(NamedTuple):
    """`shape` has a name or None for a dynamic axis, and is None if the file has none."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype

    def checked(self, value: Any) -> Any:
        x = value if isinstance(value, np.ndarray) else as_array(value, self.name)
        shape = x.shape if self.shape is None else self.shape
        sizes = zip(shape, x.shape, strict=False)
        if x.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in sizes):
            raise ShapeError(
                f"The input `{self.name}` has shape {x.shape}, but the model was exported "
                f"for {shape}. Channels usually come first in ONNX, and `jax.vmap` adds a "
                "batch."
            )
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        if is_inexact(x.dtype) != is_inexact(dtype):
            raise TypeError(
                f"The input `{self.name}` is {x.dtype}, but the model takes {self.dtype}."
            )
        return x.astype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    nodes: Sequence[Node]
    constants: Mapping[str, np.ndarray]
    inputs: Sequence[Input]
    outputs: Sequence[str]

    @functools.cached_property
    def sets_shapes_by_value(self) -> bool:
        return any(each.name in sources(self.nodes, Known) for each in self.inputs)

    def run(self, weights: Mapping[str, Any], *inputs: Any) -> tuple[jax.Array, ...]:
        values = {"": None, **self.constants, **weights}
        values |= {each.name: x for each, x in zip(self.inputs, inputs, strict=True)}
        for node in self.nodes:
            try:
                with jax.named_scope(node.name.strip("/") or node.op):
                    results = node(*map(values.__getitem__, node.inputs))
            except Exception as error:
                error.add_note(
                    f"In the {node.op} node {node.name!r}, which gives {node.outputs}."
                )
                raise
            values |= {name: y for name, y in zip(node.outputs, results, strict=True) if name}
        return tuple(in_jax(values[name]) for name in self.outputs)


def sources(nodes: Sequence[Node], *kinds: Any) -> set[str]:
    """The names whose values, not just their shapes, reach an input of these kinds."""
    found: set[str] = set()
    for node in reversed(nodes):
        found.update(node.inputs_that_are(*kinds))
        if node.op not in ("Shape", "Size") and not found.isdisjoint(node.outputs):
            found.update(filter(None, node.inputs))
    return found


@functools.partial(jax.jit, static_argnums=0)
def _jitted(graph: Graph, weights: Mapping[str, Any], *inputs: Any) -> tuple[jax.Array, ...]:
    return intercepted(graph.run)(weights, *inputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `load` gives. Call it on the inputs, in order or by name, for a tuple of outputs.

    Attributes:
        weights: The trainable ones, by their names in the file. They are the leaves of
            this pytree, so `jax.grad` and optax take the model itself.
    """

    weights: dict[str, jax.Array]
    graph: Graph = dataclasses.field(metadata={"static": True})

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.graph.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.graph.outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[jax.Array, ...]:
        names = self.input_names
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            raise TypeError(
                f"The model takes the inputs {list(names)}, but got {len(inputs)} in order "
                f"and {list(named)} by name."
            )
        given = (*inputs, *(named[name] for name in names[len(inputs) :]))
        arrays = map(Input.checked, self.graph.inputs, given)
        if self.graph.sets_shapes_by_value:
            return intercepted(self.graph.run)(self.weights, *map(_known_if_concrete, arrays))
        return _jitted(self.graph, self.weights, *arrays)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each.shape}" for each in self.graph.inputs)
        return f"Model({inputs} -> {', '.join(self.output_names)}; {len(self.weights)} weights)"


def _known_if_concrete(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)
