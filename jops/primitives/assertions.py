"""Makes an export refuse, when it is called, a size that was symbolic while it was checked."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jops.shapes.geometry import ConvGeometry, PoolGeometry
from jops.shapes.sizes import surely_less
from jops.shapes.window import Window


def with_room_for_windows(x: jax.Array, g: ConvGeometry | PoolGeometry) -> jax.Array:
    for window, n, axis in zip(g.windows, g.sizes, g.layout.spatial, strict=True):
        if isinstance(window, Window) and not surely_less(window.span - 1, window.padded(n)):
            message = (
                f"{g.op}: the window spans {{0}} cells along axis {axis}, but there are {{1}} "
                "after padding. Call the exported function on a larger input."
            )
            span, cells = (
                jnp.asarray(window.span, jnp.int32),
                jnp.asarray(window.padded(n), jnp.int32),
            )
            x = _require_p.bind(x, span <= cells, span, cells, message=message)
    return x


def _lower(_: Any, x: Any, *operands: Any, message: str) -> list[Any]:
    # JAX checks the constraints of its own symbols with this call, as it fills in the sizes.
    call = stablehlo.CustomCallOp([], list(operands), "shape_assertion", has_side_effect=True)
    call.attributes["error_message"] = ir.StringAttr.get(message)
    return [x]


_require_p = Primitive("jops_require")
_require_p.def_abstract_eval(lambda x, *_, **__: x)
mlir.register_lowering(_require_p, _lower)
