"""Moves a shift of each channel into a bias, and a known scale into the weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.primitives.fused import Fixed
from jops.programs.chains.graph import Node
from jops.shapes.geometry import ConvPass


def folded(op: str, a: Any, b: Any, dtype: np.dtype, changes_weights: bool) -> Node | None:
    """`op(a, b)` as a convolution alone, if it can be one."""
    if op in ("add", "mul") and isinstance(b, Node) and b.is_pending_convolution:
        a, b = b, a
    if (
        not isinstance(a, Node)
        or not a.is_pending_convolution
        or a.is_shared
        or a.dtype != dtype
    ):
        return None
    if isinstance(b, Node) and not (b.is_per_channel and b.array is not None):
        return None
    assert a.convolution
    conv_pass, given, params, _ = a.convolution
    values = b.array.reshape(-1) if isinstance(b, Node) else np.array([b], np.float32)
    values = values.__array_namespace__().broadcast_to(values, a.shape[-1:])
    is_known = not any(isinstance(x, jax.core.Tracer) for x in (values, given.bias))
    if changes_weights and is_known and isinstance(given.b, Fixed):
        bias = (
            np.zeros_like(values, float)
            if given.bias is None
            else np.asarray(given.bias, float)
        )
        if op in ("mul", "div"):
            scale = values.astype(float) ** (1 if op == "mul" else -1)
            weights = _scaled(given.b.array, scale, conv_pass, params["geometry"].groups)
            if not np.isfinite(weights.astype(np.float32, copy=False)).all():
                return None
            given, bias = given._replace(b=Fixed(weights)), bias * scale
        elif op in ("add", "sub"):
            bias = getattr(np, "add" if op == "add" else "subtract")(bias, values.astype(float))
        else:
            return None
        given = given._replace(bias=bias.astype(np.float32))
    # A scalar is more often part of an activation, which reads the sums again.
    elif op == "add" and given.bias is None and isinstance(b, Node):
        given = given._replace(bias=jnp.asarray(values))
    else:
        return None
    # Any further reader of the old sums gets them from a convolution of its own.
    a.is_shared = True
    return Node(a.shape, dtype, convolution=a.convolution._replace(given=given))


def _scaled(w: np.ndarray, scale: np.ndarray, conv_pass: ConvPass, groups: int) -> np.ndarray:
    scale = scale.astype(np.float32)
    if conv_pass is ConvPass.INPUT_GRAD:
        scale = np.repeat(scale.reshape(groups, -1).T, w.shape[-1] // groups, axis=1)
    scaled = (w * scale).astype(w.dtype, copy=False)
    scaled.flags.writeable = False  # Packing then needs no copy.
    return scaled
