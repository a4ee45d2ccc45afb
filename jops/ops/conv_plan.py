"""Turns a checked convolution into a function of its arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from jops.lowerings.conv import xla
from jops.lowerings.conv.epilogue import Epilogue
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
from jops.shapes.conv_call import ConvCall, ConvOptions, parse_conv
from jops.shapes.dtypes import is_inexact
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.kernel import Kind

_NO_EPILOGUE = Epilogue()
_KINDS = {"conv_transpose": Kind.TRANSPOSED, "depthwise_conv": Kind.DEPTHWISE}


def bind(
    conv_pass: ConvPass,
    a: jax.Array,
    b: jax.Array,
    geometry: ConvGeometry,
    out_dtype: np.dtype,
    implementation: str | None,
    epilogue: Epilogue = _NO_EPILOGUE,
    addends: Sequence[jax.Array] = (),
) -> jax.Array:
    """One of the three passes, on operands in the canonical order."""
    # Integers stay narrow until a lowering needs otherwise. Derivatives need one float type.
    if is_inexact(geometry.dtype):
        a, b = a.astype(geometry.dtype), b.astype(geometry.dtype)
    if implementation == "xla":
        target = Target.while_tracing(jax.typeof(a))
        sums = xla.definition(a, b, Problem(conv_pass, geometry, target, geometry.sum_dtype))
        return epilogue.apply(sums, addends).astype(out_dtype)
    return primitives.bind(
        conv_pass,
        a,
        b,
        *addends,
        geometry=geometry,
        out_dtype=out_dtype,
        implementation=implementation,
        epilogue=epilogue,
    )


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
    kind = _KINDS.get(op, Kind.PLAIN)
    return parse_conv(ConvOptions(op=op, kind=kind, **options), *specs)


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
    is_transposed, is_whole = call.kind is Kind.TRANSPOSED, not is_inexact(g.dtype)
    dtype = g.sum_dtype if unrounded else call.out_dtype

    def run(
        x: jax.Array, w: jax.Array, bias: jax.Array | None, residual: jax.Array | None = None
    ) -> jax.Array:
        x, w = to_canonical(x, frame.layout, frame, transpose), canonical_kernel(w, call)
        if residual is not None:
            residual = to_canonical(residual, frame.out_layout, frame, transpose)
        epilogue, addends = Epilogue.of(bias, residual, name)
        epilogue = dataclasses.replace(
            epilogue, is_partial=unrounded and call.out_dtype == g.dtype
        )
        conv_pass = ConvPass.INPUT_GRAD if is_transposed else ConvPass.FORWARD
        if not is_transposed:
            x = extended(x, call.margins, call.padding_mode)
        # An activation may make floats of integer sums, and margins fold back before a bias.
        if (is_whole and name) or (is_transposed and call.padding_mode != "zeros"):
            y = bind(conv_pass, x, w, g, g.sum_dtype, forced)
            if is_transposed:
                y = folded(y, call.margins, call.padding_mode, call.out_sizes)
            y = rounded(epilogue.apply(y, addends), dtype, options["out_dtype"])
        else:
            y = bind(conv_pass, x, w, g, dtype, forced, epilogue, addends)
        return from_canonical(y, frame, transpose)

    return conv_plan(call, run)


def rounded(y: jax.Array, dtype: np.dtype, out_dtype: Any) -> jax.Array:
    """Converts to `dtype`, unless an activation has made floats of integer sums."""
    if is_inexact(y.dtype) and not is_inexact(dtype) and out_dtype is None:
        return y
    return y.astype(dtype)
