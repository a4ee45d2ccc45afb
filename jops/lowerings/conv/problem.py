"""What a convolution lowering is given, and what it provides."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jops.kernels.walk import Walk
from jops.lowerings.blocks import Blocks
from jops.lowerings.conv.epilogue import Epilogue, Operands
from jops.lowerings.conv.weights import adjoint_kernel
from jops.lowerings.target import Target
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.layout import Shape
from jops.shapes.sizes import are_static
from jops.shapes.window import Window


@dataclasses.dataclass(frozen=True)
class Problem:
    """One pass of one convolution. Its result is converted to `out_dtype` afterwards."""

    conv_pass: ConvPass
    geometry: ConvGeometry
    target: Target
    out_dtype: np.dtype
    has_fixed_weights: bool = False

    @property
    def walk(self) -> Walk:
        return Walk(self.geometry, transposed=self.conv_pass is ConvPass.INPUT_GRAD)

    def rewritten(self, conv_pass: ConvPass, **changes: Any) -> "Problem":
        geometry = dataclasses.replace(self.geometry, **changes)
        return dataclasses.replace(self, conv_pass=conv_pass, geometry=geometry)

    def blocks(self, grid: Shape, cells: int) -> Blocks:
        # Blocks suit a CPU's caches, and a loop over a partitioned axis would gather it.
        if (
            self.target.platform != "cpu"
            or not self.target.one_device
            or not are_static(cells, *grid[1:])
        ):
            return Blocks(grid, grid)
        return Blocks.of_at_most(max(cells, 1), grid)

    def as_forward(self) -> "Problem":
        """An input gradient with strides of 1 is a forward pass with the adjoint kernel."""
        g = self.geometry
        return self.rewritten(
            ConvPass.FORWARD,
            sizes=g.out_sizes,
            windows=tuple(map(Window.reversed, g.windows, g.sizes)),
            in_channels=g.out_channels,
            out_channels=g.in_channels,
        )


type Algorithm = Callable[[jax.Array, jax.Array, Problem], jax.Array]


def by_forward(forward: Algorithm, dy: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    return forward(dy, adjoint_kernel(w, problem.geometry.groups), problem.as_forward())


def needs_fixed_kernel(problem: Problem) -> str | None:
    return (
        None if are_static(*problem.geometry.shape("w")) else "it takes a kernel of fixed shape"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lowering:
    """An algorithm for all three passes.

    Attributes:
        refusal: Why it cannot run a problem, or None if it can.
        fused: Any pass together with its epilogue. With a bias in the epilogue, a kernel
            gradient is followed by the bias's.
    """

    name: str
    forward: Algorithm
    input_grad: Algorithm
    kernel_grad: Algorithm
    refusal: Callable[[Problem], str | None] = needs_fixed_kernel
    fused: Callable[[Problem, Operands, Epilogue], list[jax.Array]] | None = None

    def __call__(self, a: jax.Array, b: jax.Array, problem: Problem) -> jax.Array:
        return getattr(self, problem.conv_pass.name.lower())(a, b, problem)


def widened(problem: Problem, *operands: jax.Array) -> list[jax.Array]:
    return [each.astype(problem.geometry.sum_dtype) for each in operands]


def bias_grad(dy: jax.Array, g: ConvGeometry) -> jax.Array:
    return dy.sum(range(dy.ndim - 1), g.sum_dtype)
