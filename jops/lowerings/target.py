"""Where a lowering will run."""

import math
from typing import NamedTuple

import jax
from jax.interpreters import mlir


class Target(NamedTuple):
    """`one_device` is False where XLA will still partition the arrays."""

    platform: str
    one_device: bool = True
    exported: bool = False

    @classmethod
    def of_rule(cls, platform: str, ctx: mlir.LoweringRuleContext) -> "Target":
        axes = ctx.module_context.axis_context
        if isinstance(axes, mlir.ShardingContext):
            count = axes.num_devices
        else:
            count = math.prod(
                n for a, n in axes.mesh.shape.items() if a not in axes.manual_axes
            )
        return cls(platform, count == 1, ctx.module_context.lowering_parameters.for_export)

    @classmethod
    def while_tracing(cls, aval: jax.core.ShapedArray) -> "Target":
        """As much as is known before a program is lowered."""
        mesh = aval.sharding.mesh
        count = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
        return cls(jax.default_backend(), count == 1)

    @property
    def refusal_of_native_code(self) -> str | None:
        """Why the program cannot call kernels, or hold other things that only a CPU run has."""
        if self.platform != "cpu":
            return "it runs on CPUs only"
        if self.exported:
            return "an export is plain StableHLO"
        return None if self.one_device else "XLA cannot partition it, so it needs `shard_map`"
