"""Turns a checked convolution into a function of its arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from jops.lowerings import formulas
from jops.lowerings.conv import xla
from jops.lowerings.conv.epilogue import Epilogue, Operands, with_bias
from jops.lowerings.conv.problem import Problem
from jops.lowerings.conv.select import parse_implementation
from jops.lowerings.target import Target
from jops.ops.activations import parse_activation
from jops.ops.arrange import (
    cuts_along,
    from_canonical,
    same_axes,
    to_canonical,
    transpose_for,
    unpack,
)
from jops.ops.dispatch import Plan
from jops.ops.margins import extended, folded
from jops.ops.sharding import Sources
from jops.primitives import conv as primitives
from jops.primitives import fused
from jops.shapes.conv_call import ConvCall, ConvOptions, parse_conv
from jops.shapes.dtypes import is_inexact
from jops.shapes.formula import IDENTITY, Formula, Tape
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.kernel import Kind
from jops.shapes.margins import repeats


def kind_of(op: str) -> Kind:
    if op.endswith("conv_transpose"):
        return Kind.TRANSPOSED
    return Kind.DEPTHWISE if op == "depthwise_conv" else Kind.PLAIN


def bind(
    conv_pass: ConvPass,
    given: Operands,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
    formula: Formula = IDENTITY,
    is_partial: bool = False,
) -> jax.Array:
    """One of the three passes on canonical operands, and a formula of its sums."""
    a, b, bias, *_ = given
    # Integers stay narrow until a lowering needs otherwise. Derivatives need one float type.
    if is_inexact(geometry.dtype):
        a, b = a.astype(geometry.dtype), b.astype(geometry.dtype, copy=False)
    if implementation == "xla":
        problem = Problem(
            conv_pass, geometry, Target.while_tracing(jax.typeof(a)), geometry.sum_dtype
        )
        return with_bias(xla.definition(a, b, problem), bias).astype(out_dtype)
    params: Any = {"geometry": geometry, "implementation": implementation}
    is_fixed = (
        isinstance(b, np.ndarray)
        and conv_pass is not ConvPass.KERNEL_GRAD
        and can_fuse(geometry)
    )
    if formula == IDENTITY and not is_fixed and given.zero_point is None:
        epilogue = Epilogue(bias is not None, is_partial=is_partial)
        operands = Operands(a, b, bias).flat()
        return primitives.bind(
            conv_pass, *operands, out_dtype=out_dtype, epilogue=epilogue, **params
        )
    sums = out_dtype if is_inexact(geometry.dtype) else geometry.sum_dtype
    given = given._replace(a=a, b=fused.Fixed(np.ascontiguousarray(b)) if is_fixed else b)
    return fused.bind(
        conv_pass, given, formula, [out_dtype], out_dtype=sums, is_partial=is_partial, **params
    )[0]


def can_fuse(geometry: ConvGeometry) -> bool:
    """A formula is evaluated in float32 at most."""
    return geometry.dtype in (*formulas.FLOATS, np.int8)


def _formula(has_residual: bool, activation: str | None) -> Formula | None:
    last = IDENTITY if activation is None else formulas.of_activation(activation)
    tape = Tape(1 + has_residual)
    return last and tape.formula(tape.apply(last, tape("add", 0, 1) if has_residual else 0))


def canonical_kernel(w: jax.Array, call: ConvCall) -> jax.Array:
    g = call.geometry
    order = (*g.layout.spatial, *call.kind.value[0])
    return unpack(w, g.kernel_layout, order).reshape(g.shape("w"))


def conv_plan(call: ConvCall, run: Any, channel_operands: Sequence[int] = ()) -> Plan:
    """`channel_operands` numbers those, beyond the bias, that have a value per channel."""
    frame, kernel_layout = call.frame, call.geometry.kernel_layout
    sources: Sources = same_axes(frame.layout, frame.out_layout)
    if call.kind is not Kind.DEPTHWISE:
        at = frame.out_layout.position("C")
        sources = (*sources[:at], (1, kernel_layout.position("O")), *sources[at + 1 :])
    layouts = (frame.layout.text, kernel_layout.text, frame.out_layout.text)
    cuts = cuts_along(
        frame.layout.batch, frame.out_layout, {0: frame.layout, 3: frame.out_layout}
    )
    is_packed = any(a.factor for each in (frame.out_layout, kernel_layout) for a in each.axes)
    if call.kind is not Kind.DEPTHWISE and call.geometry.groups == 1 and not is_packed:
        per_channel = dict.fromkeys((2, *channel_operands), 0)
        cuts = {**cuts, at: {1: kernel_layout.position("O"), 3: at} | per_channel}
    return Plan(run=run, layouts=layouts, sources=sources, cuts=cuts)


def parse(op: str, *specs: Any, **options: Any) -> ConvCall:
    return parse_conv(ConvOptions(op=op, kind=kind_of(op), **options), *specs)


def plan(
    op: str,
    *specs: ShapeDtypeStruct | None,
    implementation: Any,
    activation: Any = None,
    unrounded: bool = False,
    **options: Any,
) -> Plan:
    """With `unrounded`, the op stops short of the activation and the final dtype."""
    call = parse(op, *specs, **options)
    g, frame = call.geometry, call.frame
    forced = parse_implementation(implementation, g)
    transpose = transpose_for(forced)
    name = None if activation is None else parse_activation(activation)
    is_transposed, is_narrow = call.kind is Kind.TRANSPOSED, call.out_dtype == g.dtype
    dtype = g.sum_dtype if unrounded else call.out_dtype

    def run(
        x: jax.Array, w: jax.Array, bias: jax.Array | None, residual: jax.Array | None = None
    ) -> jax.Array:
        x, w = to_canonical(x, frame.layout, frame, transpose), canonical_kernel(w, call)
        if residual is not None:
            residual = to_canonical(residual, frame.out_layout, frame, transpose)
        conv_pass = ConvPass.INPUT_GRAD if is_transposed else ConvPass.FORWARD
        if not is_transposed:
            x = extended(x, call.margins)
        extras = [] if residual is None else [residual]
        formula, folds = (
            _formula(bool(extras), name),
            is_transposed and repeats(call.margins),
        )
        are_floats = {g.dtype, dtype, *(each.dtype for each in extras)} <= set(formulas.FLOATS)
        if formula and not folds and (formula == IDENTITY or (are_floats and forced != "xla")):
            given = Operands(x, w, bias, extras=extras)
            y = bind(conv_pass, given, g, dtype, forced, formula, unrounded and is_narrow)
        else:
            # Margins fold back before a bias.
            given = Operands(x, w, None if folds else bias)
            y = bind(conv_pass, given, g, g.sum_dtype, forced, is_partial=is_narrow)
            if folds:
                y = with_bias(folded(y, call.margins), bias)
            y = y if residual is None else y + residual.astype(y.dtype)
            y = rounded(getattr(jax.nn, name)(y) if name else y, dtype, options["out_dtype"])
        return from_canonical(y, frame, transpose)

    return conv_plan(call, run)


def rounded(y: jax.Array, dtype: np.dtype, out_dtype: Any) -> jax.Array:
    """Converts to `dtype`, unless an activation has made floats of integer sums."""
    if is_inexact(y.dtype) and not is_inexact(dtype) and out_dtype is None:
        return y
    return y.astype(dtype)
