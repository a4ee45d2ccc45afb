import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jops


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def model(x, dense, thin, up):
    skip = jax.nn.relu(jops.conv(x, dense, padding=1))
    y = jax.jit(lambda y: jops.depthwise_conv(jops.max_pool(y, 2), thin, padding="SAME"))(skip)
    y = jops.conv_transpose(y, up, strides=2) + skip
    return jops.global_avg_pool(jops.convert_layout(y, "NHWC", "NCHW"), layout="NCHW")


KERNELS = (spec(3, 3, 3, 16), spec(5, 5, 16, 1), spec(2, 2, 16, 16))


def test_rows():
    table = jops.summary(model, spec(2, 8, 8, 3), *KERNELS)
    assert [
        (r.op, r.layouts, r.shapes[-1], r.flops, r.receptive_field) for r in table.rows
    ] == [
        ("conv", ("NHWC", "HWIO", "NHWC"), (2, 8, 8, 16), 2 * 2048 * 27, (3, 3)),
        ("max_pool", ("NHWC", "NHWC"), (2, 4, 4, 16), 512 * 4, (4, 4)),
        ("depthwise_conv", ("NHWC", "HWCM", "NHWC"), (2, 4, 4, 16), 2 * 512 * 25, (12, 12)),
        ("conv_transpose", ("NHWC", "HWOI", "NHWC"), (2, 8, 8, 16), 2 * 2048 * 16, (12, 12)),
        ("convert_layout", ("NHWC", "NCHW"), (2, 16, 8, 8), 0, (12, 12)),
        ("global_avg_pool", ("NCHW", "NC"), (2, 16), 2048, (19, 19)),
    ]
    assert [row.lowering for row in table.rows[1:3]] == ["separable", "channelwise"]
    assert "NHWC 2x8x8x3" in str(table)
    assert str(table).endswith("ops: 6, FLOPs: 205.8k")


@pytest.mark.parametrize("sizes", ["b, 8, 8, 3", "b, 2 * h, 2 * w, 3"])
def test_symbolic_sizes(sizes):
    x = spec(*jax.export.symbolic_shape(sizes))
    table = jops.summary(model, x, *KERNELS)
    assert table.rows[0].shapes[-1] == (*x.shape[:3], 16)
    assert "(b)" in str(table)


def test_scan_and_broken_chains():
    def repeated(x, w):
        x = lax.scan(lambda x, w: (jops.conv(x, w, padding=1), None), x, w)[0]
        return jops.avg_pool(x, (2,))

    inner, after = jops.summary(
        repeated, spec(1, 10, 4, dtype=jnp.bfloat16), spec(5, 3, 4, 4, dtype=jnp.bfloat16)
    ).rows
    assert (inner.flops, inner.notes, inner.dtype) == (
        5 * 2 * 40 * 12,
        ("5 times in a scan",),
        jnp.bfloat16,
    )
    assert after.receptive_field is None
    resized = jops.summary(
        lambda x: jops.max_pool(jops.max_pool(x, 2).repeat(2, 1), 2), spec(1, 8, 8, 1)
    )
    assert [row.receptive_field for row in resized.rows] == [(2, 2), None]


def test_a_residual_widens_the_field():
    def block(x, narrow, wide):
        return jops.fused_conv(x, narrow, residual=jops.conv(x, wide, padding=2))

    rows = jops.summary(block, spec(1, 9, 1), spec(1, 1, 1), spec(5, 1, 1)).rows
    assert rows[1].receptive_field == (5,)


def test_gradients_and_vmap():
    def loss(x, w):
        return jax.vmap(lambda x: jops.conv(x, w))(x).sum()

    rows = jops.summary(jax.grad(loss, (0, 1)), spec(3, 10, 4), spec(3, 4, 2)).rows
    assert sorted(row.op for row in rows) == [
        "conv",
        "conv (gradient: conv_input_grad)",
        "conv (gradient: conv_kernel_grad)",
    ]
    assert {row.flops for row in rows} == {2 * 3 * 8 * 24}


def test_the_twentieth_layer_is_named():
    layer = jax.jit(jops.conv)

    def deep(x, w):
        for _ in range(30):
            x = layer(x, w)
        return x

    for _ in range(2):
        with pytest.raises(
            jops.ShapeError, match=r"In op 20, after conv on \(1, 4, 1\): conv: `w` spans 3"
        ):
            jops.summary(deep, spec(1, 40, 1), spec(3, 1, 1))


def test_names_stay_text_in_html():
    def named(x):
        with jax.named_scope("<script>&"):
            return jops.max_pool(x, 2)

    page = jops.summary(named, spec(1, 4, 4, 1))._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;&amp;" in page


def test_an_nnx_module_is_left_untouched():
    nnx = pytest.importorskip("flax.nnx")

    def build():
        return nnx.Sequential(
            jops.nnx.Conv(1, 2, (3, 3), rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        )

    net = build()
    for each in (net, nnx.eval_shape(build)):
        assert jops.summary(each, spec(1, 5, 5, 1)).rows[0].shapes[-1] == (1, 5, 5, 2)
    assert net.layers[1].var[...].tolist() == [1, 1]


def test_nnx_layers_are_named():
    nnx = pytest.importorskip("flax.nnx")

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(2, 2, (3,), rngs=rngs)

        def __call__(self, x):
            return jops.max_pool(self.conv(x), (2,))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.stem = jops.nnx.Conv(1, 2, (3,), rngs=rngs)
            self.blocks = nnx.List([Block(rngs), Block(rngs)])

        def __call__(self, x):
            return nnx.jit(Block.__call__)(self.blocks[1], self.blocks[0](self.stem(x)))

    net = Net(nnx.Rngs(0))
    for model in (net, net.__call__, jops.accelerate(net)):
        scopes = [row.scope for row in jops.summary(model, spec(1, 8, 1)).rows]
        assert scopes[:4] == ["stem", "blocks.0.conv", "blocks.0", "blocks.1.conv"]
    assert type(net.stem) is jops.nnx.Conv


BETWEEN = {  # What comes between two 3x3 layers, and the second one's field.
    "nearest": (lambda y: jax.image.resize(jops.max_pool(y, 2), y.shape, "nearest") + y, None),
    "linear": (
        lambda y: jnp.concatenate(
            [jax.image.resize(jops.max_pool(y, 2), y.shape, "linear"), y], -1
        )[..., :8],
        None,
    ),
    "repeat": (lambda y: jops.max_pool(y, 2).repeat(2, 1).repeat(2, 2) + y, None),
    "roll": (lambda y: jnp.roll(y, 2, 1) + y, None),
    "cumulative": (lambda y: y.cumsum(2), None),
    "mixing rows": (lambda y: jnp.einsum("nhwc,hk->nkwc", y, np.ones((8, 8), "f")), None),
    "mixing channels": (lambda y: jnp.einsum("nhwc,ck->nhwk", y, np.ones((8, 8), "f")), (5, 5)),
    "channel norm": (lambda y: y - y.mean(-1, keepdims=True), (5, 5)),
    "groups": (lambda y: y.reshape(1, 8, 8, 2, 4).swapaxes(3, 4).reshape(y.shape), (5, 5)),
    "padding": (lambda y: jnp.pad(y, [(0, 0), (1, 1), (2, 0), (0, 0)]), (5, 5)),
    "swapped axes": (lambda y: jops.max_pool(y, (1, 2), strides=1).swapaxes(1, 2), (6, 5)),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_field_is_right_or_blank(name):
    between, expected = BETWEEN[name]

    def net(x, w):
        return jops.conv(between(jops.conv(x, w, padding=1)), w)

    rows = jops.summary(net, spec(1, 8, 8, 8), spec(3, 3, 8, 8)).rows
    assert rows[-1].receptive_field == expected


def test_weights_that_are_closed_over():
    w, bias = np.ones((3, 4, 5), "f"), np.ones(5, "f")
    (row,) = jops.summary(lambda x: jops.conv(x, w, bias), np.ones((2, 9, 4), "f")).rows
    assert row.shapes == ((2, 9, 4), (3, 4, 5), (2, 7, 5))
