"""Where a lowering will run."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

_current: contextvars.ContextVar["Target | None"] = contextvars.ContextVar(
    "target", default=None
)


class Target(NamedTuple):
    """`mesh` is that over which XLA will still partition the arrays, if it will."""

    platform: str
    mesh: AbstractMesh | None = None
    exported: bool = False

    @classmethod
    def of_rule(cls, platform: str, ctx: mlir.LoweringRuleContext) -> "Target":
        axes, avals = ctx.module_context.axis_context, ctx.avals_in
        if isinstance(axes, mlir.ShardingContext):
            # Arrays do not know a mesh that only the `in_shardings` of a `jit` name.
            row = AbstractMesh((axes.num_devices,), ("devices",), (AxisType.Auto,))
            meshes: Any = (getattr(aval, "sharding").mesh for aval in avals)  # noqa: B009
            mesh = next((mesh for mesh in meshes if mesh.size == row.size), row)
        else:
            manual = dict.fromkeys(axes.manual_axes, AxisType.Manual)
            mesh = axes.mesh.abstract_mesh.update_axis_types(manual)
        exported = ctx.module_context.lowering_parameters.for_export
        return cls(platform, _if_partitioned(mesh), exported)

    @classmethod
    def while_tracing(cls, aval: jax.core.ShapedArray) -> "Target":
        """As much as is known before a program is lowered."""
        return cls(jax.default_backend(), _if_partitioned(aval.sharding.mesh))

    @classmethod
    def current(cls) -> "Target":
        """That of the primitive that is being lowered, if one is."""
        return _current.get() or cls(jax.default_backend())

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def one_device(self) -> bool:
        return self.mesh is None

    @property
    def refusal_of_native_code(self) -> str | None:
        """Why the program cannot call kernels, or hold other things that only a CPU run has."""
        if self.platform != "cpu":
            return "it runs on CPUs only"
        if self.exported:
            return "an export is plain StableHLO"
        return None if self.one_device else "XLA cannot partition it, so it needs `shard_map`"


def _if_partitioned(mesh: AbstractMesh) -> AbstractMesh | None:
    count = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    return mesh if count > 1 else None
