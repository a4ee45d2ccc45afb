"""The partial inverse of a max pool."""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jops.lowerings import cells
from jops.lowerings.pool.indexed import gather_argmax, scatter
from jops.ops.arrange import to_canonical
from jops.ops.dispatch import Plan, dispatch
from jops.ops.pool_plan import pool_plan
from jops.primitives.pool import scatter_argmax_p
from jops.shapes.arguments import PerAxis
from jops.shapes.dtypes import is_inexact, lowest
from jops.shapes.errors import ShapeError, in_terms_of
from jops.shapes.geometry import PoolGeometry
from jops.shapes.padding import Padding
from jops.shapes.pool_call import parse_unpool
from jops.shapes.window import Window


def max_unpool(
    y: ArrayLike,
    indices: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str | None = None,
) -> jax.Array:
    """Puts each value of `y` at its index in a plane of zeros.

    Where indices repeat, the last value stays and takes the gradient. With an
    `output_size`, an index outside the plane is dropped.

    Args:
        y: The values, as `max_pool` gives them.
        indices: Their flat positions, from `max_pool(..., return_indices=True)`.
        window: That pool's window.
        strides: That pool's strides. The default is `window`.
        padding: That pool's padding.
        output_size: The spatial size of that pool's input. The default is the
            smallest size that fits. Indices that do not suit that size are an error, or
            if they are traced, fill the result with NaN (integers, with their lowest value).
        layout: The axes of `y`, of `indices` and of the result.

    Examples:
        >>> x = jnp.array([1, 3, 2, 0, 9]).reshape(5, 1)
        >>> y, indices = jops.max_pool(x, (2,), return_indices=True)
        >>> jops.max_unpool(y, indices, (2,), output_size=5).ravel().tolist()
        [0, 3, 2, 0, 0]
    """
    options = dict(locals())
    arrays = options.pop("y"), options.pop("indices")
    return _unpool(*arrays, "own windows" if output_size is None else None, **options)


def unpool_or_refuse(y: ArrayLike, indices: ArrayLike, **options: Any) -> jax.Array:
    """`max_unpool` as other frameworks have it, where any index in the plane will do."""
    defaults = {"strides": None, "padding": 0, "output_size": None, "layout": None}
    return _unpool(y, indices, "plane", **defaults | options)


def _unpool(y: ArrayLike, indices: ArrayLike, bounds: str | None, **options: Any) -> jax.Array:
    options["bounds"] = bounds
    with in_terms_of(None, keep_layouts=True, x="y"):
        result = dispatch(_plan, "max_unpool", {"y": y, "indices": indices}, **options)
    if bounds and not any(isinstance(i, jax.core.Tracer) for i in jax.tree.leaves(indices)):
        with jax.ensure_compile_time_eval():
            fits = np.all(dispatch(_plan_check, "max_unpool", {"indices": indices}, **options))
        if not fits:
            raise ShapeError(
                f"max_unpool: `indices` do not come from a pool of shape {result.shape}. Give "
                "the spatial size of the pool's input as `output_size`."
            )
    return result


def _plan_check(op: str, indices: ShapeDtypeStruct, *, bounds: str, **options: Any) -> Plan:
    call = parse_unpool(indices.shape, **options)

    def run(indices: jax.Array) -> jax.Array:
        canonical = to_canonical(indices, call.frame.layout, call.frame)
        return _are_in_bounds(canonical, call.geometry, bounds)

    return Plan(run=run, layouts=("", ""), sources=())


def _plan(
    op: str, y: ShapeDtypeStruct, indices: ShapeDtypeStruct, *, bounds: Any, **options: Any
) -> Plan:
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"`indices` must be integers, but got {indices.dtype}.")
    if indices.shape != y.shape:
        raise ShapeError(f"`indices` has shape {indices.shape}, but `y` has {y.shape}.")
    call = parse_unpool(y.shape, **options)
    g = call.geometry

    def unpool(y: jax.Array, indices: jax.Array) -> jax.Array:
        if y.size == 0:
            return lax.full_like(y, 0, shape=(0, *g.sizes, y.shape[-1]))
        values, cell = y.astype(np.uint8) if y.dtype == np.bool_ else y, _as_int32(indices, g)
        anywhere = functools.partial(_anywhere, values, cell, g)

        def by_windows_if_possible() -> jax.Array:
            return lax.cond(
                jnp.all(_is_in_own_window(cell, g)),
                lambda: scatter_argmax_p.bind(values, cell, geometry=g, implementation=None),
                anywhere,
            )

        if any(reach != 1 for reach in g.reach):
            result = anywhere()
        else:
            # An accelerator scatters quickly, and would have to wait for a branch.
            result = lax.platform_dependent(cpu=by_windows_if_possible, default=anywhere)
        if bounds:
            spoilt = np.nan if is_inexact(values.dtype) else lowest(values.dtype)
            fits = _are_in_bounds(indices, g, bounds)
            result = jnp.where(fits, result, np.array(spoilt, values.dtype))
        return result.astype(y.dtype)

    return pool_plan(call, None, unpool)


def _as_int32(indices: jax.Array, g: PoolGeometry) -> jax.Array:
    if indices.dtype.itemsize > 4:
        indices = jnp.clip(indices, -1, math.prod(g.sizes))
    return indices.astype(np.int32)


def _are_in_bounds(indices: jax.Array, g: PoolGeometry, bounds: str) -> jax.Array:
    """A negative index stands for a window of padding alone."""
    indices = _as_int32(indices, g)
    # A stride leaves the size of a later axis in doubt, and with it the meaning of an index.
    if bounds == "own windows" and any(cast(Window, w).stride > 1 for w in g.windows[1:]):
        return jnp.all((indices < 0) | _is_in_own_window(indices, g))
    return jnp.all(indices < cells.as_index(math.prod(g.sizes)))


def _anywhere(y: jax.Array, indices: jax.Array, g: PoolGeometry) -> jax.Array:
    own = cells.flat_index(cells.grid(y.shape[1:-1]), y.shape[1:-1])[None, ..., None]
    own = own + jnp.zeros_like(indices)
    last = gather_argmax(scatter(own + 1, indices, g.sizes, lax.scatter_max), indices)
    return scatter(jnp.where(last == own + 1, y, np.zeros((), y.dtype)), indices, g.sizes)


def _is_in_own_window(indices: jax.Array, g: PoolGeometry) -> jax.Array:
    """If all are, and windows do not overlap, each cell has only one value to look at."""
    inside, rest = indices >= 0, indices
    outputs = cells.grid(indices.shape[1:-1])
    for window, n, output in reversed(list(zip(g.windows, g.sizes, outputs, strict=True))):
        assert isinstance(window, Window)
        size = jnp.asarray(n, np.int32)
        cell, rest = lax.rem(rest, size), lax.div(rest, size)
        start = output * window.stride - cells.as_index(window.low)
        tap = cell - jnp.asarray(start, np.int32)[None, ..., None]
        inside &= (tap >= 0) & (tap < window.size)
    return inside & (rest == 0)
