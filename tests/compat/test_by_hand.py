"""Rules of TVM's Relay, MXNet and Paddle that no recording covers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.compat import mxnet, paddle, tvm
from tests import oracle
from tests.samples import flat, normal

LOWEST = float(np.finfo(np.float32).min)
FIVE = jnp.arange(1.0, 6).reshape(1, 1, 5)


def test_relay_keeps_a_window_that_starts_in_the_padding():
    options = {"pool_size": [2], "strides": 2, "padding": 1, "ceil_mode": True}
    assert flat(tvm.max_pool1d(FIVE, **options)) == [1, 3, 5, LOWEST]
    assert flat(tvm.avg_pool1d(FIVE, **options)) == [1, 2.5, 4.5, 0]
    assert flat(tvm.avg_pool1d(FIVE, **options, count_include_pad=True)) == [0.5, 2.5, 4.5, 0]


@pytest.mark.parametrize(
    ("op", "x", "w", "groups", "expected"),
    [
        (tvm.conv2d_transpose, (1, 4, 5, 5), (4, 3, 3, 3), 2, (1, 6, 7, 7)),
        (tvm.conv3d_transpose, (1, 2, 4, 4, 4), (2, 3, 1, 2, 3), 1, (1, 3, 4, 5, 6)),
        (tvm.conv1d, (1, 4, 8), (6, 2, 3), 2, (1, 6, 6)),
    ],
)
def test_shapes_that_relay_gets_wrong(op, x, w, groups, expected):
    assert (
        jax.eval_shape(functools.partial(op, groups=groups), jnp.ones(x), jnp.ones(w)).shape
        == expected
    )


def test_relay_layouts_and_depthwise_weights(rng):
    x, w = normal(rng, 1, 5, 6, 4), normal(rng, 2, 3, 1, 8)
    expected = oracle.conv(
        x, w, strides=(2, 1), padding=[(1, 0), (0, 2)], dilation=(1, 1), groups=4
    )
    y = tvm.conv2d(
        x.reshape(1, 5, 6, 2, 2).transpose(0, 3, 2, 1, 4),
        w.reshape(2, 3, 4, 2),
        strides=(2, 1),
        padding=(1, 0, 0, 2),
        groups=4,
        channels=8,
        kernel_size=(2, 3),
        data_layout="NCWH2c",
        kernel_layout="HWOI",
        out_layout="NHWC",
    )
    oracle.assert_close(y, expected)


def test_relay_dtypes_and_whole_planes():
    x, w = jnp.full((1, 1, 3), 100, np.int8), jnp.full((1, 1, 3), 2, np.int8)
    assert (flat(tvm.conv1d(x, w)), flat(tvm.conv1d(x, w, out_dtype="int32"))) == ([88], [600])
    image = jnp.array([[[[-7, 0], [0, 0]], [[9, 2], [0, 0]]]])
    assert tvm.global_avg_pool2d(image, out_layout="NHWC").tolist() == [[[[-1, 2]]]]
    assert tvm.global_max_pool2d(image).tolist() == [[[[0]], [[9]]]]
    assert tvm.adaptive_max_pool2d(image).tolist() == image.tolist()


def test_mxnet_permutes_the_weight_with_the_layout(rng):
    x, w = normal(rng, 1, 5, 6, 4), normal(rng, 2, 3, 4, 3)
    options = {"strides": (1, 1), "padding": [(0, 0)] * 2, "dilation": (1, 1)}
    y, stored = oracle.conv(x, w, **options), w.transpose(3, 0, 1, 2)
    attributes = {
        "kernel": "[2L, 3L]",
        "layout": "NHWC",
        "no_bias": "true",
        "cudnn_tune": "off",
        "workspace": "256",
    }
    oracle.assert_close(mxnet.Convolution(x, stored, num_filter="3", **attributes), y)
    oracle.assert_close(
        mxnet.Deconvolution(y, stored, num_filter="4", **attributes),
        oracle.conv_grads(x, w, y, **options)[0],
    )


def test_paddle_int8_in_3d_with_legacy_names():
    arrays = {
        "Input": jnp.array([1, 3, -9], np.int8).reshape(1, 1, 1, 1, 3),
        "Filter": jnp.full((1,) * 5, 0.5),
        "Bias": jnp.ones(1),
    }
    conv = functools.partial(
        paddle.fused_conv3d,
        **arrays,
        Scale_in=2,
        Scale_weights=[4],
        Scale_out=2,
        use_mkldnn=True,
    )
    assert (flat(conv()), conv().dtype) == ([2, 4, -2], np.int8)
    y = conv(fuse_activation="relu")
    assert (flat(y), y.dtype) == ([2, 4, 0], np.uint8)


def test_paddle_bfloat16_result_and_gradient():
    x, w = jnp.full((1, 1, 1, 2), 1.001), jnp.ones((1, 1, 1, 2))
    y = paddle.fused_conv2d(x, w, mkldnn_data_type="bfloat16")
    assert (flat(y), y.dtype) == ([2], jnp.bfloat16)
    assert flat(
        jax.grad(lambda x: paddle.fused_conv2d(x, -w, fuse_activation="abs").sum())(x)
    ) == [1, 1]


IMAGE, KERNEL = jnp.ones((1, 2, 4, 4)), jnp.ones((3, 2, 2, 2))


@pytest.mark.parametrize(
    ("op", "arrays", "attributes"),
    [
        (tvm.conv2d, (IMAGE, KERNEL), {"channels": 4}),
        (tvm.conv2d, (IMAGE, KERNEL), {"kernel_size": (3, 3)}),
        (tvm.max_pool2d, (IMAGE,), {"count_include_pad": True}),
        (mxnet.Pooling, (IMAGE,), {"pool_size": 2}),
        (mxnet.Pooling, (IMAGE,), {"kernel": "(2, 2"}),
        (functools.partial(mxnet.Pooling, kernel=2), (IMAGE,), {"pooling_convention": "same"}),
        (mxnet.Convolution, (IMAGE, KERNEL), {"no_bias": False}),
        (functools.partial(mxnet.Convolution, no_bias=1), (IMAGE, KERNEL), {"num_filter": 4}),
        (paddle.fused_conv2d, (IMAGE, KERNEL), {"fuse_relu": True}),
        (paddle.fused_conv2d, (IMAGE, KERNEL), {"fuse_activation": "elu"}),
        (paddle.quantize, (IMAGE,), {"scale": 0}),
    ],
)
def test_a_bad_attribute_is_named(op, arrays, attributes):
    with pytest.raises((jops.ShapeError, TypeError), match=next(iter(attributes))):
        op(*arrays, **attributes)


@pytest.mark.parametrize(("value", "cells"), [(1, 41), (-7, 47), (2**24 + 1, 3)])
def test_torch_divides_integers_exactly(value, cells):
    x = np.full((1, 1, 1, cells), value, np.int32)
    assert flat(jops.compat.torch.avg_pool2d(x, (1, cells))) == [value]


def test_torch_refuses_indices_outside_the_plane():
    F = jops.compat.torch
    pooled = F.max_pool2d(np.arange(25.0).reshape(1, 1, 5, 5), 2, return_indices=True)
    with pytest.raises(jops.ShapeError, match=r"^max_unpool2d: .*`output_size`"):
        F.max_unpool2d(*pooled, 2)
    assert np.isnan(jax.jit(lambda y, indices: F.max_unpool2d(y, indices, 2))(*pooled)).all()


def test_names_and_hints_of_later_releases():
    x, w = np.full((1, 1, 1, 1), 257, "f"), np.ones((1, 1, 1, 1), "f")
    conv = functools.partial(jops.compat.paddle.fused_conv2d, x, w, use_onednn=True)
    assert flat(conv(onednn_data_type="")) == [257]
    assert flat(conv(onednn_data_type="bfloat16", mkldnn_data_type="")) == [256]
    assert flat(jops.compat.mxnet.Convolution(x, w, no_bias=True, name="conv0")) == [257]
    assert flat(jops.compat.mxnet.Pooling(x, kernel=(1, 1), name="pool0")) == [257]


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (
            "torch",
            "conv2d",
            r"`input` has 8 channels on axis C, but `weight` has 3 on its axis I\.$",
        ),
        ("paddle", "fused_conv2d", r"`input` has 8 .* `filter` has 3 on its axis I\.$"),
        (
            "tvm",
            "conv2d",
            r'`data` has 8 .* data_layout="NHWC", kernel_layout="OIHW" would fit',
        ),
    ],
)
def test_errors_are_in_the_terms_of_the_frontend(module, name, message):
    function = getattr(getattr(jops.compat, module), name)
    with pytest.raises(jops.ShapeError, match=f"^{name}: {message}"):
        function(np.ones((1, 8, 8, 3), "f"), np.ones((4, 3, 2, 2), "f"))
