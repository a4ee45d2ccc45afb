"""Races of the ops that move and resample cells, on small and large inputs."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch
import torch.nn.functional as F

import jops
from benchmarks import timing
from benchmarks.layers import training_step
from benchmarks.suites import Result, raced
from benchmarks.whole_networks import in_onnx_runtime

SHAPES = {"small": (1, 16, 24, 24), "large": (4, 64, 64, 64), "photographs": (4, 3, 240, 320)}


def _resize(scale: float, method: str, **options: Any) -> tuple[Any, Any]:
    return (
        functools.partial(jops.resize, scale=scale, method=method, **options),
        functools.partial(F.interpolate, scale_factor=scale, mode=method, **options),
    )


def _unfold(x: torch.Tensor) -> torch.Tensor:
    return F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:])


def _fold(x: jax.Array, layout: str) -> jax.Array:
    return jops.fold(x, [x.shape[layout.index(a)] + 1 for a in "HW"], 2, layout=layout)


OPS = {
    "nearest 2x": _resize(2, "nearest"),
    "linear 2x": _resize(2, "bilinear"),
    "cubic 1.5x": _resize(1.5, "bicubic"),
    "antialiased 0.4x": _resize(0.4, "bilinear", antialias=True),
    "unfold": (functools.partial(jops.unfold, window=3, padding=1), _unfold),
    "fold": (_fold, lambda x: F.fold(x.flatten(2), [n + 1 for n in x.shape[2:]], 2)),
    "shuffle": (
        functools.partial(jops.pixel_shuffle, factor=2),
        lambda x: F.pixel_shuffle(x, 2),
    ),
    "unshuffle": (
        functools.partial(jops.pixel_unshuffle, factor=2),
        lambda x: F.pixel_unshuffle(x, 2),
    ),
}


def _in_layout(
    name: str, ours: Any, theirs: Callable[..., Any], x: np.ndarray, layout: str
) -> Iterator[Result]:
    """Both libraries get the same memory."""
    axis = layout.index("C")
    memory = torch.contiguous_format if axis == 1 else torch.channels_last
    dy = np.random.default_rng(1).standard_normal(theirs(torch.tensor(x)).shape, np.float32)
    tensors = [torch.tensor(each).contiguous(memory_format=memory) for each in (x, dy)]
    arrays = [jnp.asarray(np.moveaxis(each, 1, axis)) for each in (dy, x)]
    function, tracked = (
        functools.partial(ours, layout=layout),
        tensors[0].detach().requires_grad_(),
    )
    steps = {
        "forward": (timing.compiled(function, arrays[1]), lambda: [theirs(tensors[0])]),
        "training": (
            timing.compiled(training_step(function), *arrays),
            lambda: [y := theirs(tracked), *torch.autograd.grad(y, tracked, tensors[1])],
        ),
    }
    for mode, (contender, step) in steps.items():
        peer = timing.Contender(
            step, lambda ys: [np.moveaxis(y.detach().numpy(), 1, axis) for y in ys]
        )
        yield raced(f"{name}, {layout}", mode, {"jops": contender, "torch": peer})


def _deformable(name: str, x: np.ndarray) -> Result:
    rng, (n, c, *sizes) = np.random.default_rng(1), x.shape
    shapes = {
        "w": (c, c, 3, 3),
        "offsets": (n, 18, *sizes),
        "bias": (c,),
        "mask": (n, 9, *sizes),
    }
    arrays = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("DeformConv", ["x", *arrays], ["y"], pads=[1] * 4)],
        name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    ours = functools.partial(jops.deform_conv, padding=1, layout="NCHW")
    contenders = {"jops": timing.compiled(ours, *map(jnp.asarray, (x, *arrays.values())))}
    return raced(name, "forward", contenders | {"onnxruntime": in_onnx_runtime(model, x)})


def _streaming(name: str, length: int, channels: int) -> Result:
    rng = np.random.default_rng(0)
    shapes = ((1, channels, length), (channels, channels, 3), (1, channels, 8))
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    x, w, state = map(torch.tensor, arrays)

    def theirs() -> Any:
        signal = torch.cat([state, x], 2)
        return F.conv1d(signal, w, dilation=4), signal[..., length:]

    def ours(x: Any, w: Any, state: Any) -> Any:
        return jops.stream_conv(x, w, state=state, dilation=4, layout="NCW")

    contender = timing.compiled(ours, *map(jnp.asarray, arrays))
    return raced(name, "forward", {"jops": contender, "torch": timing.Contender(theirs)})


def results(only: str) -> Iterator[Result]:
    for size, shape in SHAPES.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        for op, pair in OPS.items():
            if re.search(only, name := f"{op}, {size}") and (
                x.shape[1] > 3 or op not in ("fold", "shuffle")
            ):
                for layout in ("NCHW", "NHWC"):
                    yield from _in_layout(name, *pair, x, layout)
        if re.search(only, name := f"deformable, {size}"):
            yield _deformable(name, x)
    for length, channels in ((16, 64), (1024, 256)):
        if re.search(only, name := f"streaming, {length} cells"):
            yield _streaming(name, length, channels)
