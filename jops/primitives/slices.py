"""Steps that keep samples apart, which a CPU runs on one slice of the batch after another.

The arrays between the steps then stay in the caches, and are not mapped anew in each call.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jops.lowerings import formulas
from jops.lowerings.target import Target
from jops.primitives import conv, pool
from jops.primitives.backward import fork_p
from jops.primitives.base import Result, define, define_as
from jops.primitives.chain import chain_p
from jops.primitives.fused import fused_p
from jops.primitives.sampling import resample_p
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.sizes import are_static

WINDOWED = (
    *(conv.PRIMITIVES[each] for each in (ConvPass.FORWARD, ConvPass.INPUT_GRAD)),
    *(fused_p, pool.sum_pool_p, pool.max_pool_p),
)
_OTHER_ELEMENTWISE = (chain_p, fork_p, lax.rsqrt_p, lax.sqrt_p, lax.clamp_p)


def operands_with_batch(eqn: JaxprEqn, batch: int) -> list[bool] | None:
    """Which operands lead with the batch, if each sample's results need only its own."""
    primitive, params = eqn.primitive, eqn.params
    avals: Any = [each.aval for each in (*eqn.invars, *eqn.outvars)]
    if not all(map(_is_plain, avals)):
        return None
    leads = [aval.shape[:1] == (batch,) for aval in avals]
    flags = leads[: len(eqn.invars)]
    if not (all(leads[len(flags) :]) and any(flags)):
        return None
    if primitive in WINDOWED:
        # The weights and the bias may have as many rows as there are samples.
        has_operand_weights = params.get("weights") is None
        return [
            i == 0 or (flag and avals[i].ndim > 1 and (i > 1 or not has_operand_weights))
            for i, flag in enumerate(flags)
        ]
    is_elementwise = formulas.of_primitive(primitive.name, params, len(flags)) is not None
    if is_elementwise or primitive in _OTHER_ELEMENTWISE or _keeps_first_axis(eqn):
        return flags
    return None


def _is_plain(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and aval.sharding.mesh.empty and are_static(*aval.shape)


def _keeps_first_axis(eqn: JaxprEqn) -> bool:
    params = eqn.params
    match eqn.primitive.name:
        case "reshape":
            return params["dimensions"] is None
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][0] == 0
        case "transpose" | "jops_reorder":
            return params["permutation"][0] == 0
        case "reduce_sum" | "reduce_max":
            return 0 not in params["axes"]
        case "concatenate":
            return params["dimension"] != 0
        case resample_p.name:
            return params["axis"] != 0
    return False


def _for_batch(params: Mapping[str, Any], size: int) -> dict[str, Any]:
    params = dict(params)
    for name in params.keys() & {"shape", "new_sizes", "grid"}:
        params[name] = (size, *params[name][1:])
    if isinstance(params.get("geometry"), ConvGeometry):
        params["geometry"] = dataclasses.replace(params["geometry"], batch=size)
    if "results" in params:
        params["results"] = tuple(((size, *shape[1:]), d) for shape, d in params["results"])
    return params


def _whole(*operands: jax.Array, jaxpr: Jaxpr, **_: Any) -> list[jax.Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _on_slice(jaxpr: Jaxpr, size: int, operands: Sequence[Any]) -> list[jax.Array]:
    values: dict[Any, Any] = dict(zip(jaxpr.invars, operands, strict=True))
    for eqn in jaxpr.eqns:
        arrays = (x.val if isinstance(x, Literal) else values[x] for x in eqn.invars)
        results = eqn.primitive.bind(*arrays, **_for_batch(eqn.params, size))
        results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return [values[each] for each in jaxpr.outvars]


def _lower(
    *operands: jax.Array, target: Target, jaxpr: Jaxpr, has_batch: Sequence[bool], size: int
) -> list[jax.Array]:
    """Only now is it known whether devices share the batch, or the program is an export."""
    if target.refusal_of_native_code:
        return _whole(*operands, jaxpr=jaxpr)

    def step(slices: list[jax.Array]) -> list[jax.Array]:
        given = iter(slices)
        each = zip(operands, has_batch, strict=True)
        return _on_slice(jaxpr, size, [next(given) if has else x for x, has in each])

    stacked = [
        x.reshape(-1, size, *x.shape[1:]) for x in itertools.compress(operands, has_batch)
    ]
    return [lax.collapse(y, 0, 2) for y in lax.map(step, stacked)]


def _results(*_: Any, jaxpr: Jaxpr, **__: Any) -> list[Result]:
    avals: Any = jaxpr.out_avals
    return [(each.shape, each.dtype) for each in avals]


in_slices_p = define("in_slices", _results, _lower, multiple_results=True)
"""`jaxpr` for slices of `size` samples of the operands that `has_batch` marks."""
define_as(in_slices_p, _whole)
