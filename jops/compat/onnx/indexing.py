"""ONNX's operators that make, reshape and index arrays."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.compat.onnx.values import Known, as_tuple, axis_of, is_known, namespace, of_sizes
from jops.ops.layout import transpose
from jops.shapes.arguments import choice
from jops.shapes.sizes import MAX_INDEX, are_static, ceil_div

# A larger array that repeats one value is cheaper to compute than to store.
_MOST_KNOWN = 2**10


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    floats, ints = (
        b if a is None else a for a, b in ((value_float, value_floats), (value_int, value_ints))
    )
    if value is not None:
        return value
    return np.array(ints, np.int64) if floats is None else np.array(floats, np.float32)


def _expand(x: Any, shape: Known) -> Any:
    shape = jnp.broadcast_shapes(x.shape, as_tuple(shape))
    is_small = are_static(*shape) and math.prod(shape) <= _MOST_KNOWN
    return (namespace(x) if is_small else jnp).broadcast_to(x, shape)


def _constant_of_shape(shape: Known, *, value: Any = None) -> Any:
    return _expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _range(
    start: Known, limit: Known, delta: Known, *, dtype: Any = None, stash_type: int = 1
) -> Any:
    if not are_static(start, limit, delta):
        return jnp.arange(start, limit, delta)
    return (start + delta * np.arange(math.ceil((limit - start) / delta))).astype(dtype)


def _reshape(x: Any, shape: Known, *, allowzero: int = 0) -> Any:
    each = enumerate(as_tuple(shape))
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in each])


def _flatten(x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Any, axes: Known = None) -> Any:
    return x.squeeze(axes)


def _unsqueeze(x: Any, axes: Known) -> Any:
    return namespace(x).expand_dims(x, axes)


def _transpose(x: Any, *, perm: Any = None) -> Any:
    order = tuple(reversed(range(x.ndim))) if perm is None else perm
    return x.transpose(order) if is_known(x) else transpose(x, order)


def _split(
    x: Any, split: Known = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> Any:
    axis = axis_of(axis, x.ndim)
    sizes = split or [ceil_div(x.shape[axis], outputs)] * outputs
    ends = [0, *itertools.accumulate(sizes[:-1]), x.shape[axis]]
    return tuple(x[(*[slice(None)] * axis, slice(*each))] for each in itertools.pairwise(ends))


def _slice(x: Any, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Any:
    index, count = [slice(None)] * x.ndim, len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        n = x.shape[axis_of(axis, x.ndim)]
        # Unlike Python, ONNX keeps the first cell if it starts before that, backwards.
        start = max(start, -n) if are_static(start, n) else start
        is_open = are_static(end) and end * step >= MAX_INDEX * abs(step)
        index[axis] = slice(start, None if is_open else end, step)
    return x[tuple(index)]


def _gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    y = namespace(x, indices).take(x, indices, axis_of(axis, x.ndim))
    return np.asarray(y, x.dtype) if is_known(x) and is_known(indices) else y


def _gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis = axis_of(axis, x.ndim)
    box = tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape))
    return namespace(x, indices).take_along_axis(x[box], indices, axis)


def _gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    if batch_dims:
        return jax.vmap(lambda *each: _gather_nd(*each, batch_dims=batch_dims - 1))(x, indices)
    return x[tuple(namespace(indices).moveaxis(indices, -1, 0))]


def _scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    how = choice(reduction, "reduction", ("none", "add", "mul", "max", "min"))
    places = jnp.asarray(x).at[tuple(jnp.moveaxis(indices, -1, 0))]
    return getattr(places, {"none": "set", "mul": "multiply"}.get(how, how))(updates)


def _tile(x: Any, repeats: Known) -> Any:
    return namespace(x).tile(x, repeats)


def _trilu(x: Any, k: Known = 0, *, upper: int = 1) -> Any:
    return (namespace(x).triu if upper else namespace(x).tril)(x, as_tuple(k)[0])


INDEXING: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": lambda x, *, start=0, end=None: of_sizes(x.shape[start:end]),
    "Size": lambda x: of_sizes([x.size]).reshape(()),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": lambda *arrays, axis: namespace(*arrays).concatenate(arrays, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Trilu": _trilu,
}
