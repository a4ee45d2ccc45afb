import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import conv_case, flat, normal, row, taps


def quantized(x, scale, zero, dtype):
    limits = np.iinfo(dtype)
    return (np.rint(x / scale) + zero).clip(limits.min, limits.max).astype(dtype)


def test_ties_saturation_and_nan():
    x = jnp.array([-2.5, -0.5, 0.5, 1.5, 300, -np.inf, np.nan])
    assert flat(jops.quantize(x, 1.0, 1)) == [-1, 1, 1, 3, 127, -128, 1]
    assert flat(jops.quantize(x, 1.0, 1, dtype="uint8")) == [0, 1, 1, 3, 255, 0, 1]
    assert flat(jops.quantize(jnp.array([3e9, -3e9]), 1, dtype=np.int32)) == [
        2**31 - 1,
        -(2**31),
    ]


@pytest.mark.parametrize("traced", [False, True])
def test_near_ties_are_divided_exactly(rng, traced):
    scale = rng.uniform(0.01, 3, (50, 1)).astype("f")
    x = (np.arange(-100, 100, dtype="f") + 0.5) * scale
    run = functools.partial(jops.quantize, axis=0)
    q = jax.jit(run)(x, scale[:, 0]) if traced else jax.jit(lambda x: run(x, scale[:, 0]))(x)
    np.testing.assert_array_equal(q, quantized(x, scale, 0, np.int8))


def test_round_trip_per_channel(rng):
    x, scale, zero = (
        3 * normal(rng, 4, 3, 5),
        np.array([0.1, 0.02, 0.5], "f"),
        np.array([0, 128, 7]),
    )
    q = quantized(x, scale[:, None], zero[:, None], np.uint8)
    options = {"scale": scale, "zero_point": zero, "axis": -2}
    np.testing.assert_array_equal(jops.quantize(x, dtype=np.uint8, **options), q, strict=True)
    real = (q - zero[:, None]) * scale[:, None]
    oracle.assert_close(jops.dequantize(q, **options), real)
    oracle.assert_close(jops.fake_quantize(x, dtype=np.uint8, **options), real)


def test_straight_through_gradient():
    x = jnp.array([-200, -3.2, 0, 127.4, 127.6, np.inf])
    assert flat(jax.grad(lambda x: jops.fake_quantize(x, 1.0).sum())(x)) == [0, 1, 1, 1, 0, 0]


def test_padding_is_real_zero():
    x, w = row([130, 131, 132], np.uint8), taps([1, 1, 1], np.int8)
    assert flat(
        jops.quantized_conv(x, w, x_scale=1, w_scale=1, x_zero_point=128, padding=1)
    ) == [5, 9, 7]


@pytest.mark.parametrize("sample", range(4))
@pytest.mark.parametrize("x_type", [np.int8, np.uint8])
@pytest.mark.parametrize("w_type", [np.int8, np.uint8])
def test_random_geometry(rng, x_type, w_type, sample):
    mode = "replicate" if sample == 0 else "zeros"
    x, w, options = conv_case(rng, dtype=x_type, depthwise=sample == 1, crop=mode == "zeros")
    w, options["padding_mode"] = normal(rng, *w.shape, dtype=w_type), mode
    x_zero, w_zero = normal(rng, 1, dtype=x_type)[0], normal(rng, w.shape[-1], dtype=w_type)
    sums = oracle.conv(x.astype(int) - x_zero, w.astype(int) - w_zero, **options)
    # Powers of two keep every step exact, ties included.
    w_scale, bias = (
        2.0 ** rng.integers(-6, -3, w.shape[-1]),
        rng.integers(-999, 999, w.shape[-1]),
    )
    residual = normal(rng, *sums.shape, dtype=np.int8)
    conv = functools.partial(
        jops.quantized_conv,
        x,
        w,
        x_scale=0.5,
        w_scale=w_scale,
        x_zero_point=x_zero,
        w_zero_point=w_zero,
        **options,
    )
    real = (sums + bias) * 0.5 * w_scale
    np.testing.assert_array_equal(conv(bias), real.astype("f"), strict=True)
    np.testing.assert_array_equal(
        conv(bias, out_scale=4, out_zero_point=3), quantized(real, 4, 3, x_type), strict=True
    )
    y = conv(
        bias * 0.5 * w_scale,
        residual,
        residual_scale=2,
        residual_zero_point=-5,
        out_scale=8,
        out_dtype=np.uint8,
        activation="relu" if sample % 2 else jax.nn.relu,
    )
    expected = quantized(np.maximum(real + 2 * (residual.astype(int) + 5), 0), 8, 0, np.uint8)
    np.testing.assert_array_equal(y, expected, strict=True)


def test_sums_past_the_precision_of_float32():
    x, w = jnp.full((1, 1, 2001), 127, np.int8), jnp.full((1, 2001, 1), 127, np.int8)
    bias = np.array([3 - 2001 * 127 * 127], np.int32)
    assert flat(jops.quantized_conv(x, w, bias, x_scale=1, w_scale=1)) == [3]


@pytest.mark.parametrize("groups", [1, 8])
def test_a_gpu_gets_no_integer_convolution(groups):
    conv = functools.partial(jops.quantized_conv, x_scale=1, w_scale=1, groups=groups)
    traced = jax.jit(conv).trace(
        np.ones((1, 6, 6, 8), "b"), np.ones((3, 3, 8 // groups, 8), "b")
    )
    assert "convolution" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("op", "shape", "options", "fold"),
    [
        (jops.conv, (3, 2, 6), {"groups": 2}, {"kernel_layout": "WIO"}),
        (jops.conv, (3, 4, 3, 2), {"kernel_layout": "OIW2o"}, {}),
        (jops.depthwise_conv, (3, 4, 2), {}, {"kernel_layout": "WCM"}),
        (
            jops.conv_transpose,
            (3, 3, 4),
            {"groups": 2},
            {"kernel_layout": "WOI", "transposed": True},
        ),
    ],
)
def test_fold_batch_norm(rng, op, shape, options, fold):
    x, w = normal(rng, 2, 7, 4), normal(rng, *shape)
    y = np.asarray(op(x, w, **options), float)
    bias, mean, scale, offset, var = (
        *normal(rng, 4, y.shape[-1]),
        rng.uniform(0.1, 2, y.shape[-1]),
    )
    folded = jops.fold_batch_norm(
        w, bias, mean=mean, var=var, scale=scale, offset=offset, epsilon=0.01, **options, **fold
    )
    oracle.assert_close(
        op(x, *folded, **options), (y + bias - mean) / np.sqrt(var + 0.01) * scale + offset
    )


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_a_channel_of_zeros_has_a_scale_of_zero(array):
    w = array(np.array([[0.5, 0], [-1, 0]], "f"))
    scale = abs(w).max(0) / 127
    faked, pullback = jax.vjp(lambda w: jops.fake_quantize(w, scale, axis=1), w)
    oracle.assert_close(faked, [[64 / 127, 0], [-1, 0]])
    assert flat(pullback(jnp.ones((2, 2)))[0]) == [1] * 4
    assert flat(jops.quantize(w, scale, axis=1)) == [64, 0, -127, 0]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_bias_does_not_wrap(sign):
    x, w = row([100 * sign], np.int8), taps([100], np.int8)
    conv = functools.partial(jops.quantized_conv, x, w, x_scale=1, w_scale=1)
    oracle.assert_close(
        flat(conv(np.array([sign * (2**31 - 1)], np.int32))), [sign * (2**31 + 1e4)]
    )
    with pytest.raises(jops.ShapeError, match="`bias`"):
        conv(np.array([sign * 2**32]))


@pytest.mark.parametrize(("zero", "meant"), [(200, 200), (2.9999998, 3), (-2.9999998, -3)])
def test_a_computed_zero_point(zero, meant):
    x, w, zero = row([1, 2, 3], np.int8), taps([1, 1, 1], np.int8), jnp.array(zero)
    y = jops.quantized_conv(x, w, x_scale=1, w_scale=1, x_zero_point=zero, padding=1)
    assert flat(y) == [3 - 2 * meant, 6 - 3 * meant, 5 - 2 * meant]
    assert flat(jops.quantize(-100.0, 1.0, zero)) == [meant - 100]
    assert flat(jops.dequantize(x, 1.0, zero)) == [1 - meant, 2 - meant, 3 - meant]


@pytest.mark.parametrize("groups", [1, 2])
def test_sums_past_int32(groups):
    x, w = np.full((1, 9, 8192 * groups), 255, "B"), np.full((9, 8192, 2), 255, "B")
    y = jops.quantized_conv(x, w, x_scale=1, w_scale=1, groups=groups)
    oracle.assert_close(flat(y), [9 * 8192 * 255**2] * 2)
