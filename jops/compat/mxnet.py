"""MXNet's convolution and pooling operators.

Attributes may be Python values, or strings as a symbol file has them. `name`,
`attr`, `workspace` and `cudnn_*` are accepted and have no effect.

Examples:
    >>> from jops.compat import mxnet
    >>> mxnet.Pooling(jnp.ones((1, 2, 5, 5)), kernel="(2, 2)", stride="(2, 2)",
    ...               pooling_convention="full").shape
    (1, 2, 3, 3)
"""

import ast
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jops.compat.attributes import (
    axes,
    channels_first,
    check_kernel,
    padding_for_size,
    refuse_unknown,
)
from jops.lowerings.arithmetic import power
from jops.ops import adaptive, conv, pool
from jops.ops.dispatch import as_array
from jops.shapes.arguments import PerAxis, choice, flag, per_axis
from jops.shapes.dtypes import is_inexact
from jops.shapes.errors import ShapeError, in_terms_of
from jops.shapes.layout import data_layout
from jops.shapes.window import Ceil

_HINTS = ("workspace", "name", "attr")
_NAMES: dict[str, Any] = {
    **{"x": "data", "w": "weight", "window": "kernel", "strides": "stride", "padding": "pad"},
    **{"dilation": "dilate", "groups": "num_group", "output_padding": "adj"},
}


def _read(value: Any, name: str, default: Any = None) -> Any:
    if isinstance(value, str):
        # Symbol files from Python 2 write integers as 3L.
        text = re.sub(r"(?<=\d)L", "", value.strip()).capitalize()
        try:
            value = ast.literal_eval(text or "None")
        except (ValueError, SyntaxError):
            raise ShapeError(f"`{name}` is {value!r}, which is not a value.") from None
    return axes(value, name, default)


def _refuse_unknown(op: str, extra: dict[str, Any]) -> None:
    refuse_unknown(op, [name for name in extra if not name.startswith("cudnn_")], _HINTS)


def _layout(x: jax.Array, layout: str | None) -> str:
    return channels_first(x.ndim - 2) if layout in (None, "", "None") else str(layout).upper()


@in_terms_of("Pooling", **_NAMES)
def Pooling(
    data: ArrayLike,
    kernel: PerAxis | str = (),
    pool_type: str = "max",
    global_pool: bool | str = False,
    pooling_convention: str = "valid",
    stride: PerAxis | str = (),
    pad: PerAxis | str = (),
    p_value: int | str | None = None,
    count_include_pad: bool | str | None = None,
    layout: str | None = None,
    **hints: Any,
) -> jax.Array:
    """Max, average, sum or Lp pooling in one to three spatial axes.

    As in MXNet, a maximum skips NaNs, and Lp pooling takes no absolute value.
    """
    _refuse_unknown("Pooling", hints)
    x = as_array(data, "data")
    parsed = data_layout(_layout(x, layout), x.shape, None)
    sizes = tuple(parsed.sizes(x.shape)[name] for name in parsed.spatial)
    options: dict[str, Any] = {"window": sizes, "layout": parsed.text}
    if not flag(_read(global_pool, "global_pool", False), "global_pool"):
        options |= _sliding(parsed.spatial, kernel, stride, pad, pooling_convention)
    kind = choice(pool_type, "pool_type", ("max", "avg", "sum", "lp"))
    if kind == "max":
        if is_inexact(x.dtype):
            least = jnp.finfo(x.dtype).min
            y = pool.max_pool(jnp.where(jnp.isnan(x), least, x), **options)
            return jnp.where(y < least, least, y)
        return pool.max_pool(x, **options)
    if kind == "sum":
        return pool.sum_pool(x, **options)
    if kind == "lp":
        return _lp_pool(x, _read(p_value, "p_value"), options)
    with_padding = _read(count_include_pad, "count_include_pad", True)
    y = pool.avg_pool(x, count_include_pad=with_padding, **options)
    if len(sizes) == 3 and "padding" in options:
        # Only in 3-D does MXNet divide by a count of zero.
        y = jnp.where(_counts_nothing(x, with_padding, options), jnp.nan, y)
    return y


def _counts_nothing(x: jax.Array, with_padding: bool, options: dict[str, Any]) -> jax.Array:
    layout = options["layout"]
    ones = jnp.ones([1 if name in "NC" else n for name, n in zip(layout, x.shape, strict=True)])
    if with_padding:
        pads = iter(per_axis(options["padding"], "pad", "DHW", 0))
        ones = jnp.pad(
            ones,
            [(0, 0) if name in "NC" else (next(pads),) * 2 for name in layout],
            constant_values=1,
        )
        options = options | {"padding": 0}
    return pool.sum_pool(ones, **options) == 0


def _sliding(
    spatial: tuple[str, ...], kernel: Any, stride: Any, pad: Any, convention: str
) -> dict[str, Any]:
    window = per_axis(_read(kernel, "kernel"), "kernel", spatial)
    strides, padding = _read(stride, "stride", 1), _read(pad, "pad", 0)
    convention = choice(convention, "pooling_convention", ("valid", "full", "same"))
    if convention == "same" and (len(spatial) != 1 or np.any(padding)):
        raise ShapeError('`pooling_convention` "same" is for one spatial axis and no `pad`.')
    if convention == "same":
        padding = 0
    ceil_mode = {"full": Ceil.COVER, "same": Ceil.EVERY_START}.get(convention, False)
    return {"window": window, "strides": strides, "padding": padding, "ceil_mode": ceil_mode}


def _lp_pool(x: jax.Array, p: Any, options: dict[str, Any]) -> jax.Array:
    if p not in (1, 2, 3):
        raise ShapeError(f"Pooling: `p_value` must be 1, 2 or 3, but got {p!r}.")
    if p == 2:
        return pool.lp_pool(x, **options)
    sums = pool.sum_pool(x.astype(jnp.promote_types(x.dtype, jnp.float32)) ** int(p), **options)
    if p == 3:
        sums = jnp.sign(sums) * power(jnp.abs(sums), 1 / 3)
    return sums.astype(jnp.result_type(x, 0.0))


def _conv_options(
    op: str, x: jax.Array, w: jax.Array, bias: Any, given: dict[str, Any]
) -> dict[str, Any]:
    _refuse_unknown(op, given["hints"])
    transposed, layout = op == "Deconvolution", _layout(x, given["layout"])
    no_bias = flag(_read(given["no_bias"], "no_bias", transposed), "no_bias")
    if no_bias != (bias is None):
        raise TypeError(
            f"{op}: `no_bias` is {no_bias}, so {'leave out' if no_bias else 'give'} `bias`."
        )
    kernel_layout = layout.translate(str.maketrans("NC", "IO" if transposed else "OI"))
    groups = _read(given["num_group"], "num_group", 1)
    if w.ndim == len(kernel_layout):
        sizes = dict(zip(kernel_layout, w.shape, strict=True))
        outputs = sizes.pop("O", 0) * (groups if transposed else 1)
        taps = tuple(n for name, n in sizes.items() if name != "I")
        declared = {"kernel": taps, "num_filter": outputs}
        check_kernel(
            op, {name: (_read(given[name], name), actual) for name, actual in declared.items()}
        )
    return {
        "strides": _read(given["stride"], "stride", 1),
        "dilation": _read(given["dilate"], "dilate", 1),
        "padding": _read(given["pad"], "pad", 0),
        "groups": groups,
        "layout": layout,
        "kernel_layout": kernel_layout,
    }


@in_terms_of("Convolution", **_NAMES)
def Convolution(
    data: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    kernel: PerAxis | str = (),
    stride: PerAxis | str = (),
    dilate: PerAxis | str = (),
    pad: PerAxis | str = (),
    num_filter: int | str | None = None,
    num_group: int | str = 1,
    no_bias: bool | str = False,
    layout: str | None = None,
    **hints: Any,
) -> jax.Array:
    """The weight is `(num_filter, C / num_group, *kernel)`, permuted as `layout` is."""
    x, w = as_array(data, "data"), as_array(weight, "weight")
    return conv.conv(x, w, bias, **_conv_options("Convolution", x, w, bias, locals()))


@in_terms_of("Deconvolution", **_NAMES)
def Deconvolution(
    data: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    kernel: PerAxis | str = (),
    stride: PerAxis | str = (),
    dilate: PerAxis | str = (),
    pad: PerAxis | str = (),
    adj: PerAxis | str = (),
    target_shape: PerAxis | str = (),
    num_filter: int | str | None = None,
    num_group: int | str = 1,
    no_bias: bool | str = True,
    layout: str | None = None,
    **hints: Any,
) -> jax.Array:
    """The weight is `(C, num_filter / num_group, *kernel)`, permuted as `layout` is.

    A `target_shape` that is not all zeros replaces `pad` and `adj`.
    """
    x, w = as_array(data, "data"), as_array(weight, "weight")
    options = _conv_options("Deconvolution", x, w, bias, locals())
    spatial = data_layout(options["layout"], x.shape, None).spatial
    target = per_axis(_read(target_shape, "target_shape", 0), "target_shape", spatial, 0)
    if not any(target):
        return conv.conv_transpose(x, w, bias, output_padding=_read(adj, "adj", 0), **options)
    padding = padding_for_size(x, w, options, target, extra_cell_low=True)
    if any(high < 0 for _, high in padding):
        raise ShapeError(
            f"Deconvolution: `target_shape` {target} is larger than the unpadded result."
        )
    options["padding"] = padding
    return conv.conv_transpose(x, w, bias, **options)


@in_terms_of("AdaptiveAvgPooling2D", **_NAMES)
def AdaptiveAvgPooling2D(
    data: ArrayLike, output_size: PerAxis | str = (), **hints: Any
) -> jax.Array:
    """Adaptive average pooling of NCHW data. No `output_size` means 1x1."""
    _refuse_unknown("AdaptiveAvgPooling2D", hints)
    return adaptive.adaptive_avg_pool(data, _read(output_size, "output_size", 1), layout="NCHW")
