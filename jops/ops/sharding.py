"""Runs an op under explicit sharding and inside `shard_map`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jops.shapes.errors import ShapeError

OutSharding: TypeAlias = NamedSharding | PartitionSpec | None
Sources: TypeAlias = tuple[tuple[int, int] | None, ...]
"""For each axis of a result, an `(operand, axis)` that lends it its sharding."""


def check(out_sharding: Any, rank: int) -> None:
    if not isinstance(out_sharding, OutSharding):
        raise TypeError(
            "`out_sharding` must be a PartitionSpec or a NamedSharding, but got "
            f"{out_sharding!r}."
        )
    spec: Any = getattr(out_sharding, "spec", out_sharding)
    if spec is not None and len(spec) > rank:
        raise ShapeError(f"`out_sharding` has {len(spec)} axes, but the result has {rank}.")


def run(
    op: Callable[..., Any],
    operands: Sequence[jax.Array | None],
    sources: Sources,
    out_sharding: OutSharding,
) -> Any:
    operands = _varying_alike(operands)
    meshes = [jax.typeof(x).sharding.mesh for x in operands if x is not None]
    mesh = next(
        (m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None
    )
    if mesh is None:
        result = op(*operands)
        if out_sharding is None:
            return result
        return lax.with_sharding_constraint(result, out_sharding)
    # The op runs as if sharding were automatic, so only its result needs a rule.
    if out_sharding is None:
        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        shape = jax.tree.leaves(jax.eval_shape(op, *plain))[0].shape
        out_sharding = _inherited(operands, sources, shape, mesh)
    if isinstance(out_sharding, PartitionSpec):
        out_sharding = NamedSharding(mesh, out_sharding)
    automatic = jax.sharding.auto_axes(op, axes=mesh.explicit_axes, out_sharding=out_sharding)
    return automatic(*jax.tree.map(_on_mesh, operands))


def _on_mesh(x: jax.Array) -> jax.Array:
    """JAX cannot `vmap` a gradient that leaves `auto_axes` for an array with no mesh."""
    return lax.reshape(x[None], x.shape) if jax.typeof(x).sharding.mesh.empty else x


def _inherited(
    operands: Sequence[Any], sources: Sources, shape: Sequence[int], mesh: Any
) -> PartitionSpec:
    """Each axis keeps its source's sharding, if that divides it and is still free."""
    entries: list[Any] = [None] * len(shape)
    used: set[str] = set()
    for (operand, source_axis), axis in sorted((s, i) for i, s in enumerate(sources) if s):
        entry = jax.typeof(operands[operand]).sharding.spec[source_axis]
        names = entry if isinstance(entry, tuple) else (entry,) if entry else ()
        divides = shape[axis] % math.prod(mesh.shape[name] for name in names) == 0
        if divides and used.isdisjoint(names):
            entries[axis] = entry
            used.update(names)
    return PartitionSpec(*entries)


def _varying_alike(operands: Sequence[jax.Array | None]) -> list[Any]:
    """Inside `shard_map`, makes each operand vary along every axis that any does."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(every - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    every = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, list(operands))
