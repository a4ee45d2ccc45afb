"""Long axes, cut into a batch of segments."""

import functools

import jax
import numpy as np
import pytest

import jops
from jops.lowerings.conv import xla
from jops.lowerings.conv.segments import Segments
from jops.shapes.geometry import ConvPass
from tests.lowerings.passes import check_passes
from tests.samples import check_conv, conv_case, normal


@pytest.mark.parametrize("sample", range(12))
def test_random_geometry(rng, sample):
    outputs = int(rng.integers(1, 4))

    def in_segments(a, b, task):
        if task.conv_pass is ConvPass.INPUT_GRAD:
            return xla.LOWERING(a, b, task)
        return Segments(task, outputs).run(xla.LOWERING, a, b)

    check_passes(rng, *conv_case(rng), in_segments)


@pytest.mark.parametrize(("stride", "padding"), [(1, (64, 64)), (3, (-7, 100)), (2, (9, -50))])
def test_a_long_dense_kernel(rng, stride, padding):
    x, w = normal(rng, 2, 5003, 12), normal(rng, 129, 12, 10)
    options = {"strides": [stride], "padding": [padding], "dilation": [1]}
    check_conv(rng, x, w, options, implementation="fft")


def test_the_spectrum_of_the_kernel_does_not_grow_with_the_input():
    x, w = (jax.ShapeDtypeStruct(s, np.float32) for s in ((1, 100_000, 32), (129, 32, 32)))
    compiled = jax.jit(functools.partial(jops.conv, implementation="fft")).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * x.size
