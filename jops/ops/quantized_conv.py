"""Convolution of 8-bit integers with scales and zero points."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jops.lowerings import formulas
from jops.lowerings.arithmetic import exact_quotient
from jops.lowerings.conv.epilogue import Operands
from jops.lowerings.conv.select import parse_implementation
from jops.ops import conv_plan
from jops.ops.activations import Activation, by_name, parse_activation
from jops.ops.arrange import from_canonical, to_canonical
from jops.ops.dispatch import Plan, as_array, dispatch
from jops.ops.integer_sums import integer_sums, real_total
from jops.ops.margins import extended
from jops.ops.quantize import (
    check_real,
    check_scale,
    check_zero_point,
    integer_dtype,
    known_values,
    quantize,
    saturated,
    whole,
)
from jops.shapes import dtypes
from jops.shapes.arguments import PerAxis
from jops.shapes.conv_call import ConvCall
from jops.shapes.errors import ShapeError
from jops.shapes.formula import IDENTITY, Formula, Tape
from jops.shapes.geometry import ConvPass
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding
from jops.shapes.sizes import surely_less

_HALF_OF_INT32 = 2**30


class _Operands(NamedTuple):
    """The arrays of a call, or their shapes. A zero point known to be 0 is None."""

    x: Any
    w: Any
    bias: Any = None
    residual: Any = None
    x_scale: Any = None
    w_scale: Any = None
    out_scale: Any = None
    residual_scale: Any = None
    x_zero_point: Any = None
    w_zero_point: Any = None
    out_zero_point: Any = None
    residual_zero_point: Any = None


def quantized_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    *,
    x_scale: ArrayLike,
    w_scale: ArrayLike,
    out_scale: ArrayLike | None = None,
    x_zero_point: ArrayLike = 0,
    w_zero_point: ArrayLike = 0,
    out_zero_point: ArrayLike = 0,
    residual_scale: ArrayLike | None = None,
    residual_zero_point: ArrayLike = 0,
    activation: Activation = None,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_layout: str | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`fused_conv` of the real values that 8-bit integers stand for.

    The products are summed exactly in int32, and padding stands for real zero.
    Arguments not listed here are those of `fused_conv`.

    Args:
        x: The input, int8 or uint8.
        w: The kernel, int8 or uint8.
        bias: One value per output channel: real values if they are floats, and
            multiples of `x_scale * w_scale` if they are integers.
        residual: Floats, or integers with `residual_scale`, shaped like the result.
        x_scale: The real value of one step of `x`.
        w_scale: The same for `w`: one value, or one per output channel.
        out_scale: Quantizes the result, as `quantize` does. None gives float32.
        x_zero_point: The integer in `x` that stands for zero.
        w_zero_point: The same for `w`: one value, or one per output channel.
        out_zero_point: The same for the result.
        residual_scale: The real value of one step of `residual`.
        residual_zero_point: The integer in `residual` that stands for zero.
        out_dtype: The dtype of a quantized result. The default is that of `x`.

    Examples:
        >>> x = jnp.array([130, 131, 132], jnp.uint8).reshape(1, 3, 1)
        >>> w = jnp.ones((3, 1, 1), jnp.int8)
        >>> jops.quantized_conv(
        ...     x, w, x_scale=0.5, w_scale=1.0, x_zero_point=128, padding=1
        ... ).ravel().tolist()
        [2.5, 4.5, 3.5]
    """
    activation = by_name(activation)
    options = dict(locals())
    given = _Operands(*(options.pop(name) for name in _Operands._fields))
    for name in ("x_scale", "w_scale"):
        if getattr(given, name) is None:
            raise TypeError(f"quantized_conv: `{name}` is required.")
    if not callable(activation):
        return _dispatch("quantized_conv", given, **options)
    # A function may close over traced values, so it stays out of the cached plan.
    unscaled = given._replace(out_scale=None, out_zero_point=None)
    options |= {"activation": None, "out_dtype": None}
    y = activation(_dispatch("quantized_conv", unscaled, **options))
    dtype = _result_dtype(as_array(x, "x").dtype, out_scale is not None, out_dtype)
    if out_scale is None:
        return y.astype(dtype)
    return quantize(y, out_scale, out_zero_point, dtype=dtype)


def integer_conv(
    x: ArrayLike, w: ArrayLike, x_zero_point: Any, w_zero_point: Any, **options: Any
) -> jax.Array:
    """The int32 sums of `quantized_conv`."""
    given = _Operands(x, w, x_zero_point=x_zero_point, w_zero_point=w_zero_point)
    return _dispatch("integer_conv", given, **options)


def _result_dtype(x: np.dtype, quantized: bool, out_dtype: Any) -> np.dtype:
    if quantized:
        return x if out_dtype is None else integer_dtype(out_dtype, "out_dtype")
    dtype = dtypes.parse_dtype(np.float32 if out_dtype is None else out_dtype, "out_dtype")
    if not dtypes.is_inexact(dtype):
        raise TypeError(f"`out_dtype` {dtype} needs an `out_scale`.")
    return dtype


def _dispatch(op: str, given: _Operands, out_dtype: Any = None, **options: Any) -> Any:
    arrays = given._asdict()
    types = {}
    for name in ("x", "w", "residual"):
        if name != "residual" or given.residual is not None:
            arrays[name] = as_array(arrays[name], name)
            types[name] = arrays[name].dtype
        if name != "residual" and types[name] not in (np.int8, np.uint8):
            raise TypeError(f"{op}: `{name}` must be int8 or uint8, but got {types[name]}.")
    _check_integer_bias(given.bias)
    types["out"] = _result_dtype(types["x"], given.out_scale is not None, out_dtype)
    for name in ("x", "w", "residual", "out"):
        check_scale(arrays[f"{name}_scale"], f"{name}_scale")
        key = f"{name}_zero_point"
        if jnp.issubdtype(types.get(name, float), jnp.integer):
            check_zero_point(arrays[key], key, types[name])
        values = known_values(arrays[key], key)
        if values is not None and values.size == 1 and not values.any():
            arrays[key] = None
    return dispatch(_plan, op, arrays, result=types["out"], **options)


def _check_integer_bias(bias: Any) -> None:
    """Without 64-bit types, JAX would wrap a NumPy integer that is too large."""
    values = known_values(bias, "bias")
    if values is not None and values.dtype.kind in "iu":
        narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
        if (narrowed != values).any():
            raise ShapeError("`bias` has integers past int32. Give its real values as floats.")


def _check(specs: _Operands, call: ConvCall) -> None:
    check_real(**specs._asdict())
    for name in _Operands._fields[4:]:
        spec, per_channel = getattr(specs, name), name.startswith("w_")
        if spec is None or spec.size == 1:
            continue
        if not per_channel or spec.shape != (call.out_channels,):
            more = f", or {call.out_channels}: one per output channel" if per_channel else ""
            raise ShapeError(f"`{name}` has shape {spec.shape}. Give one value{more}.")
    integers = specs.residual is not None and not dtypes.is_inexact(specs.residual.dtype)
    if specs.residual_scale is None and (integers or specs.residual_zero_point is not None):
        raise TypeError("An integer `residual`, or its zero point, needs `residual_scale`.")
    if specs.out_scale is None and specs.out_zero_point is not None:
        raise TypeError("`out_zero_point` needs an `out_scale`.")


def _plan(
    op: str,
    *operands: Any,
    result: np.dtype,
    activation: Any = None,
    implementation: Any = None,
    **options: Any,
) -> Plan:
    specs = _Operands(*operands)
    floats = [None if s is None else s.update(dtype=np.float32) for s in specs[:4]]
    call = conv_plan.parse(op, *floats, **options)
    geometry = dataclasses.replace(call.geometry, dtype=np.dtype(np.int8))
    call, frame = dataclasses.replace(call, geometry=geometry), call.frame
    _check(specs, call)
    forced = parse_implementation(implementation, geometry)
    name = None if activation is None else parse_activation(activation)

    def run(*arrays: Any) -> jax.Array:
        x, w, bias, residual, *parameters = arrays
        given = _Operands(
            to_canonical(x, frame.layout, frame),
            conv_plan.canonical_kernel(w, call),
            bias,
            None if residual is None else to_canonical(residual, frame.out_layout, frame),
            *(
                None if p is None else p.reshape(*[1] * (geometry.rank + 1), -1)
                for p in parameters
            ),
        )
        given = given._replace(
            **{k: whole(v) for k, v in given._asdict().items() if "zero" in k and v is not None}
        )
        return from_canonical(_convolved(given, call, forced, name, result), frame)

    per_channel = [
        i for i, spec in enumerate(specs) if i > 3 and spec is not None and spec.size > 1
    ]
    return conv_plan.conv_plan(call, run, per_channel)


def _convolved(
    given: _Operands,
    call: ConvCall,
    forced: str | None,
    activation: str | None,
    dtype: np.dtype,
) -> jax.Array:
    g, bias = call.geometry, given.bias
    has_whole_bias = bias is not None and not dtypes.is_inexact(bias.dtype)
    is_short = surely_less(math.prod(g.shape("w")[:-1]) * 255 * 128, _HALF_OF_INT32)
    is_centred = given.w.dtype == np.int8 and given.w_zero_point is None
    last = IDENTITY if activation is None else formulas.of_activation(activation)
    if last is None:
        real = given._replace(out_scale=None)
        y = getattr(jax.nn, activation or "")(
            _convolved(real, call, forced, None, formulas.FLOATS[0])
        )
        if given.out_scale is None:
            return y.astype(dtype)
        return saturated(
            exact_quotient(y, _real(given.out_scale)), _real(given.out_zero_point), dtype
        )
    if not (is_short and is_centred and forced != "xla"):
        zero_points = (given.x_zero_point, given.w_zero_point)
        parts = integer_sums(given.x, given.w, *zero_points, call, forced)
        if given.x_scale is None:
            return functools.reduce(jnp.add, parts)
        formula, extras = _rescaling(given, last, None, dtype)
        sums = real_total([*parts, _per_channel(bias, g.rank)] if has_whole_bias else parts)
        return formulas.evaluate(formula, [sums, *extras], np.float32)[0].astype(dtype)
    x, zero = extended(given.x, call.margins), given.x_zero_point
    zero = jnp.zeros((), np.int32) if zero is None and x.dtype == np.uint8 else zero
    operands = Operands(
        x, given.w, zero_point=None if zero is None else zero.astype(np.int32).reshape(1)
    )
    if given.x_scale is None:
        return conv_plan.bind(ConvPass.FORWARD, operands, g, g.sum_dtype, forced)
    excess = None
    if has_whole_bias:
        # What could overflow with the sums is added as a float instead.
        wide = bias if bias.dtype.itemsize >= 4 else bias.astype(np.int32)
        part = jnp.clip(wide, -_HALF_OF_INT32 * (wide.dtype.kind == "i"), _HALF_OF_INT32)
        operands, excess = operands._replace(bias=part.astype(np.int32)), wide - part
    formula, extras = _rescaling(given, last, excess, dtype)
    return conv_plan.bind(
        ConvPass.FORWARD, operands._replace(extras=extras), g, dtype, forced, formula
    )


def _real(value: jax.Array | None) -> Any:
    return 0.0 if value is None else value.astype(np.float32)


def _per_channel(values: jax.Array, rank: int) -> jax.Array:
    return values.reshape(*[1] * (rank + 1), -1)


def _rescaling(
    given: _Operands, activation: Formula, excess: jax.Array | None, dtype: np.dtype
) -> tuple[Formula, list[jax.Array]]:
    """From the sums to the result, and the further arrays that it reads."""
    tape, rank = Tape(len(_Operands._fields)), given.x.ndim - 2
    extras: list[jax.Array] = []

    def read(array: Any) -> Any:
        if array is None:
            return 0.0
        is_listed = array.dtype in (*formulas.FLOATS, *formulas.BYTES)
        array = array if is_listed else array.astype(np.float32)
        extras.append(_per_channel(array, rank) if array.ndim == 1 else array)
        return len(extras)

    step, y = _real(given.x_scale) * _real(given.w_scale), 0
    if excess is not None:
        y = tape("add", y, read(excess))
    addends = (
        [read(given.bias)]
        if given.bias is not None and dtypes.is_inexact(given.bias.dtype)
        else []
    )
    if given.residual is not None:
        addends.append(read(given.residual))
        if given.residual_scale is not None:
            centred = tape("sub", addends.pop(), read(given.residual_zero_point))
            addends.append(tape("mul", centred, read(given.residual_scale)))
    if given.out_scale is not None and not addends and activation == IDENTITY:
        # One multiplier, as integer runtimes use, so that ties fall as theirs do.
        y = tape("mul", y, read(jnp.nan_to_num(exact_quotient(step, _real(given.out_scale)))))
    else:
        y = functools.reduce(
            functools.partial(tape, "add"), addends, tape("mul", y, read(step))
        )
        y = tape.apply(activation, y)
        if given.out_scale is not None:
            y = tape("exact_div", y, read(given.out_scale))
            y = tape("select", tape("eq", y, y), y, 0.0)
    if given.out_scale is not None:
        y = tape("add", tape("round", y), read(given.out_zero_point))
        limits = jnp.iinfo(dtype)
        y = tape("min", tape("max", y, float(limits.min)), float(limits.max))
    return tape.formula(y).pruned(range(1 + len(extras)))[0], extras
