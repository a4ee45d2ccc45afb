"""Pools with a sliding window."""

from collections.abc import Callable
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jops.ops import norm_plan, pool_plan
from jops.ops.dispatch import Plan, dispatch
from jops.shapes.arguments import PerAxis
from jops.shapes.margins import PaddingMode
from jops.shapes.padding import Padding


def run_pool(planner: Callable[..., Plan], op: str, arguments: dict[str, Any]) -> Any:
    """Runs `op` on the arguments of a public function, by name."""
    options = dict(arguments)
    return dispatch(planner, op, {"x": options.pop("x")}, **options)


@overload
def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    return_indices: Literal[False] = False,
    implementation: str | None = None,
) -> jax.Array: ...
@overload
def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    return_indices: Literal[True],
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]: ...
def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    return_indices: bool = False,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The maximum of each window.

    Padding of `"zeros"` never wins, and a NaN always does. Of equal cells the first takes the
    index and the gradient. A window that holds only padding gives the dtype's
    lowest value and the index -1.

    Args:
        x: The input, `(*batch, *spatial, C)` by default.
        window: The window's size. Like every per-axis argument, it is one integer,
            or one per spatial axis in the order of `layout`. With one integer and
            no `layout`, `x` has one batch axis.
        strides: The step between windows. The default is `window`.
        padding: As in `conv`.
        dilation: The step between the cells of a window.
        ceil_mode: Keeps a last, partial window if it starts before the end of the
            data, as PyTorch does.
        padding_mode: As in `conv`. Padding that repeats cells counts as those cells,
            and gives their indices.
        layout: The axes of `x` and of the result. The default is channels last.
        return_indices: Also gives each maximum's int32 position, flat over the
            spatial axes of its own `(n, c)` plane.
        implementation: None picks a lowering. `"xla"` is ordinary JAX, and a
            lowering's name forces it.

    Raises:
        ShapeError: The shapes and arguments do not fit together.

    Examples:
        >>> x = jnp.array([1, 3, 2, 0, 9]).reshape(5, 1)
        >>> y, indices = jops.max_pool(x, (2,), ceil_mode=True, return_indices=True)
        >>> y.ravel().tolist(), indices.ravel().tolist()
        ([3, 2, 9], [1, 2, 4])
    """
    return run_pool(pool_plan.plan_max, "max_pool", locals())


def min_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    return_indices: bool = False,
    implementation: str | None = None,
) -> Any:
    """The minimum of each window. The arguments are those of `max_pool`.

    Examples:
        >>> jops.min_pool(jnp.array([[4], [3], [1], [2]]), (2,)).ravel().tolist()
        [3, 1]
    """
    return run_pool(pool_plan.plan_min, "min_pool", locals())


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    count_include_pad: bool = True,
    divisor: float | None = None,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The mean of each window. Integers give floats.

    The cells by which `ceil_mode` overhangs the padding never count, and a window
    with no cell that counts gives 0. Arguments not listed here are those of
    `max_pool`.

    Args:
        x: The input.
        window: The window's size.
        count_include_pad: Whether padding counts as cells of value zero.
        divisor: Divides every sum, in place of the number of cells.

    Examples:
        >>> x = jnp.array([1.0, 2.0, 3.0, 4.0, 5.0]).reshape(5, 1)
        >>> jops.avg_pool(x, (2,), ceil_mode=True).ravel().tolist()
        [1.5, 3.5, 5.0]
    """
    return run_pool(pool_plan.plan_average, "avg_pool", locals())


def sum_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The sum of each window. Integers give at least int32.

    The arguments are those of `max_pool`.

    Examples:
        >>> x = jnp.array([100, 100, 7], jnp.int8).reshape(3, 1)
        >>> jops.sum_pool(x, (2,), strides=1).ravel().tolist()
        [200, 107]
    """
    return run_pool(pool_plan.plan_sum, "sum_pool", locals())


def lp_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    p: ArrayLike = 2,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: PaddingMode = "zeros",
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The norm of each window, `sum(abs(x) ** p) ** (1 / p)`.

    `p` is any positive number, or infinity. It may be traced, and then it has a gradient,
    and gives NaN unless it is positive. The gradient at a cell that is zero is zero.
    The other arguments are those of `max_pool`.

    Examples:
        >>> jops.lp_pool(jnp.array([[3.0], [-4.0]]), (2,)).ravel().tolist()
        [5.0]
    """
    options = dict(locals())
    names = ("x", "p") if isinstance(p, jax.core.Tracer) else ("x",)
    return dispatch(norm_plan.plan, "lp_pool", {n: options.pop(n) for n in names}, **options)
