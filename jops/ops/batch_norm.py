"""Folds a batch norm into the convolution before it."""

from typing import SupportsIndex

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jops.ops.arrange import pack, unpack
from jops.ops.dispatch import as_array
from jops.shapes import dtypes
from jops.shapes.arguments import flag, frozen, integer
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import check_groups
from jops.shapes.layout import Layout


def fold_batch_norm(
    w: ArrayLike,
    bias: ArrayLike | None,
    *,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None,
    offset: ArrayLike | None,
    epsilon: ArrayLike,
    kernel_layout: str,
    groups: SupportsIndex = 1,
    transposed: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The kernel and bias of one convolution that also applies a batch norm.

    The norm is `(y - mean) / sqrt(var + epsilon) * scale + offset`.

    Args:
        w: The convolution's kernel.
        bias: Its bias, or None.
        mean: The norm's running mean, one value per output channel.
        var: Its running variance.
        scale: Its learned scale, or None.
        offset: Its learned offset, or None.
        epsilon: What it adds to the variance.
        kernel_layout: The axes of `w`, with `I` and `O`, or `C` and `M` if depthwise.
        groups: The convolution's groups.
        transposed: Whether it is a `conv_transpose`.

    Examples:
        >>> w, bias = jops.fold_batch_norm(
        ...     jnp.ones((1, 1, 1)), None, mean=[1.0], var=[4.0], scale=[6.0],
        ...     offset=[0.5], epsilon=0.0, kernel_layout="WIO")
        >>> w.item(), bias.item()
        (3.0, -2.5)
    """
    kernel, epsilon = as_array(w, "w"), as_array(epsilon, "epsilon")
    layout = Layout.parse(kernel_layout, "kernel_layout").fitted(kernel.shape, "w")
    count = integer(frozen(groups, "groups"), "groups", minimum=1)
    is_transposed = flag(frozen(transposed, "transposed"), "transposed")
    letters = next((p for p in ("IO", "CM") if set(p) <= set(layout.names)), None)
    if letters is None:
        raise ShapeError(f"{layout} must name I and O, or C and M.")
    if epsilon.ndim:
        raise ShapeError(f"`epsilon` must be one number, but has shape {epsilon.shape}.")
    order = (*(name for name in layout.names if name not in letters), *letters)
    kernel = unpack(kernel, layout, order)
    *_, rows, columns = kernel.shape
    if letters == "IO":
        size, axis = (rows, "I") if is_transposed else (columns, "O")
        check_groups(size, count, f"Axis {axis} of `w`")
    # The output channels are `columns` for each of this many bands of rows.
    bands = rows if letters == "CM" else count if is_transposed else 1
    dtype = dtypes.float_dtype(kernel.dtype)

    def vector(value: ArrayLike | None, name: str, default: float | None = None) -> jax.Array:
        if value is None and default is not None:
            value = jnp.full(bands * columns, default)
        array = as_array(value, name)
        if array.shape != (bands * columns,):
            raise ShapeError(
                f"`{name}` has shape {array.shape}, but `w` in {layout} gives "
                f"{bands * columns} output channels."
            )
        return array.astype(jnp.promote_types(dtypes.sum_dtype(dtype), array.dtype))

    factor = vector(scale, "scale", 1) / jnp.sqrt(vector(var, "var") + epsilon)
    centred = vector(bias, "bias", 0) - vector(mean, "mean")
    factors = jnp.repeat(factor.reshape(bands, columns), rows // max(bands, 1), 0)
    folded = pack(kernel * jnp.broadcast_to(factors, kernel.shape), order, layout)
    return folded.astype(dtype), (centred * factor + vector(offset, "offset", 0)).astype(dtype)
