"""Plans a call once for its shapes and options, and runs it as one jitted function.

So an eager call is a single dispatch, and a repeated layer is traced once.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jops.ops import sharding
from jops.primitives.base import is_staged, standard_promotion
from jops.primitives.fused import known
from jops.shapes.arguments import frozen
from jops.shapes.errors import ShapeError

PREFIX = "jops."

trail: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("trail", default=None)
"""While it holds a list, each call that passes its checks is described there."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A checked call.

    Attributes:
        run: The op, as a function of its arrays.
        layouts: Those of its arrays and then its result, for `summary` to show.
        sources: For each axis of the result, the axis whose sharding it takes.
        cuts: The axes along which devices can each run the op on a shard.
    """

    run: Callable[..., Any]
    layouts: tuple[str, ...]
    sources: sharding.Sources
    cuts: sharding.Cuts = dataclasses.field(default_factory=dict)


def as_array(value: Any, name: str) -> jax.Array:
    try:
        array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        array = None
    if array is None or not _is_numeric(array.dtype):
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"`{name}` must be an array of numbers, but got {found}.")
    return array


@functools.cache
def _is_numeric(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_


def dispatch(
    planner: Callable[..., Plan], op: str, arrays: dict[str, Any], **options: Any
) -> Any:
    """Runs `planner(op, *specs, **options)`. Arrays after the second may be None."""
    try:
        operands = [
            None if value is None and i > 1 else as_array(value, name)
            for i, (name, value) in enumerate(arrays.items())
        ]
        static = tuple([(name, frozen(value, name)) for name, value in options.items()])
        specs = tuple([None if x is None else (x.shape, x.dtype) for x in operands])
        config = jax.enable_x64.value, jax.default_matmul_precision.value
        # The repr tells 1 from 1.0 and True, which hash alike.
        function = _compiled(planner, op, specs, static, (repr(static), config))
    except (ShapeError, TypeError) as error:
        error.args = (f"{op}: {error}",)
        raise
    if (calls := trail.get()) is not None:
        calls.append(f"{op} on {specs[0] and specs[0][0]}")
    if (weights := _closed_over_weights(arrays, operands)) is None:
        return function(*operands)
    # The weights stay an operand too, for `summary` to show.
    named = functools.wraps(function, updated=())
    return jax.jit(named(lambda x, _, *others: function.__wrapped__(x, weights, *others)))(
        *operands
    )


def _closed_over_weights(arrays: dict[str, Any], operands: list[Any]) -> np.ndarray | None:
    """As NumPy's, which stay known while a plan rearranges them. Kernels pack them once."""
    given = arrays.get("w", arrays.get("rhs"))
    if given is None or isinstance(given, jax.core.Tracer):
        return None
    if (
        not isinstance(operands[0], jax.core.Tracer)
        or jax.default_backend() != "cpu"
        or not is_staged()
    ):
        return None
    return known(given) if isinstance(given, jax.Array) else np.array(given, operands[1].dtype)


@functools.lru_cache(maxsize=2048)
def _compiled(planner: Callable[..., Plan], op: str, specs: Any, static: Any, _: Any) -> Any:
    options = dict(static)
    out_sharding = options.pop("out_sharding", None)

    def planned(specs: Any) -> Plan:
        return planner(op, *(spec and ShapeDtypeStruct(*spec) for spec in specs), **options)

    plan = planned(specs)
    sharding.check(out_sharding, len(plan.sources))

    def run(*arrays: jax.Array | None) -> Any:
        given = tuple(None if x is None else (x.shape, x.dtype) for x in arrays)
        return (plan if given == specs else planned(given)).run(*arrays)

    def function(*operands: jax.Array | None) -> Any:
        with standard_promotion():
            return sharding.run(run, operands, plan.sources, plan.cuts, out_sharding)

    # `summary` reads the name back, and profilers show it.
    function.__name__ = f"{PREFIX}{op}:{':'.join(plan.layouts)}"
    return jax.jit(function)
