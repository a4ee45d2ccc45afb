"""Each convolution lowering, forced by name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.lowerings.blocks import Blocks
from jops.lowerings.conv import depthwise, patches, planar, problem, select, xla
from jops.lowerings.fusion import unfused
from jops.lowerings.target import Target
from tests import oracle
from tests.lowerings.passes import check_passes
from tests.samples import check_conv, conv_case, flat, normal, row, taps, value_and_grads

NAMES = list(select.LOWERINGS)
PORTABLE = [lowering.name for lowering in select.PORTABLE]
DIRECT = [name for name in PORTABLE if name != "fft"]
every_lowering = pytest.mark.parametrize("name", [None, *NAMES])


def case_for(name, rng, **options):
    while True:
        _, w, chosen = case = conv_case(rng, depthwise=name == "depthwise", **options)
        if name == "winograd":
            chosen["strides"] = (1, *chosen["strides"][1:])
            chosen["dilation"] = (1, *chosen["dilation"][1:])
            chosen["padding"] = ((len(w) // 2,) * 2, *chosen["padding"][1:])
        if (name != "planar" or chosen["groups"] == 1) and (
            name != "winograd" or len(w) in (3, 5)
        ):
            return case


@every_lowering
@pytest.mark.parametrize("sample", range(14))
def test_random_geometry(rng, name, sample):
    check_conv(rng, *case_for(name, rng), implementation=name)


def test_a_window_along_the_first_of_three_axes(rng):
    x, w = normal(rng, 2, 7, 4, 5, 20), normal(rng, 3, 1, 1, 20, 12)
    options = {"strides": [1] * 3, "padding": [(2, 1), (0, 0), (0, 0)], "dilation": [2, 1, 1]}
    check_passes(rng, x, w, options, planar.LOWERING)


@pytest.mark.parametrize("sample", range(12))
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_gradients_of_the_definition_as_accelerators_get_them(rng, platform, sample):
    check_passes(rng, *conv_case(rng), xla.LOWERING, Target(platform))


@pytest.mark.parametrize("name", ["depthwise", "patches"])
def test_a_batch_that_its_blocks_do_not_divide(rng, monkeypatch, name):
    def three_at_a_time(self, grid, *_, **__):
        return Blocks(grid, (3, *grid[1:]))

    monkeypatch.setattr(problem.Problem, "blocks", three_at_a_time)
    x, w = normal(rng, 7, 9, 8, 1), normal(rng, 3, 3, 1, 2)
    options = {"strides": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1]}
    check_passes(rng, x, w, options, select.LOWERINGS[name])


@pytest.mark.parametrize("sample", range(8))
@pytest.mark.parametrize("module", [depthwise, patches, planar], ids=lambda m: m.LOWERING.name)
def test_in_blocks(rng, monkeypatch, module, sample):
    limit = int(rng.choice([1, 2, 3, 7]))
    blocks = problem.Problem.blocks
    monkeypatch.setattr(
        problem.Problem,
        "blocks",
        lambda self, grid, _, **more: blocks(self, grid, limit, **more),
    )
    name = module.LOWERING.name
    check_conv(rng, *case_for(name, rng), implementation=name)


SHAPES = {  # input, taps, outputs, stride, dilation
    "3x3": ((2, 23, 18, 32), (3, 3), 48, 1, 1),
    "5x5": ((2, 20, 21, 32), (5, 5), 32, 1, 1),
    "dilated": ((2, 25, 26, 32), (3, 3), 32, 1, 2),
    "strided": ((2, 30, 33, 48), (4, 4), 64, 2, 1),
    "odd widths": ((3, 33, 29, 23), (3, 3), 45, 1, 1),
    "odd 1x1": ((3, 33, 29, 23), (1, 1), 45, 1, 1),
    "stem": ((2, 65, 64, 3), (7, 7), 32, 2, 1),
    "long 1-D": ((1, 5003, 32), (11,), 32, 1, 3),
    "3-D": ((1, 14, 13, 12, 32), (3, 3, 3), 32, 1, 1),
}


@pytest.mark.parametrize("name", [None, "direct", "planar", "patches"])
@pytest.mark.parametrize("shape", SHAPES)
def test_layers_large_enough_for_every_rewrite(rng, name, shape):
    size, window, outputs, stride, dilation = SHAPES[shape]
    x, w = normal(rng, *size), normal(rng, *window, size[-1], outputs)
    options = {
        "strides": [stride] * len(window),
        "dilation": [dilation] * len(window),
        "padding": [(k // 2, k // 2) for k in window],
    }
    check_conv(rng, x, w, options, implementation=name)


@pytest.mark.parametrize("name", [None, "depthwise", "fft"])
@pytest.mark.parametrize(
    ("size", "window"),
    [((2, 56, 50, 16), (31, 29)), ((3, 30, 31, 3), (5, 5)), ((1, 12, 11, 10, 8), (7, 7, 7))],
)
def test_large_depthwise_layers(rng, name, size, window):
    x, w = normal(rng, *size), normal(rng, *window, 1, size[-1])
    ones, padding = [1] * len(window), [(k // 2, k // 2) for k in window]
    options = {"strides": ones, "dilation": ones, "padding": padding, "groups": size[-1]}
    check_conv(rng, x, w, options, implementation=name)


@pytest.mark.parametrize("name", [None, *(n for n in NAMES if n != "fft")])
def test_four_spatial_axes(rng, name):
    check_conv(rng, *case_for(name, rng, rank=4), implementation=name)


@every_lowering
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-10)])
def test_16_bit_floats_round_once(rng, name, dtype, tolerance):
    check_conv(rng, *case_for(name, rng, dtype=dtype), tolerance, implementation=name)


@pytest.mark.parametrize("name", [None, *PORTABLE])
def test_float64(rng, name):
    with jax.enable_x64():
        check_conv(rng, *case_for(name, rng, dtype=np.float64), 1e-12, implementation=name)


@pytest.mark.parametrize("name", [None, *DIRECT])
def test_complex(rng, name):
    check_conv(rng, *case_for(name, rng, dtype=np.complex64), implementation=name)


@pytest.mark.parametrize("name", [None, *DIRECT])
@pytest.mark.parametrize("x_type", [np.int8, np.uint8])
@pytest.mark.parametrize("w_type", [np.int8, np.uint8])
def test_integers_are_exact(rng, name, x_type, w_type):
    x, w, options = case_for(name, rng, dtype=x_type)
    w = normal(rng, *w.shape, dtype=w_type)
    y = jops.conv(x, w, **options, implementation=name)
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, oracle.conv(x, w, **options))


@pytest.mark.parametrize("name", [n for n in NAMES if n != "fft"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_reaches_only_its_windows(rng, name, stride, bad):
    groups = {"depthwise": 32, "channelwise": 8}.get(name, 1)
    x, w = normal(rng, 2, 20, 20, 32), normal(rng, 3, 3, 32 // groups, 32)
    options = {
        "strides": [stride] * 2,
        "padding": [(1, 1)] * 2,
        "dilation": [1, 1],
        "groups": groups,
    }
    dy = normal(rng, 2, 20 // stride, 20 // stride, 32)
    x[0, 7, 19, 3] = dy[1, 4, 5, 6] = bad
    conv = functools.partial(jops.conv, **options, implementation=name)
    with np.errstate(invalid="ignore"):
        expected = (oracle.conv(x, w, **options), *oracle.conv_grads(x, w, dy, **options))
    actual = value_and_grads(conv, (x, w), dy)
    for a, e in zip(actual[:2], expected, strict=False):
        oracle.assert_close(a, e)
    np.testing.assert_array_equal(np.isfinite(actual[2]), np.isfinite(expected[2]))


@every_lowering
def test_empty_batch(name):
    conv = functools.partial(jops.conv, padding=1, implementation=name)
    x, w = np.ones((0, 3, 1), np.float32), np.ones((3, 1, 1), np.float32)
    y, dx, dw = value_and_grads(conv, (x, w), np.ones((0, 3, 1)))
    assert (y.shape, dx.shape, flat(dw)) == ((0, 3, 1), x.shape, [0] * 3)


@pytest.mark.parametrize(
    "name", [None, *(n for n in NAMES if n not in ("depthwise", "winograd"))]
)
class TestFaultsOfStockXla:
    @pytest.mark.parametrize("batch", [1, 2])
    def test_cropping_with_many_channels(self, name, batch):
        x, w = jnp.ones((batch, 2, 8)), jnp.ones((1, 8, 8))
        y = jops.conv(x, w, padding=[(-1, 1)], implementation=name)
        oracle.assert_close(y[0, :, 0], [8, 0])

    def test_cropping_in_2d(self, name):
        x = jnp.tile(jnp.arange(1.0, 7).reshape(1, 2, 3, 1), 8)
        y = jops.conv(x, jnp.eye(8)[None, None], padding=[0, (-1, 1)], implementation=name)
        oracle.assert_close(y[0, :, :, 5], [[2, 3, 0], [5, 6, 0]])

    def test_gradient_under_more_padding_than_the_window_spans(self, name):
        def total(x):
            return jops.conv(
                x, jnp.ones((2, 8, 8)), padding=[(2, 0)], implementation=name
            ).sum()

        oracle.assert_close(jax.grad(total)(jnp.ones((2, 1, 8)))[0, 0, 0], 8)

    def test_cropping_everything(self, name):
        x, w = jnp.ones((1, 2, 6, 1)), jnp.ones((1, 1, 1, 17))
        y = jops.conv(x, w, strides=(3, 1), padding=[(2, -3), (0, -2)], implementation=name)
        np.testing.assert_allclose(y, np.zeros((1, 1, 4, 17)), atol=1e-6)

    def test_crop_then_pad(self, name):
        def both(x):
            x = jops.conv(x, taps([1]), padding=[(-1, 0)], implementation=name)
            return jops.conv(x, taps([1, 1]), padding=[(1, 0)], implementation=name)

        oracle.assert_close(jax.jit(both)(row([1, 2, 3, 4])), row([2, 5, 7]))

    def test_a_pad_that_crops_before_the_convolution(self, name):
        def both(x):
            x = jax.lax.pad(x, 0.0, [(0, 0, 1), (-1, 0, 0), (0, 0, 0)])
            return jops.conv(x, taps([1, 1]), padding=[(1, 0)], implementation=name)

        oracle.assert_close(jax.jit(both)(row([1, 2, 3, 4])), row([2, 5, 7]))

    def test_bias_gradient_in_bfloat16(self, name):
        x, w = jnp.ones((8, 32, 32, 1), jnp.bfloat16), jnp.ones((1, 1, 1, 1), jnp.bfloat16)
        grad = jax.grad(lambda b: jops.conv(x, w, b, implementation=name).sum())
        assert flat(grad(jnp.zeros(1, jnp.bfloat16))) == [8192]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("depthwise", {}, "one input channel"),
        ("winograd", {}, "centred"),
        ("direct", {"out_dtype": "complex64"}, "float32"),
        ("winograd", {"precision": "highest"}, "direct sums"),
        ("fft", {"out_dtype": "complex64"}, "real floats"),
        ("fastest", {}, '"patches"'),
    ],
)
def test_a_lowering_says_why_it_cannot_run(name, options, reason):
    with pytest.raises(jops.ShapeError, match=f"`implementation`.*{reason}"):
        jops.conv(jnp.ones((1, 5, 2)), jnp.ones((3, 2, 2)), implementation=name, **options)


@pytest.mark.parametrize("name", [lowering.name for lowering in select.KERNELS])
def test_a_kernel_says_why_it_cannot_be_exported(name):
    conv = jax.jit(functools.partial(jops.conv, padding=1, implementation=name))
    with pytest.raises(jops.ShapeError, match=r"`implementation`.*plain StableHLO"):
        jax.export.export(conv)(jnp.ones((1, 5, 2)), jnp.ones((3, 2, 2)))


def test_nothing_is_fused_across_an_unfused_stage():
    def two_steps(x):
        y = jnp.sin(x)
        return unfused(lambda: y[1:] + y[:-1]) * 3

    assert jax.jit(two_steps).lower(jnp.ones(5000)).compile().as_text().count(" fusion(") == 3
