"""The steps that models commonly take on their weights. XLA would compile one per shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn


def _broadcast(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


_RULES: dict[str, Callable[..., Any]] = {
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "broadcast_in_dim": _broadcast,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b, **_: a * b,
    "div": lambda a, b: a / b,
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x.astype(float)),
}


def in_numpy(eqn: JaxprEqn, operands: Sequence[Any]) -> list[np.ndarray] | None:
    """Its results, if it is one of those and is all in float32."""
    avals: Any = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name not in _RULES or any(each.dtype != np.float32 for each in avals):
        return None
    if avals[-1].weak_type or not avals[-1].sharding.mesh.empty:
        return None
    with np.errstate(all="ignore"):
        result = _RULES[eqn.primitive.name](
            *(np.asarray(x, np.float32) for x in operands), **eqn.params
        )
    return [np.asarray(result, np.float32, order="C")]
