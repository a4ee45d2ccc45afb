"""Each error is raised under `jit`, and says what to change."""

import functools

import jax
import numpy as np
import pytest

import jops

IMAGE, KERNEL = (1, 8, 8, 4), (3, 3, 4, 6)
VOLUME = (2, 10, 6, 6, 6)
CASES = {  # function, shapes, options, parts of the message
    "channels first": (
        jops.conv,
        [(1, 3, 8, 8), (16, 3, 3, 3)],
        {},
        ["8 channels", "has 3", 'layout="NCHW", kernel_layout="OIHW" would fit'],
    ),
    "channels first, default kernel": (
        jops.conv,
        [(1, 4, 9, 9), KERNEL],
        {},
        ['layout="NCHW", kernel_layout="HWIO" would fit'],
    ),
    "transposed kernel": (
        jops.conv_transpose,
        [VOLUME, (12, 10, 3, 3, 3)],
        {"layout": "NCDHW"},
        ["10 channels", "has 12", 'kernel_layout="OIDHW" would fit'],
    ),
    "Flax's transposed kernel": (
        jops.conv_transpose,
        [IMAGE, KERNEL],
        {},
        ['"HWIO" would fit', "flipped"],
    ),
    "groups of x": (
        jops.conv,
        [IMAGE, KERNEL],
        {"groups": 3},
        ["4 channels", "`groups`=3", "divisor"],
    ),
    "groups of w": (
        jops.conv,
        [IMAGE, (3, 3, 1, 6)],
        {"groups": 4},
        ["Axis O", "6 channels", "`groups`=4"],
    ),
    "depthwise": (jops.depthwise_conv, [IMAGE, (3, 3, 5, 2)], {}, ["4 channels", "has 5"]),
    "large kernel": (
        jops.conv,
        [IMAGE, KERNEL],
        {"dilation": (1, 5)},
        ["spans 11", "axis W", "has 8", "add 3"],
    ),
    "large window": (
        jops.avg_pool,
        [(1, 2, 1)],
        {"window": (3,)},
        ["`window` spans 3", "has 2"],
    ),
    "pool on channels first": (
        jops.max_pool,
        [(1, 1, 8, 8)],
        {"window": 2},
        ["axis H", 'layout="NCHW" would fit'],
    ),
    "stride 0": (jops.conv, [IMAGE, KERNEL], {"strides": 0}, ["`strides` must be at least 1"]),
    "negative stride": (
        jops.max_pool,
        [IMAGE],
        {"window": 2, "strides": -1},
        ["`strides` must be at least 1"],
    ),
    "repeated letter": (
        jops.conv,
        [IMAGE, KERNEL],
        {"layout": "NHHC"},
        ["`layout`", "repeats H"],
    ),
    "mixed case": (
        jops.conv,
        [IMAGE, KERNEL],
        {"layout": "NHWc"},
        ["`layout`", "not a layout"],
    ),
    "flat padding": (
        jops.conv,
        [IMAGE, KERNEL],
        {"padding": [1, 2, 1, 2]},
        ["`padding`", "pair per axis"],
    ),
    "channels in the middle": (
        jops.conv,
        [(1, 8, 4, 8), KERNEL],
        {"layout": "NHCW"},
        ["give a `kernel_layout`"],
    ),
    "three axes": (jops.max_pool, [(4, 6, 3)], {"window": 2}, ["`layout`", '"NWC" or "HWC"']),
    "too many window axes": (
        jops.max_pool,
        [(4, 6, 3)],
        {"window": (2, 2), "layout": "NWC"},
        ["`window` has 2", "are 1"],
    ),
    "a window over every axis": (
        jops.max_pool,
        [IMAGE],
        {"window": (1, 2, 2, 1)},
        ["`window` has 4 entries", "no entry for the batch or the channels"],
    ),
    "a kernel with too many axes": (
        jops.conv,
        [(8, 4), KERNEL],
        {},
        ["2 spatial axes", "too few"],
    ),
    "causal upsampling that wraps": (
        jops.conv_transpose,
        [IMAGE, (3, 3, 6, 4)],
        {"padding": "CAUSAL", "padding_mode": "circular"},
        ["`padding_mode`", "Leave it out"],
    ),
    "bias": (jops.conv, [IMAGE, KERNEL, (4,)], {}, ["`bias`", "(6,)"]),
    "residual": (
        jops.fused_conv,
        [IMAGE, KERNEL, (6,), IMAGE],
        {},
        ["`residual`", "(1, 6, 6, 6)"],
    ),
    "output padding": (
        jops.conv_transpose,
        [IMAGE, (3, 3, 6, 4)],
        {"strides": 2, "output_padding": 2},
        ["`output_padding` is 2", "at most 1"],
    ),
    "output size": (
        jops.conv_transpose,
        [IMAGE, (3, 3, 6, 4)],
        {"strides": 2, "output_size": 16},
        ["`output_size` is 16", "17 to 18"],
    ),
    "cropped away": (
        jops.conv_transpose,
        [IMAGE, (3, 3, 6, 4)],
        {"padding": 5},
        ["`padding` crops axis H"],
    ),
    "packing": (
        jops.conv,
        [IMAGE, KERNEL],
        {"out_layout": "NCHW4c"},
        ["`out_layout`", "multiple of 4"],
    ),
    "perm": (jops.transpose, [IMAGE], {"perm": (0, 1, 1, 2)}, ["`perm`", "not a permutation"]),
    "empty axis": (
        jops.max_pool,
        [(1, 0, 4, 1)],
        {"window": 1, "padding": 1},
        ["empty along axis H"],
    ),
    "spatial rank": (jops.max_pool, [(1,) * 11], {"window": 1}, ["1 to 8 spatial axes"]),
    "range of indices": (
        jops.max_pool,
        [(1, 2**16, 2**16, 1)],
        {"window": 2},
        ["int32", "2147483647"],
    ),
    "range of padding": (
        jops.conv,
        [IMAGE, KERNEL],
        {"padding": 2**30},
        ["`padding`", "int32"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_message(name):
    function, shapes, options, parts = CASES[name]
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with pytest.raises(jops.ShapeError) as caught:
        jax.jit(functools.partial(function, **options)).trace(*specs)
    for part in [f"{function.__name__}: ", *parts]:
        assert part in str(caught.value)


def test_int32_sums_have_a_limit():
    def conv(channels, **options):
        x = jax.ShapeDtypeStruct((1, 1, channels), np.int8)
        w = jax.ShapeDtypeStruct((1, channels, 1), np.int8)
        return jax.eval_shape(functools.partial(jops.conv, **options), x, w)

    assert conv(131071).dtype == np.int32
    assert conv(131072, out_dtype="float32").dtype == np.float32
    with pytest.raises(jops.ShapeError, match=r"131071.*`out_dtype`"):
        conv(131072)
    with pytest.raises(jops.ShapeError, match="overflow int32"):
        jops.sum_pool(np.ones((1, 70000, 1), np.int16), (70000,))


def test_oddities_of_other_libraries_are_named():
    with pytest.raises(TypeError, match="`dtype`"):
        jops.quantize(np.ones(2), 1.0, dtype="timedelta64")
    with pytest.raises(TypeError, match="`rhs_dilation`"):
        jops.conv_general_dilated(
            np.ones((1, 1, 4)), np.ones((1, 1, 2)), (1,), "VALID", None, b"a"
        )
    with pytest.raises(jops.ShapeError, match="`y` of shape"):
        jops.max_unpool([2], [2], 2)


def test_a_traced_option_is_named():
    with pytest.raises(TypeError, match="`strides` is traced"):
        jax.jit(lambda s: jops.max_pool(np.ones(IMAGE), 2, strides=s))(2)


@pytest.mark.parametrize("strides", [1.0, True])
def test_a_cached_call_does_not_admit_lookalikes(strides):
    jops.max_pool(np.ones(IMAGE), 2, strides=1)
    with pytest.raises(TypeError, match="`strides` takes integers"):
        jops.max_pool(np.ones(IMAGE), 2, strides=strides)
