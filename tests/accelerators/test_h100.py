"""The programs that XLA compiles for an H100. They are read here, and not run."""

import functools

import jax
import numpy as np
import pytest

import jops
from tests.accelerators import cases, h100

pytest.importorskip("jax_plugins.xla_cuda13")

FLOATS = ("float32", "bfloat16", "float16")
MESHES = ("automatic", "explicit", "in_shardings", "data by model")
BESIDE_STOCK = cases.LAYERS | cases.POOLS
STEPS = {"forward": lambda function: function, "training": cases.training}


@functools.cache
def stock_program(name, step, dtype, mode):
    case = BESIDE_STOCK[name]
    mode = "automatic" if mode == "explicit" else mode
    return h100.compiled(STEPS[step](case.stock), *case.arguments(dtype), mode)


def check_beside_stock(function, name, step, dtype, mode):
    ours = h100.compiled(STEPS[step](function), *BESIDE_STOCK[name].arguments(dtype), mode)
    stock = stock_program(name, step, dtype, mode)
    assert len(ours.convolutions) == len(stock.convolutions) >= (name in cases.LAYERS)
    assert {each[1] for each in ours.convolutions} == {each[1] for each in stock.convolutions}
    # Stock Flax cannot fuse a ReLU whose gradient is wanted, but jops may.
    fusions = {
        (*each[:2], activation) for each in ours.convolutions for activation in (each[2], False)
    }
    assert {each for each in stock.convolutions if each[0]} <= fusions
    assert ours.bytes_written <= 1.1 * stock.bytes_written
    assert not ours.count("all-gather")


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        *((dtype, "one device") for dtype in FLOATS),
        *zip(("float32", *FLOATS), MESHES, strict=True),
    ],
)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", BESIDE_STOCK)
def test_beside_stock_flax(name, step, dtype, mode):
    case = BESIDE_STOCK[name]
    check_beside_stock(case.ours, name, step, dtype, mode)
    if (dtype, mode) in (("bfloat16", "one device"), ("float32", "automatic")):
        check_beside_stock(jops.accelerate(case.stock), name, step, dtype, mode)


@pytest.mark.parametrize(
    ("dtype", "mode"), [*((dtype, "one device") for dtype in FLOATS), ("bfloat16", "automatic")]
)
@pytest.mark.parametrize("name", cases.OTHERS)
def test_ops_that_flax_lacks(name, dtype, mode):
    case = cases.OTHERS[name]
    program = h100.compiled(cases.training(case.ours), *case.arguments(dtype), mode)
    assert not program.count("all-gather")
    assert bool(program.count("while")) == (name in cases.WITH_LOOPS)
    short = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[dtype]
    assert {each[1] for each in program.convolutions} <= {short}


def test_a_global_maximum_is_a_reduction():
    case = cases.POOLS["global max"]
    text = h100.compiled(cases.training(case.ours), *case.arguments("float32")).text
    assert " reduce(" in text
    assert "reduce-window" not in text


@pytest.mark.parametrize("mode", ["one device", "automatic"])
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((8, 28, 28, 64), (3, 3, 64, 64), {"padding": 1}),
        ((8, 28, 28, 64), (1, 1, 64, 256), {}),
        ((8, 224, 224, 3), (7, 7, 3, 64), {"padding": 3, "strides": 2}),
        ((8, 56, 56, 96), (3, 3, 1, 96), {"padding": 1, "groups": 96}),
        ((8, 28, 28, 96), (13, 13, 1, 96), {"padding": 6, "groups": 96}),
        ((8, 28, 28, 64), (3, 3, 8, 64), {"padding": 1, "groups": 8}),
        ((4, 4096, 32), (129, 32, 32), {}),
        ((4, 16, 16, 16, 32), (3, 3, 3, 32, 32), {"padding": 1}),
    ],
    ids=str,
)
def test_an_int8_layer_is_a_handful_of_integer_steps(shape, kernel, options, mode):
    def layer(w, x):
        scales = {"x_scale": 0.1, "w_scale": 0.1, "out_scale": 0.5, "x_zero_point": 3}
        return jops.quantized_conv(x, w, activation="relu", **scales, **options)

    w, x = (jax.ShapeDtypeStruct(each, np.int8) for each in (kernel, shape))
    program = h100.compiled(layer, w, x, mode)
    assert len(program.steps) <= 10
    assert not program.convolutions
    assert not program.count("all-gather")
    assert not program.count("while")


@pytest.mark.parametrize("mode", ["one device", "automatic"])
def test_other_int8_ops(mode):
    def model(w, x):
        y = jops.conv_transpose(jops.max_pool(x, 3, strides=2), w, strides=2)
        return jops.quantize(jops.avg_pool(jops.dequantize(y, 0.1), 2), 0.2), jops.sum_pool(
            x, 2
        )

    w, x = (jax.ShapeDtypeStruct(each, np.int8) for each in ((4, 4, 32, 64), cases.IMAGES))
    program = h100.compiled(model, w, x, mode)
    assert len(program.steps) <= 12
    assert not program.count("all-gather")
