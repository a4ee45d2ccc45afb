"""Runs an op under explicit sharding and inside `shard_map`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jops.shapes.errors import ShapeError
from jops.shapes.sizes import are_static

type OutSharding = NamedSharding | PartitionSpec | None
type Sources = tuple[tuple[int, int] | None, ...]
"""For each axis of a result, an `(operand, axis)` that lends it its sharding."""


type Cuts = Mapping[int, Mapping[int, int]]
"""The axes of a result along which a piece needs only a piece of the operands.

Each has the matching axis of the operands that are cut, by their numbers.
"""


def check(out_sharding: Any, rank: int) -> None:
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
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
    cuts: Cuts,
    out_sharding: OutSharding,
) -> Any:
    """`op` also takes pieces of the operands, along `cuts`."""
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
    if out_sharding is None:
        plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        shape = jax.tree.leaves(jax.eval_shape(op, *plain))[0].shape
        out_sharding = _inherited(operands, sources, shape, mesh)
    if isinstance(out_sharding, PartitionSpec):
        out_sharding = NamedSharding(mesh, out_sharding)
    operands = jax.tree.map(_on_mesh, operands)
    spec: Any = out_sharding.spec
    if _is_local(operands, cuts, spec) and _can_be_manual(mesh):
        return _on_each_shard(op, operands, cuts, spec, mesh)
    # The op runs as if sharding were automatic, so only its result needs a rule.
    automatic = jax.sharding.auto_axes(op, axes=mesh.explicit_axes, out_sharding=out_sharding)
    return automatic(*operands)


def _is_local(operands: Sequence[Any], cuts: Cuts, spec: Any) -> bool:
    """Whether each device can compute its own shard, with no loss of parallel work."""
    specs = [tuple(jax.typeof(x).sharding.spec) for x in operands if x is not None]
    keeps_axes = set(jax.tree.leaves(specs)) <= set(jax.tree.leaves(tuple(spec)))
    is_cut = all(entry is None or axis in cuts for axis, entry in enumerate(spec))
    is_fixed = all(are_static(*x.shape) and x.size for x in operands if x is not None)
    return bool(cuts) and keeps_axes and is_cut and is_fixed


def _can_be_manual(mesh: Any) -> bool:
    """An axis that a `vmap` has taken stays explicit inside `shard_map`."""
    inside = []

    def look() -> None:
        inside.append(jax.sharding.get_abstract_mesh())

    if mesh.are_all_axes_explicit:
        jax.eval_shape(jax.shard_map(look, mesh=mesh, in_specs=(), out_specs=None))
    return any(each.are_all_axes_manual for each in inside)


def _on_each_shard(
    op: Callable[..., Any], operands: Sequence[Any], cuts: Cuts, spec: Any, mesh: Any
) -> Any:
    def spec_of(number: int) -> PartitionSpec:
        entries = {cuts[i].get(number): entry for i, entry in enumerate(spec) if entry}
        return PartitionSpec(*map(entries.get, range(operands[number].ndim)))

    specs: Any = tuple(None if x is None else spec_of(i) for i, x in enumerate(operands))
    placed = (
        None if x is None else jax.sharding.reshard(x, NamedSharding(mesh, each))
        for x, each in zip(operands, specs, strict=True)
    )
    return jax.shard_map(
        lambda *shards: op(*_varying_alike(shards)),
        mesh=mesh,
        in_specs=specs,
        out_specs=spec,
    )(*placed)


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
