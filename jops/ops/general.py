"""`lax.conv_general_dilated`, as whichever of the three passes it really is."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike

from jops.lowerings.conv.epilogue import Operands
from jops.lowerings.conv.weights import adjoint_kernel, swap_channels
from jops.lowerings.edges import spread_out
from jops.ops.conv_plan import bind
from jops.ops.dispatch import Plan, dispatch
from jops.ops.sharding import OutSharding
from jops.primitives.reorder import inverse, reorder
from jops.shapes import dtypes
from jops.shapes.arguments import integer, per_axis
from jops.shapes.errors import ShapeError
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.layout import MAX_SPATIAL_RANK, Layout, Shape, default_spatial
from jops.shapes.padding import dilated_padding
from jops.shapes.sizes import surely_less
from jops.shapes.window import Window


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its arguments and meaning, on jops's lowerings.

    It fits the `conv_general_dilated=` argument of Flax's `Conv`. Unlike lax, it takes
    named padding with `lhs_dilation`: `"SAME"` gives `ceil(size * lhs_dilation / stride)`.

    Examples:
        >>> x, w = jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
        >>> jops.conv_general_dilated(x, w, (2, 2), "SAME").shape
        (1, 4, 4, 4)
    """
    options = dict(locals())
    arrays = {"lhs": options.pop("lhs"), "rhs": options.pop("rhs")}
    return dispatch(_plan, "conv_general_dilated", arrays, **options)


def refusal(lhs: Any, rhs: Any, result: Any) -> str | None:
    """Why a convolution that lax accepts has no counterpart here."""
    if not 1 <= lhs.ndim - 2 <= MAX_SPATIAL_RANK:
        return f"it has {lhs.ndim - 2} spatial axes"
    if 0 in (*lhs.shape, *rhs.shape, *result.shape):
        return "an operand or the result is empty"
    if lhs.dtype == np.bool_:
        return "its operands are booleans"
    return None


def _as_lax_reads(lhs: Any, rhs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The result and the parameters of the equation that lax makes of a call."""
    numbers = options["dimension_numbers"]
    if isinstance(numbers, tuple) and len(numbers) == 3 and isinstance(numbers[0], tuple):
        options["dimension_numbers"] = lax.ConvDimensionNumbers(*numbers)
    for name in ("window_strides", "lhs_dilation", "rhs_dilation"):
        if options[name] is not None:
            per_axis(options[name], name, [str(i) for i in range(lhs.ndim - 2)])
    for name in ("feature_group_count", "batch_group_count"):
        integer(options[name], name, minimum=1)
    try:
        if isinstance(options["padding"], str) and max(options["lhs_dilation"] or [1]) > 1:
            options["padding"] = _dilated_padding(lhs.shape, rhs.shape, options)
        traced = jax.make_jaxpr(functools.partial(lax.conv_general_dilated, **options))(
            lhs, rhs
        )
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ShapeError(f"lax refuses these arguments for `lhs` and `rhs`: {error}") from None
    return traced.out_avals[0], traced.eqns[-1].params


def _dilated_padding(lhs: Shape, rhs: Shape, options: dict[str, Any]) -> Any:
    data, kernel, _ = lax.conv_dimension_numbers(lhs, rhs, options["dimension_numbers"])
    taps, sizes = [rhs[axis] for axis in kernel[2:]], [lhs[axis] for axis in data[2:]]
    dilation = options["rhs_dilation"] or [1] * len(taps)
    windows = list(map(Window, taps, options["window_strides"], dilation))
    return dilated_padding(windows, options["padding"], sizes, options["lhs_dilation"])


def _layout(argument: str, spec: Sequence[int], letters: str) -> Layout:
    return Layout.parse("".join(letters[i] for i in np.argsort(spec)), argument)


def in_place_of_primitive(lhs: Any, rhs: Any, result: Any, **params: Any) -> jax.Array:
    """For a convolution that lax has already read, with the abstract value of its result."""
    known = ShapeDtypeStruct(result.shape, result.dtype)
    return dispatch(
        _plan, "conv_general_dilated", {"lhs": lhs, "rhs": rhs}, known=known, **params
    )


def _plan(
    op: str,
    lhs: ShapeDtypeStruct,
    rhs: ShapeDtypeStruct,
    *,
    precision: Any,
    known: Any = None,
    **options: Any,
) -> Plan:
    parsed_precision = dtypes.parse_precision(precision)
    result, params = (known, options) if known is not None else _as_lax_reads(lhs, rhs, options)
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    by_role = [(0, lhs_spec[0]), (1, rhs_spec[0]), *((0, axis) for axis in lhs_spec[2:])]
    sources = tuple(by_role[i] for i in np.argsort(out_spec))
    if refusal(lhs, rhs, result):
        stock = functools.partial(
            lax.conv_general_dilated, precision=parsed_precision, **options
        )
        return Plan(run=stock, layouts=("", "", ""), sources=sources)

    spatial = default_spatial(lhs.ndim - 2)
    layouts = (
        _layout("lhs", lhs_spec, f"NC{spatial}"),
        _layout("rhs", rhs_spec, f"OI{spatial}"),
        _layout("out", out_spec, f"NC{spatial}"),
    )
    describe = functools.partial(
        ConvGeometry,
        op=op,
        layout=layouts[0],
        kernel_layout=layouts[1],
        groups=params["feature_group_count"] * params["batch_group_count"],
        dtype=dtypes.conv_dtypes(lhs.dtype, rhs.dtype, [], result.dtype, 1).operands,
        precision=parsed_precision,
    )
    out_sizes = tuple(result.shape[axis] for axis in out_spec[2:])

    def run(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        x = reorder(lhs, (lhs_spec[0], *lhs_spec[2:], lhs_spec[1]))
        w = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
        if (count := params["batch_group_count"]) > 1:
            x = lax.collapse(jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2), -2)
        y = _convolve(x, w, params, out_sizes, describe, result.dtype)
        return reorder(y, inverse((out_spec[0], *out_spec[2:], out_spec[1])))

    cuts = {out_spec[0]: {0: lhs_spec[0]}} if params["batch_group_count"] == 1 else {}
    if cuts and params["feature_group_count"] == 1:
        cuts[out_spec[1]] = {1: rhs_spec[0]}
    texts = tuple(each.text for each in layouts)
    return Plan(run=run, layouts=texts, sources=sources, cuts=cuts)


def _convolve(
    x: jax.Array,
    w: jax.Array,
    params: dict[str, Any],
    out_sizes: Shape,
    describe: functools.partial[ConvGeometry],
    dtype: np.dtype,
) -> jax.Array:
    groups = describe.keywords["groups"]

    def apply(
        conv_pass: ConvPass,
        a: jax.Array,
        b: jax.Array,
        windows: Any,
        x_shape: Shape,
        y_shape: Shape,
    ) -> jax.Array:
        geometry = describe(
            batch=x_shape[0],
            sizes=x_shape[1:-1],
            windows=tuple(
                # Padding that no window reaches still says whether windows are centred.
                window if window.output_size(n) == outputs else window.fitted(n, outputs)
                for window, n, outputs in zip(
                    windows, x_shape[1:-1], y_shape[1:-1], strict=True
                )
            ),
            in_channels=x_shape[-1],
            out_channels=y_shape[-1],
        )
        return bind(conv_pass, Operands(a, b), geometry, dtype, None)

    taps, sides = w.shape[:-2], zip(*params["padding"], strict=True)
    strides, gaps, dilation = (
        params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    y_shape = (x.shape[0], *out_sizes, w.shape[-1])
    # JAX writes a kernel gradient as a convolution whose kernel is the cotangent,
    # and whose batch and channel axes have traded places.
    batch_axis, channel_axis, *_ = params["dimension_numbers"][0]
    is_kernel_grad = params["batch_group_count"] > 1 or (
        batch_axis > channel_axis and surely_less(math.prod(out_sizes), math.prod(taps))
    )
    if is_kernel_grad:
        taps, strides, dilation = out_sizes, dilation, strides
    if max(gaps) > 1 and max(strides) > 1:
        x, gaps = spread_out(x, gaps), [1] * len(gaps)
    # A dilated input is the strided side of a convolution with the taps reversed.
    transposed = max(gaps) > 1
    windows = list(map(Window, taps, gaps if transposed else strides, dilation, *sides))
    if transposed:
        windows = [window.with_opposite_padding() for window in windows]

    if not is_kernel_grad and not transposed:
        return apply(ConvPass.FORWARD, x, w, windows, x.shape, y_shape)
    if not is_kernel_grad:
        kernel = adjoint_kernel(w, groups)
        return apply(ConvPass.INPUT_GRAD, x, kernel, windows, y_shape, x.shape)
    inputs = jnp.moveaxis(swap_channels(jnp.moveaxis(x, 0, -2), groups), -2, 0)
    outputs = jnp.moveaxis(w, -2, 0)
    if transposed:
        inputs, outputs = outputs, inputs
    dw = apply(ConvPass.KERNEL_GRAD, inputs, outputs, windows, inputs.shape, outputs.shape)
    return jnp.moveaxis(adjoint_kernel(dw, groups) if transposed else dw, -2, 0)
