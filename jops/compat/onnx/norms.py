"""ONNX's normalizations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jops.compat.onnx.values import Fixed, axis_of, widened
from jops.ops.pool import sum_pool


def _per_channel(values: Any, x: Any) -> jax.Array:
    return jnp.reshape(values, (-1, *[1] * (x.ndim - 2)))


def _moments(x: Any, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    x = widened(x)
    mean = jnp.mean(x, tuple(axes), keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), tuple(axes), keepdims=True)


def _standardized(x: Any, axes: Sequence[int], epsilon: float) -> jax.Array:
    mean, var = _moments(x, axes)
    return ((x - mean) * lax.rsqrt(var + epsilon)).astype(x.dtype)


def _batch(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Fixed,
    var: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    running: list[Any] = []
    if training_mode:
        current = [each.ravel() for each in _moments(x, (0, *range(2, x.ndim)))]
        each = zip((mean, var), current, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in each]
        mean, var = current
    factor = scale * lax.rsqrt(var + epsilon)
    y = (x - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x)
    return y.astype(x.dtype), *running


def _instance(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    y = _standardized(x, range(2, x.ndim), epsilon)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def _group(
    x: Any,
    scale: Any,
    bias: Any,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """Before opset 21, the scale and the bias have a value for each group."""
    grouped = x.reshape(x.shape[0], num_groups, -1, *x.shape[2:])
    y = _standardized(grouped, range(2, grouped.ndim), epsilon).reshape(x.shape)
    scale, bias = (jnp.repeat(each, x.shape[1] // len(each)) for each in (scale, bias))
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def _layer(
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    mean, var = _moments(x, range(axis_of(axis, x.ndim), x.ndim))
    inverse = lax.rsqrt(var + epsilon)
    y = ((x - mean) * inverse).astype(x.dtype) * scale
    return y if bias is None else y + bias, mean, inverse


def _rms(
    x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    wide, axes = widened(x), tuple(range(axis_of(axis, x.ndim), x.ndim))
    squares = jnp.mean(jnp.square(wide), axes, keepdims=True)
    return (wide * lax.rsqrt(squares + epsilon)).astype(x.dtype) * scale


def _local_response(
    x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Any:
    rows = jnp.square(widened(x)).reshape(*x.shape[:2], -1)
    sums = sum_pool(rows, size, strides=1, padding="SAME", layout="NWC").reshape(x.shape)
    base = bias + alpha / size * sums
    # Square roots cost a tenth of a power.
    return (x * (lax.rsqrt(base * jnp.sqrt(base)) if beta == 0.75 else base**-beta)).astype(
        x.dtype
    )


def _lp(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = jnp.linalg.vector_norm(x, axis=axis_of(axis, x.ndim), keepdims=True, ord=p)
    return x / jnp.where(norm == 0, 1, norm)


def _mean_variance(x: Any, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    mean, var = _moments(x, axes or range(x.ndim))
    return ((x - mean) / (jnp.sqrt(var) + epsilon)).astype(x.dtype)


NORMS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": _batch,
    "InstanceNormalization": _instance,
    "GroupNormalization": _group,
    "LayerNormalization": _layer,
    "RMSNormalization": _rms,
    "LRN": _local_response,
    "LpNormalization": _lp,
    "MeanVarianceNormalization": _mean_variance,
}
