import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import check_conv, conv_case, flat, normal, row, taps, value_and_grads

both_forms = pytest.mark.parametrize("implementation", [None, "xla"])

PADDINGS = {  # options, expected for [1, 2, 3, 4] under [1, 10, 100]
    "one cell": ({"strides": 2, "padding": 1}, [210, 432]),
    "same": ({"strides": 2, "padding": "SAME"}, [321, 43]),
    "same lower": ({"strides": 2, "padding": "same_lower"}, [210, 432]),
    "valid": ({"padding": "Valid"}, [321, 432]),
    "causal": ({"padding": "CAUSAL"}, [100, 210, 321, 432]),
    "crop": ({"padding": [(-1, 1)]}, [432, 43]),
    "reflect": ({"padding": 1, "padding_mode": "reflect"}, [212, 321, 432, 343]),
    "circular": ({"padding": 1, "padding_mode": "CIRCULAR"}, [214, 321, 432, 143]),
    "replicate": ({"padding": 1, "padding_mode": "replicate"}, [211, 321, 432, 443]),
}


@both_forms
@pytest.mark.parametrize("name", PADDINGS)
def test_padding(name, implementation):
    options, expected = PADDINGS[name]
    y = jops.conv(
        row([1, 2, 3, 4]), taps([1, 10, 100]), **options, implementation=implementation
    )
    assert flat(y) == expected


TRANSPOSED = {  # options, expected for [1, 2, 3] under [1, 10, 100] at stride 2
    "no padding": ({}, [1, 10, 102, 20, 203, 30, 300]),
    "output padding": ({"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
    "output size": ({"padding": 1, "output_size": 6}, [10, 102, 20, 203, 30, 300]),
    "zeros at the end": ({"output_padding": 1}, [1, 10, 102, 20, 203, 30, 300, 0]),
    "same": ({"padding": "SAME"}, [1, 10, 102, 20, 203, 30]),
    "same with a size": ({"padding": "SAME", "output_size": 5}, [10, 102, 20, 203, 30]),
    "causal": ({"padding": "CAUSAL"}, [1, 10, 102, 20, 203, 30]),
    "causal, stride 1": ({"padding": "causal", "strides": 1}, [1, 12, 123]),
    "causal, stride 4": (
        {"padding": "CAUSAL", "strides": 4},
        [1, 10, 100, 0, 2, 20, 200, 0, 3, 30, 300, 0],
    ),
    "stride 1": ({"strides": 1}, [1, 12, 123, 230, 300]),
}


@both_forms
@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_conventions(name, implementation):
    options, expected = TRANSPOSED[name]
    options = {"strides": 2, "implementation": implementation} | options
    assert flat(jops.conv_transpose(row([1, 2, 3]), taps([1, 10, 100]), **options)) == expected


def test_transposed_groups():
    x, w = jnp.array([[[1.0, 2], [3, 4]]]), jnp.array([[[1.0, 10]], [[2, 20]]])
    y = jops.conv_transpose(x, w, strides=2, groups=2, layout="NCW")
    assert y.tolist() == [[[1, 10, 2, 20], [6, 60, 8, 80]]]


@both_forms
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("sample", range(3))
def test_transposed_is_the_adjoint(rng, sample, mode, implementation):
    like, w, options = conv_case(rng, crop=mode == "zeros")
    options["padding_mode"] = mode
    x = normal(rng, *oracle.conv(like, w, **options).shape)
    transposed = functools.partial(
        jops.conv_transpose,
        **options,
        output_size=like.shape[1:-1],
        implementation=implementation,
    )
    y, dw = oracle.conv_grads(like, w, x, **options)
    expected = (y, oracle.conv(like, w, **options), dw)
    for a, e in zip(value_and_grads(transposed, (x, w), like), expected, strict=True):
        oracle.assert_close(a, e)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("sample", range(3))
def test_padding_modes(rng, mode, sample):
    x, w, options = conv_case(rng, crop=False)
    check_conv(rng, x, w, options | {"padding_mode": mode})


def arranged(x, source, target):
    return np.einsum(f"{source}->{target}", x)


@pytest.mark.parametrize("sample", range(12))
def test_any_order_of_axes(rng, sample):
    x, w, options = conv_case(rng)
    spatial, bias = "XYZ"[: x.ndim - 2], normal(rng, w.shape[-1])
    data, kernel = f"N{spatial}C", f"{spatial}IO"
    layout, kernel_layout, out_layout = (
        "".join(rng.permutation(list(s))) for s in (data, kernel, data)
    )
    order = [spatial.index(name) for name in layout if name in spatial]
    y = jops.conv(
        arranged(x, data, layout),
        arranged(w, kernel, kernel_layout),
        bias,
        **{k: v if k == "groups" else [v[i] for i in order] for k, v in options.items()},
        layout=layout,
        kernel_layout=kernel_layout,
        out_layout=out_layout,
    )
    oracle.assert_close(y, arranged(oracle.conv(x, w, **options) + bias, data, out_layout))


PLAIN = {"strides": (1, 1), "padding": [(0, 0)] * 2, "dilation": (1, 1)}


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (2, 0)])
def test_any_number_of_batch_axes(rng, batch):
    x, w = normal(rng, *batch, 5, 4, 3), normal(rng, 2, 3, 3, 2)
    expected = oracle.conv(x.reshape(-1, 5, 4, 3), w, **PLAIN).reshape(*batch, 4, 2, 2)
    oracle.assert_close(jops.conv(x, w), expected)
    y = jops.conv(
        np.moveaxis(x, -1, -3), w, layout="...CHW", kernel_layout="hwio", out_layout="...HWC"
    )
    oracle.assert_close(y, expected)


def test_packed_layouts(rng):
    x, w = normal(rng, 2, 5, 4, 32), normal(rng, 3, 2, 32, 48)
    packed_x = x.reshape(2, 5, 4, 2, 16).transpose(0, 3, 1, 2, 4)
    packed_w = w.reshape(3, 2, 2, 4, 4, 3, 16).transpose(5, 2, 0, 1, 3, 6, 4)
    y = jops.conv(packed_x, packed_w, layout="NCHW16c", kernel_layout="OIHW4i16o4i")
    expected = oracle.conv(x, w, **PLAIN).reshape(2, 3, 3, 3, 16).transpose(0, 3, 1, 2, 4)
    oracle.assert_close(y, expected)


def test_four_spatial_axes():
    x = jnp.arange(16.0).reshape(1, 2, 2, 2, 2, 1)
    assert flat(jops.conv(x, jnp.ones((2, 2, 2, 2, 1, 1)))) == [120]


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("NHWC", (2, 2, 3, 2)),
        ("NHWC", (2, 2, 1, 6)),
        ("NCHW", (3, 2, 2, 2)),
        ("NCHW", (6, 1, 2, 2)),
    ],
)
def test_depthwise_kernels_as_frameworks_store_them(rng, layout, shape):
    x, w = normal(rng, 1, 4, 4, 3), normal(rng, 2, 2, 1, 6)
    stored = w if layout == "NHWC" else arranged(w, "HWIO", "OIHW")
    y = jops.depthwise_conv(arranged(x, "NHWC", layout), stored.reshape(shape), layout=layout)
    oracle.assert_close(y, arranged(oracle.conv(x, w, **PLAIN, groups=3), "NHWC", layout))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(None, lambda y: y), ("ReLU6", lambda y: y.clip(0, 6)), (jnp.sin, np.sin)],
)
def test_fused(rng, activation, expected):
    x, w, bias, residual = (
        normal(rng, *s) for s in [(2, 5, 4, 3), (2, 2, 3, 4), (4,), (2, 4, 3, 4)]
    )
    y = jops.fused_conv(
        x, w, bias, arranged(residual, "NHWC", "NCHW"), activation=activation, out_layout="NCHW"
    )
    total = oracle.conv(x, w, **PLAIN) + bias + residual
    oracle.assert_close(y, arranged(expected(total), "NHWC", "NCHW"))


def test_an_activation_may_close_over_traced_values():
    def total(slope):
        return jops.fused_conv(
            row([-3, 2]), taps([1]), activation=lambda y: jnp.where(y < 0, slope * y, y)
        ).sum()

    assert jax.jit(jax.grad(total))(0.1) == -3


@pytest.mark.parametrize("activation", ["identity", lambda y: y])
def test_bfloat16_is_rounded_after_the_bias(activation):
    x, w = row([256, 1], jnp.bfloat16), taps([1, 1], jnp.bfloat16)
    y = jops.fused_conv(x, w, jnp.array([-256], jnp.bfloat16), activation=activation)
    assert (flat(y), y.dtype) == ([1], jnp.bfloat16)


@pytest.mark.parametrize(
    ("x_type", "w_type", "out_dtype", "dtype", "expected"),
    [
        ("int8", "int8", None, "int32", 600),
        ("uint8", "int8", None, "int32", 600),
        ("int16", "int16", None, "int32", 600),
        ("int8", "int8", "int8", "int8", 88),
        ("int8", "int8", "Float16", "float16", 600),
        ("uint8", "float32", None, "float32", 600),
        ("bfloat16", "float16", None, "float32", 600),
        ("bfloat16", "bfloat16", "float32", "float32", 600),
        ("float32", "complex64", None, "complex64", 600),
    ],
)
def test_dtypes(x_type, w_type, out_dtype, dtype, expected):
    y = jops.conv(row([100] * 3, x_type), taps([2] * 3, w_type), out_dtype=out_dtype)
    assert (y.dtype, flat(y)) == (jnp.dtype(dtype), [expected])


def test_arguments_as_people_write_them(rng):
    x, w = normal(rng, 1, 7, 6, 4), normal(rng, 3, 2, 2, 2)
    expected = oracle.conv(
        x, w, strides=(2, 1), padding=[(1, 0), (2, 2)], dilation=(2, 2), groups=2
    )
    y = jops.conv(
        x.tolist(),
        w.astype(np.float64),
        strides=np.array([2, 1]),
        padding=[jnp.array([1, 0]), np.int8(2)],
        dilation=np.array(2),
        groups=np.int64(2),
        layout="nhwc",
        precision="HIGHEST",
    )
    oracle.assert_close(y, expected)


def test_precision_is_read_where_the_call_is_made():
    def lowering(x, w):
        with jax.default_matmul_precision("highest"):
            return jops.conv(x, w, padding=1)

    x, w = jnp.ones((8, 32, 32, 128)), jnp.ones((3, 3, 128, 128))
    assert "HIGHEST" in jax.export.export(jax.jit(lowering))(x, w).mlir_module()
    assert jops.summary(lowering, x, w).rows[0].lowering == "direct"


def test_causal_upsampling_does_not_read_ahead():
    y = jops.conv_transpose(row(np.arange(8) == 4), taps([1] * 8), strides=4, padding="CAUSAL")
    assert flat(y) == [0] * 16 + [1] * 8 + [0] * 8


@pytest.mark.parametrize("w_type", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_with_a_wider_result(w_type):
    y = jops.conv(row([448, 1], "float8_e4m3fn"), taps([2, 0.5], w_type), out_dtype="float32")
    assert (flat(y), y.dtype) == ([896.5], np.float32)


@pytest.mark.parametrize(
    "setting", ["BF16_BF16_F32", "F32_F32_F32", "tensorfloat32", "float32"]
)
def test_a_default_precision_means_what_it_does_to_lax(setting):
    def precision(conv):
        with jax.default_matmul_precision(setting):
            traced = jax.jit(conv).trace(np.ones((2, 2, 2), "f"), np.ones((2, 2, 2), "f"))
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
        return set(re.findall(r"precision (\w+)", text))

    assert precision(jops.conv) == precision(lambda x, w: jax.lax.conv(x, w, (1,), "VALID"))
