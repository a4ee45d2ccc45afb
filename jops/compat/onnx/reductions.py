"""ONNX's reductions and matrix products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.compat.onnx.values import Known, as_tuple, axis_of, namespace, widened
from jops.ops.conv import conv
from jops.shapes.dtypes import is_inexact, lowest


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        x: Any, axes: Known = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        every = () if noop_with_empty_axes else range(x.ndim)
        chosen = tuple(
            axis_of(a, x.ndim) for a in (every if axes in (None, ()) else as_tuple(axes))
        )
        y = reduce(widened(x), axis=chosen, keepdims=bool(keepdims))
        return np.asarray(y, object) if x.dtype == object else y.astype(x.dtype)

    return run


def _max(x: Any, **options: Any) -> Any:
    start = {} if x.size else {"initial": False if x.dtype == bool else lowest(x.dtype)}
    return x.max(**options, **start)


def _min(x: Any, **options: Any) -> Any:
    reverse = namespace(x).negative if is_inexact(x.dtype) else namespace(x).invert
    return x.min(**options) if x.size else reverse(_max(reverse(x), **options))


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        axis = axis_of(axis, x.ndim)
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(jnp.flip(x, axis), axis, keepdims=bool(keepdims))

    return run


def _cum_sum(x: Any, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Any:
    at, step = axis_of(as_tuple(axis)[0], x.ndim), -1 if reverse else 1
    sums = jnp.cumulative_sum(jnp.moveaxis(x, at, 0)[::step], axis=0, include_initial=True)
    return jnp.moveaxis((sums[:-1] if exclusive else sums[1:])[::step], 0, at).astype(x.dtype)


def _top_k(x: Any, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    axis = axis_of(axis, x.ndim)
    order = jnp.argsort(x, axis, descending=bool(largest))
    indices = jax.lax.slice_in_dim(order, 0, as_tuple(k)[0], axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices


def _mat_mul(a: Any, b: Any) -> Any:
    """On a CPU a matrix of weights is a 1x1 layer, which is packed once and fused."""
    is_layer = (
        a.ndim > 1 and b.ndim == 2 and a.shape[-1] == b.shape[0] and a.size != 0 != b.size
    )
    if is_layer and a.dtype == b.dtype == np.float32 and jax.default_backend() == "cpu":
        return conv(a, b.reshape(*[1] * max(a.ndim - 2, 1), *b.shape))
    return jnp.matmul(a, b)


def _gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = _mat_mul(a.mT if transA else a, b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    return (y if c is None else y + (c if beta == 1 else beta * c)).astype(a.dtype)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": _reduction(lambda x, **o: x.sum(**o)),
    "ReduceProd": _reduction(lambda x, **o: x.prod(**o)),
    "ReduceMax": _reduction(_max),
    "ReduceMin": _reduction(_min),
}
OTHERS: dict[str, Callable[..., Any]] = {
    "ReduceMean": _reduction(jnp.mean),
    "ReduceL1": _reduction(lambda x, **o: abs(x).sum(**o)),
    "ReduceL2": _reduction(lambda x, **o: jnp.sqrt((x * x).sum(**o))),
    "ReduceSumSquare": _reduction(lambda x, **o: (x * x).sum(**o)),
    "ReduceLogSum": _reduction(lambda x, **o: jnp.log(x.sum(**o))),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ArgMax": _position(jnp.argmax),
    "ArgMin": _position(jnp.argmin),
    "CumSum": _cum_sum,
    "TopK": _top_k,
    "MatMul": _mat_mul,
    "Gemm": _gemm,
    "Einsum": lambda *arrays, equation: jnp.einsum(equation.replace(" ", ""), *arrays),
}
