"""Reads primitives as they are bound, and keeps the graph of those that can be fused."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jops.lowerings import formulas
from jops.lowerings.conv.epilogue import Operands
from jops.lowerings.formulas import BYTES, FLOATS
from jops.primitives import conv, fused, pool
from jops.primitives.sampling import resample_p
from jops.programs.chains import graph
from jops.programs.chains.arrangement import Arrangement
from jops.programs.chains.folding import folded
from jops.programs.chains.graph import Convolution, Node
from jops.shapes.formula import IDENTITY, Formula
from jops.shapes.geometry import ConvPass
from jops.shapes.sizes import are_static

_ACROSS = {conv.PRIMITIVES[each]: each for each in (ConvPass.FORWARD, ConvPass.INPUT_GRAD)}
ROOTS = (*_ACROSS, fused.fused_p, *pool.STEPS)
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


class _Chained(NamedTuple):
    node: Node
    arrangement: Arrangement


class _Repeated(NamedTuple):
    """A formula of constants and small arrays, cheaper to compute again than to read."""

    formula: Formula
    operands: Sequence[Any]


class Recorder:
    """For one traced call. With `changes_weights`, known scales go into known weights."""

    def __init__(self, changes_weights: bool = False) -> None:
        self._changes_weights = changes_weights
        self._records: dict[int, _Chained | _Repeated] = {}
        self._alive: list[Any] = []
        """What has an entry, so that no other object takes its `id`."""

    def _record(self, value: Any, record: _Chained | _Repeated | None) -> Any:
        if record is not None:
            self._alive.append(value)
            self._records[id(value)] = record
        return value

    def _chained(self, value: Any) -> _Chained | None:
        record = self._records.get(id(value))
        return record if isinstance(record, _Chained) else None

    def is_chained(self, value: Any) -> bool:
        return self._chained(value) is not None

    def mark_as_shared(self, value: Any) -> None:
        if chained := self._chained(value):
            chained.node.is_shared = True

    def fused(self, value: Any) -> Any:
        """The same value, by way of the fused steps."""
        if not (chained := self._chained(value)):
            return value
        return chained.arrangement.from_canonical(graph.read(chained.node))

    def process(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: Mapping[str, Any],
        bind: Callable[..., Any],
    ) -> Any:
        """Gives `bind(*args)`, or the same by way of fused steps."""
        name, first = primitive.name, self._chained(args[0]) if args else None
        if primitive in ROOTS:
            return self._root(primitive, list(map(self.fused, args)), params, bind)
        if (
            first
            and name == "reduce_sum"
            and (total := self._sum(first, params["axes"])) is not None
        ):
            return total
        if first and len(args) == 1 and (moved := _rearranged(first.arrangement, name, params)):
            return self._record(bind(*args), _Chained(first.node, moved))
        if name == "concatenate" and (joined := self._joined(args, params["dimension"])):
            return self._record(bind(*args), joined)
        if first and primitive is resample_p and (resampled := _resampled(first, params)):
            return self._record(bind(*args), resampled)
        if name == "broadcast_in_dim" and not first and len(args) == 1:
            return self._record(bind(*args), self._broadcast(args[0], params))
        formula = formulas.of_primitive(name, params, len(args))
        if formula is not None and self._is_listed(name, args, params):
            return self.elementwise(formula, args, bind)
        return bind(*map(self.fused, args))

    def _root(
        self,
        primitive: Primitive,
        args: list[Any],
        params: Mapping[str, Any],
        bind: Callable[..., Any],
    ) -> Any:
        result = bind(*args)
        outputs = result if primitive.multiple_results else [result]
        aval = jax.typeof(outputs[0])
        if aval.size == 0 or aval.sharding.mesh.explicit_axes:
            return result
        if primitive in pool.STEPS:
            nodes = [Node(aval.shape, aval.dtype, outputs[0], forks=True)]
        else:
            nodes = _of_convolution(primitive, args, params, outputs)
        for y, node in zip(outputs, nodes, strict=False):
            self._record(y, _Chained(node, Arrangement.canonical(aval.shape)))
        return result

    def _joined(self, args: Sequence[Any], axis: int) -> _Chained | None:
        """Parts that are alike but for their length are joined in canonical order."""
        parts = list(map(self._chained, args))
        orders = {part and part.arrangement.permutation for part in parts}
        if len(orders) > 1 or not (order := orders.pop()):
            return None
        arrays = [graph.read(part.node) for part in parts if part]
        return _in_order(lax.concatenate(arrays, order[axis]), order)

    def _sum(self, chained: _Chained, axes: Sequence[int]) -> jax.Array | None:
        node, arrangement = chained
        shape = arrangement.after_summing(axes)
        if node.dtype not in FLOATS or shape == arrangement.grid:
            return None
        partial = arrangement.from_canonical(graph.summed(node, shape))
        return lax.reduce_sum(partial, tuple(axes)).astype(node.dtype)

    def _broadcast(self, x: Any, params: Mapping[str, Any]) -> _Repeated | None:
        if jax.typeof(x).dtype not in FLOATS or not self._records:
            return None
        if np.ndim(x) == 0:
            return _Repeated(IDENTITY, [x])
        sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(len(params["shape"]))]
        return (
            None if tuple(shape) == params["shape"] else _Repeated(IDENTITY, [x.reshape(shape)])
        )

    def _is_listed(self, name: str, args: Sequence[Any], params: Mapping[str, Any]) -> bool:
        """Whether its types are those that a formula stands for."""
        dtypes, new = [jax.typeof(x).dtype for x in args], params.get("new_dtype")
        is_chained = list(map(self.is_chained, args))
        if name == "convert_element_type" and is_chained[0]:
            if dtypes[0] in BYTES:
                self.fused(args[0])  # Only storing a byte rounds it.
            is_number = dtypes[0] in (*FLOATS, *BYTES, np.int32)
            return (is_number and new in FLOATS) or (dtypes[0] in FLOATS and new in BYTES)
        masks = len(args) if name in ("and", "or") else name == "select_n"
        are_masks = all(d == np.bool_ for d in dtypes[:masks]) and all(is_chained[:masks])
        return (
            are_masks
            and all(d in FLOATS for d in dtypes[masks:])
            and (new is None or new in FLOATS)
        )

    def elementwise(
        self, formula: Formula, args: Sequence[Any], bind: Callable[..., Any]
    ) -> Any:
        every = list(filter(None, map(self._chained, args)))
        if not every:
            result = bind(*args)
            sizes = [0 if self._is_cheap(x) else np.size(x) for x in args]
            is_cheap = self._records and are_static(*result.shape) and max(sizes) < result.size
            return self._record(
                result,
                _Repeated(formula, args) if is_cheap and result.dtype in FLOATS else None,
            )
        arrangement = every[0].arrangement
        if jax.lax.broadcast_shapes(*map(np.shape, args)) != arrangement.shape or any(
            each.arrangement != arrangement and each.node.dtype == np.bool_ for each in every
        ):
            return bind(*map(self.fused, args))
        result, operands = bind(*args), [self._operand(x, arrangement) for x in args]
        node = None
        if len(args) == 2 and len(formula.steps) == 1:
            a, b = operands
            node = folded(formula.steps[0].op, a, b, result.dtype, self._changes_weights)
        if formula == IDENTITY and result.dtype == every[0].node.dtype:
            node = every[0].node
        node = node or graph.applied(formula, operands, arrangement.grid, result.dtype)
        return self._record(result, _Chained(node, arrangement))

    def _is_cheap(self, x: Any) -> bool:
        return _is_constant(x) or isinstance(self._records.get(id(x)), _Repeated)

    def _operand(self, x: Any, arrangement: Arrangement) -> Node | float:
        record = self._records.get(id(x))
        if _is_constant(x):
            return float(x)
        if isinstance(record, _Chained) and record.arrangement == arrangement:
            return record.node
        if isinstance(record, _Repeated) and (
            record.formula == IDENTITY or x.size == arrangement.size
        ):
            operands = [self._operand(each, arrangement) for each in record.operands]
            if record.formula == IDENTITY:
                return operands[0]
            return graph.applied(record.formula, operands, arrangement.grid, x.dtype)
        x = self.fused(x)
        return Node.of_array(
            arrangement.to_canonical(x if isinstance(x, jax.core.Tracer) else np.asarray(x))
        )


def _in_order(array: jax.Array, permutation: Sequence[int]) -> _Chained | None:
    arrangement = Arrangement.canonical(array.shape).transposed(permutation)
    return _Chained(Node.of_array(array), arrangement) if arrangement else None


def _resampled(chained: _Chained, params: Mapping[str, Any]) -> _Chained | None:
    if not (order := chained.arrangement.permutation):
        return None
    moved = {**params, "axis": order[params["axis"]]}
    return _in_order(resample_p.bind(graph.read(chained.node), **moved), order)


def _is_constant(x: Any) -> bool:
    return np.ndim(x) == 0 and not isinstance(x, jax.core.Tracer)


def _rearranged(
    arrangement: Arrangement, name: str, params: Mapping[str, Any]
) -> Arrangement | None:
    if name in ("transpose", "jops_reorder"):
        return arrangement.transposed(params["permutation"])
    if name == "squeeze":
        kept = (
            n for axis, n in enumerate(arrangement.shape) if axis not in params["dimensions"]
        )
        return arrangement.reshaped(tuple(kept))
    if name not in _RESHAPES or params.get("dimensions") is not None:
        return None
    shape = params["new_sizes" if name == "reshape" else "shape"]
    return arrangement.reshaped(tuple(shape)) if math.prod(shape) == arrangement.size else None


def _of_convolution(
    primitive: Primitive,
    args: Sequence[Any],
    params: Mapping[str, Any],
    outputs: Sequence[jax.Array],
) -> list[Node]:
    g, epilogue, grid = params["geometry"], params["epilogue"], outputs[0].shape
    is_narrow = g.dtype == np.int8 and params["out_dtype"] == np.int32
    if not is_narrow and (g.dtype not in FLOATS or params["out_dtype"] not in FLOATS):
        return []
    given: Operands = fused.named(args, params.get("weights"), epilogue)
    if not isinstance(given.b, fused.Fixed | jax.core.Tracer):
        given = given._replace(b=fused.Fixed(np.asarray(given.b)))
    shared = {name: params[name] for name in ("geometry", "out_dtype", "implementation")}
    convolution = Convolution(
        params.get("conv_pass") or _ACROSS[primitive],
        given._replace(extras=()),
        shared | {"is_partial": epilogue.is_partial},
        source_info_util.current_name_stack(),
    )
    sums = Node(grid, params["out_dtype"], convolution=convolution)
    operands = [sums, *map(Node.of_array, given.extras)]
    return [
        sums
        if (output, y.dtype) == (0, sums.dtype)
        else Node(
            grid, y.dtype, formula=epilogue.formula.giving([output]), operands=tuple(operands)
        )
        for output, y in zip(epilogue.formula.outputs, outputs, strict=True)
    ]
