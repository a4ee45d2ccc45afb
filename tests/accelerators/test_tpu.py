"""A TPU's compiler is not to be had without one, so these read the StableHLO that it gets."""

import collections
import re

import jax
import numpy as np
import pytest

import jops
from tests.accelerators import cases

BESIDE_STOCK = cases.LAYERS | cases.POOLS
WINDOWS = ("convolution", "reduce_window", "select_and_scatter")
CPU_TRICKS = (
    "gather",
    "scatter",
    "while",
    "custom_call",
    "optimization_barrier",
    "dot_general",
)


def text_of(function, *arguments, platform="tpu"):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    return lowered.as_text()


def ops_of(text):
    return collections.Counter(re.findall(r"stablehlo\.(\w+)", text))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BESIDE_STOCK)
def test_the_ops_of_stock_flax(name, dtype):
    case = BESIDE_STOCK[name]
    stock = ops_of(text_of(cases.training(case.stock), *case.arguments(dtype)))
    for function in (case.ours, jops.accelerate(case.stock)):
        text = text_of(cases.training(function), *case.arguments(dtype))
        ours = ops_of(text)
        assert [ours[op] for op in WINDOWS] == [stock[op] for op in WINDOWS]
        assert not any(ours[op] for op in CPU_TRICKS)
        assert "inlineable" not in text
        if name in cases.LAYERS:
            assert all(ours[op] <= stock[op] for op in ("pad", "slice"))
            results = re.findall(r"stablehlo\.convolution.*x(\w+)>$", text, re.MULTILINE)
            assert set(results) == {{"float32": "f32", "bfloat16": "bf16"}[dtype]}


def test_no_dilated_window_over_two_arrays():
    case = cases.OTHERS["dilated max"]
    text = text_of(cases.training(case.ours), *case.arguments("float32"))
    assert not re.search(r":2 = \"stablehlo\.reduce_window", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", cases.OTHERS)
def test_nothing_meant_for_a_cpu(name, platform):
    case = cases.OTHERS[name]
    text = text_of(cases.training(case.ours), *case.arguments("float32"), platform=platform)
    assert "inlineable" not in text
    assert not any(ops_of(text)[op] for op in ("custom_call", "optimization_barrier"))
    assert bool(ops_of(text)["while"]) == (name in cases.WITH_LOOPS)


def test_an_int8_layer_is_one_convolution():
    w, x = (jax.ShapeDtypeStruct(each, np.int8) for each in ((3, 3, 64, 64), cases.IMAGES))
    ops = ops_of(text_of(lambda w, x: jops.quantized_conv(x, w, x_scale=1, w_scale=1), w, x))
    assert (ops["convolution"], ops["gather"]) == (1, 0)
