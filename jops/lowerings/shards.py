"""Splits a batch among devices, where XLA's partitioner would do it badly or not at all."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jops.lowerings.target import Target
from jops.shapes.sizes import are_static


class Split(NamedTuple):
    """A batch in equal shards along some axes of a target's mesh."""

    target: Target
    axes: tuple[str, ...]

    @classmethod
    def of(cls, target: Target, batch: int) -> "Split | None":
        """Along as many leading axes as divide the batch, since those usually hold it."""
        if (
            target.mesh is None
            or target.mesh.explicit_axes
            or not are_static(batch)
            or not batch
        ):
            return None
        split = cls(target, _free_axes(target.mesh))
        while batch % split.shards:
            split = cls(target, split.axes[:-1])
        return split

    @classmethod
    def for_kernels(cls, target: Target, batch: int) -> "Split | None":
        """With several axes, a lowering cannot tell which of them holds the batch."""
        split = cls.of(target, batch)
        if split is None or split.local.refusal_of_native_code:
            return None
        return split if len(split.axes) == len(_free_axes(target.mesh)) == 1 else None

    @property
    def shards(self) -> int:
        mesh: Any = self.target.mesh
        return math.prod(mesh.shape[name] for name in self.axes)

    @property
    def local(self) -> Target:
        return self.target._replace(mesh=None)

    def run(
        self,
        function: Callable[..., list[jax.Array]],
        operands: Sequence[jax.Array],
        has_batch: Sequence[bool],
        is_summed: Sequence[bool],
    ) -> list[jax.Array]:
        """Each result has the batch too, unless it `is_summed` over the batch."""

        def on_shard(*shards: jax.Array) -> list[jax.Array]:
            with self.local.as_current():
                results = function(*shards)
            each = zip(results, is_summed, strict=True)
            return [lax.psum(y, self.axes) if summed else y for y, summed in each]

        mesh: Any = self.target.mesh
        whole, split = PartitionSpec(), PartitionSpec(self.axes)
        return jax.shard_map(
            on_shard,
            mesh=mesh,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            in_specs=tuple(split if each else whole for each in has_batch),
            out_specs=[whole if each else split for each in is_summed],
            check_vma=False,
        )(*operands)


def _free_axes(mesh: Any) -> tuple[str, ...]:
    return tuple(
        name for name, n in mesh.shape.items() if n > 1 and name not in mesh.manual_axes
    )
