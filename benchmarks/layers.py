"""One layer, as each library writes it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jops
from benchmarks.timing import Contender


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer on a channels-last input of `shape`."""

    name: str
    kind: Literal["conv", "transposed", "max", "avg"]
    shape: tuple[int, ...]
    window: int | tuple[int, ...]
    outputs: int = 0
    stride: int = 1
    padding: int | None = None
    dilation: int = 1
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def taps(self) -> tuple[int, ...]:
        return self.window if isinstance(self.window, tuple) else (self.window,) * self.rank

    @property
    def pads(self) -> list[int]:
        if self.padding is None:
            return [self.dilation * (k - 1) // 2 for k in self.taps]
        return [self.padding] * self.rank

    @property
    def is_pool(self) -> bool:
        return self.kind in ("max", "avg")

    @property
    def family(self) -> str:
        if self.kind != "conv":
            return f"{self.kind} pool" if self.is_pool else self.kind
        if self.groups > 1:
            return "depthwise" if self.groups == self.shape[-1] else "grouped"
        if self.shape[-1] <= 4:
            return "stem"
        return (
            "1x1" if max(self.taps) == 1 else "dense" if self.stride == 1 else "dense, strided"
        )

    def operands(self, rng: np.random.Generator) -> list[jax.Array]:
        """The input and, for a convolution, a kernel as Keras stores it, and a bias."""
        shapes = [self.shape]
        if not self.is_pool:
            narrow, wide = self.shape[-1], self.outputs
            if self.kind == "transposed":
                narrow, wide = wide, narrow
            shapes.append((*self.taps, narrow // self.groups, wide))
            shapes.append((self.outputs,))
        return [jnp.asarray(rng.standard_normal(each, np.float32)) for each in shapes]

    def jops(self, x: jax.Array, w: Any = None, bias: Any = None, **options: Any) -> jax.Array:
        options |= {"strides": self.stride, "padding": self.pads}
        if self.is_pool:
            pool = jops.max_pool if self.kind == "max" else jops.avg_pool
            return pool(x, self.taps, **options)
        conv = jops.conv if self.kind == "conv" else jops.conv_transpose
        return conv(x, w, bias, dilation=self.dilation, groups=self.groups, **options)

    def stock(
        self, x: jax.Array, w: Any = None, bias: Any = None, channels_first: bool = False
    ) -> jax.Array:
        """What Flax's layers call."""
        pads, strides = [(p, p) for p in self.pads], (self.stride,) * self.rank
        if self.is_pool:
            window, strides, pads = (
                (edge, edge, *axes) if channels_first else (edge, *axes, edge)
                for edge, axes in ((1, self.taps), (1, strides), ((0, 0), pads))
            )
            if self.kind == "max":
                return lax.reduce_window(x, -np.inf, lax.max, window, strides, pads)
            return lax.reduce_window(x, 0.0, lax.add, window, strides, pads) / math.prod(window)
        axes, dilation = "DHW"[-self.rank :], (self.dilation,) * self.rank
        data, kernel = (
            (f"NC{axes}", f"OI{axes}") if channels_first else (f"N{axes}C", f"{axes}IO")
        )
        options = {"rhs_dilation": dilation, "dimension_numbers": (data, kernel, data)}
        if self.kind == "conv":
            y = lax.conv_general_dilated(
                x, w, strides, pads, feature_group_count=self.groups, **options
            )
        else:
            full = [
                (self.dilation * (k - 1) - p,) * 2
                for k, p in zip(self.taps, self.pads, strict=True)
            ]
            y = lax.conv_transpose(x, w, strides, full, transpose_kernel=True, **options)
        return y if bias is None else y + bias.reshape(-1, *[1] * self.rank * channels_first)

    def torch(self, x: Any, w: Any = None, bias: Any = None) -> Any:
        name = {"conv": "conv", "transposed": "conv_transpose"}.get(
            self.kind, f"{self.kind}_pool"
        )
        function = getattr(torch.nn.functional, f"{name}{self.rank}d")
        if self.is_pool:
            return function(x, self.taps, self.stride, self.pads)
        return function(
            x, w, bias, self.stride, self.pads, dilation=self.dilation, groups=self.groups
        )


def channels_first(x: Any, is_kernel: bool = False) -> Any:
    last = x.ndim - 1
    if last == 0:
        return x
    return x.transpose(
        (last, last - 1, *range(last - 1)) if is_kernel else (0, last, *range(1, last))
    )


def training_step(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """The result and every gradient, for the cotangent that is passed first."""

    def step(cotangent: jax.Array, *operands: Any) -> Any:
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(cotangent)

    return step


def random_like_result(
    rng: np.random.Generator, function: Callable[..., Any], *operands: Any
) -> jax.Array:
    result = jax.eval_shape(function, *operands)
    return jnp.asarray(rng.standard_normal(result.shape, np.float32), result.dtype)


def to_torch(x: Any, is_kernel: bool, memory_last: bool) -> torch.Tensor:
    """A channels-last array, as PyTorch orders it, on the device that JAX uses."""
    dtype = getattr(torch, x.dtype.name)
    x = np.asarray(x, np.float32)
    tensor = torch.tensor(
        np.ascontiguousarray(channels_first(x, is_kernel) if x.ndim > 2 else x)
    )
    tensor = tensor.to("cuda" if jax.default_backend() == "gpu" else "cpu", dtype)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if memory_last else {}
    return tensor.contiguous(memory_format=formats.get(x.ndim, torch.contiguous_format))


def from_torch(tensor: torch.Tensor, is_kernel: bool) -> np.ndarray:
    x = tensor.detach().float().cpu().numpy()
    if x.ndim <= 2:
        return x
    return np.moveaxis(x, (0, 1), (-1, -2)) if is_kernel else np.moveaxis(x, 1, -1)


def torch_contenders(
    function: Callable[..., torch.Tensor],
    operands: list[jax.Array],
    cotangent: jax.Array | None,
    *,
    input_grad: bool = True,
) -> dict[str, Contender]:
    """PyTorch in each memory format. `operands` are an input and then kernels."""
    first = 0 if input_grad else 1

    def contender(memory_last: bool) -> Contender:
        tensors = [to_torch(x, i > 0, memory_last) for i, x in enumerate(operands)]
        wanted = [] if cotangent is None else [t.requires_grad_() for t in tensors[first:]]
        dy = None if cotangent is None else to_torch(cotangent, False, memory_last)

        def run() -> list[torch.Tensor]:
            results = [function(*tensors)]
            if wanted:
                results += torch.autograd.grad(results[0], wanted, dy)
            if results[0].is_cuda:
                torch.cuda.synchronize()
            return results

        return Contender(
            run, lambda results: [from_torch(t, i > 1 - first) for i, t in enumerate(results)]
        )

    formats = [False, True] if operands[0].ndim > 3 else [False]
    return {f"torch {i}": contender(each) for i, each in enumerate(formats)}
