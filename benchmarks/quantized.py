"""int8 convolutions, beside ONNX Runtime and beside float32. All have constant weights."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

import jops
from benchmarks import timing
from benchmarks.layers import Layer, channels_first
from benchmarks.suites import Result, raced
from benchmarks.whole_networks import in_onnx_runtime


def _in_onnx_runtime(
    layer: Layer, x: np.ndarray, w: np.ndarray, scale: float
) -> timing.Contender:
    constants = [
        np.float32(1),
        np.uint8(128),
        w,
        np.float32(1),
        np.int8(0),
        np.float32(scale),
        np.uint8(128),
    ]
    names, helper = list("abcdefg"), onnx.helper
    first = ("Transpose", ["x"], ["first"])
    nodes = [
        helper.make_node(*first, perm=[0, 3, 1, 2]),
        helper.make_node(
            "QLinearConv", ["first", *names], ["q"], pads=layer.pads * 2, group=layer.groups
        ),
        helper.make_node("Transpose", ["q"], ["y"], perm=[0, 2, 3, 1]),
    ]
    graph = helper.make_graph(
        nodes,
        layer.name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [
            onnx.numpy_helper.from_array(np.asarray(c), n)
            for c, n in zip(constants, names, strict=True)
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    return in_onnx_runtime(model, x)


def of_layers(catalog: Iterable[Layer]) -> Iterator[Result]:
    rng, scale = np.random.default_rng(0), 2048.0
    for layer in catalog:
        floats = layer.operands(rng)
        x = rng.integers(256, size=floats[0].shape, dtype=np.uint8)
        w = rng.integers(-60, 60, floats[1].shape, dtype=np.int8)
        ours = functools.partial(
            jops.quantized_conv,
            x_scale=1,
            w_scale=1,
            out_scale=scale,
            x_zero_point=128,
            out_zero_point=128,
            padding=layer.pads,
            groups=layer.groups,
        )

        def rounded(conv: Any, x: jax.Array, w: jax.Array) -> jax.Array:
            return jnp.clip(jnp.rint(conv(x - 128.0, 1.0 * w) / scale) + 128, 0, 255)

        arrays = jnp.asarray(x), jnp.asarray(w)
        contenders = {
            "jops": timing.compiled(functools.partial(ours, w=arrays[1]), arrays[0]),
            "stock": timing.compiled(
                functools.partial(rounded, layer.stock, w=arrays[1]), arrays[0]
            ),
            "onnxruntime": _in_onnx_runtime(layer, x, channels_first(w, True), scale),
        }
        # Our float32 layer on the same shapes, whose numbers are not the same.
        contenders["float32"] = timing.compiled(
            lambda x, f=layer.jops, ws=floats[1:]: f(x, *ws), floats[0]
        )
        contenders["float32"].to_numpy = lambda _, c=contenders["jops"]: c.to_numpy(c.run())
        yield raced(f"int8, {layer.name}", "forward", contenders, 1e-3)
